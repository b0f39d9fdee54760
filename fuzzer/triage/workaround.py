"""Tries workarounds, cheapest first, until one makes the fault go away."""

import contextlib
import itertools
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from msgspec.structs import replace

from fuzzer import backends
from fuzzer.corpus.finding import Finding
from fuzzer.program import edits
from fuzzer.program.cases import Case, Site
from fuzzer.program.outcomes import Outcome, Verdict
from fuzzer.program.protocol import Avoid, Request
from fuzzer.program.stacks import Stack
from fuzzer.program.steps import Program
from fuzzer.program.workarounds import Route, Workaround, formula_for
from fuzzer.render.workarounds import route_of, routes_of
from fuzzer.triage.nearby import Neighbourhood, other_dtypes
from fuzzer.triage.trial import Budget, Relatives, Runs, Spent, avoid_of, careful, wait_for

_TRANSFERS = ("upload", "download", "copy")
_FRESH_CASES, _LEAST_FRESH_CASES, _MOST_DRAWS = 20, 3, 120
_ORIGINAL_COST = 2**25
_MEMORY = {
    "formula": "a few float32 intermediates, the size of the result or of attention's scores",
    "contiguous": "a copy of each operand",
    "dtype": "a wider copy of each operand and result",
    "halves": "a copy of the operands and the result",
    "cpu": "a host copy of each operand and result",
}


def candidates(site: Site, stack: Stack, whole: bool) -> Iterator[Workaround]:
    """Cheapest first. For a whole kernel, those that never launch it come first, as the surest."""
    kernel, features = site.kernel.name, site.kernel.features
    dtype = str(next((value for name, value in features.items() if name.endswith(".dtype")), ""))
    on_cpu = [Workaround("cpu", whole=whole)] * (kernel not in _TRANSFERS and stack.type != "cpu")
    if formula_for(kernel):
        yield Workaround("formula", whole=whole)
    yield from on_cpu * whole
    if any(
        value is True for name, value in features.items() if name.endswith((".strided", ".offset"))
    ):
        yield Workaround("contiguous", whole=whole)
    if kernel not in _TRANSFERS and "float" in dtype and dtype != "float64":
        yield Workaround("dtype", "float64" if dtype == "float32" else "float32", whole=whole)
    axes = {
        "mm": ("rows", "columns", "inner"),
        "bmm": ("inner", "rows", "columns"),
        "sum": ("dim",),
    }
    yield from (Workaround("halves", axis) for axis in axes.get(kernel, ()) if not whole)
    yield from (replace(one, whole=whole) for one in backends.workarounds_for(stack, kernel))
    yield from on_cpu * (not whole)


