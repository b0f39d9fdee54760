"""Finds a fault's rule: vary one thing at a time, fit, and then try to refute the fit."""

import contextlib
import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from fuzzer.program import edits, probes
from fuzzer.program.cases import Site
from fuzzer.program.outcomes import Failure
from fuzzer.program.rules import Clause, Point, Rule
from fuzzer.program.steps import FLOAT_TYPES, Program
from fuzzer.rules.candidates import FLOAT_VALUES
from fuzzer.rules.fit import CRISP_PURITY, Fit, fit
from fuzzer.rules.identity import are_one
from fuzzer.rules.relevance import irrelevant_features, trust_in_passes, unusual_inputs
from fuzzer.rules.wording import rule_of, size_names
from fuzzer.triage import nearby
from fuzzer.triage.trial import Spent, Trial

_FRESH_POINTS, _FRESH_FAILURES = 160, 15  # That a rule must foretell before we are sure of it.
_FRESH_IN_A_HURRY = 32
_MOST_POINTS = 900
_BETWEEN_FITS = 12
_CHEAP_SECONDS = 0.05


@dataclass(frozen=True)
class Explanation:
    rule: Rule
    points: tuple[Point, ...]
    finished: bool = True  # More time would not have changed it.


def explain(
    trial: Trial,
    site: Site,
    relatives: Sequence[Program],
    known: Sequence[Point] = (),
    is_hurried: Callable[[], bool] = bool,
) -> Explanation:
    """`known`: the points of an earlier study, which this one goes on with.

    `is_hurried`: a rule that has held for a while will do for now.
    """
    return _Study(trial, site, relatives, known).run(is_hurried)


