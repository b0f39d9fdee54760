"""Programs that may show a failure that was seen in a script. They hold recipes, and none of its tensors."""

import contextlib
from collections.abc import Iterator

from msgspec.structs import replace

from fuzzer.app.events import Failed, Seen
from fuzzer.generate.recorded import program_of
from fuzzer.ops.validate import validate
from fuzzer.program import edits
from fuzzer.program.steps import Program, Values

_CAPS = (12, 96, 768, 4096, 2**40)  # On every size.


def programs_like(seen: Seen, failed: Failed) -> Iterator[Program]:
    """The smallest first, and the last at its real sizes."""
    call = failed.smaller or seen.call
    if call.uncovered:
        return
    try:
        real = program_of(call, None if failed.smaller else seen.result, backward=False)
    except (ValueError, KeyError, IndexError):
        return
    sizes = dict.fromkeys(tuple(min(size, cap) for size in real.sizes.values()) for cap in _CAPS)
    for capped in sizes:
        sized = edits.with_sizes(real, dict(zip(real.sizes, capped)))
        for program in sized, *_at_the_worst_values(sized, failed):
            with contextlib.suppress(ValueError):
                validate(program)
                yield program


def _at_the_worst_values(program: Program, failed: Failed) -> Iterator[Program]:
    """One operand near the value that it had where the result was worst, and then all of them at it."""
    inputs, every = program.inputs(), program
    for place, value in failed.values:
        if abs(value) < 1e38:
            near = Values(low=min(value / 2, value * 2), high=max(value / 2, value * 2), seed=place)
            yield edits.with_step(program, replace(inputs[place], values=near))
            every = edits.with_step(
                every, replace(inputs[place], values=Values(low=value, high=value))
            )
    yield from [every] * bool(failed.values)