@dataclass
class Search:
    runner: Runs
    finding: Finding
    others: tuple[Route, ...]  # A workaround may launch other faults' kernels.
    avoid: tuple[Avoid, ...]  # Other faults that have no workaround.
    relatives: Sequence[Program]
    budget: Budget
    _deadline: float = 0
    _found: dict[bool, list[tuple[Program, bool]]] = field(default_factory=dict)

    @property
    def case(self) -> Case:
        return self.finding.case

    def find(self, whole: bool, most: int | None = None) -> Workaround | None:
        """`most`: how many candidates to try."""
        assert self.finding.site
        self._deadline = time.monotonic() + 3 * self.budget.seconds
        with contextlib.suppress(Spent):
            if not self._has_control():
                return None
            for workaround in itertools.islice(
                candidates(self.finding.site, self.case.stack, whole), most
            ):
                routes = (*self.others, route_of(self.finding, workaround))
                if (fresh := self.verify(routes, whole)) is not None:
                    where = "calls of the kernel" if whole else "cases inside the rule"
                    verified = f"the shrunk case and {fresh} fresh {where} pass"
                    return replace(
                        workaround, verified=verified, cost=self._cost(workaround, routes)
                    )
        return None

    def _has_control(self) -> bool:
        """The case must fail with all but the workaround in place, or any workaround would pass."""
        if self.finding.takedowns:  # Not worth another. Without the others, it is known to fail.
            self.others = ()
            return True
        for others in [self.others, ()] if self.others else [()]:
            self.others = others
            if self.case.matches(self._run(self.case.program, self.others).failure):
                return True
        return False

    def verify(self, routes: tuple[Route, ...], whole: bool) -> int | None:
        """How many fresh cases passed, or None if anything that it should mend still fails."""
        self._deadline = max(self._deadline, time.monotonic() + self.budget.seconds / 2)
        if self._run(self.case.program, routes).verdict != "passed":
            return None
        original = self.finding.original
        is_needed = original.program.has_loop() or original.program.deferred
        full = (
            original.program if is_needed else edits.only(original.program, original.failure.step)
        )
        if self.runner.fits(full) and full.cost() <= max(
            _ORIGINAL_COST, 4 * self.case.program.cost()
        ):
            if not self._is_mended(full, routes, whole):
                return None
        inside = self._inside(whole)
        passed, started = 0, time.monotonic()
        self._deadline = max(self._deadline, started + self.budget.seconds / 2)
        for program, is_optional in inside:
            if (
                is_optional
                and passed >= _LEAST_FRESH_CASES
                and time.monotonic() - started > self.budget.seconds / 30
            ):
                break
            if (is_mended := self._is_mended(program, routes, whole)) is False:
                return None
            passed += is_mended == "passed"
        return passed if passed >= _LEAST_FRESH_CASES else None

    def _is_mended(
        self, program: Program, routes: tuple[Route, ...], whole: bool
    ) -> Verdict | Literal[False]:
        """A refusal is the workaround's own doing, unless the call is refused without it too."""
        assert self.finding.site
        covered = self.finding.site.kernel.name if whole else None  # With its other faults.
        avoid = tuple(one for one in self.avoid if one.rule.kernel != covered)
        outcome = self._run(program, routes, avoid=avoid)
        if (
            outcome.verdict in ("unsupported", "invalid", "fuzzer error")
            and program.dtype != "float64"
        ):
            if self._run(program, (), avoid=self._steering(True), judge=False).verdict in (
                "passed",
                "avoided",
            ) and self._is_valid(program):
                return False
        return (
            False if outcome.failure and outcome.failure.symptom != "imprecise" else outcome.verdict
        )

    def _is_valid(self, program: Program) -> bool:
        return self._run(program, (), on_host=True).verdict in ("passed", "failed", "inconclusive")

    def _steering(self, whole: bool) -> tuple[Avoid, ...]:
        rule = route_of(self.finding, Workaround("cpu", whole=whole)).rule
        return Avoid(self.finding.id, rule, fatal=True, ops=None), *self.avoid

    def _inside(self, whole: bool) -> list[tuple[Program, bool]]:
        """Cases inside the rule, each with whether it may be left out. Every dtype has one that may not.

        Steering tells which they are, without provoking the fault. It must be asked with no
        workaround on, since another backend launches other kernels.
        """
        if whole in self._found:
            return self._found[whole]
        near = Neighbourhood(self.case.program, self.relatives, random.Random(1))
        draws = (draw() for _ in range(_MOST_DRAWS // 2) for draw in (near.draw, near.draw_afar))
        drawn = itertools.chain(
            ((one, False) for one in other_dtypes(self.case.program)),
            ((one, True) for one in draws),
        )
        found, started = self._found.setdefault(whole, []), time.monotonic()
        for program, is_optional in drawn:
            hurried = whole or time.monotonic() - started > self.budget.seconds / 30
            if len(found) >= (3 * _LEAST_FRESH_CASES if hurried else _FRESH_CASES):
                break
            if self.runner.fits(program):
                request = Request(program, judge=False, avoid=self._steering(whole))
                outcome = self.runner.run(
                    request, fresh=program.has_loop(), wait=wait_for(self.case.failure)
                )
                if outcome.verdict == "avoided" and outcome.reason == self.finding.id:
                    found.append((program, is_optional))
        return found

    def _run(self, program: Program, routes: tuple[Route, ...], **options: object) -> Outcome:
        if time.monotonic() > self._deadline or self.runner.takedowns >= self.budget.takedowns:
            raise Spent
        rate, is_shrunk = self.case.rate, program is self.case.program
        tries = rate.tries_to_see(0.9999) if is_shrunk else rate.tries_to_explore(0.9)
        request = careful(program, tries=tries, seconds=self.budget.seconds / 2, **options)
        fresh = self.case.first_call or (program.has_loop() and program is self.case.program)
        return self.runner.run(
            request, fresh=fresh, wait=wait_for(self.case.failure), routes=routes
        )

    def _cost(self, workaround: Workaround, routes: tuple[Route, ...]) -> str:
        """Against the same call, or where that would die, against one just outside the rule."""
        program = plain = self.case.program
        if not self.case.silent and program.sizes:
            name = max(program.sizes, key=lambda name: program.sizes[name])
            plain = edits.with_sizes(program, {name: program.sizes[name] - 1})
        with_it, without = self._measure(program, routes), self._measure(plain, ())
        text = f"{with_it.device_seconds * 1e3:.2g} ms on the shrunk case"
        if without.verdict == "passed":
            text += f", against {without.device_seconds * 1e3:.2g} ms " + (
                "without" if plain is program else "just outside the rule"
            )
        if with_it.peak_bytes:
            return f"{text}; peak device memory {with_it.peak_bytes:,} bytes, against {without.peak_bytes:,}"
        return f"{text}; memory: {_MEMORY.get(workaround.kind, 'nothing more')}"

    def _measure(self, program: Program, routes: tuple[Route, ...]) -> Outcome:
        request = careful(program, judge=False, measure=True)
        runs = [self.runner.run(request, fresh=True, wait="short", routes=routes)]
        if runs[0].verdict == "passed" and not program.has_loop():
            runs += [self.runner.run(request, routes=routes) for _ in range(2)]
        return min(runs, key=lambda outcome: outcome.device_seconds)


def search_for(
    runner: Runs,
    finding: Finding,
    applied: Sequence[Finding],
    others: Sequence[Finding],
    relatives: Sequence[Program],
    budget: Budget,
) -> Search | None:
    """`applied`: those whose workarounds are on. The rest of `others` are steered around."""
    if finding.site is None or finding.case.failure.region:
        return None
    kernel = finding.site.kernel.name
    # A twin's workaround or rule would hide this fault, and make anything look like a cure.
    routes = routes_of(
        one
        for one in applied
        if one.id == finding.id or not one.site or one.site.kernel.name != kernel
    )
    mended = {route.finding for route in routes}
    unmended = (avoid_of(other, everywhere=True) for other in others if other.id not in mended)
    return Search(runner, finding, routes, tuple(filter(None, unmended)), relatives, budget)


def verify_together(
    runner: Runs, broken: Sequence[Finding], relatives: Relatives, budget: Budget
) -> list[Finding]:
    """Those whose workarounds hold in one module. Dropping one may break another, so repeat."""
    kept, dropped = [finding for finding in broken if finding.workaround], True
    while dropped:
        dropped = False
        for finding in list(kept):
            others = [other for other in broken if other.id != finding.id]
            search = search_for(
                runner, finding, kept, others, relatives(finding.case.failure.op), budget
            )
            holds, runner.takedowns = False, 0
            with contextlib.suppress(Spent):
                holds = (
                    search is not None
                    and search.verify(
                        routes_of(kept), bool(finding.workaround and finding.workaround.whole)
                    )
                    is not None
                )
            if not holds:
                kept.remove(finding)
                if search and finding.workaround and not finding.workaround.whole:
                    search.others = tuple(one for one in search.others if one.finding != finding.id)
                    if wider := search.find(whole=True):
                        kept.append(replace(finding, workaround=wider))
                dropped = True
    return kept
