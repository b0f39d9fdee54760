"""The conditions that a rule may be made of, with the points at which each holds.

A set of points is an integer with one bit for each.
"""

import bisect
import functools
import itertools
import math
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from fuzzer.program.rules import CALLS, RESULT, VALUE_FEATURES, Condition, Feature, Point, read

FLOAT_VALUES, INDICES = "float values", "integer values"
_MODULI = (2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 3, 5, 6, 7)
_MOST_FACTORS = 14
_SPLITS = 8  # Thresholds to try on each feature, in search of an "or".
# Among features that explain the same points, the earlier is the likelier cause.
_PREFERRED = """dtype shape[dim] gapped channels_last strided offset expanded shape[-1] shape[-2] numel rows
    slices rank shape[1] shape[0] batches area per_channel plane sample bytes repeats magnitude max min
    spread""".split()
_FACTORS = ("shape", "rows", "batches", "slices", "area", "sample", "numel")


class Candidate(NamedTuple):
    condition: Condition
    price: float  # About 1 for a plain condition, and more for one that is likelier to be chance.
    holds: int


def rank(name: str) -> int:
    ending = name.rpartition(".")[2]
    if name == RESULT:
        return 16
    return _PREFERRED.index(ending) if ending in _PREFERRED else 8 if "." not in name else 26


