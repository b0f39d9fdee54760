"""Reduces a failing program. Each pass only proposes, and one place accepts."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from msgspec.structs import replace

from fuzzer.program import edits
from fuzzer.program.codec import pack
from fuzzer.program.layouts import PLAIN, SIMPLE_LAYOUTS
from fuzzer.program.sizes import Size
from fuzzer.program.steps import (
    FLOAT_TYPES,
    Call,
    Input,
    Program,
    Ref,
    Step,
    Values,
    plain_values,
)
from fuzzer.triage.changes import fewer_arguments, lower_rank
from fuzzer.triage.transplant import transplants
from fuzzer.triage.trial import Spent

_RESULT_VALUES = (Values(), Values(low=0.0, high=1.0), Values(low=-400.0, high=400.0))


class Fails(Protocol):
    def __call__(self, program: Program, *, validate: bool) -> bool:
        """`validate`: the arguments were edited, and so may be invalid."""


def shrink(
    program: Program,
    step: str,
    fails: Fails,
    relatives: Sequence[Program] = (),
    costly: bool = False,
) -> Program:
    """`step` names the failing step. `costly`: failures cost far more than passes."""
    shrinker = _Shrinker(program, step, fails, costly)
    with contextlib.suppress(Spent):
        shrinker.run()
        # What is left of a chain or a trace has sizes such as `heads * width + 1`. The op's own are better.
        foreign = not any(program.sizes.keys() <= one.sizes.keys() for one in relatives)
        if (foreign or len(program.calls()) > 1) and shrinker.adopt(
            transplants(shrinker.best, relatives)
        ):
            shrinker.run()
    return shrinker.best


class _Shrinker:
    def __init__(self, program: Program, step: str, fails: Fails, costly: bool) -> None:
        self.best, self._step, self._fails, self._costly = program, step, fails, costly
        self._tried = {pack(program)}

    def run(self) -> None:
        before = None
        while before != self.best:
            before = self.best
            self._exhaust(drop_steps)
            self._exhaust(results_to_inputs)
            self._exhaust(all_plain)
            self._exhaust(drop_options)
            self._exhaust(to_float32, edited=True)
            self._reduce_sizes()
            self._exhaust(simpler_inputs)
            if not self.best.deferred:  # There the device runs first, and must get valid input.
                self._exhaust(drop_arguments, edited=True)

    def adopt(self, candidates: Iterator[Program]) -> bool:
        most = min(64 * self.best.cost(), 2 * self.best.cost() + 2**22) + 2**16
        fitting = (one for one in sorted(candidates, key=Program.cost) if one.cost() <= most)
        adopted = any(map(self._accept, fitting))
        self._tried = {pack(self.best)}  # The way down may pass through cases that failed before.
        return adopted

    def _accept(self, candidate: Program, edited: bool = False) -> bool:
        key = pack(candidate)
        if key in self._tried or all(step.name != self._step for step in candidate.steps):
            return False
        self._tried.add(key)
        if not self._fails(candidate, validate=edited):
            return False
        self.best = candidate
        return True

    def _exhaust(
        self, propose: Callable[[Program, str], Iterator[Program]], edited: bool = False
    ) -> None:
        while any(self._accept(candidate, edited) for candidate in propose(self.best, self._step)):
            pass

    def _resize(self, name: str, size: int) -> bool:
        allowed = max(self.best.limits_of(name)[0], 1) <= size
        return allowed and self._accept(edits.with_sizes(self.best, {name: size}))

    def _reduce_sizes(self) -> None:
        names = sorted(self.best.sizes, key=lambda name: -self.best.sizes[name])
        least = {name: max(self.best.limits_of(name)[0], 1) for name in names}
        for name in names:
            self._resize(name, least[name])
        self._exhaust(merge_sizes)
        for name in names:
            if self.best.sizes[name] > 2 and not self._resize(name, 2):
                self._descend(name)

    def _descend(self, name: str) -> None:
        """Sizes are not monotonic. Falling by powers of two keeps a size's residues."""
        if self._costly:  # Work upwards, through cases that pass.
            bits = self.best.sizes[name].bit_length()
            powers = [*range(2, bits - 4, 3), *range(max(bits - 4, 2), bits)]
            sizes = (2**power + extra for power in powers for extra in (0, 1))
            any(self._resize(name, n) for n in sizes if n < self.best.sizes[name])
        for factor in 1, 3, 5, 7:
            for power in reversed(range(self.best.sizes[name].bit_length() - (factor > 1))):
                while self._resize(name, self.best.sizes[name] - factor * 2**power):
                    pass
            if self.best.sizes[name] > 4096 or self._costly:
                break


