"""Tries workarounds, cheapest first, until one makes the fault go away."""

import contextlib
import functools
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from fuzzer import backends
from fuzzer.corpus.finding import Finding
from fuzzer.program import edits
from fuzzer.program.cases import Case, Site
from fuzzer.program.outcomes import Outcome
from fuzzer.program.protocol import Avoid, Request
from fuzzer.program.stacks import Stack
from fuzzer.program.steps import Program
from fuzzer.program.workarounds import Route, Workaround
from fuzzer.render.workarounds import routes_of
from fuzzer.triage.nearby import Neighbourhood
from fuzzer.triage.trial import Budget, Relatives, Runs, Spent, avoid_of, careful, wait_for

_WRITTEN_OUT = "softmax log_softmax layer_norm rms_norm gelu silu mish scaled_dot_product_attention"
_TRANSFERS = ("upload", "download", "copy")
_FRESH_CASES, _LEAST_FRESH_CASES, _MOST_DRAWS = 20, 3, 120
_MEMORY = {
    "formula": "a few float32 intermediates, the size of the result or of attention's scores",
    "contiguous": "a copy of each operand",
    "dtype": "a wider copy of each operand and result",
    "halves": "a copy of the operands and the result",
    "cpu": "a host copy of each operand and result",
}


def candidates(site: Site, stack: Stack) -> Iterator[Workaround]:
    kernel, features = site.kernel.name, site.kernel.features
    dtype = str(next((value for name, value in features.items() if name.endswith(".dtype")), ""))
    if kernel in _WRITTEN_OUT.split():
        yield Workaround("formula")
    if any(
        value is True for name, value in features.items() if name.endswith((".strided", ".offset"))
    ):
        yield Workaround("contiguous")
    if kernel not in _TRANSFERS and "float" in dtype and dtype != "float64":
        yield Workaround("dtype", "float64" if dtype == "float32" else "float32")
    axes = {
        "mm": ("rows", "columns", "inner"),
        "bmm": ("inner", "rows", "columns"),
        "sum": ("dim",),
    }
    yield from (Workaround("halves", axis) for axis in axes.get(kernel, ()))
    yield from backends.workarounds_for(stack, kernel)
    if kernel not in _TRANSFERS and stack.type != "cpu":
        yield Workaround("cpu")


@dataclass
class Search:
    runner: Runs
    case: Case
    original: Program  # The failing step at its full size.
    site: Site
    route: Route  # With any workaround.
    others: tuple[Route, ...]  # A workaround may launch other faults' kernels.
    avoid: tuple[Avoid, ...]  # Other faults that have no workaround.
    relatives: Sequence[Program]
    budget: Budget
    _deadline: float = 0

    def find(self) -> Workaround | None:
        self._deadline = time.monotonic() + 3 * self.budget.seconds
        with contextlib.suppress(Spent):
            for workaround in candidates(self.site, self.case.stack):
                routes = (*self.others, replace(self.route, workaround=workaround))
                if (fresh := self.verify(routes)) is not None:
                    verified = f"the shrunk case, the original and {fresh} fresh cases inside the rule pass"
                    return replace(
                        workaround, verified=verified, cost=self._cost(workaround, routes)
                    )
        return None

    def verify(self, routes: tuple[Route, ...]) -> int | None:
        """How many fresh cases passed, or None if anything that it should mend still fails."""
        self._deadline = max(self._deadline, time.monotonic() + self.budget.seconds / 2)
        if self._run(self.case.program, routes).verdict != "passed":
            return None
        if self.runner.fits(self.original):
            if self._run(self.original, routes, avoid=self.avoid).verdict in (
                "failed",
                "invalid",
                "unsupported",
            ):
                return None
        inside = self._inside
        passed, started = 0, time.monotonic()
        self._deadline = max(self._deadline, started + self.budget.seconds / 2)
        for program in inside:
            if (
                passed >= _LEAST_FRESH_CASES
                and time.monotonic() - started > self.budget.seconds / 10
            ):
                break
            outcome = self._run(program, routes, avoid=self.avoid)
            if outcome.failure:
                return None
            passed += outcome.verdict == "passed"
        return passed if passed >= _LEAST_FRESH_CASES else None

    @functools.cached_property
    def _inside(self) -> list[Program]:
        """Fresh cases inside the rule. Steering tells which they are, without provoking the fault.

        It must be asked with no workaround on, since another backend launches other kernels.
        """
        near = Neighbourhood(self.case.program, self.relatives, random.Random(1))
        avoid = (Avoid(self.route.finding, self.route.rule, fatal=True, ops=None), *self.avoid)
        found: list[Program] = []
        started = time.monotonic()
        for _ in range(_MOST_DRAWS):
            hurried = time.monotonic() - started > self.budget.seconds / 10
            if len(found) >= (2 * _LEAST_FRESH_CASES if hurried else _FRESH_CASES):
                break
            if self.runner.fits(program := near.draw()):
                request = Request(program, judge=False, avoid=avoid)
                outcome = self.runner.run(
                    request, fresh=program.has_loop(), wait=wait_for(self.case.failure)
                )
                if outcome.verdict == "avoided" and outcome.reason == self.route.finding:
                    found.append(program)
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
    if finding.rule is None or finding.site is None or finding.case.failure.region:
        return None
    routes, original = routes_of(applied), finding.original
    mended = {route.finding for route in routes}
    unmended = (avoid_of(other, everywhere=True) for other in others if other.id not in mended)
    whole = original.program.has_loop() or original.program.deferred
    return Search(
        runner,
        finding.case,
        original.program if whole else edits.only(original.program, original.failure.step),
        finding.site,
        Route(
            finding.id, finding.headline, finding.case.stack.type, finding.rule, Workaround("cpu")
        ),
        routes,
        tuple(filter(None, unmended)),
        relatives,
        budget,
    )


def verify_together(
    runner: Runs, broken: Sequence[Finding], relatives: Relatives, budget: Budget
) -> list[Finding]:
    """Those whose workarounds hold in one module. Dropping one may break another, so repeat."""
    kept, dropped = [finding for finding in broken if finding.workaround], True
    while dropped:
        dropped = False
        for finding in list(kept):
            others = [other for other in broken if other is not finding]
            search = search_for(
                runner, finding, kept, others, relatives(finding.case.failure.op), budget
            )
            holds, runner.takedowns = False, 0
            with contextlib.suppress(Spent):
                holds = search is not None and search.verify(routes_of(kept)) is not None
            if not holds:
                kept.remove(finding)
                dropped = True
    return kept