class Column:
    """One feature, over all points."""

    def __init__(self, name: str, values: Sequence[Feature], place: int) -> None:
        self.name, self._by_value = name, dict[Feature, int]()
        for bit, value in enumerate(values):
            self._by_value[value] = self._by_value.get(value, 0) | 1 << bit
        numbers = (value for value in self._by_value if isinstance(value, int | float))
        self._numbers = sorted(number for number in numbers if not isinstance(number, bool))
        masks = (self._by_value[number] for number in self._numbers)
        self._below = [0, *itertools.accumulate(masks, operator.or_)]
        self._is_value = name.rpartition(".")[2] in VALUE_FEATURES
        self._is_combined = " " in name and name.split()[1] in "*-/"
        self._surcharge = rank(name) / 100 + place / 1e5 + 0.5 * self._is_combined

    def mask(self, condition: Condition) -> int:
        limit = condition.values[0]
        if condition.test in ("in", "not in"):
            groups = self._residues[condition.modulus] if condition.modulus else self._by_value
            inside = functools.reduce(operator.or_, (groups.get(v, 0) for v in condition.values))
            return inside if condition.test == "in" else sum(groups.values()) & ~inside
        find = bisect.bisect_left if condition.test in (">=", "<") else bisect.bisect_right
        lower = self._below[find(self._numbers, limit)]  # type: ignore[type-var]
        return lower if "<" in condition.test else self._below[-1] & ~lower

    def around(self, failing: int, passing: int) -> Iterator[Candidate]:
        """The tightest conditions that hold at all of these failing points."""
        return self._priced(self._conditions(self._values_at(failing), self._values_at(passing)))

    def splits(self, failing: int) -> Iterator[Candidate]:
        """Conditions that hold at only some of them."""
        fails = self._values_at(failing)
        numbers = [number for number in self._numbers if number in fails]
        words = [
            (Condition(self.name, "in", (v,)), 1.0) for v in fails if type(v) not in (int, float)
        ]
        edges = [] if " - " in self.name else numbers[:: max(len(numbers) // _SPLITS, 1)]
        limits = [(Condition(self.name, ">=", (edge,)), 1.0) for edge in edges]
        limits += [(Condition(self.name, "<=", (edge,)), 1.4) for edge in edges]
        tiles = [m for m in _MODULI[:6] if self._takes_residues and numbers and m < numbers[-1]]
        tests = (Condition(self.name, test, (0,), m) for m in tiles for test in ("in", "not in"))
        return self._priced(iter([*words, *limits, *((one, 1.4) for one in tests)]))

    def _priced(self, found: Iterator[tuple[Condition, float]]) -> Iterator[Candidate]:
        return (Candidate(one, price + self._surcharge, self.mask(one)) for one, price in found)

    def _values_at(self, points: int) -> set[Feature]:
        return {value for value, mask in self._by_value.items() if mask & points}

    @functools.cached_property
    def _takes_residues(self) -> bool:
        is_size = (
            not self._is_value and self.name != CALLS and not self.name.endswith(("rank", "bytes"))
        )
        is_plain = not self._is_combined or " / " in self.name
        return is_size and is_plain and all(isinstance(number, int) for number in self._numbers)

    @functools.cached_property
    def _residues(self) -> dict[int, dict[Feature, int]]:
        found: dict[int, dict[Feature, int]] = {modulus: {} for modulus in _MODULI}
        for modulus, groups in found.items():
            for number in self._numbers:
                groups[number % modulus] = groups.get(number % modulus, 0) | self._by_value[number]
        return found

    def _conditions(
        self, fails: set[Feature], passes: set[Feature]
    ) -> Iterator[tuple[Condition, float]]:
        name = self.name
        numbers = [number for number in self._numbers if number in fails]
        if len(numbers) < len(fails):
            if (
                passes - fails
                and len(fails) <= (5 if name.endswith("dtype") else 3)
                and not numbers
                and not (self._is_value and None in fails)  # That only says that it is empty.
            ):
                price = 1 + (len(fails) - 1) * (0.1 if name.endswith("dtype") else 0.6)
                price -= 0.1 * (fails == {"given"})  # Plainer than any fact about that operand.
                price -= 0.005 * (
                    fails == {True}
                )  # What is asked for is likelier than what is not.
                # That an axis or a list item is missing is a roundabout way to state a rank.
                price += (None in fails) * (1 if name.endswith("]") else 0.25)
                yield Condition(name, "in", tuple(sorted(fails, key=str))), price
            return
        low, high = numbers[0], numbers[-1]
        others = [number for number in self._numbers if number in passes]
        below, above = [n for n in others if n < low], [n for n in others if n > high]
        if " - " in name:
            tests = (
                (">", low > 0),
                ("<", high < 0),
                ("in", fails == {0}),
                ("not in", 0 not in fails),
            )
            yield from ((Condition(name, test, (0,)), 1.0) for test, holds in tests if holds)  # type: ignore[arg-type]
        elif not isinstance(low, int) or not isinstance(high, int):
            if below:
                yield Condition(name, ">=", (_rounded(low, math.floor),)), 1.1
            if above:
                yield Condition(name, "<=", (_rounded(high, math.ceil),)), 1.2
        else:
            if below:
                yield _threshold(name, int(below[-1]), low, rising=True), 1.0 + self._is_value / 2
            if above and name != CALLS:
                price = 1.0 if name.endswith("rank") else 1.5 + self._is_value
                yield _threshold(name, high, int(above[0]), rising=False), price
            if low == high and below and above:
                yield Condition(name, "in", (low,)), 1.8
            if self._takes_residues and len(numbers) >= 4:
                yield from self._residue_conditions(numbers)

    def _residue_conditions(self, numbers: Sequence[float]) -> Iterator[tuple[Condition, float]]:
        for modulus in (modulus for modulus in _MODULI if modulus < numbers[-1]):
            if modulus & (modulus - 1) and len(numbers) < 8:  # A few share one by chance.
                continue
            residues = {int(number) % modulus for number in numbers}
            price = 1.3 if modulus & (modulus - 1) == 0 else 2.2
            if len(residues) == 1:
                yield (
                    Condition(self.name, "in", (*residues,), modulus),
                    price + 0.5 * (max(residues) > 1),
                )
            elif 0 not in residues:
                yield Condition(self.name, "not in", (0,), modulus), price + 0.1 + modulus / 1e4


def columns_of(points: Sequence[Point], ignored: Collection[str]) -> dict[str, Column]:
    """Of features that are equal at every point, only the likeliest. Sizes also combine in pairs."""
    names = sorted(dict.fromkeys(name for point in points for name in point.features), key=rank)
    distinct: dict[tuple[Feature, ...], str] = {}
    for name in names:
        values = tuple(point.features.get(name) for point in points)
        if len(set(values)) > 1 and _aspect(name, values) not in ignored:
            distinct.setdefault(values, name)
    factors = [name for values, name in distinct.items() if _is_factor(name, values)]
    for first, second in itertools.permutations(factors[:_MOST_FACTORS], 2):
        pairs = [(point.features[first], point.features[second]) for point in points]
        divides = all(b and a % b == 0 for a, b in pairs)  # type: ignore[operator]
        is_axes = ".shape[" in first and ".shape[" in second
        for sign in "/" * divides + ("*" + "-" * is_axes) * (first < second):
            name = f"{first} {sign} {second}"
            distinct.setdefault(tuple(read(point.features, name) for point in points), name)
    return {
        name: Column(name, values, place) for place, (values, name) in enumerate(distinct.items())
    }


def _aspect(name: str, values: Sequence[Feature]) -> str:
    if name.rpartition(".")[2] not in VALUE_FEATURES:
        return name
    is_whole = name.endswith("repeats") or all(
        type(value) is int for value in values if value is not None
    )
    return INDICES if is_whole else FLOAT_VALUES


def _is_factor(name: str, values: Sequence[Feature]) -> bool:
    is_size = name.rpartition(".")[2].startswith(_FACTORS) or ("." not in name and name != CALLS)
    return is_size and all(type(value) is int for value in values) and len(set(values)) > 2


def _rounded(value: float, direction: Callable[[float], int]) -> float:
    """To three digits."""
    unit = 10.0 ** (math.floor(math.log10(abs(value) or 1)) - 2)
    return float(f"{direction(value / unit) * unit:.3g}")


def _threshold(name: str, below: int, above: int, rising: bool) -> Condition:
    """The edge lies between two tried values. Limits in kernels are round, so take the roundest."""
    edge = max(below, 0)
    for power in reversed(range(above.bit_length() + 1) if above > 0 else ()):
        if (edge := above >> power << power) >= max(below, 1):
            break
    if below < 0 or (below == 0 and above == 1):
        edge = below
    # At a round limit, "more than" is the commoner form, unless the limit itself was beyond.
    if edge == above:
        return Condition(name, ">=" if rising else "<", (edge,))
    return Condition(name, ">" if rising else "<=", (edge,))
