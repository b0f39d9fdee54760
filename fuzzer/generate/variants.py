"""Dresses a sized program: dtype, layouts, values, backward passes, modes and history.

A Hypothesis draw costs far more than these, so each drawn template runs in several variants.
"""

import random
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from fuzzer.generate import ways
from fuzzer.generate.builder import Template
from fuzzer.ops import forms
from fuzzer.ops.table import OPS
from fuzzer.program import edits, probes
from fuzzer.program.layouts import PLAIN, SIMPLE_LAYOUTS, Layout, Order
from fuzzer.program.sizes import Size, product, smaller
from fuzzer.program.steps import (
    FLOAT_TYPES,
    INEXACT_TYPES,
    STORAGE_TYPES,
    Action,
    Backward,
    Call,
    Input,
    Program,
    Ref,
    Step,
    TypeName,
    Values,
    plain_values,
)

_PROBES = 0.25  # The share of sums that get values on which they must be exact.
_OTHER_WAYS = 0.35
_DTYPE_WEIGHTS = {
    "float32": 12, "float16": 10, "bfloat16": 10, "float64": 1, "int64": 2, "int32": 1, "uint8": 1, "bool": 1,
    "complex64": 1.5, "int8": 0.6, "int16": 0.4,
}  # fmt: skip
_MODEL_DTYPE_WEIGHTS = {"float32": 10, "float16": 20, "bfloat16": 14}
_RARE_DTYPE_WEIGHT = 0.2
_UNUSUAL_VALUES = (
    Values(low=-20.0, high=20.0),
    Values(low=-100.0, high=100.0),
    Values(low=-400.0, high=400.0),
    Values(low=-20000.0, high=20000.0),
    Values(low=-0.01, high=0.01),
    Values(low=-1e-5, high=1e-5),
    Values(low=0.0, high=1.0),
    Values(low=-120.0, high=-20.0),
    Values(low=29.0, high=31.0),
    Values(low=999.0, high=1001.0),
    Values(low=99.99, high=100.01),  # A one-pass variance may come out below zero.
    Values(low=1e-8, high=1e-7),  # An optimizer's denominators.
    Values("masked"),
    Values("constant_rows"),
    Values("integers", -3, 4),  # Ties and exact zeros.
)


def pick_dtype(
    dtypes: Sequence[TypeName], rng: random.Random, model_sized: bool = False
) -> TypeName:
    weights = _MODEL_DTYPE_WEIGHTS if model_sized else _DTYPE_WEIGHTS
    return rng.choices(dtypes, [weights.get(dtype, _RARE_DTYPE_WEIGHT) for dtype in dtypes])[0]


def plain(program: Program, dtype: TypeName) -> Program:
    steps = [
        replace(step, values=replace(_usual(step, dtype), seed=place))
        if isinstance(step, Input)
        else step
        for place, step in enumerate(program.steps)
    ]
    return replace(program, steps=tuple(steps), dtype=dtype)


def stressed(program: Program, dtype: TypeName) -> Iterator[Program]:
    """With each kind of unusual values in its first free input."""
    usual = plain(program, dtype)
    free = (
        one
        for one in usual.inputs()
        if not one.fixed_values and (one.dtype or dtype) in FLOAT_TYPES
    )
    if first := next(free, None):
        takes_masks = all(OPS[call.op].takes_masks for call in program.calls())
        for values in (one for one in _UNUSUAL_VALUES if takes_masks or one.kind != "masked"):
            yield edits.with_step(usual, replace(first, values=values))


def with_gaps(program: Program, rng: random.Random) -> Program:
    """No operand is contiguous, unless it has to be."""
    for step in (one for one in program.inputs() if not one.fixed_layout):
        order: Order = rng.choice(("plain", "transposed"))
        layout = Layout(order, offset=rng.choice((0, 1)), stepped=-1)
        layout = rng.choice((layout, replace(layout, stepped=None, padded=-1), layout))
        program = edits.with_step(program, replace(step, layout=layout))
    return program


def in_each_layout(program: Program) -> Iterator[Program]:
    """All operands that can have it, at once."""
    for layout in SIMPLE_LAYOUTS:
        steps = (
            replace(step, layout=layout)
            if isinstance(step, Input) and step.allows(layout)
            else step
            for step in program.steps
        )
        yield replace(program, steps=tuple(steps))


def with_gradients(program: Program, template: Template) -> Program:
    """Of every operand that can have one."""
    for call in program.calls():
        operands = _differentiable(program, call, program.dtype)
        if operands and call.name in template.differentiable and program.dtype in FLOAT_TYPES:
            program = edits.with_step(program, replace(call, backward=Backward(tuple(operands))))
    return program


def _differentiable(program: Program, call: Call, dtype: TypeName) -> list[Ref]:
    def can_be(step: Step) -> bool:
        if not isinstance(step, Input):
            return True
        return step.differentiable and (step.dtype or dtype) in INEXACT_TYPES

    return [ref for ref in call.operands() if can_be(program.step(ref.name))]


def _usual(step: Input, dtype: TypeName) -> Values:
    return step.values if step.fixed_values else plain_values(step.dtype or dtype)


