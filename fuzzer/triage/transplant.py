"""Moves a case into other calls: with another rank, other arguments, better names, or a sibling op."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from fuzzer.program.layouts import PLAIN
from fuzzer.program.sizes import Size, value_of
from fuzzer.program.steps import FLOAT_TYPES, Call, Input, Program, Ref, plain_values


def transplants(program: Program, relatives: Sequence[Program]) -> Iterator[Program]:
    """Nothing, unless the program is one call and its inputs."""
    lone = len(program.calls()) == 1 and len(program.steps) == len(program.inputs()) + 1
    if lone and not program.load().tiled:
        op = program.calls()[0].op
        for relative in relatives:
            # Only the generator knows whether another op takes these values, or has a gradient.
            if not relative.takes(program.dtype):
                continue
            if relative.calls()[0].op == op or not (
                program.calls()[0].backward or _has_special_values(program)
            ):
                # A size that the case lacks is 2, so that layouts matter, or 1, to stay at its edge.
                roomy, tight = (_transplanted(program, relative, spare) for spare in (2, 1))
                yield from [roomy, tight] if roomy != tight else [roomy]


def _has_special_values(program: Program) -> bool:
    kinds = {step.values.kind for step in program.inputs()}
    return program.dtype not in FLOAT_TYPES or "nonfinite" in kinds


def _by_place(call: Call) -> dict[str, str]:
    args = {str(place): arg for place, arg in enumerate(call.args)} | call.kwargs
    return {place: arg.name for place, arg in args.items() if isinstance(arg, Ref)}


def _transplanted(program: Program, relative: Program, spare: int) -> Program:
    old, new = program.calls()[0], relative.calls()[0]
    old_places, known = _by_place(old), {step.name: step for step in program.inputs()}
    twins = known | {
        name: known[old_places[place]]
        for place, name in _by_place(new).items()
        if place in old_places
    }
    sizes: dict[str, int] = {}
    steps = []
    # In another op, any operand may play the guilty one's part.
    oddest = max(program.inputs(), key=lambda step: step.layout != PLAIN, default=None)
    for place, step in enumerate(relative.inputs()):
        twin = twins.get(step.name)
        for dim, given in zip(step.shape[::-1], twin.shape[::-1] if twin else ()):
            if isinstance(dim, Size):
                sizes.setdefault(dim.text, value_of(given, program.sizes))
        steps.append(
            _like(step, twin if new.op == old.op else oddest, program, place, new.op == old.op)
        )
    if all(
        isinstance(old_dim, Size) and old_dim.text in relative.sizes for old_dim in _dims(program)
    ):
        sizes = program.sizes  # The names mean the same in both, whichever axes they are on.
    for name in relative.sizes:
        low, high = relative.limits_of(name)
        sizes = sizes | {
            name: min(max(sizes.get(name, program.sizes.get(name, spare)), low, 1), high)
        }
    call = replace(new, name=old.name, autocast=old.autocast, attention=old.attention)
    if old.backward:
        wanted = {ref.name for ref in old.backward.operands}
        operands = tuple(
            r for r in call.operands() if r.name in twins and twins[r.name].name in wanted
        )
        call = replace(
            call, backward=replace(old.backward, operands=operands) if operands else None
        )
    sizes = {name: sizes[name] for name in relative.sizes}
    return Program((*steps, call), sizes, relative.limits, program.dtype, dtypes=relative.dtypes)


def _dims(program: Program) -> list[int | Size]:
    return [dim for step in program.inputs() for dim in step.shape]


def _like(step: Input, twin: Input | None, program: Program, seed: int, same_op: bool) -> Input:
    values = step.values if step.fixed_values else plain_values(step.dtype or program.dtype)
    if twin and not step.fixed_values and not twin.fixed_values and twin.dtype == step.dtype:
        values = twin.values
    layout = twin.layout if twin and step.allows(twin.layout) else PLAIN
    return replace(
        step,
        values=replace(values, seed=twin.values.seed if twin and same_op else seed),
        layout=layout,
    )
