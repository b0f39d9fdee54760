"""Tries substitutes and switches, cheapest first, until one makes the fault go away."""

import contextlib
import functools
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from fuzzer.program import edits
from fuzzer.program.outcomes import Avoid, Outcome, Request, Site
from fuzzer.program.steps import Program
from fuzzer.program.workarounds import FLAG_REMEDIES, SWITCH_REMEDIES, Route, Workaround
from fuzzer.triage.nearby import Neighbourhood
from fuzzer.triage.trial import Budget, Culprit, Runner, Spent, careful, wait_for

_WRITTEN_OUT = "softmax log_softmax layer_norm rms_norm gelu silu mish scaled_dot_product_attention"
_TRANSFERS = ("upload", "download", "copy")
_FRESH_CASES, _LEAST_FRESH_CASES, _MOST_DRAWS = 20, 3, 120
_KNOWN_DEVICES = ("cpu", "cuda", "xpu", "mps")
_MEMORY = {
    "formula": "a few float32 intermediates, the size of the result or of attention's scores",
    "contiguous": "a copy of each operand",
    "dtype": "a wider copy of each operand and result",
    "halves": "a copy of the operands and the result",
    "cpu": "a host copy of each operand and result",
}


def candidates(site: Site, device: str, dtype: str) -> Iterator[Workaround]:
    kernel, features = site.kernel.name, site.kernel.features

    def relevant(words: tuple[str, ...], reader: str) -> bool:
        may_read = reader in ("", device) or (device not in _KNOWN_DEVICES and reader == "cuda")
        return may_read and (not words or any(word in kernel for word in words))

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
    yield from (Workaround("flag", name) for name, use in FLAG_REMEDIES.items() if relevant(*use))
    yield from (
        Workaround("switch", name) for name, use in SWITCH_REMEDIES.items() if relevant(*use)
    )
    if kernel not in _TRANSFERS and device != "cpu":
        yield Workaround("cpu")


@dataclass
class Search:
    runner: Runner
    culprit: Culprit
    original: Program  # The failing step at its full size.
    site: Site
    route: Route  # With any workaround.
    others: tuple[Route, ...]  # A detour may launch other faults' kernels.
    avoid: tuple[Avoid, ...]  # Other faults that have no workaround.
    relatives: Sequence[Program]
    budget: Budget
    _deadline: float = 0

    def find(self) -> Workaround | None:
        self._deadline = time.monotonic() + 3 * self.budget.seconds
        dtypes = (v for name, v in self.site.kernel.features.items() if name.endswith(".dtype"))
        with contextlib.suppress(Spent):
            for workaround in candidates(self.site, self.route.device, str(next(dtypes, ""))):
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
        if self._run(self.culprit.program, routes).verdict != "passed":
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
        near = Neighbourhood(self.culprit.program, self.relatives, random.Random(1))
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
                    request, fresh=program.has_loop(), wait=wait_for(self.culprit.failure)
                )
                if outcome.verdict == "avoided" and outcome.reason == self.route.finding:
                    found.append(program)
        return found

    def _run(self, program: Program, routes: tuple[Route, ...], **options: object) -> Outcome:
        if time.monotonic() > self._deadline or self.runner.takedowns >= self.budget.takedowns:
            raise Spent
        tries = self.culprit.rate.tries_to_see(0.9999 if program is self.culprit.program else 0.9)
        request = careful(program, tries=tries, seconds=self.budget.seconds / 2, **options)
        fresh = self.culprit.first_call or (program.has_loop() and program is self.culprit.program)
        return self.runner.run(
            request, fresh=fresh, wait=wait_for(self.culprit.failure), routes=routes
        )

    def _cost(self, workaround: Workaround, routes: tuple[Route, ...]) -> str:
        """Against the same call, or where that would die, against one just outside the rule."""
        program = plain = self.culprit.program
        if not self.culprit.silent and program.sizes:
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
