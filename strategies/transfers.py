"""Copies between host and device, casts, and the allocator."""

from fuzzer import (
    ALL_TYPES,
    DEVICE,
    FLOATS,
    HOST,
    Builder,
    Constant,
    DType,
    Tensor,
    Values,
    strategy,
)

SIDES = (256, 1024, 2560, 3840)
# Each end is a number that bfloat16 holds too, so that no source rounds past it.
RANGES = {
    "int64": (-(2**62), 2**62), "int32": (-(2**31), 2**31 - 2**23), "int16": (-(2**15), 2**15 - 2**7),
    "int8": (-128, 127), "uint8": (0, 255), "bool": (-(2**40), 2**40), "uint16": (0, 2**16 - 2**8),
    "uint32": (0, 2**32 - 2**24), "float8_e4m3fn": (-448, 448), "float8_e5m2": (-57344, 57344),
    "complex64": (-3e38, 3e38),
}  # fmt: skip
SMALL = Values("integers", 0, 100)  # Every dtype holds these.


@strategy("upload", family="transfers", dtypes=ALL_TYPES, weight=2, backward=False)
def upload(b: Builder, _: str) -> None:
    x = b.tensor("x", b.shape(0), on_host=True, pinned=b.flag())
    dtype = b.pick(None, None, DType("float32"), DType("float16"))
    b.call("Tensor.to", x, DEVICE, dtype=dtype, non_blocking=b.maybe(True), result=x.shape)


@strategy("download", family="transfers", dtypes=ALL_TYPES, weight=2, backward=False)
def download(b: Builder, _: str) -> None:
    x = b.subject(0)
    dtype = b.pick(None, None, DType("float32"), DType("float16"))
    b.call("Tensor.to", x, HOST, dtype=dtype, non_blocking=b.maybe(True), result=x.shape)


@strategy(
    "Tensor.to",
    family="transfers",
    dtypes=(*ALL_TYPES, "uint16", "uint32", "float8_e4m3fn", "float8_e5m2"),
    weight=3,
    backward=False,
    nonfinite=True,
)
def cast(b: Builder, op: str) -> None:
    """Over all that both types hold. A float beyond an integer type has no defined cast."""
    target = b.pick(*FLOATS[:3], *FLOATS, *RANGES)
    low, high = RANGES.get(target, (-3e38, 3e38))
    x = b.tensor(
        "x", b.shape(0), b.pick(Values("wide", low, high), None if target in FLOATS else SMALL)
    )
    b.call(op, x, DType(target), result=x.shape)


@strategy("integer_casts", family="transfers", dtypes=ALL_TYPES[4:], backward=False)
def integer_cast(b: Builder, _: str) -> None:
    """Between integers, what does not fit wraps around."""
    x = b.tensor("x", b.shape(0), Values("wide", -(2**63), 2**63 - 1))
    b.call("Tensor.to", x, DType(b.pick(*ALL_TYPES, "uint16", "uint32")), result=x.shape)


@strategy("memory_formats", family="transfers", dtypes=ALL_TYPES, backward=False)
def memory_format(b: Builder, _: str) -> None:
    x = b.subject(4, 4)
    b.call("Tensor.contiguous", x, memory_format=Constant("channels_last"), result=x.shape)


@strategy("Tensor.copy_", family="transfers", dtypes=ALL_TYPES, backward=False, nonfinite=True)
def copy(b: Builder, op: str) -> None:
    side, dtype = b.pick("device", "device", "up", "down"), b.pick(None, None, "float32", "float16")
    target = b.tensor("target", b.shape(), dtype=dtype, written=True, on_host=side == "down")
    source = b.tensor("source", b.broadcast(target), on_host=side == "up")
    b.call(op, target, source, result=target.shape)


@strategy("many_transfers", family="transfers", weight=3, backward=False)
def many_transfers(b: Builder, _: str) -> None:
    """Long runs, with or without work, waits and frees between the copies."""
    b.repeat(b.size("repeats", 2, 1000, typical=(20, 50, 100, 200)))
    side = b.size("rows", typical=SIDES)
    shape = side, b.size("width", typical=SIDES)
    x = b.tensor("x", shape, pinned=b.pick(False, False, True), non_blocking=b.flag())
    work = b.pick(None, None, "download", "multiply")
    if work == "download":
        b.call("Tensor.to", x, HOST, non_blocking=b.maybe(True), result=shape)
    elif work == "multiply":
        other = b.tensor("other", shape[::-1])
        b.call("torch.matmul", x, other, result=(side, side), work=side * side * shape[1])
    if b.flag():
        b.free(x)
        if b.flag():
            b.empty_cache()


@strategy("held_weights", family="transfers", backward=False)
def held_weights(b: Builder, _: str) -> Tensor:
    """Many tensors alive at once, some of them then freed."""
    shape = b.size("rows", typical=SIDES), b.size("width", typical=SIDES)
    first, *others = (b.tensor("weight", shape) for _ in range(b.pick(4, 12, 30)))
    for weight in others[:: b.pick(2, 3, 30)]:
        b.free(weight)
    if b.flag():
        b.empty_cache()
    return b.call("Tensor.clone", first, result=shape)