class _Study:
    def __init__(
        self, trial: Trial, site: Site, relatives: Sequence[Program], known: Sequence[Point]
    ) -> None:
        self._trial, self._site = trial, site
        trial.confidence = (
            0.95  # The fit allows for luck, and more cases tell more than more tries.
        )
        self._base, self._step = trial.case.program, trial.case.failure.step
        self._rng = random.Random(len(known))
        self._near = nearby.Neighbourhood(self._base, relatives, self._rng)
        self._ignored, self._trust = irrelevant_features(self._base), trust_in_passes(trial.case)
        self._points = list(known) or [
            Point(site.kernel.features, self._base.sizes, True, trial.case.failure.look())
        ]
        self._known, self._kept = len(known), list(self._points)  # An id must not be used again.
        self._sources: dict[int, tuple[Program, Failure]] = {
            id(self._points[0]): (self._base, trial.case.failure)
        }
        self._fresh: list[
            Point
        ] = []  # Those that the fit has foretold since it last changed its form.
        self._elsewhere: list[Clause] = []  # Where other faults of the same kernel strike.
        self._costly = trial.case.failure.symptom == "hang"
        self._fitted = Fit(((),), 0, 0, 1, 0)

    def run(self, is_hurried: Callable[[], bool]) -> Explanation:
        finished = False
        with contextlib.suppress(Spent):
            if len(self._points) < _FRESH_POINTS // 2:
                self._one_at_a_time()
            self._refit()
            self._challenge(is_hurried)
            finished = True
        self._refit(least_strays=1)
        rule = rule_of(self._fitted, self._trial.case, self._site, self._points, self._fresh)
        return Explanation(replace(rule, sure=self._is_sure()), tuple(self._points), finished)

    def _is_tested(self) -> bool:
        return (
            len(self._fresh) >= _FRESH_POINTS
            and sum(p.failed for p in self._fresh) >= _FRESH_FAILURES
        )

    def _is_sure(self) -> bool:
        return self._is_tested() and self._fitted.is_telling

    def _challenge(self, is_hurried: Callable[[], bool]) -> None:
        moves = itertools.cycle(
            (
                self._afar,
                self._close,
                self._afar,
                self._leap,
                self._afar,
                self._between_rivals,
                self._afar,
                self._leap,
            )
        )
        fitted_at, doubts = len(self._points), 0
        seen = set(map(self._essence, self._points))
        for _ in range(_MOST_POINTS):
            if (self._is_tested() and not doubts) or len(self._points) >= _MOST_POINTS:
                return
            if len(self._fresh) >= _FRESH_IN_A_HURRY and not doubts and is_hurried():
                raise Spent
            for point in next(moves)():
                is_foretold = point.failed == self._fitted.holds(point)
                if is_foretold and self._essence(point) in seen:  # It would be no new evidence.
                    continue
                seen.add(self._essence(point))
                self._points.append(point)
                self._fresh += [point] * is_foretold
                doubts += not is_foretold
            if doubts and len(self._points) >= fitted_at + _BETWEEN_FITS:
                self._refit()
                fitted_at, doubts = len(self._points), 0

    def _essence(self, point: Point) -> tuple[object, ...]:
        values_matter = FLOAT_VALUES not in self._ignored
        return tuple(v for v in point.features.values() if values_matter or type(v) is not float)

    def _tried(self, program: Program) -> Iterator[Point]:
        if point := self._probe(program, True, expected=self._fitted):
            yield point

    def _afar(self) -> Iterator[Point]:
        return self._tried(self._near.draw_afar())

    def _close(self) -> Iterator[Point]:
        return self._tried(self._near.draw())

    def _leap(self) -> Iterator[Point]:
        """From any failing case, change one thing by a lot. If that is a surprise, find the edge."""
        start = self._rng.choice(
            [self._sources[id(p)][0] for p in self._points if id(p) in self._sources]
        )
        end = self._near.leap_from(start)
        if (point := self._probe(end, True, expected=self._fitted)) is None:
            return
        yield point
        moved = [name for name, size in end.sizes.items() if start.sizes.get(name, size) != size]
        is_news = self._fitted.holds(point) or self._rng.random() < 0.15
        if len(moved) == 1 and not point.failed and is_news and not self._costly:
            failing, passing = start.sizes[moved[0]], end.sizes[moved[0]]
            while abs(failing - passing) > max(1, failing // 200):
                middle = max(math.isqrt(failing * passing), min(failing, passing) + 1)
                if (
                    point := self._probe(edits.with_sizes(start, {moved[0]: middle}), False)
                ) is None:
                    return
                yield point
                failing, passing = (middle, passing) if point.failed else (failing, middle)

    def _between_rivals(self) -> Iterator[Point]:
        """A case on which the best rule and one that is nearly as good disagree, going by its sizes."""
        clauses = (self._fitted.clauses[0], *self._fitted.rivals)
        features = {condition.feature for clause in clauses for condition in clause}
        names = {name: size_names(name, self._points[:60]) for name in features if clauses[1:]}
        program = self._near.draw()
        for _ in range(12 * any(names.values())):
            sizes = (program := self._near.leap_from(self._near.draw())).sizes
            foretold = {
                name: math.prod(sizes.get(n, 1) for n in some)
                for name, some in names.items()
                if some
            }
            verdicts = {
                all(c.holds(foretold) for c in clause if c.feature in foretold)
                for clause in clauses
            }
            if len(verdicts) > 1:
                break
        return self._tried(program)

    def _refit(self, least_strays: int = 6) -> None:
        """Failures in a region apart are another fault's, and get their own triage."""
        fitted = fit(self._points, self._ignored, self._trust)
        own = Rule(
            "",
            fitted.clauses[0],
            others=tuple(
                one for one in fitted.clauses[1:] if are_one(fitted.clauses[0], one, self._points)
            ),
        )
        strays = [p for p in self._points[self._known :] if p.failed and not own.holds(p.features)]
        # A clause that rests on a few failures may yet turn out to be part of the first.
        if len(strays) >= least_strays and self._is_clear(fitted, own):
            for point in sorted(strays, key=lambda point: self._sources[id(point)][0].cost())[:2]:
                self._trial.on_other(*self._sources[id(point)])
            self._elsewhere += [clause for clause in fitted.clauses if clause not in own.clauses]
            gone = set(map(id, strays))
            self._points = [point for point in self._points if id(point) not in gone]
            self._fresh = [point for point in self._fresh if id(point) not in gone]
            fitted = fit(self._points, self._ignored, self._trust)
        if fitted.form() != self._fitted.form():
            self._fresh = []
        self._fitted = fitted

    def _is_clear(self, fitted: Fit, own: Rule) -> bool:
        """Where the fault shows only by luck, its strays would be filed again and again."""
        inside = [point.failed for point in self._points if own.holds(point.features)]
        is_flaky = not self._trial.case.rate.never_missed
        return fitted.is_telling and (is_flaky or sum(inside) >= CRISP_PURITY * len(inside))

    def _one_at_a_time(self) -> None:
        base = self._base
        names = sorted(base.sizes, key=lambda name: -base.sizes[name])
        for name in names:
            self._sizes(name, [base.sizes[name] - 1, base.sizes[name] // 2])
        edges = [name for name in names if base.sizes[name] > 8]
        for lower, higher in itertools.permutations(edges[:3], 2):  # Two limits, or one product?
            traded = {lower: base.sizes[lower] * 7 // 8, higher: base.sizes[higher] * 3 // 2}
            if traded[higher] <= base.limits_of(higher)[1]:
                self._record(edits.with_sizes(base, traded))
        self._each(self._near.shared_out(3 if self._costly else 12), edited=True)
        self._dtypes(names[0] if names else None)
        self._each(nearby.other_calls(base, self._step), edited=True)
        for name in names:
            self._upwards(name)
        self._each(nearby.other_values(base))
        self._scale_down()
        layouts = list(nearby.other_layouts(base))
        is_plain = not base.odd_layouts()
        self._each(
            self._rng.sample(
                layouts, min(len(layouts), 2 if self._costly else 10 if is_plain else 60)
            )
        )
        self._each(self._near.relatives_at_edge() if not self._costly else (), edited=True)

    def _dtypes(self, largest: str | None) -> None:
        """A dtype that passes may only be smaller in bytes."""
        for program in nearby.other_dtypes(self._base):
            if self._record(program) is False and largest and (size := program.sizes[largest]) > 8:
                for doubled in 2 * size - 1, 2 * size, 2 * size + 1:
                    larger = edits.with_sizes(program, {largest: doubled})
                    if doubled > program.limits_of(largest)[1] or self._record(larger):
                        break

    def _each(self, programs: Iterable[Program], edited: bool = False) -> None:
        for program in programs:
            if program != self._base:
                self._record(program, edited)

    def _record(self, program: Program, edited: bool = False) -> bool | None:
        """Whether it fails, or None if that can't be told."""
        if point := self._probe(program, edited):
            self._points.append(point)
        return point.failed if point else None

    def _size(self, name: str, size: int) -> bool | None:
        low, high = self._base.limits_of(name)
        program = edits.with_sizes(self._base, {name: size})
        if not max(low, 1) <= size <= high or program.cost() > max(self._near.most_cost, 2**21):
            return None
        return self._record(program)

    def _sizes(self, name: str, sizes: Iterable[int]) -> None:
        for size in dict.fromkeys(sizes):
            if size != self._base.sizes[name]:
                self._size(name, size)

    def _upwards(self, name: str) -> None:
        """Look for a period, for round sizes that pass, and for the top of a band."""
        size = self._base.sizes[name]
        if self._costly:
            self._sizes(name, [size + 1, size * 2] if size > 8 else [3])
            return
        if size <= 8:
            self._sizes(name, [size + 1, 8, 33, 257])
            return
        tiles = [2**power for power in range(min(size.bit_length(), 11) + 1)]
        period = next((step for step in tiles if self._size(name, size + step)), None)
        self._sizes(name, [-(-size // tile) * tile for tile in tiles] + [size + 3, size + 6])
        if period is None:
            return
        self._sizes(name, [size + 3 * period, size + 5 * period, size - period])
        inside, step = size + period, 2 * period
        while (failed := self._size(name, size + step)) and step < 64 * size:
            inside, step = size + step, step * (2 if step >= size // 4 else 4)
        outside = size + step
        while failed is False and outside - inside > period:
            middle = inside + (outside - inside) // (2 * period) * period
            inside, outside = (middle, outside) if self._size(name, middle) else (inside, middle)

    def _scale_down(self) -> None:
        for step in unusual_inputs(self._base):
            if (step.dtype or self._base.dtype) in FLOAT_TYPES and step.values.kind != "nonfinite":
                tiny = max(abs(step.values.low), abs(float(step.values.high))) < 1  # type: ignore[arg-type]
                failing, passing = 0.0, 16.0 if tiny else -14.0  # Octaves.
                for _ in range(11):
                    middle = (failing + passing) / 2
                    if self._record(nearby.scaled(self._base, step, 2**middle)):
                        failing = middle
                    else:
                        passing = middle

    def _probe(self, program: Program, edited: bool, expected: Fit | None = None) -> Point | None:
        """Some values happen to hide a wrong result, so a surprising pass is tried with others."""
        case, program = self._trial.case, probes.thinned(program, self._step)
        for attempt in range(4):
            outcome = self._trial.run(program, self._site.focus, edited and program.cost() < 2**22)
            failed = case.matches(outcome.failure)
            site = self._site.kernel
            launches = [
                kernel
                for kernel in outcome.kernels
                if (kernel.name, kernel.backward, kernel.by_oracle)
                == (site.name, site.backward, site.by_oracle)
            ]
            if not launches and outcome.verdict == "passed":
                self._near.forget(program.step(self._step))
            if not launches or not (failed or outcome.verdict == "passed"):
                return None
            point = Point(launches[-1].features, program.sizes, failed)
            if outcome.failure:
                point = replace(point, look=outcome.failure.look(), extent=outcome.failure.extent())
                is_elsewhere = any(Rule("", one).holds(point.features) for one in self._elsewhere)
                if is_elsewhere and not self._fitted.holds(point):
                    return None
                self._sources[id(point)] = program, outcome.failure
                self._kept.append(point)
            surprising = expected.holds(point) if expected else attempt < 1
            cheap = outcome.seconds * outcome.tries < _CHEAP_SECONDS or attempt < 1
            if failed or not case.silent or not surprising or not cheap:
                break
            program = edits.reseeded(program, 101)
        return point
