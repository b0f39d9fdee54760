"""Programs around a shrunk case: with one thing changed, or with many changed at random."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from fuzzer.generate.spending import within
from fuzzer.program import edits
from fuzzer.program.layouts import PLAIN, SIMPLE_LAYOUTS, Layout
from fuzzer.program.sizes import Size, value_of
from fuzzer.program.steps import (
    COMPLEX_TYPES,
    FLOAT_TYPES,
    INTEGER_TYPES,
    Call,
    Input,
    Program,
    Ref,
    Step,
    TypeName,
    Values,
    plain_values,
)
from fuzzer.rules.relevance import unusual_inputs
from fuzzer.triage.changes import higher_rank, lower_rank, other_arguments
from fuzzer.triage.transplant import transplants

_FAR_COST = 2**21
_LARGEST = 60000.0  # Every float type holds it.


def other_dtypes(program: Program) -> Iterator[Program]:
    kind: Sequence[TypeName] = next(
        (k for k in (FLOAT_TYPES, INTEGER_TYPES, COMPLEX_TYPES) if program.dtype in k), ()
    )
    for dtype in kind:
        if dtype != program.dtype and program.takes(dtype):
            yield replace(program, dtype=dtype)
    for step in program.inputs():
        if step.values.kind == "keep_mask":
            yield edits.with_step(program, replace(step, dtype=None if step.dtype else "bool"))


def layouts_of(step: Input) -> list[Layout]:
    """Expanding makes rows equal, which hides wrong numbers, so it is tried only where layout matters."""
    tried = (one for one in SIMPLE_LAYOUTS if step.layout != PLAIN or one.expanded is None)
    return list(filter(step.allows, tried)) or [step.layout]


def other_layouts(program: Program) -> Iterator[Program]:
    for step in program.inputs()[-4:]:
        for layout in layouts_of(step):
            yield edits.with_step(program, replace(step, layout=layout))
    for call in program.calls():
        if call.backward and call.shape is not None:
            for layout in SIMPLE_LAYOUTS[:-2]:
                backward = replace(call.backward, layout=layout)
                yield edits.with_step(program, replace(call, backward=backward))


def other_calls(program: Program, name: str) -> Iterator[Program]:
    call = program.step(name)
    if isinstance(call, Call) and not program.deferred:
        first = next((program.step(ref.name) for ref in call.operands()), None)
        rank = len(first.shape or ()) if isinstance(first, Input | Call) else 0
        for other in other_arguments(call, rank):
            yield edits.with_step(program, other)
        yield from _other_gradients(program, call)
        yield from lower_rank(program)
        yield from higher_rank(program)


def _other_gradients(program: Program, call: Call) -> Iterator[Program]:
    floats = (step for step in program.inputs() if (step.dtype or program.dtype) in FLOAT_TYPES)
    leaves = [
        ref for step in floats if step.differentiable and (ref := Ref(step.name)) in call.operands()
    ]
    for operands in [*((leaf,) for leaf in leaves), tuple(leaves)] if leaves else ():
        if call.backward:
            yield edits.with_step(
                program, replace(call, backward=replace(call.backward, operands=operands))
            )


def scaled(program: Program, step: Input, factor: float, shift: float = 0) -> Program:
    """`shift` moves the range by that many of its widths."""
    values = step.values
    assert not isinstance(values.high, Size)
    ends = sorted(
        (end + shift * (values.high - values.low)) * factor for end in (values.low, values.high)
    )
    low, high = (float(f"{min(max(end, -_LARGEST), _LARGEST):.4g}") for end in ends)
    kind = "uniform" if values.kind in ("integers", "sparse") else values.kind
    return edits.with_step(program, replace(step, values=Values(kind, low, high, values.seed)))


def other_values(program: Program) -> Iterator[Program]:
    for step in unusual_inputs(program):
        usual = plain_values(step.dtype or program.dtype)
        yield edits.with_step(program, replace(step, values=usual))
        if usual.kind == "uniform" and not isinstance(step.values.high, Size):
            top = max(abs(step.values.low), abs(step.values.high))
            for low, high in (0, 1), (-1, 0), (0.99, 1), (-1, -0.99), (-1, 1):
                values = Values("uniform", low * top, high * top, step.values.seed)
                yield edits.with_step(program, replace(step, values=values))
    for step in program.inputs():
        if step.values.kind == "integers" and isinstance(step.values.high, Size):
            half = max(value_of(step.values.high, program.sizes) // 2, 1)
            yield edits.with_step(program, replace(step, values=replace(step.values, high=half)))


def _free_sizes(program: Program) -> list[str]:
    counts = [count for count, _ in program.segments()]
    return [name for name in program.sizes if Size(name) not in counts and not program.load().tiled]


class Neighbourhood:
    """Draws fresh cases: on both sides of the edge, and far from it."""

    def __init__(self, program: Program, relatives: Sequence[Program], rng: random.Random) -> None:
        self._program, self._rng = program, rng
        cost = program.cost()
        self.most_cost = max(2**19, min(5 * cost, cost * 3 // 2 + 2**24))
        self._kin = moved = list(transplants(program, relatives))
        self._relatives = [one for one in moved if one.cost() <= self.most_cost]

    def relatives_at_edge(self) -> list[Program]:
        count = min(len(self._relatives), 2**23 // self.most_cost + 4)
        return self._rng.sample(self._relatives, count)

    def shared_out(self, most: int) -> Iterator[Program]:
        """With a third of its largest size, and three times another. Is it their product that matters?"""
        op = self._program.calls()[0].op if self._relatives else None
        own = (one for one in self._relatives if one.calls()[0].op == op)
        richest = sorted(own, key=lambda one: (-len(one.sizes), one.cost()))[:2]
        moves = (
            (program, giver, taker)
            for program in (self._program, *richest)
            for giver in sorted(_free_sizes(program), key=program.sizes.__getitem__)[-1:]
            for taker in _free_sizes(program)
            if taker != giver and program.sizes[giver] > 3
        )
        for program, giver, taker in itertools.islice(moves, most):
            sizes = {giver: -(-program.sizes[giver] // 3), taker: max(program.sizes[taker], 1) * 3}
            limited = {name: within(size, program.limits_of(name)) for name, size in sizes.items()}
            if (moved := edits.with_sizes(program, limited)).cost() <= self.most_cost:
                yield moved

    def forget(self, call: Step) -> None:
        """This call doesn't reach the guilty kernel."""
        self._relatives = [one for one in self._relatives if one.steps[-1] != call]
        self._kin = [one for one in self._kin if one.steps[-1] != call]

    def draw(self) -> Program:
        rng, program = self._rng, self._program
        if self._relatives and rng.random() < 0.35:
            program = rng.choice(self._relatives)
        return self._dressed(self._resized(program), 0.25)

    def draw_afar(self) -> Program:
        """Any call of the kernel, with every size drawn anew."""
        rng = self._rng
        program = rng.choice(self._kin) if self._kin and rng.random() < 0.7 else self._program
        least = {name: max(program.limits_of(name)[0], 1) for name in _free_sizes(program)}
        meter, sizes = program.meter(), program.sizes | least
        budget = 2 ** rng.uniform(10, math.log2(max(self.most_cost, _FAR_COST)))
        for place, name in enumerate(rng.sample(list(least), len(least))):
            most = least[name]
            while (
                most < program.limits_of(name)[1]
                and most < 2**26
                and meter.load(sizes | {name: 2 * most}).cost <= budget
            ):
                most *= 2
            is_last = place == len(least) - 1 and rng.random() < 0.5
            sizes[name] = self._any_size(
                program, name, max(most // 4, 1) if is_last else 1, 2 * most
            )
        return self._dressed(replace(program, sizes=sizes), 0.7)

    def leap_from(self, program: Program) -> Program:
        """With one size, or else the dtype, a layout or an argument, changed at will."""
        rng, names = self._rng, _free_sizes(program)
        large = [name for name in names if program.sizes[name] > 3]
        if large and len(names) > 1 and rng.random() < 0.3:  # The same product, shared out anew.
            giver = rng.choice(large)
            taker = rng.choice([name for name in names if name != giver])
            factor = round(program.sizes[giver] ** rng.uniform(0.2, 1))
            traded = {
                giver: -(-program.sizes[giver] // factor),
                taker: program.sizes[taker] * factor,
            }
            moved = edits.with_sizes(
                program, {n: within(size, program.limits_of(n)) for n, size in traded.items()}
            )
            if moved.cost() <= max(self.most_cost, _FAR_COST):
                return moved
        if names and rng.random() < 0.7:
            name = rng.choice(names)
            for _ in range(4):
                size = program.sizes[name]
                moved = edits.with_sizes(
                    program,
                    {name: self._any_size(program, name, max(size // 64, 1), max(16 * size, 512))},
                )
                if moved.cost() <= max(self.most_cost, _FAR_COST):
                    return moved
        changes = [
            other_dtypes(program),
            other_layouts(program),
            other_calls(program, program.steps[-1].name),
            transplants(program, rng.sample(self._kin, min(len(self._kin), 1))),
        ]
        others = [
            one for one in rng.choice(changes) if one.cost() <= max(self.most_cost, _FAR_COST)
        ]
        return rng.choice(others or [program])

    def _any_size(self, program: Program, name: str, low: int, high: int) -> int:
        """Of any magnitude, and often at the edge of a tile."""
        size, tile = (
            round(low * (high / low) ** self._rng.random()),
            self._rng.choice((1, 1, 2, 4, 8, 32, 64)),
        )
        size = size // tile * tile + self._rng.choice((0, 0, 1, -1)) if size > tile else size
        return within(max(size, 1), program.limits_of(name))

    def _dressed(self, program: Program, other_dtype: float) -> Program:
        rng = self._rng
        program = edits.reseeded(program, rng.randrange(1000))
        for step in program.inputs():
            if rng.random() < 0.2:
                program = edits.with_step(
                    program, replace(step, layout=rng.choice(layouts_of(step)))
                )
        for call in program.calls():
            if call.backward and rng.random() < 0.4:
                program = rng.choice([program, *_other_gradients(program, call)])
        for step in unusual_inputs(program):
            if (step.dtype or program.dtype) in FLOAT_TYPES:
                factor = rng.choice((1, 1, 1, -1)) * 2 ** rng.uniform(-1.5, 1.5)
                program = scaled(program, step, factor, rng.choice((0, 0, 0.5, -0.5)))
        if rng.random() < other_dtype:
            usual = (
                one for one in other_dtypes(program) if one.dtype != "float64" or rng.random() < 0.2
            )
            program = rng.choice([program, *usual])
        return program

    def _resized(self, program: Program) -> Program:
        rng, base = self._rng, program.sizes
        edges = [name for name, size in base.items() if size > 8]
        moved = rng.choice(edges) if edges else None
        for name in rng.sample(list(base), len(base)):
            size = base[name]
            if name == moved:
                near = size + rng.randint(-4, 8)
                tiles = size + rng.randint(-3, 8) * rng.choice((4, 16, 32, 64, 128))
                far = int(size * 2 ** rng.uniform(-1, 2))
                size = rng.choice((size, near, near, tiles, tiles, far, far // 32 * 32))
            elif name not in edges:
                size = rng.choice((size, size + rng.randint(0, 6), int(2 ** rng.uniform(0, 8))))
            program = self._with_size(program, name, size)
        others = [name for name in base if name not in edges and program.sizes[name] > base[name]]
        if moved and others and rng.random() < 0.3:  # Keep a product at the edge instead.
            other = rng.choice(others)
            size = base[moved] * base[other] // program.sizes[other] + rng.randint(-1, 2)
            program = self._with_size(program, moved, size)
        return program

    def _with_size(self, program: Program, name: str, size: int) -> Program:
        low, high = program.limits_of(name)
        resized = edits.with_sizes(program, {name: min(max(size, low, 1), high)})
        return resized if resized.cost() <= self.most_cost else program
