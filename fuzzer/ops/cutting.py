"""Where a large call can be cut into smaller calls of the same op, each giving a part of its result."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from fuzzer.ops.table import OPS
from fuzzer.program.steps import Call, Ref, short_name

Shapes = Mapping[Ref, tuple[int, ...]]
# For an axis of the result: the axis that runs along it in each argument, by the argument's position.
# Axes count from the end.
Ties = dict[int, dict[int, int]]
Box = dict[int, range]  # A part of the result.

_ELEMENTWISE = "to clone contiguous gelu leaky_relu hardswish where clamp masked_fill".split()
_ALONG = "softmax log_softmax cumsum".split()
_REDUCING = "sum mean amax amin logsumexp".split()
_PRODUCTS = "matmul mm bmm addmm baddbmm".split()
_LEAST_ELEMENTS = 2**20
_LEAST_SCORES = 2**17  # Attention that has so many is screened, even as one piece.
# Small enough for the processor's cache. A product's pieces each repeat an operand, so they are larger.
_PIECE, _PIECE_OF_PRODUCT, _PIECE_OF_ATTENTION = 2**17, 2**23, 2**24 + 2**22
_LEAST_GAIN = 0.1


@dataclass(frozen=True)
class Cutting:
    ties: Ties
    shapes: dict[int, tuple[int, ...]]  # By position.
    lengths: dict[int, int]  # Of the result's axes.
    inner: int  # Intermediates for each place along those axes.
    most: int  # Elements in a piece.

    @classmethod
    def of(cls, call: Call, shapes: Shapes, most: int = 0) -> "Cutting | None":
        """None if it is small, or can't be cut. `most`: the elements in a piece, if not the usual."""
        op, arguments = OPS[call.op], (*call.args, *call.kwargs.values())
        # A product's result, or its scores, may dwarf its operands.
        least = most or (2**12 if op.unfused else 2**16 if op.product else _LEAST_ELEMENTS)
        if sum(map(math.prod, shapes.values())) < min(least, _LEAST_ELEMENTS):
            return None
        own = {n: shapes[arg] for n, arg in enumerate(arguments) if isinstance(arg, Ref)}
        is_plain = not (call.backward or call.tiles or op.several or op.random or op.writes)
        if not is_plain or "out" in call.kwargs or 0 not in own or not all(map(all, own.values())):
            return None
        inner = own[1][-2] if op.unfused and len(own.get(1, ())) > 1 else 1
        ties = _ties(call, {place: len(shape) for place, shape in own.items()})
        lengths = {}
        for axis, tied in ties.items():
            sides = {place: own[place][its] for place, its in tied.items()}
            lengths[axis] = length = max(sides.values())
            shares = axis == -3 and call.kwargs.get("enable_gqa") and sides[0] == length
            if any(length % n if shares else n not in (1, length) for n in sides.values()):
                return None  # It is invalid, which a piece might not show.
        usual = _PIECE_OF_ATTENTION if op.unfused else _PIECE_OF_PRODUCT if op.product else _PIECE
        cutting = cls(ties, own, lengths, inner, most or usual)
        is_long = op.unfused and ties and math.prod(lengths.values()) * inner >= _LEAST_SCORES
        return cutting if is_long or cutting.steps() != lengths else None

    def steps(self) -> dict[int, int]:
        """The lengths of a piece. Each halving is of the axis that saves most, or else the outermost."""
        steps = dict(self.lengths)
        for axis, tied in self.ties.items():  # Heads that share keys are taken one by one.
            if any(self.shapes[n][its] not in (1, steps[axis]) for n, its in tied.items()):
                steps[axis] = 1
        while steps and (elements := self.elements(steps)) > self.most:
            halved = (steps | {axis: -(-steps[axis] // 2)} for axis in sorted(steps))
            best = min(halved, key=lambda one: round(self.elements(one) / elements, 1))
            if self.elements(best) > elements * (1 - _LEAST_GAIN):
                break
            steps = best
        return steps

    def elements(self, steps: Mapping[int, int]) -> int:
        box = {axis: range(step) for axis, step in steps.items()}
        parts = (self.part(place, box) for place in self.shapes)
        return sum(math.prod(map(len, part)) for part in parts) + self.inner * math.prod(
            steps.values()
        )

    def boxes(self) -> Iterator[Box]:
        steps = self.steps()
        ranges = (
            [range(n, min(n + steps[axis], length)) for n in range(0, length, steps[axis])]
            for axis, length in self.lengths.items()
        )
        return (dict(zip(self.lengths, box)) for box in itertools.product(*ranges))

    def part(self, place: int, box: Box) -> list[range]:
        """What the box needs of one argument."""
        part = list(map(range, self.shapes[place]))
        for axis, span in box.items():
            if (its := self.ties[axis].get(place)) is not None:
                share = self.lengths[axis] // len(part[its])
                part[its] = range(span.start // share, (span.stop - 1) // share + 1)
        return part


def _ties(call: Call, ranks: dict[int, int]) -> Ties:
    op, name, rank = OPS[call.op], short_name(call.op), ranks[0]

    def aligned(axes: range) -> Ties:
        return {axis: {n: axis for n, its in ranks.items() if its >= -axis} for axis in axes}

    def argument(place: int, keyword: str) -> object:
        return call.args[place] if place < len(call.args) else call.kwargs.get(keyword)

    every = range(-max(ranks.values()), 0)
    if op.pointwise or name in _ELEMENTWISE:
        return aligned(every) if name != "where" or len(call.args) == 3 else {}
    if name in ("layer_norm", "rms_norm") and isinstance(shape := argument(1, ""), tuple):
        return {axis: {0: axis} for axis in range(-rank, -len(shape))}
    if name in _ALONG or name in _REDUCING:
        dims = dim if isinstance(dim := argument(1, "dim"), tuple) else (dim,)
        inner = [n % rank - rank for n in dims if type(n) is int and -rank <= n < rank]
        if not inner or len(inner) != len(dims) or len(ranks) > 1:
            return {}
        kept = [axis for axis in range(-rank, 0) if axis not in inner]
        drops = name in _REDUCING and not argument(2, "keepdim")
        return {n - len(kept) if drops else axis: {0: axis} for n, axis in enumerate(kept)}
    if name == "linear" and ranks.get(1) == 2 and ranks.get(2, 1) == 1:
        columns = {place: -ranks[place] for place in ranks if place}
        return {axis: {0: axis} for axis in range(-rank, -1)} | {-1: columns}
    left, right = (1, 2) if "add" in name else (0, 1)
    if name in _PRODUCTS and min(ranks.get(left, 0), ranks.get(right, 0)) >= 2:
        ties = aligned(every)
        del ties[-2][right], ties[-1][left]
        return ties
    if name == "scaled_dot_product_attention" and min(ranks.get(n, 0) for n in range(3)) >= 2:
        if len(call.args) == 3 and not (call.kwargs.get("is_causal") and len(ranks) > 3):
            ties = aligned(every[:-1])
            del ties[-2][1], ties[-2][2]
            return ties
    return {}
