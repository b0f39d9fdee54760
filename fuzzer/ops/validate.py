"""Checks that a program from elsewhere is well formed, and runs nothing but tensor operations."""

import keyword
import re

from fuzzer.ops.table import OPS, may_run
from fuzzer.program.edits import leaves, needs
from fuzzer.program.sizes import Dim, Size, shape_of, value_of
from fuzzer.program.steps import Call, Input, Loop, Program, Step

MAX_STEPS = 20_000
MAX_REPEATS = 1_000_000
MAX_ELEMENTS = 2**40
_PLAIN_TEXT = re.compile(r"[\w.,> -]{0,80}", re.ASCII)


def validate(program: Program) -> None:
    """Raises ValueError, naming the first thing that is wrong."""
    if len(program.steps) > MAX_STEPS:
        raise ValueError(f"it has more than {MAX_STEPS} steps")
    for leaf in leaves(program.steps):
        if isinstance(leaf, Size):
            try:
                value_of(leaf, program.sizes)
            except (SyntaxError, KeyError, ZeroDivisionError, RecursionError):
                raise ValueError(f"the size {leaf.text[:60]!r} has no value") from None
    defined: set[str] = set()
    for step in program.steps:
        if missing := needs(step) - defined:
            raise ValueError(f"step {step.name} uses {min(missing)}, which no earlier step makes")
        if step.name in defined or step.name in program.sizes:
            raise ValueError(f"the name {step.name} is used twice")
        defined.add(step.name)
        if min(shape_of(_amounts(step), program.sizes), default=0) < 0:
            raise ValueError(f"step {step.name} has a negative size")
        if isinstance(step, Call):
            _validate_call(step)
        elif isinstance(step, Loop) and value_of(step.count, program.sizes) > MAX_REPEATS:
            raise ValueError(f"it repeats more than {MAX_REPEATS} times")
    if reserved := next(filter(keyword.iskeyword, [*defined, *program.sizes]), None):
        raise ValueError(f"the name {reserved} is reserved")
    load = program.load()
    if load.elements + load.tiled > MAX_ELEMENTS:
        raise ValueError("its tensors have more than 2^40 elements")


def _amounts(step: Step) -> tuple[Dim, ...]:
    """All that a program's cost is summed from. A negative one would hide the others."""
    if isinstance(step, Call):
        return (*(step.shape or ()), step.work, step.scratch, step.tiles)
    if isinstance(step, Input):
        return step.shape
    return (step.count,) if isinstance(step, Loop) else (step.elements,)


def _validate_call(call: Call) -> None:
    if not may_run(call.op):
        raise ValueError(f"it names the unknown op {call.op[:60]!r}")
    if call.in_place and not (OPS[call.op].in_place and call.args):
        raise ValueError(f"{call.op} has no in-place form")
    if reserved := next(filter(keyword.iskeyword, call.kwargs), None):
        raise ValueError(f"step {call.name} has the reserved keyword {reserved}")
    if call.backward and not set(call.backward.operands) <= set(call.operands()):
        raise ValueError(f"step {call.name} wants the gradient of something it doesn't use")
    for atom in call.atoms():
        if isinstance(atom, str) and not _PLAIN_TEXT.fullmatch(atom):
            raise ValueError(f"step {call.name} has the odd argument {atom[:60]!r}")
