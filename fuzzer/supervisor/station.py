"""One device's share of a run. Only the loop's thread changes it; other threads read `orders`."""

import itertools
from dataclasses import dataclass

from fuzzer.generate.schedule import Schedule
from fuzzer.pool.display import DisplayLimit
from fuzzer.pool.pool import Pool
from fuzzer.program.protocol import Avoid
from fuzzer.program.steps import Program
from fuzzer.supervisor.compiling import Compilations
from fuzzer.supervisor.findings import Findings
from fuzzer.supervisor.histories import Histories
from fuzzer.supervisor.queue import Pause, Queue
from fuzzer.triage.trial import Budget


@dataclass(frozen=True)
class Orders:
    """What the fuzzing threads go by."""

    avoid: tuple[Avoid, ...] = ()
    pause: Pause = Pause()  # noqa: RUF009
    lend_a_core: bool = False
    triage_is_wanted: bool = False


class Station:
    def __init__(
        self, pool: Pool, schedule: Schedule, queue: Queue, findings: Findings, budget: Budget
    ) -> None:
        self.pool, self.schedule, self.queue, self._budget = pool, schedule, queue, budget
        self.orders = Orders()
        self.compilations, self.display_limit = Compilations(), DisplayLimit.of(pool.stack)
        self.checked = 0
        self.worked_for: float | None = (
            None  # Seconds into the run at which the canaries last passed.
        )
        self.histories = Histories()
        freezes = findings.all("suspected freeze")
        suspects = [(finding.case.program, *finding.case.also_running) for finding in freezes]
        self.frozen_programs = [program for some in suspects for program in some]
        self.frozen_ops = _ops_that_froze(suspects)
        self.refresh(findings)

    def refresh(self, findings: Findings) -> None:
        avoid = findings.avoid(self.pool.stack.device, self._budget)
        self.orders = Orders(
            self.orders.avoid if avoid == self.orders.avoid else avoid,  # Workers remember it.
            self.queue.pause(findings),
            any(not job.hangs and not job.is_polish for job in self.queue.active),
            self.queue.is_wanted(findings),
        )
        self.histories.keep_only(findings.by_key)


def _ops_that_froze(freezes: list[tuple[Program, ...]]) -> set[str]:
    """The ops of a lone suspect, and those that were running in two freezes."""
    ops = [{call.op for program in suspects for call in program.calls()} for suspects in freezes]
    lone = [found for found, suspects in zip(ops, freezes) if len(suspects) == 1]
    return set().union(*lone, *(first & second for first, second in itertools.combinations(ops, 2)))