def drop_steps(program: Program, failing: str) -> Iterator[Program]:
    yield replace(program, deferred=False)
    yield edits.only(program, failing)
    names = [step.name for step in program.steps]
    chunk = len(names) // 2
    while chunk:  # Backwards: late steps have the fewest dependants.
        for end in range(len(names), 0, -chunk):
            yield edits.without(program, names[max(end - chunk, 0) : end])
        chunk //= 2


def results_to_inputs(program: Program, _: str) -> Iterator[Program]:
    for call in reversed(program.calls()):
        used = any(Ref(call.name) in other.operands() for other in program.calls())
        if used and call.shape is not None:
            recipes = [(values, PLAIN) for values in _RESULT_VALUES]
            recipes += [(Values(), layout) for layout in SIMPLE_LAYOUTS]
            for values, layout in recipes if program.dtype in FLOAT_TYPES else ():
                yield edits.with_step(program, Input(call.name, call.shape, None, values, layout))


def _with_plain_values(program: Program, step: Input) -> Input:
    values = replace(plain_values(step.dtype or program.dtype), seed=step.values.seed)
    return step if step.fixed_values else replace(step, values=values)


def all_plain(program: Program, _: str) -> Iterator[Program]:
    changes: list[Callable[[Input], Step]] = [
        lambda step: replace(step, layout=PLAIN) if step.allows(PLAIN) else step,
        lambda step: _with_plain_values(program, step),
    ]
    for change in changes:
        steps = (change(step) if isinstance(step, Input) else step for step in program.steps)
        yield replace(program, steps=tuple(steps))
    for step in program.inputs():
        yield edits.with_step(program, _with_plain_values(program, step))


def drop_options(program: Program, _: str) -> Iterator[Program]:
    for call in program.calls():
        yield edits.with_step(program, replace(call, backward=None))
        yield edits.with_step(program, replace(call, attention=None))
        yield edits.with_step(program, replace(call, in_place=False))
        yield edits.with_step(program, replace(call, region=None))
        if call.autocast:
            yield (without := edits.with_step(program, replace(call, autocast=None)))
            yield replace(without, dtype=call.autocast)
        if backward := call.backward:
            simpler = [replace(backward, operands=(ref,)) for ref in backward.operands]
            for option in *simpler, replace(backward, layout=PLAIN):
                yield edits.with_step(program, replace(call, backward=option))


def simpler_inputs(program: Program, _: str) -> Iterator[Program]:
    for step in program.inputs():
        known = step.layout in SIMPLE_LAYOUTS
        for layout in SIMPLE_LAYOUTS[: SIMPLE_LAYOUTS.index(step.layout) if known else None]:
            if step.allows(layout):
                yield edits.with_step(program, replace(step, layout=layout))
        yield edits.with_step(program, replace(step, pinned=False))
        yield edits.with_step(program, replace(step, non_blocking=False))


def to_float32(program: Program, _: str) -> Iterator[Program]:
    """Small integers and booleans are so often equal that they hide wrong values."""
    single = replace(program, dtype="float32")
    if program.dtype not in FLOAT_TYPES:
        for step in program.inputs():
            single = edits.with_step(single, _with_plain_values(single, step))
    if program.takes("float32"):
        yield single


def drop_arguments(program: Program, _: str) -> Iterator[Program]:
    for call in program.calls():
        for simpler in fewer_arguments(call):
            yield _without_orphans(edits.with_step(program, simpler), call, simpler)
    yield from lower_rank(program)
    for step in (one for one in program.inputs() if one.dtype and not one.fixed_values):
        yield edits.with_step(program, _with_plain_values(program, replace(step, dtype=None)))


def _without_orphans(program: Program, before: Call, after: Call) -> Program:
    used = {ref.name for call in program.calls() for ref in call.operands()}
    return edits.without(program, edits.needs(before) - edits.needs(after) - used)


def merge_sizes(program: Program, _: str) -> Iterator[Program]:
    """Where only a product matters, one size can carry all of it."""
    counts = [count for count, _ in program.segments()]
    large = [name for name, size in program.sizes.items() if size > 1 and Size(name) not in counts]
    ends = [step.shape[-1] for step in program.inputs()[:1] if step.shape]
    last = [name for name in program.sizes if Size(name) in ends]  # The best one to carry it.
    pairs = [*itertools.product(large, last), *itertools.permutations(large, 2)]
    for first, second in (pair for pair in pairs if pair[0] != pair[1]):
        merged = program.sizes[first] * program.sizes[second]
        if program.limits_of(first)[0] <= 1 and merged <= program.limits_of(second)[1]:
            candidate = edits.with_sizes(program, {first: 1, second: merged})
            if candidate.cost() <= 4 * program.cost():
                yield candidate
