"""Learns from one example call, by trial on the CPU, which sizes are free, tied or multiples."""

import contextlib
import functools
import itertools
import math
import random
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.utils._pytree import tree_flatten

from fuzzer.errors import UsageError
from fuzzer.generate.lessons import Lesson
from fuzzer.ops import calls, forms
from fuzzer.ops.table import OPS
from fuzzer.program import edits
from fuzzer.program.layouts import PLAIN
from fuzzer.program.recorded import RecordedCall
from fuzzer.program.sizes import Dim, Shape, Size, product, smaller, value_of
from fuzzer.program.steps import (
    INEXACT_TYPES,
    INTEGER_TYPES,
    Arg,
    Backward,
    Call,
    DType,
    Input,
    Program,
    Ref,
    Step,
    TypeName,
    Values,
)
from fuzzer.runtime.kernels import Interceptor

# Where a number stands: an operand's axis, or a place among the arguments.
Slot = tuple[str | int, int | None]
_NAMES = ("width", "rows", "batch", "depth", "outer")
_ANYTHING = Values(low=-50.0, high=50.0)
_DOMAINS = (
    Values(low=0.125, high=4.0),
    Values(low=-0.9375, high=0.9375),
    Values(low=0.0625, high=0.9375),
    Values(low=2.25, high=6.0),
)
_PRIMES = (11, 17, 7, 13, 5, 19, 3, 23)
_LEAST_DRAWS = 1024  # To judge a random op by.
_ELEMENTS_PER_RESULT = 1024  # What one more result costs, however small it is.
_MOST_ELEMENTS = 2**22


@dataclass
class _Group:
    """Numbers that must change together."""

    slots: list[Slot]
    example: int
    multiple: int = 1
    least: int = 1  # In multiples.
    name: str = ""


def learn(call: RecordedCall) -> Lesson:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return _Learner(call).learn()


def main_dtype(call: RecordedCall) -> TypeName:
    dtypes = [one.dtype for one in call.operands]
    asked = [arg.name for arg in call.kwargs.values() if isinstance(arg, DType) and arg.name]
    return next(
        (dtype for dtype in dtypes if dtype in INEXACT_TYPES), [*dtypes, *asked, "float32"][0]
    )


def _numbers(call: RecordedCall) -> Iterator[tuple[Slot, int]]:
    for place, operand in enumerate(call.operands):
        yield from (
            ((f"t{place}", axis), n) for axis, n in reversed(list(enumerate(operand.shape)))
        )
    arguments: list[tuple[str | int, Arg]] = [*enumerate(call.args), *call.kwargs.items()]
    for key, arg in arguments:
        items = enumerate(arg) if isinstance(arg, tuple) else [(None, arg)]
        yield from (((key, index), item) for index, item in items if type(item) is int and item > 1)


def _filled(call: RecordedCall, given: dict[Slot, Any]) -> RecordedCall:
    def fill(key: str | int, arg: Any) -> Any:
        if isinstance(arg, tuple):
            return tuple(given.get((key, index), item) for index, item in enumerate(arg))
        return given.get((key, None), arg)

    return replace(
        call,
        args=tuple(fill(place, arg) for place, arg in enumerate(call.args)),
        kwargs={name: fill(name, arg) for name, arg in call.kwargs.items()},
        operands=tuple(
            replace(o, shape=fill(f"t{n}", o.shape)) for n, o in enumerate(call.operands)
        ),
    )


@functools.lru_cache(maxsize=4096)
def _made(values: Values, shape: tuple[int, ...], dtype: str) -> Tensor:
    if math.prod(shape) > _MOST_ELEMENTS:
        raise MemoryError
    wide = "complex128" if "complex" in dtype else "float64" if "float" in dtype else dtype
    return calls.make(values, PLAIN, shape, getattr(torch, wide), {})


@contextlib.contextmanager
def _unwritten_as_nan() -> Iterator[None]:
    """Some kernels leave the result of an empty operand as they found it."""
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)


