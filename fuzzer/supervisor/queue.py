"""What triage has left to do on one device. It follows from the findings, so a restart loses none."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from enum import Enum

from fuzzer.corpus.finding import Finding, Key
from fuzzer.program.stacks import Stack
from fuzzer.supervisor.findings import Findings
from fuzzer.triage.trial import Budget

_MOST_ALIKE = 3  # With this many suspects waiting, their op rests. More would only repeat them.
_MOST_UNPAUSED = 24  # The same for transfers, which every program has, so that all fuzzing rests.
_WORKAROUND_RETRIES = 2
_RETRY_SECONDS, _REPEAT_SECONDS = 120, 900


class Stage(Enum):
    """The most urgent first."""

    RECHECK = "rechecking"
    EXPLAIN = "explaining"
    RETEST = "retesting"
    SCRIPT = "running the script of"
    CONFIRM = "confirming"
    WORK_AROUND = "seeking a workaround for"
    # In spare time.
    IMPROVE = "seeking a better workaround for"
    REPEAT = "repeating"


_URGENCY = {stage: place for place, stage in enumerate(Stage)}
_STAGES_OF_SUSPECTS = {"pending": [Stage.CONFIRM], "unconfirmed": [Stage.REPEAT]}
_INVESTIGATING = (Stage.RECHECK, Stage.EXPLAIN, Stage.CONFIRM)
_SPARE = (Stage.IMPROVE, Stage.REPEAT)


@dataclass(frozen=True)
class Job:
    stage: Stage
    finding: Finding

    @property
    def name(self) -> tuple[Stage, Key]:
        return self.stage, self.finding.key

    @property
    def can_wait(self) -> bool:
        return self.stage in _SPARE or (self.finding.is_apart and self.stage != Stage.RECHECK)

    @property
    def hangs(self) -> bool:
        """Hangs are slow and idle, so they have a thread of their own."""
        return self.finding.case.failure.symptom == "hang"


@dataclass(frozen=True)
class Pause:
    """What fuzzing must leave alone for now."""

    ops: frozenset[str] = frozenset()
    everything: bool = False


class Queue:
    def __init__(self, stack: Stack, budget: Budget, left_out: Collection[str] = ()) -> None:
        """`left_out`: the ops whose stored findings are not to be run."""
        self._stack, self._budget, self._left_out = stack, budget, set(left_out)
        self.active: list[Job] = []
        self.held: set[Key] = set()  # Until the device is known to have survived them.
        self._given_up: set[tuple[Stage, Key]] = set()
        self._rounds: Counter[tuple[Stage, Key]] = Counter()
        self._not_before: dict[tuple[Stage, Key], float] = {}
        self._mended_then: dict[Key, int] = {}
        self._wasted: Counter[tuple[object, ...]] = Counter()

    def jobs(self, findings: Findings) -> list[Job]:
        """All that waits or runs."""
        mended = sum(finding.workaround is not None for finding in findings.seen())
        return [
            job
            for finding in findings.by_key.values()
            if not self.leaves_alone(findings, finding)
            for stage in self._stages(findings, finding, mended)
            if (job := Job(stage, finding)).name not in self._given_up
        ]

    def leaves_alone(self, findings: Findings, finding: Finding) -> bool:
        is_only_filed = finding.status == "pending" and finding.reproduced  # That runs nothing.
        if self._budget.forbids(finding) and not is_only_filed:
            return True
        if (
            finding.key not in findings.stored
            or finding.key in findings.noticed
            or not self._left_out
        ):
            return False
        ops = {finding.case.failure.op, *(call.op for call in finding.case.program.calls())}
        return (self._stack.device, finding.id) not in findings.struck and bool(
            ops & self._left_out
        )

    def take(
        self, findings: Findings, hangs: bool, busy: Collection[Key], now: float
    ) -> Job | None:
        """News before more of the same, then the most urgent, then what has wasted least time."""
        ready = (
            job
            for job in self.jobs(findings)
            if job.hangs == hangs
            and job.finding.key not in busy
            and job.finding.key not in self.held
            and self._not_before.get(job.name, 0) <= now
        )

        explained = [one for one in findings.seen() if one.rule and not one.is_apart]

        def is_more_of_the_same(finding: Finding) -> bool:
            failure = finding.case.failure
            return any(
                failure.op in one.ops and failure.symptom == one.case.failure.symptom
                for one in explained
                if one.key != finding.key
            )

        def order(job: Job) -> tuple[int, ...]:
            case, wasted = job.finding.case, self._wasted[job.finding.case.failure.signature()]
            is_later = job.stage == Stage.WORK_AROUND
            repeats = job.stage != Stage.RECHECK and is_more_of_the_same(job.finding)
            return job.can_wait, is_later, repeats, _URGENCY[job.stage], wasted, case.program.cost()

        if job := min(ready, key=order, default=None):
            self.active.append(job)
        return job

    def finish(self, job: Job, findings: Findings, wasted: float, now: float) -> None:
        """`wasted`: the seconds that it took, if it gave no new finding."""
        self.active.remove(job)
        self._rounds[job.name] += 1
        key = job.finding.key
        if job.stage == Stage.CONFIRM:
            self._wasted[job.finding.case.failure.signature()] += round(wasted)
        if job.stage in (Stage.WORK_AROUND, Stage.IMPROVE):
            self._mended_then[key] = sum(one.workaround is not None for one in findings.seen())
            self._not_before[Stage.IMPROVE, key] = now + _RETRY_SECONDS
        elif job.stage == Stage.REPEAT:
            self._not_before[job.name] = now + _REPEAT_SECONDS * 4 ** (self._rounds[job.name] - 1)
        # One that changed nothing would do the same again.
        same = (one for one in self.jobs(findings) if one.can_wait == job.can_wait)
        if job.stage not in _SPARE and any(one.name == job.name for one in same):
            self._given_up.add(job.name)

    def backlog(self, findings: Findings) -> int:
        return sum(
            not job.can_wait or job.stage == Stage.CONFIRM
            for job in (*self.jobs(findings), *self.active)
        )

    def pause(self, findings: Findings) -> Pause:
        """Ops rest while they are being triaged, or would only add to what waits, or to the harm."""
        ops = {job.finding.case.failure.op for job in self.active if job.stage in _INVESTIGATING}
        waiting = [
            job for job in self.jobs(findings) if job.stage in _INVESTIGATING and not job.can_wait
        ]
        alike = Counter(job.finding.case.failure.signature() for job in waiting)
        for job in waiting:
            failure = job.finding.case.failure
            if job.hangs or job.finding.takedowns or alike[failure.signature()] >= _MOST_ALIKE:
                ops.add(failure.op)
        ops |= {one.case.failure.op for one in self.harmful(findings) if one.rule is None}
        return Pause(frozenset(ops), max(alike.values(), default=0) >= _MOST_UNPAUSED)

    def harmful(self, findings: Findings) -> list[Finding]:
        """Those that took this kind of device down, and are not to be provoked again."""
        ours = (one for one in findings.by_key.values() if one.case.stack.type == self._stack.type)
        return [finding for finding in ours if self._budget.forbids(finding)]

    def _stages(self, findings: Findings, finding: Finding, mended: int) -> Iterator[Stage]:
        if finding.status != "confirmed":
            # That a suspect does not recur on another stack would say nothing.
            if finding.case.stack.is_same(self._stack) and finding.case.program.steps:
                yield from _STAGES_OF_SUSPECTS.get(finding.status, ())
        elif (self._stack.device, finding.id) not in findings.struck:
            if finding.key in findings.stored and finding.case.program.steps:
                yield Stage.RECHECK
        elif finding.case.stack.type != self._stack.type or not finding.case.program.steps:
            return
        elif finding.site and not (finding.rule and finding.rule.evidence):
            yield Stage.EXPLAIN
        elif finding.retest:
            yield Stage.RETEST
        else:
            if not finding.script and not finding.takedowns:
                yield Stage.SCRIPT
            if finding.rule and not self._stack.with_workarounds:
                yield from self._workaround_stages(finding, mended)

    def _workaround_stages(self, finding: Finding, mended: int) -> Iterator[Stage]:
        """One may need another fault's workaround first, so a poor result is tried again."""
        if not finding.workarounds_tried:
            yield Stage.WORK_AROUND
        elif finding.workaround is None or finding.workaround.kind == "cpu":
            has_news = mended > self._mended_then.get(finding.key, mended) + 1
            if has_news and self._rounds[Stage.IMPROVE, finding.key] < _WORKAROUND_RETRIES:
                yield Stage.IMPROVE
