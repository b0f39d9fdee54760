"""Learns from one example call, by trial on the CPU, which sizes are free, tied or multiples."""

import itertools
import math
import random
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from msgspec.structs import replace
from torch.overrides import TorchFunctionMode

from fuzzer.errors import UsageError
from fuzzer.generate.capture import capture
from fuzzer.ops import calls
from fuzzer.program.layouts import PLAIN
from fuzzer.program.recorded import Operand, RecordedCall
from fuzzer.program.sizes import shape_of
from fuzzer.program.steps import FLOAT_TYPES, Arg, Backward, Call, Input, Program, Ref, Values

# Where a number stands: an operand's axis, or a place among the arguments.
Slot = tuple[str | int, int | None]
_NAMES = ("width", "rows", "batch", "depth", "outer")


@dataclass
class Group:
    """Numbers that must change together."""

    slots: list[Slot]
    example: int
    multiple: int = 1
    least: int = 1  # In multiples.
    name: str = ""


@dataclass
class Lesson:
    call: RecordedCall
    groups: list[Group] = field(default_factory=list)
    own_values: set[int] = field(default_factory=set)  # Operands that need the example's range.
    # A factor, and sizes.
    result: tuple[float, list[Group]] = field(default_factory=lambda: (1, []))
    backward: bool = False


def from_expression(text: str) -> RecordedCall:
    seen: list[tuple[Any, Any, dict[str, Any]]] = []

    class Last(TorchFunctionMode):
        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            seen.append((func, args, kwargs or {}))
            return func(*args, **(kwargs or {}))

    try:
        with Last():  # The user's own words, typed on their own command line.
            eval(text.strip(), {"torch": torch, "F": torch.nn.functional, "nn": torch.nn})
    except Exception as error:
        raise UsageError(f"the example does not run: {type(error).__name__}: {error}") from None
    if not seen:
        raise UsageError("the example calls no torch op")
    call = capture(*seen[-1], mixed_devices=False)
    if call.uncovered or not call.operands:
        reason = call.uncovered or "it takes no tensor"
        raise UsageError(
            f"cannot learn {call.op}: {reason}. docs/aiming.md shows how to wrap it with `kernel`"
        )
    return call


def from_program(program: Program, step: str) -> RecordedCall:
    call = next((call for call in program.calls() if call.name == step), None)
    if call is None:
        raise UsageError("that finding is not in a call of an op")
    operands = {}
    for ref in call.operands():
        source = program.step(ref.name)
        assert isinstance(source, Input | Call)
        recipe = source if isinstance(source, Input) else Input(ref.name, source.shape or ())
        shape, dtype = (
            shape_of(recipe.shape, program.sizes),
            getattr(torch, recipe.dtype or program.dtype),
        )
        operands[ref] = calls.make(recipe.values, PLAIN, shape, dtype, program.sizes)
    binding = calls.Binding.of(call, program, operands, calls.HOST, widen=False)
    recorded = capture(calls.resolve(call.op), binding.args, binding.kwargs, mixed_devices=False)
    if recorded.uncovered:
        raise UsageError(f"cannot learn {call.op}: {recorded.uncovered}")
    return recorded


def learn(call: RecordedCall) -> Lesson:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return _Learner(call).learn()


def numbers(call: RecordedCall) -> Iterator[tuple[Slot, int]]:
    for place, operand in enumerate(call.operands):
        yield from (
            ((f"t{place}", axis), n) for axis, n in reversed(list(enumerate(operand.shape)))
        )
    arguments: list[tuple[str | int, Arg]] = [*enumerate(call.args), *call.kwargs.items()]
    for key, arg in arguments:
        items = enumerate(arg) if isinstance(arg, tuple) else [(None, arg)]
        yield from (((key, index), item) for index, item in items if type(item) is int and item > 1)


def filled(call: RecordedCall, given: dict[Slot, Any]) -> RecordedCall:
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


