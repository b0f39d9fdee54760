"""What a program costs, as a function of its sizes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from fuzzer.program.sizes import Dim, Shape, Sizes, evaluator

_MULTIPLY_ADDS_PER_ELEMENT = 64  # They cost the host about as much as checking one element.
_ELEMENTS_PER_STEP = 1024  # What even an empty step costs, which matters in loops.
_TILED_PER_ELEMENT = 16


class Demand(NamedTuple):
    """Of one step."""

    shape: Shape
    scratch: Dim = 0
    work: Dim = 0


class Load(NamedTuple):
    elements: int  # That one pass over the steps makes.
    cost: int  # The host's effort to check the program, in elements.
    tiled: int  # The size of the largest operand that exists only on the device.


class Meter:
    """Built once, because spending a budget asks it a dozen times for each case."""

    def __init__(
        self, segments: Sequence[tuple[Dim, Sequence[Demand]]], tiled: Sequence[tuple[Dim, Shape]]
    ) -> None:
        self._segments = [
            (
                evaluator(count),
                [tuple(map(evaluator, step.shape)) for step in steps],
                [evaluator(step.scratch) for step in steps if step.scratch != 0],
                [evaluator(step.work) for step in steps if step.work != 0],
            )
            for count, steps in segments
        ]
        self._tiled = [(evaluator(tiles), tuple(map(evaluator, shape))) for tiles, shape in tiled]

    def load(self, sizes: Sizes) -> Load:
        elements = cost = tiled = 0
        for count, shapes, scratches, works in self._segments:
            made, work, repeats = _elements(shapes, sizes), 0, count(sizes)
            for scratch in scratches:
                made += scratch(sizes)
            for multiply_adds in works:
                work += multiply_adds(sizes) // _MULTIPLY_ADDS_PER_ELEMENT
            elements += made
            cost += repeats * (made + work) + (repeats - 1) * len(shapes) * _ELEMENTS_PER_STEP
        for tiles, shape in self._tiled:
            tiled = max(tiled, tiles(sizes) * _elements([shape], sizes))
        return Load(elements, cost + tiled // _TILED_PER_ELEMENT, tiled)


def _elements(shapes: Sequence[Sequence[Callable[[Sizes], int]]], sizes: Sizes) -> int:
    total = 0
    for shape in shapes:
        count = 1
        for dim in shape:
            # An empty tensor's other axes still cost memory in its gradients and statistics.
            count *= dim(sizes) or 1
        total += count
    return total
