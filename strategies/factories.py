"""Tensors that are made on the device."""

from fuzzer import ALL_TYPES, DEVICE, Builder, DType, Tensor, strategy


@strategy("torch.zeros torch.ones torch.full", family="factories", dtypes=ALL_TYPES, weight=0.5)
def constant(b: Builder, op: str) -> Tensor:
    shape = b.shape(0)
    value = [b.pick(1, 7)] if op == "torch.full" else []
    return b.call(op, shape, *value, dtype=DType(), device=DEVICE, result=shape)


@strategy(
    "torch.zeros_like torch.full_like",
    family="factories",
    dtypes=ALL_TYPES,
    weight=0.5,
    backward=False,
)
def constant_like(b: Builder, op: str) -> Tensor:
    x = b.subject()
    return b.call(op, x, *[3] * (op == "torch.full_like"), result=x.shape)


@strategy("torch.eye", family="factories", dtypes=ALL_TYPES, weight=0.5)
def eye(b: Builder, op: str) -> Tensor:
    shape = b.count("rows"), b.size("width", 0)
    return b.call(op, *shape, dtype=DType(), device=DEVICE, result=shape)


@strategy(
    "torch.arange", family="factories", dtypes=("float32", "bfloat16", "float64", "int64", "int32")
)
def arange(b: Builder, op: str) -> Tensor:
    count, start, step = b.size("width"), b.pick(0, 5), b.pick(1, 2)
    if b.pick(False, False, False, True):  # An end that is no whole number.
        end = b.pick(2, 9, 100)
        return b.call(op, 0, end + 0.5, 1, dtype=DType(), device=DEVICE, result=(end + 1,))
    return b.call(
        op, start, count * step + start, step, dtype=DType(), device=DEVICE, result=(count,)
    )


@strategy("torch.linspace", family="factories")
def linspace(b: Builder, op: str) -> Tensor:
    count, ends = b.size("width", 0), b.pick((0, 1), (-1, 1), (100, -3))
    return b.call(op, *ends, count, dtype=DType(), device=DEVICE, result=(count,))
