"""Takes one failure from "seen once" to a finding with a rule. It saves after every stage."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import structlog
from msgspec.structs import replace

from fuzzer.corpus.finding import Entry, new_entry
from fuzzer.pool.runner import Runner
from fuzzer.program.outcomes import SILENT, Failure
from fuzzer.program.steps import Program
from fuzzer.supervisor import merging
from fuzzer.supervisor.cases import case_of, culprit_of, signature
from fuzzer.supervisor.records import Records
from fuzzer.triage.confirm import Confirmation, SlowNotHung
from fuzzer.triage.explain import explain, retest
from fuzzer.triage.locate import locate
from fuzzer.triage.minimize import minimize
from fuzzer.triage.trial import Budget, Culprit, OnOther, Spent, Trial, careful, wait_for

log = structlog.get_logger()


@dataclass
class Casework:
    runner: Runner
    records: Records
    budget: Budget
    relatives: Callable[[str], Sequence[Program]]
    on_other: OnOther = lambda *_: None
    setup: str = ""

    @property
    def _device(self) -> str:
        return self.runner.pool.stack.device

    def recheck(self, entry: Entry) -> None:
        """Steering around a stored fault would hide its fix, so see first whether it still strikes."""
        finding, case = entry.finding, entry.case
        if finding.takedowns >= self.budget.takedowns:
            self.records.strikes(entry, self._device, seen=False)
            return
        if not case.program.steps or not self.runner.fits(case.program):
            return
        self.runner.takedowns = finding.takedowns
        request = careful(
            case.program, tries=case.rate.tries_to_see(0.9999), seconds=self.budget.seconds
        )
        outcome = self.runner.run(request, fresh=True, wait=wait_for(case.failure))
        finding.takedowns, stack = self.runner.takedowns, self.runner.pool.stack
        if culprit_of(case).matches(outcome.failure):
            self._count(entry, case.failure.op)
            log.info("still there", finding=finding.id)
        elif (
            outcome.verdict == "passed"
            and outcome.tries == request.tries
            and stack.name == case.stack.name
            and not self.runner.pool.settings.workarounds
        ):
            if not finding.fixed_on:
                finding.fixed_on = str(stack)
                self.records.fixed.append(entry)
                self.records.save(entry)
                log.info("fixed", finding=finding.id)

    def investigate(
        self, suspect: Entry, history: Sequence[Program] = (), collateral: bool = False
    ) -> None:
        """`collateral`: it failed just as another worker did, which a GPU reset would explain."""
        self.runner.takedowns = suspect.finding.takedowns
        if self._is_known(suspect, suspect.case.program, suspect.case.failure):
            return
        confirmation = Confirmation(self.runner, suspect.case.failure, self.budget, self.on_other)
        try:
            avoid = self.records.avoid.get(self._device, ())
            culprit = confirmation.confirm(suspect.case.program, history, avoid)
        except SlowNotHung:
            log.info("slow, but not hung", op=suspect.case.failure.op)
            self.records.remove(suspect)
            return
        if culprit:
            moved = (
                culprit.failure.step != suspect.case.failure.step
                or culprit.program != suspect.case.program
            )
            if not (moved and self._is_known(suspect, culprit.program, culprit.failure)):
                self._file(suspect, culprit)
        elif collateral:
            self.records.remove(suspect)
        else:
            self._keep_unconfirmed(suspect)

    def persist(self, suspect: Entry, tries: int, seconds: float) -> None:
        """Real faults strike as rarely as once in 10,000 calls."""
        self.runner.takedowns = suspect.finding.takedowns
        confirmation = Confirmation(self.runner, suspect.case.failure, self.budget, self.on_other)
        with contextlib.suppress(Spent):
            if culprit := confirmation.by_repeating(suspect.case.program, tries, seconds):
                self._file(suspect, culprit)

    def _is_known(self, suspect: Entry, program: Program, failure: Failure) -> bool:
        """Asks the known rules, which provokes nothing that they cover."""
        fatal = failure.symptom not in SILENT
        known = self.records.all("confirmed")
        match = next(
            (e for e in known if failure.cause and e.case.failure.cause == failure.cause), None
        )
        avoid = tuple(a for a in self.records.avoid_everywhere(self._device) if a.fatal == fatal)
        if match is None and avoid:
            request = careful(program, avoid=avoid, judge=False)
            outcome = self.runner.run(request, wait=wait_for(failure))
            if outcome.verdict == "avoided" and outcome.step == failure.step:
                match = self.records.confirmed(outcome.reason)
        if match is None or failure.way() not in merging.fault_of(match).ways:
            return False
        if merging.may_be_plainer(self.records, failure, match):
            return False
        self._count(match, failure.op, suspect)
        return True

    def _count(self, entry: Entry, op: str, suspect: Entry | None = None) -> None:
        with self.records.lock:
            self.records.strikes(entry, self._device, op)
            self.records.count(entry, suspect.finding.count if suspect else 1)
            self.records.save(entry)
            if suspect:
                self.records.remove(suspect)

    def _keep_unconfirmed(self, suspect: Entry) -> None:
        with self.records.lock:
            others = self.records.all("unconfirmed")
            twin = next((e for e in others if signature(e.case) == signature(suspect.case)), None)
            if twin:
                self.records.count(twin, suspect.finding.count)
                self.records.save(twin)
                self.records.remove(suspect)
                return
            suspect.finding.status = "unconfirmed"
            suspect.finding.takedowns = self.runner.takedowns
            self.records.save(suspect)
        log.warning("unconfirmed", finding=suspect.finding.id, what=suspect.finding.title)

    def _trial(
        self, culprit: Culprit, but: Sequence[Entry | None] = (), steer: bool = True
    ) -> Trial:
        avoid = self.records.avoid_everywhere(self._device, but) if steer else ()
        return Trial(self.runner, culprit, self.budget, avoid, self.on_other)

    def _file(self, suspect: Entry, confirmed: Culprit) -> None:
        op = confirmed.failure.op
        relatives = [one for one in self.relatives(op) if one.calls()[0].op == op]
        culprit = minimize(lambda: self._trial(confirmed), relatives)
        site = None if culprit.failure.cause else locate(self._trial(culprit, steer=False))
        stack, had_setup = self.runner.pool.stack, bool(self.setup)
        entry = new_entry(
            "confirmed", case_of(culprit, stack, had_setup), suspect.original, self.setup
        )
        entry.finding = replace(
            suspect.finding,
            id=entry.finding.id,
            status="confirmed",
            title=entry.finding.title,
            ops=entry.finding.ops,
            site=site,
            takedowns=self.runner.takedowns,
        )
        with self.records.lock:
            twin = merging.twin_of(self.records, entry)
            if twin and not merging.is_plainer(self.records, entry, twin):
                self._count(twin, culprit.failure.op, suspect)
                return
            self.records.save(entry)
            self.records.strikes(entry, self._device)
            self.records.remove(suspect)
        log.warning("finding", finding=entry.finding.id, what=entry.finding.title)
        self.explain(entry)

    def explain(self, entry: Entry) -> None:
        finding, culprit = entry.finding, culprit_of(entry.case)
        if finding.site is None:
            return
        self.runner.takedowns = finding.takedowns
        trial = self._trial(culprit, but=(entry, merging.twin_of(self.records, entry)))
        explanation = explain(trial, finding.site, self.relatives(culprit.failure.op))
        with self.records.lock:
            settled = self.records.is_old(entry) and finding.rule is not None
            finding.rule, entry.points = explanation.rule, explanation.points
            finding.takedowns = self.runner.takedowns
            untested = False
            # An id that an earlier run settled on never goes away.
            while not settled and (twin := merging.twin_of(self.records, entry)):
                kept, merged = (
                    (entry, twin)
                    if merging.is_plainer(self.records, entry, twin)
                    else (twin, entry)
                )
                untested |= merging.absorb(kept, merged)
                self._count(kept, culprit.failure.op, merged)
                log.info("the same fault", finding=merged.finding.id, same_as=kept.finding.id)
                entry, settled = kept, self.records.is_old(kept)
            self.records.strikes(entry, self._device)
            self.records.save(entry)
        if untested:
            self._retest(entry)
        rule = entry.finding.rule
        log.info("rule", finding=entry.finding.id, rule=(rule and rule.text) or "none fits")

    def _retest(self, entry: Entry) -> None:
        finding, culprit = entry.finding, culprit_of(entry.case)
        assert finding.site
        self.runner.takedowns = finding.takedowns
        relatives = self.relatives(culprit.failure.op)
        found = retest(self._trial(culprit, but=[entry]), finding.site, relatives, entry.points)
        with self.records.lock:
            finding.rule, entry.points = found.rule, found.points
            finding.takedowns = self.runner.takedowns
            self.records.strikes(entry, self._device)
            self.records.save(entry)
