"""Linear algebra that takes pivots, or that GPUs do in one way only. The rest of it is learned."""

from typing import Final

from fuzzer import Builder, Dim, Tensor, Values, product, strategy

TYPES: Final = ("float32", "float64", "complex64")
MATRIX = Values("positive_definite")


def factors(b: Builder) -> tuple[Tensor, Tensor]:
    batch: tuple[Dim, ...] = b.pick((b.count("batch"),), ())
    side = b.size("side")
    pivots = b.tensor(
        "pivots", (*batch, side), Values("integers", 1, side + 1), "int32", fixed_layout=True
    )
    return b.tensor("factors", (*batch, side, side), MATRIX), pivots


@strategy("torch.lu_solve torch.linalg.lu_solve", family="linalg", dtypes=TYPES, weight=0.5)
def lu_solve(b: Builder, op: str) -> None:
    solve(b, op)


@strategy("torch.linalg.ldl_solve", family="linalg", dtypes=TYPES, weight=0.35, backward=False)
def ldl_solve(b: Builder, op: str) -> None:
    solve(b, op)


def solve(b: Builder, op: str) -> None:
    matrix, pivots = factors(b)
    right = b.tensor("right", matrix.shape_with(-1, b.size("columns")))
    args = (right, matrix, pivots) if op == "torch.lu_solve" else (matrix, pivots, right)
    adjoint = b.maybe(True) if op == "torch.linalg.lu_solve" else None
    b.call(
        op,
        *args,
        adjoint=adjoint,
        result=right.shape,
        work=product(matrix.shape) * right.shape[-1] * 4,
    )


@strategy("torch.lu_unpack", family="linalg", dtypes=TYPES, weight=0.35, backward=False)
def unpack(b: Builder, op: str) -> None:
    matrix, pivots = factors(b)
    b.call(op, matrix, pivots, scratch=product(matrix.shape) * 3)


@strategy("torch.linalg.lstsq", family="linalg", dtypes=TYPES, weight=0.35, backward=False)
def least_squares(b: Builder, op: str) -> None:
    batch, columns = b.count("batch", 1), b.size("columns")
    matrix = b.tensor(
        "matrix", (batch, columns + b.size("extra_rows", 0), columns), Values("invertible")
    )
    right = b.tensor("right", matrix.shape_with(-1, b.size("sides")), Values())
    b.call(
        op,
        matrix,
        right,
        driver="gels",
        work=product(matrix.shape) * (columns + right.shape[-1]) * 8,
    )
