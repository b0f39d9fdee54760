"""Finds a fault's rule: vary one thing at a time, fit, and then test the fit on fresh cases."""

import contextlib
import itertools
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from fuzzer.program import edits, probes
from fuzzer.program.cases import Site
from fuzzer.program.outcomes import Failure
from fuzzer.program.rules import Point, Rule
from fuzzer.program.steps import FLOAT_TYPES, Program
from fuzzer.rules.fit import Fit, fit
from fuzzer.rules.relevance import irrelevant_features, unusual_inputs
from fuzzer.rules.wording import rule_of
from fuzzer.triage import nearby
from fuzzer.triage.trial import Spent, Trial

_FRESH_POINTS = 60
_ROUNDS = 5
_CHEAP_SECONDS = 0.05


@dataclass(frozen=True)
class Explanation:
    rule: Rule
    points: tuple[Point, ...]


def explain(trial: Trial, site: Site, relatives: Sequence[Program]) -> Explanation:
    return _Study(trial, site, relatives).run()


def retest(
    trial: Trial, site: Site, relatives: Sequence[Program], points: Sequence[Point]
) -> Explanation:
    """Tests on fresh cases the rule that fits the points of findings that were merged."""
    return _Study(trial, site, relatives, points).run()


class _Study:
    def __init__(
        self, trial: Trial, site: Site, relatives: Sequence[Program], known: Sequence[Point] = ()
    ) -> None:
        self._is_retest = bool(known)
        self._trial, self._site = trial, site
        self._base, self._step = trial.case.program, trial.case.failure.step
        self._near = nearby.Neighbourhood(self._base, relatives, random.Random(0))
        self._ignored = irrelevant_features(self._base)
        self._points = list(known) or [Point(site.kernel.features, self._base.sizes, True)]
        self._sources: dict[int, tuple[Program, Failure]] = {}
        self._fresh: list[Point] = []  # Drawn since the fit last changed.
        self._costly = trial.case.failure.symptom == "hang"

    def run(self) -> Explanation:
        with contextlib.suppress(Spent):
            if not self._is_retest:
                self._one_at_a_time()
        fitted = self._fit()
        with contextlib.suppress(Spent):
            for _ in range(_ROUNDS * _FRESH_POINTS):
                if len(self._fresh) == _FRESH_POINTS:
                    break
                if point := self._probe(self._near.draw(), True, expected=fitted):
                    fitted = self._absorb(point, fitted)
        # A rule that hardly any fresh case falls inside has only been fitted, not tested.
        inside = sum(point.failed for point in self._fresh)
        untested = len(self._fresh) > _FRESH_POINTS // 2 and inside < 3
        fitted = replace(fitted, exact=fitted.exact and len(self._points) > 3 and not untested)
        rule = rule_of(fitted, self._trial.case, self._site, self._points, self._fresh)
        return Explanation(rule, tuple(self._points))

    def _absorb(self, point: Point, fitted: Fit) -> Fit:
        self._points.append(point)
        if not fitted.contradicted_by(point):
            self._fresh.append(point)
            return fitted
        refitted = self._fit() if fitted.exact else fit(self._points, self._ignored)
        if refitted.exact and refitted.conditions != fitted.conditions:
            self._fresh = []
        elif self._points[-1] is point:
            self._fresh.append(point)
        return refitted

    def _fit(self) -> Fit:
        """A few failures that spoil a simple rule are another fault's, and get their own triage."""
        whole = fit(self._points, self._ignored)
        if self._is_retest or (whole.exact and len(whole.conditions) <= 3):
            return whole
        failures = [point for point in self._points if point.failed]
        kept = [point for point in self._points if not point.failed] + failures[:1]
        fitted = fit(kept, self._ignored)
        strays: list[Point] = []
        for point in failures[1:]:
            wider = fitted if fitted.holds(point) else fit([*kept, point], self._ignored)
            if wider.exact and wider.cost <= max(fitted.cost + 1, 3):
                kept, fitted = [*kept, point], wider
            elif len(strays := [*strays, point]) > len(failures) // 4:
                return whole
        if not fitted.exact or (whole.exact and whole.cost <= fitted.cost + 1):
            return whole
        stray_ids = {id(point) for point in strays if not fitted.holds(point)}
        for point in strays[:3]:
            self._trial.on_other(*self._sources[id(point)])
        self._points = [point for point in self._points if id(point) not in stray_ids]
        self._fresh = [point for point in self._fresh if id(point) not in stray_ids]
        return fitted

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
        self._dtypes(names[0] if names else None)
        self._each(nearby.other_calls(base, self._step), edited=True)
        for name in names:
            self._upwards(name)
        self._each(nearby.other_values(base))
        self._scale_down()
        self._each(itertools.islice(nearby.other_layouts(base), 2 if self._costly else None))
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
            self._sizes(name, [size + 1, size + 2, 8, 16, 33, 128, 257])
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
        for attempt in range(8):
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
                self._sources[id(point)] = program, outcome.failure
            surprising = expected.contradicted_by(point) if expected else attempt < 3
            cheap = outcome.seconds * outcome.tries < _CHEAP_SECONDS or attempt < 1
            if failed or not case.silent or not surprising or not cheap:
                break
            program = edits.reseeded(program, 101)
        return point
