"""Random ops. Each makes enough draws to be judged by their moments."""

from fuzzer import DEVICE, Builder, DType, Tensor, Values, strategy

PROBABILITIES = Values(low=0.25, high=0.5)
FILLS: dict[str, tuple[float, ...]] = {
    "normal_": (0.5, 2.0), "uniform_": (0.25, 0.75), "bernoulli_": (0.25,), "exponential_": (2.0,),
    "geometric_": (0.25,), "log_normal_": (0.0, 0.5), "cauchy_": (0.0, 0.125), "random_": (0, 100),
}  # fmt: skip


def sample(b: Builder, values: Values = PROBABILITIES) -> Tensor:
    return b.tensor("x", (b.count("rows", 1), b.size("width", 1024)), values, written=True)


@strategy("torch.rand torch.randn", family="factories")
def random(b: Builder, op: str) -> Tensor:
    shape = b.count("rows", 1), b.size("width", 1024)
    return b.call(op, shape, dtype=DType(), device=DEVICE, result=shape)


@strategy("torch.randint", family="factories", dtypes=("int64", "int32", "uint8", "float32"))
def randint(b: Builder, op: str) -> None:
    shape = b.count("rows", 1), b.size("width", 1024)
    b.call(op, 100, shape, dtype=DType(), device=DEVICE, result=shape)


@strategy(
    "torch.rand_like torch.randn_like torch.bernoulli torch.poisson",
    family="factories",
    weight=0.5,
    backward=False,
)
def random_like(b: Builder, op: str) -> Tensor:
    x = sample(b)
    return b.call(op, x, result=x.shape)


@strategy("torch.randint_like torch.normal", family="random", weight=0.5)
def with_argument(b: Builder, op: str) -> None:
    x = sample(b)
    b.call(op, x, 100 if op == "torch.randint_like" else 2.0, result=x.shape)


@strategy(" ".join(f"Tensor.{name}" for name in FILLS), family="random", weight=0.5)
def fill(b: Builder, op: str) -> None:
    x = sample(b)
    b.call(op, x, *FILLS[op.removeprefix("Tensor.")], result=x.shape)


@strategy("F.dropout", family="random", weight=2)
def dropout(b: Builder, op: str) -> None:
    x = sample(b, Values(low=0.5, high=2.0))
    b.call(op, x, b.pick(0.125, 0.5, 0.75), True, result=x.shape)


@strategy(
    "F.dropout1d F.dropout2d F.dropout3d F.alpha_dropout F.feature_alpha_dropout F.rrelu",
    family="random",
    weight=0.3,
)
def other_dropout(b: Builder, op: str) -> None:
    pixel = (1,) * int(op[-2]) if op.endswith("d") else ()
    x = b.tensor(
        "x",
        (b.count("batch", 1), b.size("channels", 1024), *pixel),
        Values(low=-2.0, high=-0.5),
        written=True,
    )
    b.call(op, x, *((0.125, 0.5) if op == "F.rrelu" else (0.25,)), True, result=x.shape)


@strategy("torch.multinomial", family="random", weight=0.5)
def multinomial(b: Builder, op: str) -> None:
    """One token for each of many rows, or many for each of a few."""
    many, few, classes = b.size("draws", 1024), b.size("few", 1, 8), b.size("classes", 2)
    rows, count = b.pick((many, 1), (few, many))
    weights = b.tensor("weights", (rows, classes), Values(low=0.0625, high=1.0))
    b.call(op, weights, count, count != 1, result=(rows, count))


@strategy("torch.randperm", family="random", dtypes=("int64", "int32"), weight=0.5)
def permutation(b: Builder, op: str) -> None:
    count = b.size("width", 1024)
    b.call(op, count, dtype=DType(), device=DEVICE, result=(count,))
