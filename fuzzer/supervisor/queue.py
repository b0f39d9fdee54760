"""What triage has left to do on one device. It follows from the findings, so a restart loses none."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from enum import Enum, auto

from fuzzer.corpus.finding import Finding, Key
from fuzzer.generate.regions import STRATEGY_NAMES
from fuzzer.generate.schedule import INTO_OUT
from fuzzer.program.stacks import Stack
from fuzzer.supervisor.findings import Findings
from fuzzer.triage.trial import Budget

_MOST_ALIKE = 3  # With this many suspects waiting, their op rests. More would only repeat them.
_MOST_UNPAUSED = 24  # The same for transfers, which every program has, so that all fuzzing rests.
_MOST_WAITING = 60  # Of all kinds. Fuzzing then rests until triage has caught up.
_BUSY = 3  # With this many jobs ready, a second thread helps.
_FIRST_MINUTES = 150  # Seconds in which most faults are still to be found, so polish gets no help.
_SPARE_SHARE = 0.15  # Of the time, for what is no fault of this stack.
_FIRST_SPARE_SECONDS = 15
_WORKAROUND_RETRIES = 2
_RETRY_SECONDS, _REPEAT_SECONDS = 120, 900


class Stage(Enum):
    """The most urgent first."""

    RECHECK = "rechecking"
    EXPLAIN = "explaining"
    CONFIRM = "confirming"
    COVER = "seeking a first workaround for"
    # Polish.
    SCRIPT = "running the script of"
    RETEST = "retesting"
    WORK_AROUND = "seeking a workaround for"
    # In spare time.
    IMPROVE = "seeking a better workaround for"
    REPEAT = "repeating"


class Role(Enum):
    """What a triage thread takes."""

    ALL = auto()
    HANGS = auto()
    OTHERS = auto()
    HELPER = auto()  # The others too, but only while several wait.


_URGENCY = {stage: place for place, stage in enumerate(Stage)}
_STAGES_OF_SUSPECTS = {"pending": [Stage.CONFIRM], "unconfirmed": [Stage.REPEAT]}
_INVESTIGATING = (Stage.RECHECK, Stage.EXPLAIN, Stage.CONFIRM)
_FIRST_ANSWERS = (*_INVESTIGATING, Stage.COVER)
_SPARE = (Stage.IMPROVE, Stage.REPEAT)


@dataclass(frozen=True)
class Job:
    stage: Stage
    finding: Finding
    thorough: bool = False  # Someone is waiting for just this, so it need not be quick.

    @property
    def is_polish(self) -> bool:
        return self.stage not in _FIRST_ANSWERS or self.can_wait

    @property
    def name(self) -> tuple[Stage, Key]:
        return self.stage, self.finding.key

    @property
    def places(self) -> list[tuple[str, bool]]:
        """Its op, and its kernel if that is known."""
        site = self.finding.site
        names = [self.finding.case.failure.op, *([site.kernel.name] if site else [])]
        return [(name, self.hangs) for name in names]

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
    def __init__(
        self,
        stack: Stack,
        budget: Budget,
        left_out: Collection[str] = (),
        stages: Collection[Stage] = tuple(Stage),
        retests: int = 8,
    ) -> None:
        """`left_out`: the ops whose stored findings are not to be run."""
        self._stack, self._budget, self._left_out = stack, budget, set(left_out)
        self._wanted, self._retests = stages, retests
        self.active: list[Job] = []
        self.is_closing = False  # The run's time is up, so only first answers are sought.
        self._spare_seconds = 0.0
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
            if stage in self._wanted and (job := Job(stage, finding)).name not in self._given_up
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
        self,
        findings: Findings,
        role: Role,
        busy: Collection[Key],
        now: float,
    ) -> Job | None:
        """News before more of the same, then the most urgent, then what has wasted least time."""
        helper = role is Role.HELPER
        has_spare = self._spare_seconds < _FIRST_SPARE_SECONDS + _SPARE_SHARE * now
        ready = [
            job
            for job in self._ready(findings, busy)
            if (role is Role.ALL or job.hangs == (role is Role.HANGS))
            and self._not_before.get(job.name, 0) <= now
            and (not job.can_wait or (has_spare and not helper))
            and not (helper and job.is_polish and now < _FIRST_MINUTES and not self.is_closing)
            and not (self.is_closing and job.is_polish and job.stage != Stage.SCRIPT)
        ]
        if helper and len(ready) < _BUSY and not self.is_closing:
            return None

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
            repeats = job.stage == Stage.CONFIRM and wasted > 2 and is_more_of_the_same(job.finding)
            return (
                job.can_wait,
                job.is_polish,
                repeats,
                _URGENCY[job.stage],
                self._rounds[job.name],
                wasted,
                case.program.cost(),
            )

        if job := min(ready, key=order, default=None):
            self.active.append(job)
        return job

    def _ready(self, findings: Findings, busy: Collection[Key] = ()) -> list[Job]:
        """Two threads in one op would file one fault twice, and in one kernel two faults as one."""
        taken = {place for job in self.active if not job.is_polish for place in job.places}
        keys = {*busy, *self.held, *(job.finding.key for job in self.active)}
        return [
            job
            for job in self.jobs(findings)
            if job.finding.key not in keys and taken.isdisjoint(job.places)
        ]

    def is_wanted(self, findings: Findings) -> bool:
        """Whether polish should give way."""
        return self.is_closing or any(
            not job.is_polish and not job.hangs for job in self._ready(findings)
        )

    def finish(
        self, job: Job, findings: Findings, seconds: float, is_news: bool, now: float
    ) -> None:
        """`is_news`: it gave a new finding, whose look-alikes are then quick to settle."""
        self._spare_seconds += seconds * job.can_wait
        wasted = seconds * (not is_news)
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
        may_go_on = job.stage in _SPARE or (
            job.stage == Stage.RETEST and self._rounds[job.name] < self._retests
        )
        if not may_go_on and any(one.name == job.name for one in same):
            self._given_up.add(job.name)

    def backlog(self, findings: Findings) -> int:
        """What is worth a few seconds past the end of a run."""
        jobs = (*self.jobs(findings), *self.active)
        return sum(
            not job.is_polish or (job.stage == Stage.SCRIPT and not job.can_wait) for job in jobs
        ) + sum(job.stage == Stage.RETEST for job in self.active)

    def pause(self, findings: Findings) -> Pause:
        """Ops rest while they are being triaged, or would only add to what waits, or to the harm."""
        ops = {
            job.finding.case.failure.op
            for job in self.active
            if job.stage in _INVESTIGATING and not job.can_wait
        }
        waiting = [
            job for job in self.jobs(findings) if job.stage in _INVESTIGATING and not job.can_wait
        ]
        alike = Counter(job.finding.case.failure.signature() for job in waiting)
        for job in waiting:
            failure = job.finding.case.failure
            if job.hangs or job.finding.takedowns or alike[failure.signature()] >= _MOST_ALIKE:
                ops.add(failure.op)
        ops |= {one.case.failure.op for one in self.harmful(findings) if one.rule is None}
        # A fault of the region itself would be met again in every op.
        ops |= {
            STRATEGY_NAMES[one.case.failure.region]
            for one in findings.seen(self._stack.device)
            if one.case.failure.region and len(one.ops) > _MOST_ALIKE
        }
        # Torch's own stray writes would spoil other cases, and the device would be blamed.
        stray = (one for one in findings.by_key.values() if one.upstream and one.case.out)
        ops |= {
            one.case.failure.op + INTO_OUT for one in stray if one.case.stack.is_same(self._stack)
        }
        return Pause(
            frozenset(ops),
            max(alike.values(), default=0) >= _MOST_UNPAUSED or len(waiting) >= _MOST_WAITING,
        )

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
        else:
            is_explained = not finding.site or (finding.rule and finding.rule.evidence)
            seeks = finding.site and not self._stack.with_workarounds
            if seeks and not (finding.workaround or finding.workarounds_tried or finding.is_apart):
                yield Stage.COVER
            if not is_explained:
                yield Stage.EXPLAIN
                return
            if not finding.script and not finding.takedowns:
                yield Stage.SCRIPT
            if (
                finding.retest
                and Stage.RETEST in self._wanted
                and (Stage.RETEST, finding.key) not in self._given_up
            ):
                yield Stage.RETEST
            elif seeks:
                yield from self._workaround_stages(finding, mended)

    def _workaround_stages(self, finding: Finding, mended: int) -> Iterator[Stage]:
        """One may need another fault's workaround first, so a poor result is tried again."""
        if not finding.workarounds_tried:
            yield Stage.WORK_AROUND
        elif finding.workaround is None or (
            finding.workaround.kind == "cpu" and not finding.workaround.whole
        ):
            has_news = mended > self._mended_then.get(finding.key, mended) + 1
            if has_news and self._rounds[Stage.IMPROVE, finding.key] < _WORKAROUND_RETRIES:
                yield Stage.IMPROVE
