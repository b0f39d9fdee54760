"""Does one stage of triage on one finding, and tells the loop what came of it."""

import contextlib
import dataclasses
import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial

import structlog
from msgspec.structs import replace

from fuzzer.backends.known import report_of
from fuzzer.corpus.finding import Finding, new_finding, now, of_trouble
from fuzzer.ops.custom import import_lines
from fuzzer.pool.runner import Runner
from fuzzer.pool.scripts import run_script
from fuzzer.program.cases import Case, Site
from fuzzer.program.outcomes import Failure
from fuzzer.program.protocol import Avoid
from fuzzer.program.rules import CALLS
from fuzzer.program.stacks import Stack
from fuzzer.program.steps import Program
from fuzzer.program.workarounds import Route
from fuzzer.render import repro
from fuzzer.render.workarounds import route_of
from fuzzer.rules import merging
from fuzzer.rules.identity import may_explain
from fuzzer.supervisor import transitions
from fuzzer.supervisor.keeper import Owner
from fuzzer.supervisor.queue import Job, Stage
from fuzzer.triage.confirm import Confirmation, NoFault
from fuzzer.triage.direct import called_directly
from fuzzer.triage.explain import explain
from fuzzer.triage.health import Examination
from fuzzer.triage.locate import locate
from fuzzer.triage.minimize import minimize
from fuzzer.triage.replay import replay
from fuzzer.triage.trial import MOST_TAKEDOWNS, Budget, Relatives, Spent, Trial, careful, wait_for
from fuzzer.triage.upstream import cpu_does_the_same
from fuzzer.triage.workaround import Search, search_for

log = structlog.get_logger()
_PERSISTENCE = 50_000, 60.0  # Tries and seconds. Real faults strike as rarely as once in 10,000.
_LEAST_SECONDS = 3
_FIRST_SHARE = 1 / 8  # Of the budget, for a first rule.
_MOST_OTHERS = 2  # Of one kind, from one job: its cases are all variations of one.


