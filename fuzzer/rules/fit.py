"""The rule that holds at every failing point, and describes the points in the fewest bits.

Each condition costs bits, and so does each pass inside the rule. So a condition stays only if it
explains several passes, and a few lucky ones don't spoil a rule.
"""

import functools
import math
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from fuzzer.program.rules import Clause, Point, Rule
from fuzzer.rules.candidates import Candidate, columns_of, rank

_BITS = 8  # That one plain condition costs.
_MOST_CONDITIONS, _MOST_CLAUSES = 5, 3
_BEAM = 10
_RIVAL_BITS = 6
_LEAST_PURITY, CRISP_PURITY = 0.85, 0.97
_Choice = tuple[Candidate, ...]


@dataclass(frozen=True)
class Fit:
    clauses: tuple[Clause, ...]  # The first holds at the first point.
    price: float
    bits: float
    failures: int
    luck: int  # Passes inside it.
    rivals: tuple[Clause, ...] = ()  # To the first clause, and nearly as good.

    @property
    def purity(self) -> float:
        return self.failures / (self.failures + self.luck)

    @property
    def is_telling(self) -> bool:
        return self.purity >= _LEAST_PURITY

    @property
    def is_crisp(self) -> bool:
        return self.purity >= CRISP_PURITY

    @functools.cached_property
    def _rule(self) -> Rule:
        return Rule("", self.clauses[0], others=self.clauses[1:])

    def holds(self, point: Point) -> bool:
        return self._rule.holds(point.features)

    def form(self) -> set[object]:
        """What stays the same when a threshold only moves."""
        return {
            (c.feature, c.modulus, c.values if "in" in c.test else c.test[0])
            for clause in self.clauses
            for c in clause
        }


def fit(
    points: Sequence[Point],
    ignored: Collection[str] = (),
    trust: float = 1,
    most_clauses: int = _MOST_CLAUSES,
) -> Fit:
    """`ignored`: aspects that are known not to matter. `trust`: how unlikely a pass is to be luck."""
    return _Fitter(points, ignored, trust).fit(most_clauses)


def _mixture_bits(count: int, odd: int) -> float:
    """To say which of so many points are the odd ones."""
    if not odd:
        return 0
    return (
        math.lgamma(count + 1) - math.lgamma(odd + 1) - math.lgamma(count - odd + 1)
    ) / math.log(2) + math.log2(1 + odd)


def _union(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)


