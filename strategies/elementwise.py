"""Activations, maths, comparisons and their in-place forms.

Scalars are exact in every dtype, because a kernel may round them to its own.
"""

from fuzzer import ALL_TYPES, FLOATS, NUMBERS, Builder, Tensor, Values, strategy

POSITIVE = (
    Values(low=0.125, high=4.0),
    Values(low=0.001, high=0.1),
    Values(low=1.0, high=1000.0),
    Values(low=1e-8, high=1e-6),
)
DIVISORS, NEGATIVE_DIVISORS = Values("integers", 1, 10), Values("integers", -9, 0)
OPTIONS: dict[str, dict[str, tuple[object, ...]]] = {
    "F.gelu": {"approximate": (None, "tanh")},
    "F.leaky_relu": {"negative_slope": (None, 0.25)},
    "F.elu": {"alpha": (None, 0.5)},
    "F.celu": {"alpha": (None, 0.5)},
    "F.softplus": {"beta": (None, 2.0), "threshold": (None, 8.0)},
    "F.hardtanh": {"min_val": (None, -0.5), "max_val": (None, 1.5)},
}


def unary(b: Builder, op: str) -> Tensor:
    x = b.subject(0)
    options = {name: b.pick(*values) for name, values in OPTIONS.get(op, {}).items()}
    return b.call(op, x, result=x.shape, **options)


gates = strategy("F.gelu F.silu", family="activations", weight=5, follows=True)(unary)
squashes = strategy(
    "F.relu torch.sigmoid torch.tanh", family="activations", weight=2, follows=True, nonfinite=True
)(unary)
activations = strategy(
    """F.mish F.leaky_relu F.elu F.selu F.celu F.softplus F.softsign F.logsigmoid F.hardtanh F.relu6
    F.hardswish F.hardsigmoid""",
    family="activations",
    follows=True,
)(unary)
functions = strategy(
    """torch.exp torch.exp2 torch.expm1 torch.sin torch.cos torch.tan torch.atan torch.sinh torch.cosh
    torch.special.expit torch.erf torch.erfc torch.square torch.floor torch.ceil torch.round torch.trunc""",
    family="maths",
    nonfinite=True,
)(unary)
signs = strategy(
    "torch.abs torch.neg", family="maths", dtypes=NUMBERS, nonfinite=True, follows=True
)(unary)
sign = strategy("torch.sign", family="maths", dtypes=NUMBERS)(unary)
bitwise_not = strategy("torch.bitwise_not", family="logic", dtypes=ALL_TYPES[4:])(unary)


@strategy("F.prelu", family="activations")
def prelu(b: Builder, op: str) -> Tensor:
    x = b.subject(2, least=1)
    return b.call(op, x, b.tensor("weight", (b.pick(x.shape[1], 1),)), result=x.shape)


@strategy("F.glu", family="activations")
def glu(b: Builder, op: str) -> Tensor:
    *outer, width = b.shape(least=1)
    return b.call(op, b.tensor("x", (*outer, width * 2)), result=(*outer, width))


@strategy(
    """torch.log torch.log2 torch.log10 torch.log1p torch.sqrt torch.rsqrt torch.reciprocal
    torch.asin torch.acos""",
    family="maths",
)
def with_domain(b: Builder, op: str) -> Tensor:
    values = Values(low=-1.0, high=1.0) if op in ("torch.asin", "torch.acos") else b.pick(*POSITIVE)
    x = b.tensor("x", b.shape(0), values)
    return b.call(op, x, result=x.shape)


@strategy(
    "torch.add torch.sub torch.mul",
    family="arithmetic",
    dtypes=NUMBERS,
    weight=2,
    follows=True,
    nonfinite=True,
)
def arithmetic(b: Builder, op: str) -> Tensor | None:
    x, form = b.subject(), b.pick("tensor", "tensor", "scalar", "mixed")
    if form == "scalar":
        return b.call(op, x, b.pick(3, 2), result=x.shape)
    other = b.tensor("other", b.broadcast(x), dtype="float32" if form == "mixed" else None)
    alpha = b.pick(None, None, 2) if op != "torch.mul" else None
    y = b.call(op, *b.pick((x, other), (other, x)), alpha=alpha, result=x.shape)
    return None if form == "mixed" else y


@strategy("torch.div", family="arithmetic", weight=2, follows=True)
def div(b: Builder, op: str) -> Tensor:
    x = b.subject()
    divisor = (
        b.tensor("other", b.broadcast(x), b.pick(*POSITIVE, DIVISORS)) if b.pick(1, 1, 0) else 3
    )
    return b.call(op, x, divisor, result=x.shape)