class Variant:
    def __init__(
        self, template: Template, program: Program, dtype: TypeName, roomy: bool, rng: random.Random
    ) -> None:
        """`roomy`: there is memory to spare for gaps and gradients."""
        self._load = load = template.meter.load(program.sizes)
        if roomy and load.cost < 2**22 and rng.random() < _OTHER_WAYS:
            program = ways.varied(replace(program, dtype=dtype), rng)
        self._template, self._program, self._dtype, self._rng = template, program, dtype, rng
        self._odd_layouts = rng.choice((0, 0.5, 0.5, 0.8)) if roomy else 0
        if load.tiled or (load.cost > 2**22 and rng.random() < 0.5):
            self._odd_layouts = 0
        self._odd_values = rng.choice((0, 0, 0.6, 0.6))
        calls = program.calls()
        self._ops = ops = [OPS[call.op] for call in calls]
        self._in_region = any(call.region for call in calls)
        is_spatial = any(len(step.shape) in (4, 5) for step in program.inputs()[:1])
        is_imaging = any(op.reach in ("whole", "scatter") and not op.exact for op in ops) or any(
            "pool" in call.op for call in calls
        )
        self._channels_last = is_spatial and is_imaging and rng.random() < 0.25
        if any(op.unfused for op in ops) and rng.random() < 0.75:  # Fused kernels want dense rows.
            self._odd_layouts = 0
        writes = any(map(forms.written, calls)) or self._in_region
        ordered = len(calls) > 1 or any(step.non_blocking for step in program.inputs())
        self._deferred = ordered and not writes and rng.random() < 0.25
        differentiates = roomy and dtype in INEXACT_TYPES and not self._deferred
        self._backward = rng.choice((0, 0.8, 0.8 * (load.cost < 2**21))) if differentiates else 0
        if load.cost > 2**24 and rng.random() < 0.6:  # These would cost several plain cases.
            self._backward = self._odd_values = 0
        self._autocast = (
            len(calls) == 1 and dtype == "float32" and not writes and rng.random() < 0.12
        )

    def program(self) -> Program:
        steps = tuple(new for step in self._program.steps for new in self._vary(step))
        program = replace(self._program, steps=steps, dtype=self._dtype, deferred=self._deferred)
        first = next(iter(program.calls()), None)
        if (
            first
            and OPS[first.op].sums
            and not first.tiles
            and program.dtype in FLOAT_TYPES
            and self._rng.random() < _PROBES
        ):
            return probes.with_values(program, probes.sparse_values(program, first))
        return program

    def _vary(self, step: Step) -> Iterator[Step]:
        if isinstance(step, Input):
            yield replace(step, values=self._values(step), layout=self._layout_of(step))
        elif isinstance(step, Call):
            yield from () if self._in_region else self._history(step)
            yield self._call(step)
        else:
            yield step

    def _values(self, step: Input) -> Values:
        rng, dtype = self._rng, step.dtype or self._dtype
        values = _usual(step, self._dtype)
        if not step.fixed_values and rng.random() < self._odd_values:
            if dtype in FLOAT_TYPES:
                nonfinite = self._template.nonfinite and rng.random() < 0.25
                values = Values("nonfinite") if nonfinite else rng.choice(_UNUSUAL_VALUES)
                if values.kind == "masked" and not all(
                    op.exact or op.takes_masks for op in self._ops
                ):
                    values = Values()
            elif "int" in dtype and all(
                one.dtype is None or one.fixed_values for one in self._program.inputs()
            ):
                is_exact = all(op.exact for op in self._ops) or dtype in STORAGE_TYPES
                high = 2**63 - 1 if is_exact else 2 ** rng.choice((7, 8, 15, 20, 24))
                values = Values("wide", -high, high)
        elif values.kind == "integers" and isinstance(values.high, Size) and rng.random() < 0.15:
            values = replace(values, high=smaller(values.high, values.low + 2))  # type: ignore[arg-type]  # Many repeats.
        return replace(values, seed=rng.randrange(1000))

    def _layout_of(self, step: Input) -> Layout:
        if step.fixed_layout:
            return step.layout
        if self._channels_last and len(step.shape) > 3:
            return Layout("channels_last")
        return self._layout(not step.may_repeat)

    def _layout(self, written: bool) -> Layout:
        rng = self._rng
        if rng.random() >= self._odd_layouts:
            return PLAIN
        layout = PLAIN
        for _ in range(rng.choice((1, 1, 1, 2))):
            axis = rng.choice((-1, -1, -2, 0, 1))
            changes: list[dict[str, object]] = [
                {"order": "transposed"},
                {"order": "permuted"},
                {"order": "channels_last"},
                {"order": "channels_last"},
                {"stepped": axis},
                {"padded": axis},
                {"offset": rng.choice((1, 3, 16, 1024))},
                {"offset": 1} if written else {"expanded": axis},
            ]
            layout = replace(layout, **rng.choice(changes))
        return layout

    def _call(self, call: Call) -> Call:
        rng, op = self._rng, OPS[call.op]
        if self._autocast and (op.product or op.widens) and not call.tiles:
            call = replace(call, autocast=rng.choice(("float16", "bfloat16")))
        is_new = not forms.targets(call)
        if is_new and call.name in self._template.differentiable and rng.random() < self._backward:
            if operands := _differentiable(self._program, call, self._dtype):
                count = rng.choice((len(operands), rng.randint(1, len(operands))))
                chosen = tuple(sorted(rng.sample(operands, count), key=operands.index))
                values = Values(seed=rng.randrange(1000))
                layout = PLAIN if call.shape is None else self._layout(written=False)
                call = replace(call, backward=Backward(chosen, values, layout))
        return call

    def _history(self, call: Call) -> Iterator[Step]:
        """What the allocator went through just before the call."""
        dice, shape = self._rng.random(), call.shape or ()
        if dice < 0.03:
            yield Action(f"release_{call.name}", "empty_cache")
        elif dice < 0.06 and self._load.elements < 2**22:
            neighbour = Input(f"near_{call.name}", shape, values=plain_values(self._dtype))
            yield neighbour
            if self._rng.random() < 0.5:
                yield Action(f"drop_{call.name}", "free", Ref(neighbour.name))
        elif dice < 0.3:
            halves = 2 if self._dtype in ("float16", "bfloat16") else 1
            yield Action(f"dirty_{call.name}", "dirty", elements=product(shape) // halves)
