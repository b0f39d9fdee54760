"""Products of quantized operands. Their kernels take only aligned sizes and dense layouts."""

from fuzzer import Builder, Dim, DType, Tensor, Values, strategy

BYTES = Values("integers", -128, 128)
SCALES = Values(low=0.0078125, high=0.03125)


def sides(b: Builder, least_rows: int = 1) -> tuple[Dim, Dim, Dim]:
    """The inner side comes in blocks of 32, and the columns in blocks of 16."""
    blocks = (
        b.size("inner_blocks", typical=(2, 24, 128)),
        b.size("column_blocks", typical=(4, 48, 256)),
    )
    return b.count("rows", least_rows), blocks[0] * 32, blocks[1] * 16


def transposed(b: Builder, x: Tensor) -> Tensor:
    return b.call("Tensor.transpose", x, 0, 1, result=x.shape[::-1])


@strategy("torch._int_mm", family="quantized", dtypes=("int8",), backward=False)
def int_mm(b: Builder, op: str) -> None:
    rows, inner, columns = sides(b, least_rows=17)
    left = b.tensor("a", (rows, inner), BYTES, fixed_layout=True)
    right = transposed(b, b.tensor("b", (columns, inner), BYTES, fixed_layout=True))
    b.call(op, left, right, result=(rows, columns), work=rows * inner * columns)


@strategy("torch._scaled_mm", family="quantized", dtypes=("bfloat16", "float16"), backward=False)
def scaled_mm(b: Builder, op: str) -> None:
    rows, inner, columns = sides(b)
    left = b.tensor(
        "a", (rows, inner), Values(), b.pick("float8_e4m3fn", "float8_e5m2"), fixed_layout=True
    )
    right = transposed(
        b, b.tensor("b", (columns, inner), Values(), "float8_e4m3fn", fixed_layout=True)
    )
    scales = [
        b.tensor("scale", (), Values(low=0.25, high=1.0), "float32", fixed_layout=True)
        for _ in range(2)
    ]
    b.call(
        op,
        left,
        right,
        *scales,
        out_dtype=DType(),
        result=(rows, columns),
        work=rows * inner * columns,
    )


@strategy(
    "torch._weight_int8pack_mm",
    family="quantized",
    dtypes=("bfloat16", "float16", "float32"),
    backward=False,
)
def int8_weights(b: Builder, op: str) -> None:
    rows, inner, columns = sides(b)
    x = b.tensor("x", (rows, inner), Values(), fixed_layout=True)
    weight = b.tensor("weight", (columns, inner), BYTES, "int8", fixed_layout=True)
    scales = b.tensor("scales", (columns,), SCALES, fixed_layout=True)
    b.call(op, x, weight, scales, result=(rows, columns), work=rows * inner * columns)


@strategy("composite.int4_matmul", family="quantized", dtypes=("bfloat16",), backward=False)
def int4_weights(b: Builder, op: str) -> None:
    (rows, inner, columns), group = sides(b), b.pick(32, 128)
    inner *= group // 32
    x = b.tensor("x", (rows, inner), Values(), fixed_layout=True)
    weight = b.tensor(
        "weight", (columns, inner), Values("integers", 0, 16), "int32", fixed_layout=True
    )
    scales = b.tensor("scales_and_zeros", (inner // group, columns, 2), SCALES, fixed_layout=True)
    b.call(op, x, weight, group, scales, result=(rows, columns), work=rows * inner * columns)