class _Fitter:
    def __init__(self, points: Sequence[Point], ignored: Collection[str], trust: float) -> None:
        self._columns, self._trust = columns_of(points, ignored), trust
        self._failing = sum(point.failed << bit for bit, point in enumerate(points))
        self._all = (1 << len(points)) - 1
        self._passing = self._all & ~self._failing

    def fit(self, most_clauses: int) -> Fit:
        best, *rivals = self._around(self._failing)
        choices = self._alternatives([best], most_clauses)
        first = self._failing & -self._failing
        choices.sort(key=lambda choice: not self._holds(choice) & first)
        near = [one for one in rivals if self._bits([one]) < self._bits(choices) + _RIVAL_BITS]
        return Fit(
            tuple(map(self._clause, choices)),
            sum(one.price for choice in choices for one in choice),
            self._bits(choices),
            self._failing.bit_count(),
            (_union(map(self._holds, choices)) & self._passing).bit_count(),
            tuple(tuple(one.condition for one in choice) for choice in near if len(choices) == 1),
        )

    def _alternatives(self, best: list[_Choice], most_clauses: int) -> list[_Choice]:
        """Peels the largest pure part off the failures, again and again, while that saves bits."""
        parts, left = list[int](), self._failing
        for _ in range(most_clauses - 1):
            if (
                self._bits(best) < 2.4 * _BITS
                or not (part := self._largest_part(left))
                or part == left
            ):
                break
            parts, left = [*parts, part], left & ~part
            choices = [self._around(one)[0] for one in (*parts, left)]
            # Each need only cover what the others don't.
            for place in reversed(range(len(choices))):
                others = _union(self._holds(one) for n, one in enumerate(choices) if n != place)
                if own := self._failing & ~others:
                    choices[place] = self._around(own)[0]
                else:
                    del choices[place]
            best = min(best, choices, key=self._bits)
        return best

    def _holds(self, choice: _Choice) -> int:
        return int(functools.reduce(operator.and_, (one.holds for one in choice), self._all))

    def _bits(self, choices: Sequence[_Choice]) -> float:
        inside = _union(map(self._holds, choices))
        price = sum(one.price for choice in choices for one in choice) + len(choices) - 1
        return price * _BITS + self._luck_bits(inside)

    def _luck_bits(self, inside: int) -> float:
        count, luck = inside.bit_count(), (inside & self._passing).bit_count()
        # Past a half, the mixture's own cost would fall again.
        return self._trust * (
            _mixture_bits(count, min(luck, count // 2)) + max(luck - count // 2, 0) / 2
        )

    def _around(self, failing: int) -> list[_Choice]:
        """The best clauses that hold at all of these."""
        found = (
            one
            for column in self._columns.values()
            for one in column.around(failing, self._passing)
        )
        relevant = failing | self._passing
        return self._search(
            found,
            self._passing,
            lambda inside: self._luck_bits(inside & relevant),
            _MOST_CONDITIONS,
            _BEAM,
        )

    def _largest_part(self, failing: int) -> int:
        relevant = failing | self._passing

        def bits(inside: int) -> float:
            sides = [
                (side.bit_count(), (side & failing).bit_count())
                for side in (relevant & inside, relevant & ~inside)
            ]
            (count, failures), (other_count, other_failures) = sides
            if failures * other_count < other_failures * count or not count:
                return math.inf  # It would mark the passes out, and not the failures.
            return sum(_mixture_bits(*side) for side in sides) + (count - failures) / 4

        found = (one for column in self._columns.values() for one in column.splits(failing))
        return self._holds(self._search(found, relevant, bits, 4, _BEAM // 2)[0]) & failing

    def _search(
        self,
        found: Iterable[Candidate],
        relevant: int,
        bits: Callable[[int], float],
        depth: int,
        width: int,
    ) -> list[_Choice]:
        cheapest = {one.holds & relevant: one for one in sorted(found, key=lambda one: -one.price)}
        beam: list[tuple[float, float, int, _Choice]] = [(bits(self._all), 0, self._all, ())]
        seen = list(beam)
        for _ in range(depth):
            grown: dict[int, tuple[float, int, _Choice]] = {}
            for _, price, inside, choice in beam:
                for one in cheapest.values():
                    narrower, total = inside & one.holds, price + one.price
                    if (inside ^ narrower) & relevant and total < grown.get(narrower, (math.inf,))[
                        0
                    ]:
                        grown[narrower] = total, narrower, (*choice, one)
            scored = (
                (total * _BITS + bits(inside), total, inside, choice)
                for total, inside, choice in grown.values()
            )
            beam = sorted(scored, key=lambda entry: entry[0])[:width]
            seen += beam
            if (
                not beam
                or min(entry[0] for entry in seen) < (min(entry[1] for entry in beam) + 0.9) * _BITS
            ):
                break
        return [entry[3] for entry in sorted(seen, key=lambda entry: entry[0])[:4]]

    def _clause(self, choice: _Choice) -> Clause:
        """A threshold need only exclude what the other conditions let through."""
        chosen, failing = list(choice), self._holds(choice) & self._failing
        for place, one in enumerate(choice):
            if one.condition.test[0] in "<>" and type(one.condition.values[0]) is int:
                left = self._holds((*chosen[:place], *chosen[place + 1 :])) & self._passing
                found = self._columns[one.condition.feature].around(failing, left)
                chosen[place] = next(
                    (c for c in found if c.condition.test[0] == one.condition.test[0]), one
                )
        conditions = (one.condition for one in chosen)
        return tuple(
            sorted(conditions, key=lambda c: (rank(c.feature), c.feature, c.modulus, "<" in c.test))
        )
