"""Edits to a call's arguments. They may be invalid, so the CPU sees each one first."""

from collections.abc import Iterator

from msgspec.structs import replace

from fuzzer.program.steps import Arg, Call, Ref

# Without these an op means something else, or has a default that depends on the dtype.
_ESSENTIAL = ("dim", "eps", "device", "enable_gqa")


def _with(call: Call, args: tuple[Arg, ...], kwargs: dict[str, Arg]) -> Call:
    call = replace(call, args=args, kwargs=kwargs)
    if call.backward:
        kept = tuple(ref for ref in call.backward.operands if ref in call.operands())
        call = replace(call, backward=replace(call.backward, operands=kept) if kept else None)
    return call


def fewer_arguments(call: Call) -> Iterator[Call]:
    for name in call.kwargs:
        is_factory_type = name == "dtype" and "device" in call.kwargs
        is_nearest_ratio = name == "mode" and "size" in call.kwargs  # The default mode is nearest.
        if name not in _ESSENTIAL and not is_factory_type and not is_nearest_ratio:
            yield _with(call, call.args, {k: v for k, v in call.kwargs.items() if k != name})
    first = call.args[0] if call.args else None
    if isinstance(first, tuple) and len(first) > 2 and isinstance(first[0], Ref):
        for length in sorted({2, len(first) // 2, len(first) - 8, len(first) - 1}):
            if length >= 2:
                yield _with(call, (first[:length], *call.args[1:]), call.kwargs)


def other_arguments(call: Call, rank: int) -> Iterator[Call]:
    yield from fewer_arguments(call)
    for name, value in call.kwargs.items():
        others: list[Arg] = []
        if isinstance(value, bool):
            others = [not value] if name not in _ESSENTIAL else []
        elif name == "dim" and isinstance(value, int):
            others = [axis for axis in range(rank) if axis != value % max(rank, 1)]
        elif isinstance(value, float) and name not in ("eps", "scale_factor"):
            others = [value * 2, -value] if name == "scale" else [value / 2]
        for other in others:
            yield _with(call, call.args, call.kwargs | {name: other})