class _Learner:
    def __init__(self, call: RecordedCall) -> None:
        self._call, self._lesson = call, Lesson(call)
        self._lesson.own_values = set(range(len(call.operands)))

    def learn(self) -> Lesson:
        lesson = self._lesson
        if self._try({}) is None:
            raise UsageError(f"{self._call.op} refuses random values in the example's range")
        for place, operand in enumerate(self._call.operands):
            if operand.dtype in FLOAT_TYPES:
                lesson.own_values.remove(place)
                larger = {
                    slot: n * 3 for slot, n in numbers(self._call) if isinstance(slot[0], str)
                }
                results = [
                    found for found in (self._try({}), self._try(larger)) if found is not None
                ]
                if not results or not all(found.isfinite().all() for found in results):
                    lesson.own_values.add(place)
        self._find_groups()
        self._find_least()
        self._estimate_result()
        lesson.backward = self._try({}, backward=True) is not None
        return lesson

    def _try(self, given: dict[Slot, int], backward: bool = False) -> torch.Tensor | None:
        """The first result, or None if torch refuses."""
        recorded = filled(self._call, given)
        try:
            operands = {
                Ref(f"t{n}"): self._tensor(n, one) for n, one in enumerate(recorded.operands)
            }
            leaves = tuple(ref for ref, tensor in operands.items() if tensor.is_floating_point())
            call = Call(
                "y",
                recorded.op,
                recorded.args,
                recorded.kwargs,
                backward=Backward(leaves) if backward else None,
            )
            bound = calls.with_leaves(call, operands)
            result = calls.Binding.of(call, Program(), bound, calls.HOST, True).run(
                call, calls.resolve(call.op)
            )[0]
            if backward:
                calls.gradients(call, bound, result, torch.ones_like(result))
        except Exception:
            return None
        return result.detach() if result.numel() else None

    def _tensor(self, place: int, operand: Operand) -> torch.Tensor:
        values = (
            operand.values if place in self._lesson.own_values else Values(low=-50.0, high=50.0)
        )
        dtype = torch.float64 if operand.dtype in FLOAT_TYPES else getattr(torch, operand.dtype)
        return calls.make(replace(values, seed=place), PLAIN, operand.shape, dtype, {})

    def _find_groups(self) -> None:
        example = dict(numbers(self._call))
        axes = [
            slot
            for slot in example
            if isinstance(slot[0], str) and slot[0] not in self._call.kwargs
        ]
        taken: set[Slot] = set()
        for slot in axes:
            size = example[slot]
            equals = [
                other
                for other in example
                if other != slot and example[other] == size and other not in taken
            ]
            # Operands that merely broadcast are better left at 1.
            partners = (
                c
                for count in range(min(len(equals), 5) + 1)
                for c in itertools.combinations(equals, count)
            )
            for others in itertools.islice(partners, 300) if slot not in taken else ():
                group = Group([slot, *others], size)
                if multiple := self._multiple(group):
                    group.multiple = multiple
                    self._lesson.groups.append(group)
                    taken.update(group.slots)
                    break
        spare = (f"size{n}" for n in itertools.count(len(_NAMES) + 1))
        for group, name in zip(self._lesson.groups, itertools.chain(_NAMES, spare)):
            group.name, group.least = name, group.example // group.multiple
        while not self._hold_together():  # Free one at a time, but not at once.
            self._lesson.groups.pop()

    def _multiple(self, group: Group) -> int | None:
        for step in (n for n in range(1, group.example + 1) if group.example % n == 0):
            sizes = (group.example + step * count for count in (1, 2, 5))
            if all(self._try(dict.fromkeys(group.slots, size)) is not None for size in sizes):
                return step
        return None

    def _sample(self, counts: list[int]) -> dict[Slot, int]:
        pairs = zip(self._lesson.groups, counts)
        return {slot: count * group.multiple for group, count in pairs for slot in group.slots}

    def _hold_together(self) -> bool:
        rng, groups = random.Random(0), self._lesson.groups
        samples = (
            [g.least + rng.choice((0, 0, 1, 2, 7)) * bool(n) for g in groups] for n in range(40)
        )
        return all(self._try(self._sample(counts)) is not None for counts in samples)

    def _find_least(self) -> None:
        for group in self._lesson.groups:
            known = group.least
            for group.least in (n for n in (1, 2, 3, 4, 8, 16, known) if n <= known):
                if self._hold_together():
                    break

    def _estimate_result(self) -> None:
        """For budgets only: the sizes that the result grows with."""
        groups = self._lesson.groups
        base = [group.least + 3 for group in groups]

        def elements(counts: list[int]) -> int:
            result = self._try(self._sample(counts))
            return 1 if result is None else result.numel()

        start, factors = elements(base), []
        for place, group in enumerate(groups):
            growth = (
                elements([n * 4 if other == place else n for other, n in enumerate(base)]) / start
            )
            factors += [group] * max(round(math.log(growth, 4)), 0)
        self._lesson.result = start / math.prod(base[groups.index(g)] for g in factors), factors
