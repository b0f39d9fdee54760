"""Turns what went wrong in a script into findings, and those into routes around it."""

from collections.abc import Sequence

from msgspec.structs import replace

from fuzzer.app.events import Failed, Seen
from fuzzer.app.suspects import programs_like
from fuzzer.corpus.finding import new_finding
from fuzzer.program.cases import Case
from fuzzer.program.outcomes import SILENT, Failure
from fuzzer.program.rules import Rule
from fuzzer.program.workarounds import Route, Workaround
from fuzzer.render.workarounds import routes_of
from fuzzer.supervisor import sitting, transitions
from fuzzer.supervisor.queue import Stage
from fuzzer.supervisor.stages import Triage
from fuzzer.triage.trial import careful

BLANKET = "seen in the script"  # Stands for a finding's id, in a route that no finding backs.
_STAGES = (
    Stage.RECHECK,
    Stage.CONFIRM,
    Stage.EXPLAIN,
    Stage.RETEST,
    Stage.WORK_AROUND,
    Stage.SCRIPT,
)
_MOST_PER_KERNEL = 2


class Fixer:
    def __init__(self, triage: Triage) -> None:
        self._triage = triage
        self._failed: set[str] = set()  # Kernels, in earlier passes.
        self._blankets: dict[str, Route] = {}

    def routes(self) -> tuple[Route, ...]:
        seen = self._triage.owner.findings.seen(self._triage.runner.pool.stack.device)
        return *self._blankets.values(), *routes_of(seen)

    def learn(self, failures: Sequence[tuple[Seen, Failed]]) -> None:
        """The script is the last test: a kernel that fails in it twice goes to the CPU as a whole."""
        by_kernel: dict[str, list[tuple[Seen, Failed]]] = {}
        for seen, failed in failures:
            by_kernel.setdefault(seen.kernel, []).append((seen, failed))
        for kernel, own in by_kernel.items():
            filed = [self._file(*one) for one in own[:_MOST_PER_KERNEL]]
            if kernel in self._failed or not any(filed):
                seen, failed = own[0]
                headline = f"{kernel} at {seen.line}: {failed.message}"
                device = self._triage.runner.pool.stack.type
                self._blankets[kernel] = Route(
                    BLANKET, headline, device, Rule(kernel, ()), Workaround("cpu", whole=True)
                )
        self._failed |= by_kernel.keys()
        sitting.finish(self._triage, _STAGES)

    def _file(self, seen: Seen, failed: Failed) -> bool:
        """Whether a program shows it. One that doesn't is kept all the same, as unconfirmed."""
        runner, owner, last = self._triage.runner, self._triage.owner, None
        for program in filter(runner.fits, programs_like(seen, failed)):
            last = program
            outcome = runner.run(
                careful(program, judge=failed.symptom in SILENT or program.is_small()),
                wait="short" if failed.symptom == "hang" else "usual",
            )
            if outcome.failure and outcome.failure.symptom != "imprecise":
                found = new_finding("pending", Case(program, outcome.failure, runner.pool.stack))
                owner.apply(transitions.failed, replace(found, source=seen.line))
                return True
        if last:
            failure = Failure(failed.symptom, "y", seen.call.op, "kernel", failed.message)
            found = replace(
                new_finding("pending", Case(last, failure, runner.pool.stack)), source=seen.line
            )
            if home := owner.apply(transitions.failed, found).home_of(found.case):
                if home.status == "pending":
                    owner.apply(transitions.did_not_recur, home.key)
        return False