@dataclass
class Triage:
    runner: Runner
    owner: Owner
    budget: Budget
    relatives: Relatives
    skipped: Callable[[], Collection[str]] = tuple  # Ops that must not run.
    worked_for: Callable[[], float | None] = lambda: None  # When the canaries last passed.
    is_wanted: Callable[[], bool] = bool  # Another failure is waiting for its first answers.
    _job: Job | None = None
    _others: Counter[tuple[object, ...]] = field(default_factory=Counter)

    def do(self, job: Job, history: Sequence[Program] = ()) -> None:
        self._others.clear()
        self._job = job
        self.runner.study(job.finding)
        if self.budget.forbids(job.finding):
            self.runner.takedowns = max(self.runner.takedowns, MOST_TAKEDOWNS)
        stages: dict[Stage, Callable[[Finding], object]] = {
            Stage.RECHECK: self._recheck,
            Stage.EXPLAIN: self._explain,
            Stage.RETEST: self._retest,
            Stage.COVER: self._cover,
            Stage.SCRIPT: self._run_script,
            Stage.CONFIRM: partial(self._confirm, history=history),
            Stage.WORK_AROUND: self._work_around,
            Stage.IMPROVE: self._work_around,
            Stage.REPEAT: self._repeat,
        }
        stages[job.stage](job.finding)

    @property
    def _stack(self) -> Stack:
        return self.runner.pool.stack

    def _on_other(self, program: Program, failure: Failure) -> None:
        self._others[failure.signature()] += 1
        # At its edge, a wrong result is small enough to pass for imprecise.
        if self._others[failure.signature()] <= _MOST_OTHERS and failure.symptom != "imprecise":
            seen = new_finding("pending", Case(program, failure, self._stack))
            self.owner.apply(transitions.failed, seen)

    def _avoid(self, but: Sequence[Finding | None] = ()) -> tuple[Avoid, ...]:
        known = self.owner.findings.avoid(self._stack.device, self.budget, everywhere=True)
        left_out = {finding.id for finding in but if finding}
        return tuple(avoid for avoid in known if avoid.finding not in left_out)

    def _trial(self, case: Case, avoid: tuple[Avoid, ...], share: float = 1) -> Trial:
        """`share`: of the budget. Polish gives way to first answers, once it has had a moment."""
        until = time.monotonic() + _LEAST_SECONDS if self._job and self._job.is_polish else math.inf
        budget = dataclasses.replace(self.budget, seconds=self.budget.seconds * share)
        return Trial(
            self.runner,
            case,
            budget,
            avoid,
            self._on_other,
            lambda: time.monotonic() > until and self.is_wanted(),
        )

    def _recheck(self, finding: Finding) -> None:
        """Steering around a stored fault would hide its fix, so see first whether it still strikes."""
        replayed = replay(self.runner, finding.case)
        if replayed.result == "still fails":
            self.owner.apply(transitions.still_fails, finding.key, self._stack, now())
            log.info("still there", finding=finding.id)
        elif replayed.failure:
            self._on_other(finding.case.program, replayed.failure)
        elif replayed.result == "does not reproduce":
            after = self.owner.apply(transitions.passed, finding.key, self._stack)
            if not finding.fixed_on and after.by_key.get(finding.key, finding).fixed_on:
                log.info("fixed", finding=finding.id)

    def _confirm(self, suspect: Finding, history: Sequence[Program]) -> None:
        if self._is_known(suspect, suspect.case) or self._is_the_device(suspect):
            return
        if not (suspect.upstream or suspect.takedowns) and cpu_does_the_same(
            self.runner, suspect.case
        ):
            self.owner.apply(transitions.seen_on_the_cpu, suspect.key)  # The rest can wait.
            return
        if suspect.reproduced:
            self._file(suspect, suspect.case)
            return
        confirmation = Confirmation(self.runner, suspect.case, self.budget, self._on_other)
        avoid = self.owner.findings.avoid(self._stack.device, self.budget)
        try:
            case = confirmation.confirm(history, avoid)
        except NoFault as why:
            log.info(str(why), op=suspect.case.failure.op)
            self.owner.apply(transitions.acquitted, suspect.key)
            return
        if case is None:
            self.owner.apply(transitions.did_not_recur, suspect.key)
            log.warning("unconfirmed", finding=suspect.id, what=suspect.title)
            return
        was = suspect.case.program, suspect.case.failure.step
        if (case.program, case.failure.step) == was or not self._is_known(suspect, case):
            self._file(suspect, case)

    def _is_the_device(self, suspect: Finding) -> bool:
        case = suspect.case
        if suspect.takedowns or suspect.is_apart or case.failure.cause or not case.program.steps:
            return False
        examination = Examination(
            self.runner, case, self._avoid(), self.skipped(), self.worked_for()
        )
        for known in self.owner.findings.troubles(case):
            is_accident = known.trouble and known.trouble.kind in ("sporadic", "memory")
            is_spoilt = known.trouble and known.trouble.kind == "memory" and _is_spoilt_input(case)
            if is_spoilt or (is_accident and not examination.is_steady()):
                self.owner.apply(transitions.recognised, suspect.key, known.id)
                return True
        if found := examination.diagnose():
            self.owner.apply(transitions.troubled, suspect.key, finding := of_trouble(*found))
            log.warning("finding", what=finding.headline)
        return found is not None

    def _repeat(self, suspect: Finding) -> None:
        if not self.runner.fits(suspect.case.program) or self._is_known(suspect, suspect.case):
            return
        confirmation = Confirmation(self.runner, suspect.case, self.budget, self._on_other)
        with contextlib.suppress(Spent):
            if case := confirmation.by_repeating(suspect.case.program, *_PERSISTENCE):
                self._file(suspect, case)

    def _is_known(self, suspect: Finding, case: Case) -> bool:
        """Asks the known rules, which provokes nothing that they cover."""
        findings, failure = self.owner.findings, case.failure
        causes = (
            one for one in findings.all("confirmed") if one.case.failure.cause == failure.cause
        )
        known = next(causes, None) if failure.cause else None
        alike = {one.id for one in findings.all("confirmed") if may_explain(one, case)}
        avoid = tuple(_however_often(one) for one in self._avoid() if one.finding in alike)
        if known is None and avoid and not suspect.takedowns:
            request = careful(case.program, avoid=avoid, judge=False)
            outcome = self.runner.run(request, wait=wait_for(failure))
            if outcome.verdict == "avoided" and outcome.step == failure.step:
                known = findings.confirmed(outcome.reason)
        if known is None or (
            known.id not in findings.old and merging.may_be_plainer(failure, known)
        ):
            return False
        self.owner.apply(transitions.recognised, suspect.key, known.id)
        return True

    def _file(self, suspect: Finding, case: Case) -> None:
        case = replace(case, failure=replace(case.failure, instead=None))
        self.owner.apply(transitions.reproduced, suspect.key, case)
        self.runner.studied = replace(suspect, case=case)
        shrunk, site = self._shrunk(case)
        upstream = not self.runner.takedowns and cpu_does_the_same(self.runner, shrunk)
        if site and not upstream and not self.runner.takedowns:
            if direct := called_directly(self._trial(shrunk, ()), site, self.relatives):
                plainer, its_site = self._shrunk(direct)
                if its_site and its_site.is_direct and its_site.kernel.name == site.kernel.name:
                    shrunk, site = plainer, its_site
        finding = replace(new_finding("confirmed", shrunk), site=site, upstream=upstream)
        ops = tuple(dict.fromkeys((*finding.ops, case.failure.op)))
        finding = replace(finding, ops=ops, reported=report_of(shrunk, upstream))
        known = self.owner.findings.by_key.keys()
        after = self.owner.apply(transitions.confirmed, suspect.key, finding)
        if finding.key in after.by_key.keys() - known:
            log.warning("finding", finding=finding.id, what=finding.title)

    def _shrunk(self, case: Case) -> tuple[Case, Site | None]:
        op = case.failure.op
        relatives = [one for one in self.relatives(op) if one.calls()[0].op == op]
        shrunk = minimize(lambda: self._trial(case, self._avoid()), relatives)
        return shrunk, None if shrunk.failure.cause else locate(self._trial(shrunk, ()))

    def _others_than(self, finding: Finding, twin: Finding | None = None) -> tuple[Avoid, ...]:
        """What a study steers around. A rule that only outlines a neighbour would hide its edge."""
        kernel = finding.site and finding.site.kernel.name
        findings = self.owner.findings

        def is_needed(avoid: Avoid) -> bool:
            other = findings.confirmed(avoid.finding)
            if (
                avoid.rule.kernel == kernel
                and not avoid.rule.sure
                and other
                and not other.takedowns
            ):
                return bool(avoid.rule.text and all(avoid.rule.clauses)) and (
                    avoid.fatal or finding.case.silent
                )
            return avoid.fatal or finding.case.silent

        return tuple(filter(is_needed, self._avoid(but=(finding, twin))))

    def _explain(self, finding: Finding) -> None:
        assert finding.site
        if not (self._job and self._job.thorough) and self._is_accounted_for(finding):
            return
        twin = merging.twin_of(finding, self.owner.findings.all("confirmed"))
        trial = self._trial(
            finding.case,
            self._others_than(finding, twin),
            1 if self._job and self._job.thorough else _FIRST_SHARE,
        )
        relatives = self.relatives(finding.case.failure.op)
        found = explain(trial, finding.site, relatives, is_hurried=self.is_wanted)
        self.owner.apply(transitions.explained, finding.key, found)
        log.info("rule", finding=finding.id, rule=found.rule.text or "none fits")
        self._merge(finding)

    def _merge(self, finding: Finding) -> None:
        known = self.owner.findings.all("confirmed")
        after = self.owner.apply(transitions.merged, finding.key)
        for gone in (one for one in known if one.key not in after.by_key):
            log.info("merged into the same fault's finding", finding=gone.id)

    def _retest(self, finding: Finding) -> None:
        assert finding.site
        hangs = finding.case.failure.symptom == "hang"
        trial = self._trial(finding.case, self._others_than(finding), 1 if hangs else 1 / 4)
        found = explain(
            trial, finding.site, self.relatives(finding.case.failure.op), finding.points
        )
        self.owner.apply(
            transitions.explained,
            finding.key,
            dataclasses.replace(found, finished=found.finished or (hangs and not trial.gave_way)),
        )
        if finding.rule and found.rule.text != finding.rule.text:
            log.info("rule", finding=finding.id, rule=found.rule.text or "none fits")
        self._merge(finding)

    def _run_script(self, finding: Finding) -> None:
        finding = self._with_evidence(finding)
        # Stored import lines may be a stranger's code.
        imports = import_lines(call.op for call in finding.case.program.calls())
        forms = {
            repro.render(replace(finding, imports=imports, plain=plain)): plain
            for plain in (True, False)
        }
        self.runner.announce(finding.case.program)
        self.runner.close()
        for source in forms:  # The plainest that fails.
            if (result := run_script(self.runner.pool, source, finding.case.failure)) == "fails":
                break
        self.owner.apply(transitions.amended, finding.key, script=result, plain=forms[source])
        if result not in ("", "fails"):
            log.warning(f"its repro.py {result}", finding=finding.id)

    def _search(self, finding: Finding) -> Search | None:
        others = [
            one for one in self.owner.findings.seen(self._stack.device) if one.id != finding.id
        ]
        relatives = self.relatives(finding.case.failure.op)
        return search_for(self.runner, finding, others, others, relatives, self.budget)

    def _cover(self, finding: Finding) -> None:
        if (search := self._search(finding)) and (found := search.find(whole=True, most=2)):
            self.owner.apply(transitions.covered, finding.key, found)

    def _work_around(self, finding: Finding) -> None:
        if not finding.workarounds_tried and self._is_accounted_for(finding):
            return
        search, found = self._search(finding), None
        if search and finding.rule and finding.rule.sure:
            found = search.find(whole=False)
        if search and not found and not finding.workaround:
            found = search.find(whole=True)
        self.owner.apply(transitions.worked_around, finding.key, finding.rule, found)
        if found and str(found) != str(finding.workaround):
            log.info("workaround", finding=finding.id, workaround=str(found))

    def _is_accounted_for(self, finding: Finding) -> bool:
        """It may be a known fault of another kernel, which its op launches out of our sight.

        That is so if its case passes once only the calls inside that fault's rule are rerouted.
        """
        case, findings = finding.case, self.owner.findings
        if finding.takedowns or finding.id in findings.old:
            return False
        routes = [
            route_of(one, replace(one.workaround, whole=False))
            for one in findings.seen(self._stack.device)
            if one.workaround and one.workaround.kind in ("cpu", "formula", "dtype", "contiguous")
            if one.rule and one.rule.text and one.case.all_ways & case.all_ways
            if finding.site and one.rule.kernel != finding.site.kernel.name
        ]
        request = careful(case.program, tries=case.rate.tries_to_explore(0.9999))

        def mends(*some: Route) -> bool:
            outcome = self.runner.run(request, wait=wait_for(case.failure), routes=some)
            return outcome.verdict == "passed"

        # A rerouted public op would hide any kernel that it launches.
        routes = [route for route in routes if "." not in route.rule.kernel]
        if not routes or not mends(*routes) or not (known := next(filter(mends, routes), None)):
            return False
        if mends():  # The control.
            return False
        self.owner.apply(transitions.accounted_for, finding.key, known.finding)
        log.info("merged into the same fault's finding", finding=finding.id)
        return True

    def _with_evidence(self, finding: Finding) -> Finding:
        """Only of a fault that the worker survives: a death loses the profiler's trace."""
        case = finding.case
        if case.silent and not finding.trouble and self.runner.fits(case.program):
            request = careful(case.program, tries=case.rate.tries_to_see(0.999), evidence=True)
            outcome = self.runner.run(request, fresh=True)
            if case.matches(outcome.failure):
                facts = {"tensors": outcome.tensors, "launched": outcome.launched}
                self.owner.apply(transitions.amended, finding.key, **facts)
                finding = replace(finding, **facts)
            self.runner.close()  # The profiler stays attached to its process.
        return finding


def _however_often(avoid: Avoid) -> Avoid:
    """A suspect comes without the calls before it, which a cumulative rule counts."""
    return replace(avoid, rule=avoid.rule.without(CALLS))


def _is_spoilt_input(case: Case) -> bool:
    """A word or two of a tensor changed where it lay, which is all that a bad place can do."""
    mismatch = case.failure.mismatch
    return case.failure.op == "sweep" or bool(mismatch and mismatch.victim and mismatch.wrong <= 4)
