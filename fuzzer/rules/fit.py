"""The simplest conjunction that holds at every failing point and at no passing one."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from fuzzer.program.rules import CALLS, VALUE_FEATURES, Condition, Feature, Point, read

FLOAT_VALUES, INDICES = "float values", "integer values"
_MOST_CONDITIONS = 5
_MODULI = (2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 3, 5, 6, 7)
_GREY = 0.1  # A threshold on float values is blurred by whatever else is in the tensor.
# Among features that explain the same points, the earlier is the likelier cause.
_PREFERRED = """dtype shape[dim] gapped channels_last strided offset expanded shape[-1] shape[-2] numel rows
    slices rank shape[1] shape[0] plane batches bytes magnitude max min spread""".split()


@dataclass(frozen=True)
class Fit:
    conditions: tuple[Condition, ...]
    cost: float
    exact: bool

    def holds(self, point: Point) -> bool:
        return all(condition.holds(point.features) for condition in self.conditions)

    def contradicted_by(self, point: Point) -> bool:
        if point.failed:
            return not self.holds(point)
        return not any(_excludes(condition, point) for condition in self.conditions)


@dataclass(frozen=True)
class _Candidate:
    condition: Condition
    cost: float
    excluded: int  # A bit for each passing point.


def fit(points: Sequence[Point], ignored: Collection[str] = ()) -> Fit:
    """`ignored` lists the aspects that are known not to matter: FLOAT_VALUES, INDICES, CALLS."""
    failing = [point for point in points if point.failed]
    passing = [point for point in points if not point.failed]
    names = dict.fromkeys(name for point in points for name in point.features)
    plain = [name for name in names if _aspect(name, points) not in ignored]
    everything = 2 ** len(passing) - 1
    candidates = _candidates(plain, failing, passing)
    chosen = _cover(candidates, everything)
    if chosen is None or len(chosen) > 2:
        candidates += _candidates(_combined(plain, failing), failing, passing)
        chosen = _cover(candidates, everything)
    exact = chosen is not None
    chosen = _outline(candidates, everything) if chosen is None else chosen
    conditions = sorted(
        _relaxed([c.condition for c in chosen], failing, passing),
        key=lambda c: (_rank(c.feature), c.feature, c.modulus, "<" in c.test),
    )
    return Fit(tuple(conditions), sum(candidate.cost for candidate in chosen), exact)


def _aspect(name: str, points: Sequence[Point]) -> str:
    if name.rpartition(".")[2] not in VALUE_FEATURES:
        return name
    return INDICES if all(type(p.features.get(name, 0)) is int for p in points) else FLOAT_VALUES


def _relaxed(
    conditions: list[Condition], failing: Sequence[Point], passing: Sequence[Point]
) -> list[Condition]:
    """A threshold need only exclude what the other conditions let through."""
    for place, condition in enumerate(conditions):
        if condition.test[0] in "<>" and type(condition.values[0]) is int:
            others = conditions[:place] + conditions[place + 1 :]
            left = [point for point in passing if not any(_excludes(c, point) for c in others)]
            fails, passes = (
                {read(p.features, condition.feature) for p in ps} for ps in (failing, left)
            )
            found = (c for c, _ in _conditions(condition.feature, fails, passes))
            conditions[place] = next(
                (c for c in found if c.test[0] == condition.test[0]), condition
            )
    return conditions


def _rank(name: str) -> int:
    ending = name.rpartition(".")[2]
    return _PREFERRED.index(ending) if ending in _PREFERRED else 8 if "." not in name else 22


def _combined(names: Sequence[str], failing: Sequence[Point]) -> list[str]:
    """Products and differences of the axes that vary."""
    axes = {
        tuple(point.features.get(name) for point in failing): name
        for name in sorted(names, key=_rank, reverse=True)
        if ".shape[" in name
    }
    varying = [name for values, name in axes.items() if len(set(values)) > 1 and None not in values]
    pairs = itertools.combinations(varying[:10], 2)
    return [f"{first} {sign} {second}" for first, second in pairs for sign in "*-"]


def _candidates(
    names: Sequence[str], failing: Sequence[Point], passing: Sequence[Point]
) -> list[_Candidate]:
    cheapest: dict[int, _Candidate] = {}
    for place, name in enumerate(names):
        fails = {read(point.features, name) for point in failing}
        passes = {read(point.features, name) for point in passing}
        surcharge = _rank(name) / 100 + place / 1e5 + 0.6 * (" * " in name or " - " in name)
        for condition, cost in _conditions(name, fails, passes):
            excluded = sum(1 << bit for bit, p in enumerate(passing) if _excludes(condition, p))
            if condition.needs_values():  # Its grey zone alone must not carry it.
                if (
                    3 * sum(not _is_grey(condition, p) for p in passing if _excludes(condition, p))
                    < excluded.bit_count()
                ):
                    continue
            candidate = _Candidate(condition, cost + surcharge, excluded)
            if excluded and candidate.cost < cheapest.get(excluded, _NOTHING).cost:
                cheapest[excluded] = candidate
    return list(cheapest.values())


_NOTHING = _Candidate(Condition("", "in", ()), math.inf, 0)


def _is_grey(condition: Condition, point: Point) -> bool:
    value, limit = point.features.get(condition.feature), condition.values[0]
    if not isinstance(value, float) or not isinstance(limit, float) or not condition.needs_values():
        return False
    return abs(value - limit) < _GREY * abs(limit)


def _excludes(condition: Condition, point: Point) -> bool:
    return not condition.holds(point.features) or _is_grey(condition, point)


def _conditions(
    name: str, fails: set[Feature], passes: set[Feature]
) -> Iterator[tuple[Condition, float]]:
    """Conditions that hold for every failing value, with the price of each."""
    if not all(type(value) in (int, float) for value in fails):
        if passes - fails and len(fails) <= 3 and not any(type(v) in (int, float) for v in fails):
            price = 1 + (len(fails) - 1) * (0.1 if name.endswith("dtype") else 0.6)
            price -= 0.1 * (fails == {"given"})  # Plainer than any fact about that operand.
            price -= 0.005 * (fails == {True})  # What is asked for is likelier than what is not.
            # That an axis or a list item is missing is a roundabout way to state a rank.
            price += (None in fails) * (1 if name.endswith("]") else 0.25)
            yield Condition(name, "in", tuple(sorted(fails, key=str))), price
        return
    numbers = sorted(value for value in fails if isinstance(value, int | float))
    others = [value for value in passes if isinstance(value, int | float)]
    low, high, is_value = numbers[0], numbers[-1], name.rpartition(".")[2] in VALUE_FEATURES
    below, above = [n for n in others if n < low], [n for n in others if n > high]
    if " - " in name:
        tests = (">", low > 0), ("<", high < 0), ("in", fails == {0}), ("not in", 0 not in fails)
        yield from ((Condition(name, test, (0,)), 1.0) for test, holds in tests if holds)  # type: ignore[arg-type]
        return
    if not isinstance(low, int) or not isinstance(high, int):
        if below:
            yield Condition(name, ">=", (_rounded(low, math.floor),)), 1.1
        if above:
            yield Condition(name, "<=", (_rounded(high, math.ceil),)), 1.2
        return
    if below:
        yield _threshold(name, int(max(below)), low, rising=True), 1.0 + is_value / 4
    if above and name != CALLS:
        yield (
            _threshold(name, high, int(min(above)), rising=False),
            1.0 if name.endswith("rank") else 1.4,
        )
    if low == high and below and above:
        yield Condition(name, "in", (low,)), 1.8
    if is_value or name == CALLS or name.endswith(("rank", "bytes")) or len(numbers) < 3:
        return
    for modulus in (modulus for modulus in _MODULI if modulus < high):
        residues = {int(number) % modulus for number in numbers}
        price = 1.2 if modulus & (modulus - 1) == 0 else 1.6
        if len(residues) == 1:
            yield Condition(name, "in", (*residues,), modulus), price
        elif 0 not in residues:
            yield Condition(name, "not in", (0,), modulus), price + 0.1 + modulus / 1e4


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


def _cover(candidates: Sequence[_Candidate], everything: int) -> list[_Candidate] | None:
    """The cheapest set that excludes every passing point, by branch and bound."""
    useful = [
        one
        for one in sorted(candidates, key=lambda c: c.cost)
        if not any(
            other.cost < one.cost and one.excluded & ~other.excluded == 0 for other in candidates
        )
    ]
    options = [
        [c for c in useful if c.excluded >> bit & 1] for bit in range(everything.bit_length())
    ]
    hardest_first = sorted(range(len(options)), key=lambda bit: len(options[bit]))
    best: list[_Candidate] | None = None
    least, visits = math.inf, 0

    def search(chosen: list[_Candidate], cost: float, left: int) -> None:
        nonlocal best, least, visits
        visits += 1
        if not left and cost < least:
            best, least = chosen, cost
        if not left or len(chosen) == _MOST_CONDITIONS or cost + 1 >= least or visits > 50_000:
            return
        bit = next(bit for bit in hardest_first if left >> bit & 1)
        for one in sorted(options[bit], key=lambda c: -(c.excluded & left).bit_count()):
            search([*chosen, one], cost + one.cost, left & ~one.excluded)

    search([], 0, everything)
    return best


def _outline(candidates: Sequence[_Candidate], left: int) -> list[_Candidate]:
    """Where nothing fits: the few conditions that exclude most of the passing points."""
    chosen: list[_Candidate] = []
    least = max(2, left.bit_count() // 20)  # One that excludes fewer is likely a coincidence.
    while candidates and len(chosen) < _MOST_CONDITIONS - 1:
        best = max(candidates, key=lambda c: (c.excluded & left).bit_count() / c.cost)
        if (best.excluded & left).bit_count() < least:
            break
        chosen.append(best)
        left &= ~best.excluded
    return chosen
