"""Takes one failure from "seen once" to a finding with a rule. It saves after every stage."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from dataclasses import replace as changed

import structlog
from msgspec.structs import replace

from fuzzer.corpus.finding import Case, Entry, new_entry
from fuzzer.program.outcomes import SILENT, Failure, Stack
from fuzzer.program.rules import Rule
from fuzzer.program.steps import Program
from fuzzer.supervisor.records import Records
from fuzzer.supervisor.runner import Runner
from fuzzer.triage import wording
from fuzzer.triage.confirm import Confirmation, SlowNotHung, measured
from fuzzer.triage.explain import explain, irrelevant_features
from fuzzer.triage.fit import fit
from fuzzer.triage.identity import Fault, same_fault
from fuzzer.triage.locate import locate
from fuzzer.triage.shrink import shrink
from fuzzer.triage.trial import Budget, Culprit, Spent, Trial, careful

log = structlog.get_logger()


def culprit_of(case: Case) -> Culprit:
    return Culprit(case.program, case.failure, case.rate, frozenset(case.ways), case.first_call)


def case_of(culprit: Culprit, stack: Stack, had_setup: bool) -> Case:
    return Case(
        program=culprit.program,
        failure=replace(culprit.failure, instead=None),
        stack=replace(stack, free_memory=None),
        rate=culprit.rate,
        ways=tuple(sorted(culprit.ways - {culprit.failure.way()})),
        first_call=culprit.first_call,
        had_setup=had_setup,
    )


def _fault(entry: Entry) -> Fault:
    return Fault(culprit_of(entry.case), entry.finding.site, entry.finding.rule, entry.points)


def signature(case: Case) -> tuple[object, ...]:
    """All that tells failures apart before triage."""
    failure = case.failure
    return (failure.cause,) if failure.cause else (failure.op, failure.backward, failure.way())


@dataclass
class Casework:
    runner: Runner
    records: Records
    budget: Budget
    relatives: Callable[[str], Sequence[Program]]
    on_other: Callable[[Program, Failure], None] = lambda *_: None
    setup: str = ""

    @property
    def _device(self) -> str:
        return self.runner.bench.stack.device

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
        wait = "short" if case.failure.symptom == "hang" else "usual"
        outcome = self.runner.run(request, fresh=True, wait=wait)  # type: ignore[arg-type]
        finding.takedowns, stack = self.runner.takedowns, self.runner.bench.stack
        if culprit_of(case).matches(outcome.failure):
            self._count(entry, case.failure.op)
            log.info("still there", finding=finding.id)
        elif (
            outcome.verdict == "passed"
            and outcome.tries == request.tries
            and stack.name == case.stack.name
            and not self.runner.bench.settings.workarounds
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
        confirmation = Confirmation(self.runner, suspect.case.failure, self.budget)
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
        confirmation = Confirmation(self.runner, suspect.case.failure, self.budget)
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
            outcome = self.runner.run(
                request, wait="short" if failure.symptom == "hang" else "usual"
            )
            if outcome.verdict == "avoided" and outcome.step == failure.step:
                match = self.records.confirmed(outcome.reason)
        if match is None or failure.way() not in _fault(match).ways:
            return False
        if self._may_be_plainer(failure, match):
            return False
        self._count(match, failure.op, suspect)
        return True

    def _may_be_plainer(self, failure: Failure, known: Entry) -> bool:
        """A bad `sum` found through the backward pass of `add` is better shown as a `sum`."""
        site = known.finding.site
        if site is None or self.records.is_old(known) or failure.op in known.finding.ops:
            return False
        return not site.is_direct and not failure.backward

    def _is_plainer(self, new: Entry, known: Entry) -> bool:
        old_site, site = known.finding.site, new.finding.site
        return bool(
            site
            and site.is_direct
            and old_site
            and not old_site.is_direct
            and not self.records.is_old(known)
        )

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

    def _shrunk(self, culprit: Culprit) -> Culprit:
        """Reusing a worker is fast, but state may leak between candidates. So verify the result."""
        hangs = culprit.failure.symptom == "hang"
        op = culprit.failure.op
        relatives = [one for one in self.relatives(op) if one.calls()[0].op == op]
        for fresh in False, True:
            trial = self._trial(culprit)
            trial.fresh |= fresh
            try:
                if trial.avoid and not hangs and not trial.fails(culprit.program):
                    trial.avoid = ()
            except Spent:
                break
            smallest = shrink(culprit.program, culprit.failure.step, trial.fails, relatives, hangs)
            if smallest == culprit.program or self.runner.takedowns >= self.budget.takedowns:
                break
            request = careful(smallest, tries=culprit.rate.tries_to_see(0.9999))
            outcome = self.runner.run(request, fresh=True, alone=not culprit.silent and not hangs)
            if outcome.failure and culprit.matches(outcome.failure):
                rate = replace(culprit.rate, failures=1, tries=outcome.tries)
                shrunk = Culprit(smallest, outcome.failure, rate, culprit.ways)
                return (
                    changed(shrunk, rate=culprit.rate)
                    if hangs
                    else measured(self.runner, shrunk, self.budget)
                )
        return culprit

    def _file(self, suspect: Entry, confirmed: Culprit) -> None:
        culprit = self._shrunk(confirmed)
        site = None if culprit.failure.cause else locate(self._trial(culprit, steer=False))
        stack, had_setup = self.runner.bench.stack, bool(self.setup)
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
            twin = self._twin(entry)
            if twin and not self._is_plainer(entry, twin):
                self._count(twin, culprit.failure.op, suspect)
                return
            self.records.save(entry)
            self.records.strikes(entry, self._device)
            self.records.remove(suspect)
        log.warning("finding", finding=entry.finding.id, what=entry.finding.title)
        self.explain(entry)

    def _twin(self, entry: Entry) -> Entry | None:
        others = (other for other in self.records.all("confirmed") if other is not entry)
        return next(
            (
                o
                for o in others
                if o.finding.id == entry.finding.id or same_fault(_fault(o), _fault(entry))
            ),
            None,
        )

    def explain(self, entry: Entry) -> None:
        finding, culprit = entry.finding, culprit_of(entry.case)
        if finding.site is None:
            return
        self.runner.takedowns = finding.takedowns
        trial = self._trial(culprit, but=(entry, self._twin(entry)))
        explanation = explain(trial, finding.site, self.relatives(culprit.failure.op))
        with self.records.lock:
            finding.rule, entry.points = explanation.rule, explanation.points
            finding.takedowns = self.runner.takedowns
            # An id that the user has seen never goes away.
            while not self.records.is_old(entry) and (twin := self._twin(entry)):
                kept, merged = (entry, twin) if self._is_plainer(entry, twin) else (twin, entry)
                self._widen(kept, merged)
                kept.finding.ops = tuple(dict.fromkeys(kept.finding.ops + merged.finding.ops))
                self._count(kept, culprit.failure.op, merged)
                log.info("the same fault", finding=merged.finding.id, same_as=kept.finding.id)
                entry = kept
            self.records.strikes(entry, self._device)
            self.records.save(entry)
        rule = entry.finding.rule
        log.info(
            "rule", finding=entry.finding.id, rule=rule.text if rule and rule.text else "none fits"
        )

    def _widen(self, kept: Entry, other: Entry) -> None:
        """Refit the rule to both findings' points."""
        old, new, site = kept.finding.rule, other.finding.rule, kept.finding.site
        if old is None or new is None or site is None:
            return
        points = [*kept.points, *other.points][:2000]
        ignored = set(irrelevant_features(kept.case.program)) & set(
            irrelevant_features(other.case.program)
        )
        fitted = fit(points, ignored)
        text = wording.describe(fitted.conditions, points, culprit_of(kept.case), site)
        text = wording.with_history(text, old.after) if fitted.exact else ""
        kept.points = points
        if fitted.conditions != old.conditions or not fitted.exact:
            kept.finding.rule = Rule(
                old.kernel, fitted.conditions, old.after, text, wording.evidence((), points)
            )
