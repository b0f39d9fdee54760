"""The ways of making one call: in place, into `out=`, with numbers, and in mixed dtypes.

Each works for any op whose facts allow it, and returns None for the others.
"""

import random
from collections.abc import Iterator

from msgspec.structs import replace

from fuzzer.ops import forms
from fuzzer.ops.table import OPS
from fuzzer.program import edits
from fuzzer.program.sizes import shape_of
from fuzzer.program.steps import STORAGE_TYPES, Call, DType, Input, Program, Ref, TypeName, Values

# Exact in every float type, because a kernel may round a number to its own.
_NUMBERS = (2, 3, 1, 0, 0.5, -1.5, 2.0, 7, 0.25, -0.75, 1.5, 3.0, 0.125)
_MIXED: tuple[TypeName, ...] = (
    "float32",
    "float32",
    "float16",
    "bfloat16",
    "int64",
    "int32",
    "int8",
    "uint8",
    "bool",
)


def varied(program: Program, rng: random.Random) -> Program:
    """Its last call, with other operands, another target, or both."""
    if (call := _variable_call(program)) is None:
        return program
    if OPS[call.op].pointwise and program.dtype not in STORAGE_TYPES and rng.random() < 0.5:
        program = (
            rng.choice((_with_number, _with_scalar_tensor, _mixed))(program, call, rng) or program
        )
        if rng.random() < 0.7:
            return program
    call = program.calls()[-1]
    first, second = rng.sample((_in_place, _into_out), 2)
    return first(program, call) or second(program, call) or program


def every(program: Program, rng: random.Random) -> Iterator[Program]:
    """The program itself, and then its last call in each other way."""
    yield program
    if call := _variable_call(program):
        found = [_in_place(program, call), _into_out(program, call)]
        if OPS[call.op].pointwise and program.dtype not in STORAGE_TYPES:
            found += [
                way(program, call, rng) for way in (_with_number, _with_scalar_tensor, _mixed)
            ]
        yield from filter(None, found)


def _variable_call(program: Program) -> Call | None:
    call = program.steps[-1]
    if not isinstance(call, Call) or call.shape is None or call.tiles or call.region:
        return None
    return None if forms.written(call) else call


def _own_inputs(program: Program, call: Call) -> dict[int, Input]:
    """By position: the operands in the program's dtype that nothing else uses."""
    uses = [atom for other in program.calls() for atom in other.atoms()]
    steps = {
        place: program.step(arg.name) for place, arg in enumerate(call.args) if isinstance(arg, Ref)
    }
    return {
        place: step
        for place, step in steps.items()
        if isinstance(step, Input) and step.dtype is None and uses.count(Ref(step.name)) == 1
    }


def _spare_inputs(program: Program, call: Call) -> dict[int, Input]:
    """Those without which another operand still gives the result its shape."""
    full = [
        ref
        for ref in call.operands()
        if getattr(program.step(ref.name), "shape", None) == call.shape
    ]
    own = _own_inputs(program, call).items()
    return {place: step for place, step in own if any(ref.name != step.name for ref in full)}


def _with_number(program: Program, call: Call, rng: random.Random) -> Program | None:
    spare = _spare_inputs(program, call)
    if not (places := [place for place in spare if place in OPS[call.op].numbers]):
        return None
    step = spare[place := rng.choice(places)]
    low, high = (step.values.low, step.values.high) if step.fixed_values else (-9, 9)
    numbers = [n for n in _NUMBERS if isinstance(high, int | float) and low <= n < high]
    numbers = [n for n in numbers if isinstance(n, int) or step.values.kind != "integers"]
    if not numbers:
        return None
    args = (*call.args[:place], rng.choice(numbers), *call.args[place + 1 :])
    return edits.without(edits.with_step(program, replace(call, args=args)), [step.name])


def _with_scalar_tensor(program: Program, call: Call, rng: random.Random) -> Program | None:
    if not (spare := _spare_inputs(program, call)):
        return None
    step = rng.choice(list(spare.values()))
    on_host = OPS[call.op].basic and rng.random() < 0.3
    step = replace(
        step, shape=(), on_host=on_host, differentiable=step.differentiable and not on_host
    )
    if not step.fixed_values and rng.random() < 0.4:  # It does not promote as other tensors do.
        step = replace(
            step, dtype=rng.choice(_MIXED), values=Values("integers", 0, 4), fixed_values=True
        )
    varied = edits.with_step(program, step)
    return edits.with_steps(varied, varied.steps)


def _mixed(program: Program, call: Call, rng: random.Random) -> Program | None:
    own, dtype = _own_inputs(program, call), rng.choice(_MIXED)
    # An integer is rounded to the other operand's type, which must hold it.
    is_large = any(step.fixed_values and step.values.low < -128 for step in own.values())
    if len(call.operands()) < 2 or not own or is_large or dtype not in OPS[call.op].dtypes:
        return None
    return edits.with_step(program, replace(rng.choice(list(own.values())), dtype=dtype))


def _in_place(program: Program, call: Call) -> Program | None:
    target = _own_inputs(program, call).get(0)
    if not OPS[call.op].in_place or target is None or target.shape != call.shape or target.on_host:
        return None
    return edits.with_step(
        edits.with_step(program, replace(target, written=True)), replace(call, in_place=True)
    )


def _into_out(program: Program, call: Call) -> Program | None:
    is_typed = any(isinstance(atom, DType) and atom.name for atom in call.atoms())
    is_typed |= "out_int32" in call.kwargs
    is_empty = not all(
        shape_of(call.shape or (), program.sizes)
    )  # Torch takes that for "resize me".
    if not OPS[call.op].outs or is_typed or is_empty or not call.operands():
        return None
    outs = [
        Input(
            f"out{place or ''}",
            call.shape or (),
            dtype,
            Values("integers", 1, 2),
            fixed_values=True,
            written=True,
            differentiable=False,
        )
        for place, dtype in enumerate(OPS[call.op].outs)
    ]
    refs = tuple(Ref(one.name) for one in outs)
    call = replace(call, kwargs=call.kwargs | {"out": refs if OPS[call.op].several else refs[0]})
    return replace(program, steps=(*program.steps[:-1], *outs, call))