@strategy(
    "torch.remainder torch.fmod torch.floor_divide torch.div",
    family="arithmetic",
    dtypes=NUMBERS,
    backward=False,
)
def whole_division(b: Builder, op: str) -> None:
    """Of whole numbers, since the result jumps where a rounded quotient is whole."""
    end = 100 if op == "torch.div" else b.pick(100, 1000)
    x = b.tensor("x", b.shape(), Values("integers", -end, end))
    divisor = (
        b.tensor("other", b.broadcast(x), b.pick(DIVISORS, NEGATIVE_DIVISORS))
        if b.flag()
        else b.pick(7, 3)
    )
    rounding = b.pick("floor", "trunc") if op == "torch.div" else None
    b.call(op, x, divisor, rounding_mode=rounding, result=x.shape)


@strategy("torch.pow", family="arithmetic")
def power(b: Builder, op: str) -> Tensor:
    if b.flag():
        x = b.subject()
        return b.call(op, x, b.pick(2, 3, 4), result=x.shape)
    x = b.tensor("x", b.shape(), POSITIVE[0])
    if b.flag():
        return b.call(op, x, b.pick(0.5, -0.5, -1, -2, 1.5), result=x.shape)
    return b.call(
        op, x, b.tensor("exponent", b.broadcast(x), Values(low=-3.0, high=3.0)), result=x.shape
    )


def binary(b: Builder, op: str) -> Tensor:
    x = b.subject()
    return b.call(op, x, b.tensor("other", b.broadcast(x)), result=x.shape)


extremes = strategy(
    "torch.maximum torch.minimum", family="arithmetic", dtypes=NUMBERS, nonfinite=True
)(binary)
geometry = strategy("torch.atan2 torch.hypot torch.logaddexp", family="maths")(binary)
bits = strategy(
    "torch.bitwise_and torch.bitwise_or torch.bitwise_xor", family="logic", dtypes=ALL_TYPES[4:]
)(binary)


@strategy("torch.addcmul torch.addcdiv torch.lerp", family="arithmetic")
def ternary(b: Builder, op: str) -> Tensor:
    x = b.subject()
    second = b.tensor("second", b.broadcast(x))
    third = b.tensor("third", b.broadcast(x), b.pick(*POSITIVE) if op == "torch.addcdiv" else None)
    value = None if op == "torch.lerp" else b.maybe(0.5)
    return b.call(op, x, second, third, value=value, result=x.shape)


@strategy("torch.clamp", family="arithmetic", nonfinite=True, follows=True)
def clamp(b: Builder, op: str) -> Tensor:
    x, (low, high) = b.subject(), b.pick((-1.0, 1.0), (0.0, None), (None, 0.5))
    return b.call(op, x, min=low, max=high, result=x.shape)


@strategy("torch.nan_to_num", family="maths", nonfinite=True)
def nan_to_num(b: Builder, op: str) -> Tensor:
    x = b.subject()
    return b.call(op, x, b.pick(0.0, 1.0), 1024.0, -1024.0, result=x.shape)


@strategy(
    """torch.eq torch.ne torch.lt torch.le torch.gt torch.ge torch.logical_and torch.logical_or
    torch.logical_xor""",
    family="logic",
    dtypes=ALL_TYPES,
    backward=False,
    nonfinite=True,
)
def comparison(b: Builder, op: str) -> None:
    x = b.subject()
    scalar = "logical" not in op and b.flag()
    b.call(op, x, b.pick(0, 1) if scalar else b.tensor("other", b.broadcast(x)), result=x.shape)


@strategy(
    "torch.isnan torch.isinf torch.isfinite torch.logical_not",
    family="logic",
    dtypes=ALL_TYPES,
    backward=False,
    nonfinite=True,
)
def predicate(b: Builder, op: str) -> None:
    unary(b, op)


@strategy(
    """Tensor.add_ Tensor.sub_ Tensor.mul_ Tensor.div_ Tensor.addcmul_ Tensor.lerp_ Tensor.exp_
    Tensor.sigmoid_ Tensor.tanh_ Tensor.relu_ Tensor.neg_ Tensor.clamp_ Tensor.fill_ Tensor.zero_""",
    family="in_place",
    dtypes=FLOATS,
)
def in_place(b: Builder, op: str) -> Tensor:
    x, name = b.tensor("x", b.shape(), written=True), op.removeprefix("Tensor.")
    count = {"add_": 1, "sub_": 1, "mul_": 1, "div_": 1, "addcmul_": 2, "lerp_": 2}.get(name, 0)
    values = POSITIVE[0] if name == "div_" else None
    others = [b.tensor("other", b.broadcast(x), values) for _ in range(count)]
    scalars = {"clamp_": (-1.0, 1.0), "fill_": (1.5,)}.get(name, ())
    return b.call(op, x, *others, *scalars, result=x.shape)