class _Probe(Interceptor):
    """What a call's kernels make."""

    def __init__(self) -> None:
        super().__init__()
        self.largest, self.depends_on_values = 1, False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.depends_on_values |= (
            torch.Tag.dynamic_output_shape in func.tags and "index" not in func.name()
        )
        made = (one.numel() for one in tree_flatten(result)[0] if isinstance(one, Tensor))
        self.largest = max([self.largest, *made])
        return result


class _Learner:
    def __init__(self, call: RecordedCall) -> None:
        self._call, self._example = call, dict(_numbers(call))
        self._groups: list[_Group] = []
        self._values = [one.values for one in call.operands]
        self._floats = [n for n, one in enumerate(call.operands) if one.dtype in INEXACT_TYPES]
        self._hinted = {
            int(ref.name[1:])
            for place in OPS[call.op].domains
            for ref in forms.refs_in(call.args[place : place + 1])
        }

    def learn(self) -> Lesson:
        self._find_domains()
        indices = self._blank_indices()
        self._find_groups()
        for place in indices:
            self._find_bound(place)
        self._find_least()
        if OPS[self._call.op].random and self._groups:
            first = self._groups[0]
            first.least = max(first.least, _LEAST_DRAWS // first.multiple)
        return Lesson(self._program(), self._try({}, backward=True) is not None)

    def _try(
        self, given: dict[Slot, int], backward: bool = False, probe: _Probe | None = None
    ) -> list[Tensor] | None:
        """The results, or None if torch refuses."""
        recorded = _filled(self._call, given)
        counts = {g.name: given.get(g.slots[0], g.example) // g.multiple for g in self._groups}
        leaves = tuple(Ref(f"t{n}") for n in self._floats)
        call = Call(
            "y",
            recorded.op,
            recorded.args,
            recorded.kwargs,
            backward=Backward(leaves) if backward else None,
        )
        try:
            operands = {}
            for place, (one, values) in enumerate(zip(recorded.operands, self._values)):
                high = (
                    value_of(values.high, counts) if isinstance(values.high, Size) else values.high
                )
                operands[Ref(f"t{place}")] = _made(
                    replace(values, high=high, seed=place), one.shape, one.dtype
                ).clone()
            bound = calls.with_leaves(call, operands)
            with probe or contextlib.nullcontext():
                results = calls.Binding.of(call, Program(), bound, calls.HOST, True).run(
                    calls.resolve(call.op)
                )
            if backward:
                calls.gradients(call, bound, results[0], torch.ones_like(results[0]))
        except Exception:
            return None
        return results

    def _is_finite(self) -> bool:
        larger = {slot: n * 3 for slot, n in self._example.items() if self._is_axis(slot)}
        usual, large = self._try({}), self._try(larger) or []
        return usual is not None and all(t.isfinite().all() for t in (*usual[:1], *large[:1]))

    def _is_axis(self, slot: Slot) -> bool:
        return isinstance(slot[0], str) and slot[0] not in self._call.kwargs

    def _find_domains(self) -> None:
        """Each operand gets the widest range that keeps the result finite."""
        places = [place for place in self._floats if place not in self._hinted]
        example = list(self._values)
        for start in None, *_DOMAINS:
            self._values = [start or one if n in places else one for n, one in enumerate(example)]
            if self._is_finite():
                break
        else:  # It gives NaN or infinity by design.
            self._values = [Values() if n in places else one for n, one in enumerate(example)]
            if self._try({}) is None:
                raise UsageError(f"{self._call.op} refuses random values in the example's range")
            return
        for place in places:
            known = self._values[place]
            for values in _ANYTHING, *_DOMAINS, known:
                self._values[place] = values
                if self._is_finite():
                    break

    def _blank_indices(self) -> list[int]:
        """Zeros are valid at any size. Returns the places of the operands that are indices."""
        found = []
        for place, operand in enumerate(self._call.operands):
            if operand.dtype in INTEGER_TYPES and place not in self._hinted:
                original, self._values[place] = self._values[place], Values("integers", 0, 10**4)
                if self._try({}) is None:
                    self._values[place] = Values("integers", 0, 1)
                    if self._try({}) is not None:
                        found.append(place)
                        continue
                self._values[place] = original
        return found

    def _find_bound(self, place: int) -> None:
        sizes = [Size(group.name) * group.multiple for group in self._groups]
        lengths = {n for one in self._call.operands for n in one.shape}
        bounds: list[Dim] = [*sizes, *sorted(lengths, reverse=True), 1]
        for bound in bounds:
            self._values[place] = Values("integers", 0, bound)
            if self._hold_together():
                return

    def _find_groups(self) -> None:
        example, taken = self._example, set[Slot]()
        for slot in sorted(example, key=lambda slot: example[slot] == 1 or not self._is_axis(slot)):
            size = example[slot]
            equals = [
                other
                for other in example
                if other != slot and example[other] == size and other not in taken
            ]
            partners = (
                c
                for count in range(min(len(equals), 6) + 1)
                for c in itertools.combinations(equals, count)
            )
            for others in (
                itertools.islice(partners, 300 if size > 1 else 20) if slot not in taken else ()
            ):
                group = _Group([slot, *others], size)
                if multiple := self._multiple(group):
                    group.multiple = multiple
                    self._groups.append(group)
                    taken.update(group.slots)
                    break
        spare = (f"size{n}" for n in itertools.count(len(_NAMES) + 1))
        for group, name in zip(self._groups, itertools.chain(_NAMES, spare)):
            group.name, group.least = name, group.example // group.multiple
        found, self._groups = self._groups, []
        for group in reversed(found):  # Free one at a time, but perhaps not at once.
            self._groups.insert(0, group)
            if not self._hold_together():
                self._groups.pop(0)

    def _multiple(self, group: _Group) -> int | None:
        for step in (n for n in range(1, min(group.example, 16) + 1) if group.example % n == 0):
            sizes = (group.example + step * count for count in (1, 2, 5, 40))
            tried = (self._try(dict.fromkeys(group.slots, size)) for size in sizes)
            results = list(itertools.takewhile(bool, tried))
            if len(results) == 4:
                # An argument is a size only if the result grows with it. Else it is a power or an offset.
                grows = results[-1][0].numel() > results[0][0].numel()  # type: ignore[index]
                return step if grows or self._is_axis(group.slots[0]) else None
        return None

    def _sample(self, counts: Sequence[int]) -> dict[Slot, int]:
        return {
            slot: count * group.multiple
            for group, count in zip(self._groups, counts)
            for slot in group.slots
        }

    def _counts(self, number: int) -> Iterator[list[int]]:
        rng, least = random.Random(0), [group.least for group in self._groups]
        yield least
        for place in range(len(least)):
            far = 20 if self._is_axis(self._groups[place].slots[0]) else 400
            yield [n + far * (other == place) for other, n in enumerate(least)]
            yield [n + 2 * (other != place) for other, n in enumerate(least)]
        for _ in range(number * (len(least) > 1)):
            yield [n + rng.choice((0, 0, 1, 2, 5)) for n in least]

    def _hold_together(self) -> bool:
        return all(self._try(self._sample(counts)) is not None for counts in self._counts(8))

    def _find_least(self) -> None:
        for group in self._groups:
            known = group.least
            for group.least in (n for n in (1, 2, 3, 4, 8, 16, known) if n <= known):
                if group.least == known or self._hold_together():
                    break
        may_be_empty = []
        for place, group in enumerate(self._groups):
            counts = [0 if n == place else other.least + 1 for n, other in enumerate(self._groups)]
            with _unwritten_as_nan():
                results = self._try(self._sample(counts)) if group.least == 1 else None
            if results and results[0].isfinite().all():
                may_be_empty.append(group)
        for group in may_be_empty:
            group.least = 0

    def _program(self) -> Program:
        groups, main = self._groups, main_dtype(self._call)
        call = _filled(
            self._call, {slot: Size(g.name) * g.multiple for g in groups for slot in g.slots}
        )
        step = Call("y", call.op, call.args, call.kwargs)
        step = edits.rewrite(step, lambda leaf: DType() if leaf == DType(main) else leaf)
        inputs = [
            Input(
                f"t{place}",
                one.shape,
                None if one.dtype == main else one.dtype,
                Values() if values is _ANYTHING else values,
                fixed_values=values is not _ANYTHING,
                written=Ref(f"t{place}") in forms.written(step),
            )
            for place, (one, values) in enumerate(zip(call.operands, self._values))
        ]
        sizes = {group.name: max(group.least, 1) for group in groups}
        limits = {group.name: (group.least, 2**40) for group in groups if group.least != 1}
        step = replace(
            step, shape=self._result_shape(), scratch=self._scratch(), work=self._work(inputs)
        )
        names = {one.name: "x" if not n else f"x{n + 1}" for n, one in enumerate(inputs)}
        steps: tuple[Step, ...] = (*(replace(one, name=names[one.name]) for one in inputs), step)
        steps = edits.rewrite(
            steps, lambda leaf: Ref(names[leaf.name]) if isinstance(leaf, Ref) else leaf
        )
        return Program(steps, sizes, limits, main)

    def _result_shape(self) -> Shape | None:
        """Each axis as the simplest expression that fits every trial."""
        groups, probe = self._groups, _Probe()
        odd = [
            group.least + n
            for group, n in zip(
                groups, itertools.cycle(_PRIMES[2:] if len(groups) > 4 else _PRIMES)
            )
        ]
        samples = [[max(n, 1) for n in counts] for counts in (odd, *self._counts(8))]
        samples += [
            [0 if other is group else max(other.least, 2) for other in groups]
            for group in groups
            if not group.least
        ]
        tried = [(counts, self._try(self._sample(counts), probe=probe)) for counts in samples]
        seen = [
            ({g.name: n for g, n in zip(groups, counts)}, results[0].shape)
            for counts, results in tried
            if results
        ]
        if probe.depends_on_values or len({len(shape) for _, shape in seen}) != 1:
            return None
        sizes = [Size(group.name) * group.multiple for group in groups]
        pairs = list(itertools.combinations(sizes, 2))
        terms: list[Dim] = [
            0,
            *sizes,
            *(smaller(a, b) for a, b in pairs),
            *(a + b for a, b in pairs),
        ]
        terms += [product(some) for n in (2, 3, 4) for some in itertools.combinations(sizes, n)]
        terms += [term for size in sizes for term in (size // 2, size * 2, size * 3, size * size)]
        shape = []
        for axis in range(len(seen[0][1])):
            for term in terms:
                if len(rests := {found[axis] - value_of(term, at) for at, found in seen}) == 1:
                    rest = rests.pop()
                    shape.append(term + rest if rest >= 0 else term - -rest)
                    break
            else:
                return None
        return tuple(shape)

    def _scratch(self) -> Dim:
        """For budgets only: the sizes that the largest intermediate grows with."""
        groups = self._groups
        if not self._call.operands:  # An offset may hide its growth.
            return product([*(Size(group.name) for group in groups), 2])
        base = [group.least + (3 if len(groups) < 6 else 1) for group in groups]

        def largest(counts: list[int]) -> int:
            results = self._try(self._sample(counts), probe=(probe := _Probe())) or ()
            return max(probe.largest, _ELEMENTS_PER_RESULT * (len(results) - 3))

        start, factors = largest(base), []
        for place in range(len(groups)):
            growth = (
                largest([n * 8 if other == place else n for other, n in enumerate(base)]) / start
            )
            factors += [place] * max(round(math.log(growth, 8) + 0.2), 0)
        factor = math.ceil(start / math.prod(base[place] for place in factors))
        return product([*(Size(groups[place].name) for place in factors), factor])

    def _work(self, inputs: Sequence[Input]) -> Dim:
        """One kernel may pair all its sizes up, and one that solves a matrix passes over it often."""
        op = self._call.op
        if OPS[op].pointwise or OPS[op].view or not inputs:
            return 0
        work = product(Size(group.name) for group in self._groups)
        if OPS[op].domains or "linalg" in op or "pdist" in op:
            work *= product(inputs[0].shape[-2:-1]) * 8
        elif "multilabel_margin" in op:  # It pairs each class with every other.
            work *= product(inputs[0].shape[-1:]) * 8
        return work
