"""Values that leave rounding nothing to hide behind."""

import math

from msgspec.structs import replace

from fuzzer.program import edits
from fuzzer.program.sizes import shape_of, value_of
from fuzzer.program.steps import FLOAT_TYPES, Call, Input, Program, Ref, Values

_MOST_TERMS = 500  # That are not zero, in one sum. Its partial sums then stay exact in bfloat16.


def sparse_values(program: Program, call: Call) -> Values:
    """Whole numbers, with so few that are not zero that the call's sums are exact in any order."""
    shapes = [step.shape for step in program.inputs() if Ref(step.name) in call.operands()]
    counts = [
        max(math.prod(shape_of(shape, program.sizes)), 1) for shape in (call.shape or (), *shapes)
    ]
    work = value_of(call.work, program.sizes)
    terms = max(work, *counts) / (counts[0] if call.backward is None else min(counts))
    density = min((_MOST_TERMS / terms) ** (0.5 if work else 1), 0.5)
    end = float(f"{1 / (1 - density):.6g}")
    return Values("sparse", -end, end)


def probe(program: Program, name: str, exact: bool) -> Program | None:
    """One call alone, at the same sizes, on sparse whole numbers or else on the usual values."""
    call = program.step(name)
    assert isinstance(call, Call)
    inputs: list[Input] = []
    for ref in call.operands():
        step = program.step(ref.name)
        if isinstance(step, Call) and (step.shape is None or ref.index):
            return None
        assert isinstance(step, Call | Input)
        inputs.append(step if isinstance(step, Input) else Input(step.name, step.shape or ()))
    alone = edits.with_steps(replace(program, deferred=False), (*inputs, call))
    return with_values(alone, sparse_values(alone, call) if exact else Values())


def thinned(program: Program, name: str) -> Program:
    """A probe whose sizes have changed needs another share of zeros."""
    call = program.step(name)
    if isinstance(call, Call) and any(step.values.kind == "sparse" for step in program.inputs()):
        end = sparse_values(program, call).high
        assert isinstance(end, float)
        for step in (one for one in program.inputs() if one.values.kind == "sparse"):
            program = edits.with_step(
                program, replace(step, values=replace(step.values, low=-end, high=end))
            )
    return program


def with_values(program: Program, values: Values) -> Program:
    """In every gradient, and every floating-point input that has no domain."""
    steps = []
    for seed, step in enumerate(program.steps):
        if (
            isinstance(step, Input)
            and not step.fixed_values
            and (step.dtype or program.dtype) in FLOAT_TYPES
        ):
            step = replace(step, values=replace(values, seed=step.values.seed + seed))
        elif isinstance(step, Call) and step.backward:
            step = replace(step, backward=replace(step.backward, values=replace(values, seed=seed)))
        steps.append(step)
    return replace(program, steps=tuple(steps))
