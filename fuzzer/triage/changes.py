"""Edits to a call's arguments. They may be invalid, so the CPU sees each one first.

A user's kernel may take less than its reference does, so it keeps the form that its strategy gave it.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from fuzzer.ops.table import is_custom
from fuzzer.program import edits
from fuzzer.program.layouts import PLAIN
from fuzzer.program.sizes import Dim, Size, value_of
from fuzzer.program.steps import Arg, Call, Program, Ref

# Without these an op means something else, or has a default that depends on the dtype.
_ESSENTIAL = ("dim", "eps", "device", "enable_gqa", "range", "rounding_mode", "driver", "out_dtype")


def _with(call: Call, args: tuple[Arg, ...], kwargs: dict[str, Arg]) -> Call:
    call = replace(call, args=args, kwargs=kwargs)
    if call.backward:
        kept = tuple(ref for ref in call.backward.operands if ref in call.operands())
        call = replace(call, backward=replace(call.backward, operands=kept) if kept else None)
    return call


def fewer_arguments(call: Call) -> Iterator[Call]:
    if is_custom(call.op):
        return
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
    if is_custom(call.op):
        return
    yield from fewer_arguments(call)
    if call.in_place:
        yield replace(call, in_place=False)
    for name, value in call.kwargs.items():
        others: list[Arg] = []
        if isinstance(value, bool):
            others = [not value] if name not in _ESSENTIAL else []
        elif name == "dim" and isinstance(value, int):
            others = [axis for axis in range(rank) if axis != value % max(rank, 1)]
        elif isinstance(value, float) and name not in ("eps", "scale_factor"):
            others = [value * 2, -value, 0.5, -0.5] if name == "scale" else [value / 2]
        for other in others:
            yield _with(call, call.args, call.kwargs | {name: other})


def _lacking(size: Dim, arg: Arg) -> Arg:
    """A shape argument loses the axis too."""
    if isinstance(arg, tuple) and isinstance(size, Size):
        return tuple(item for item in arg if item != size)
    return arg


def lower_rank(program: Program) -> Iterator[Program]:
    """For a lone call: its operands of the highest rank, without an axis of size 1."""
    inputs, calls = program.inputs(), program.calls()
    if len(calls) != 1 or not inputs or any(step.values.kind == "distinct" for step in inputs):
        return
    call, longest = calls[0], max((step.shape for step in inputs), key=len)
    rank, dim = len(longest), call.kwargs.get("dim", -1)
    if call.tiles or is_custom(call.op):
        return
    if not isinstance(dim, int) or (call.backward and call.backward.layout != PLAIN):
        return
    for axis, size in enumerate(longest[:-1]):
        if axis == dim % rank or value_of(size, program.sizes) != 1:
            continue
        kwargs = call.kwargs | {"dim": dim % rank - rank + (axis > dim % rank)}
        shape = call.shape and tuple(n for n in call.shape if n != size)
        args = tuple(_lacking(size, arg) for arg in call.args)
        lower = replace(
            call, args=args, kwargs={name: kwargs[name] for name in call.kwargs}, shape=shape
        )
        smaller = edits.with_step(program, lower)
        for step in inputs:
            if len(step.shape) == rank:
                shape = step.shape[:axis] + step.shape[axis + 1 :]
                smaller = edits.with_step(smaller, replace(step, shape=shape))
        yield edits.with_steps(smaller, smaller.steps)


def higher_rank(program: Program) -> Iterator[Program]:
    """For a lone call: its operands of the highest rank, with a new first axis."""
    inputs, calls = program.inputs(), program.calls()
    is_lone = len(calls) == 1 and not is_custom(calls[0].op)
    if is_lone and inputs and not any(step.fixed_values for step in inputs):
        rank, dim = max(len(step.shape) for step in inputs), calls[0].kwargs.get("dim", -1)
        if isinstance(dim, int) and dim < 0 and not calls[0].tiles and not calls[0].backward:
            for step in inputs:
                if len(step.shape) == rank:
                    program = edits.with_step(program, replace(step, shape=(2, *step.shape)))
            yield program
