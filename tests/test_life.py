"""A finding's life, as a state machine with a kill at any write."""

import shutil
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from msgspec.structs import replace
from programs import case, unary

from fuzzer.corpus.finding import new_finding
from fuzzer.corpus.store import Corpus
from fuzzer.pool.outages import Suspect, likeliest
from fuzzer.program.cases import Site
from fuzzer.program.protocol import Focus
from fuzzer.program.rules import Kernel, Point, Rule
from fuzzer.program.stacks import Stack
from fuzzer.render import page, repro
from fuzzer.supervisor import transitions
from fuzzer.supervisor.findings import Findings
from fuzzer.supervisor.keeper import Keeper
from fuzzer.supervisor.queue import Queue, Role
from fuzzer.triage.explain import Explanation
from fuzzer.triage.trial import Budget

STACKS = Stack("cuda"), Stack("cuda", variables="1234"), Stack("cuda:1")
OPS = "torch.exp", "torch.neg"
kills = st.none() | st.integers(0, 9)  # The write that the process does not live to make.


class Killed(BaseException):
    pass


def failure(op, width=9, stack=STACKS[0], symptom="wrong"):
    return new_finding("pending", case(unary(op, width=width), symptom, stack=stack))


def shrunk(suspect):
    """Each op has one fault, which is in its own kernel."""
    op, width = suspect.case.failure.op, suspect.case.program.sizes["width"] % 2
    site = Site(Kernel(op, {"width": width}), Focus("y"))
    return replace(
        new_finding("confirmed", replace(suspect.case, program=unary(op, width=width))), site=site
    )


class Life(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.keeper = Keeper(Corpus(self.folder))
        self.sightings = Counter()  # By op, of the failures that were acknowledged.
        self.failing = set()  # Each op with a stack on which it failed last.

    def teardown(self):
        shutil.rmtree(self.folder)

    def apply(self, kill, transition, *arguments):
        """Whether it lived to acknowledge the event. If not, a new run starts."""
        writes = iter(range(99))

        def mortal(action):
            def act(*args):
                if next(writes, None) == kill and kill is not None:
                    raise Killed
                return action(*args)

            return act

        try:
            with (
                mock.patch("os.fsync"),
                mock.patch("fuzzer.files.write_durably", mortal(Path.write_bytes)),
                mock.patch.object(Path, "rename", mortal(Path.rename)),
            ):
                self.keeper.apply(transition, *arguments)
                self.keeper.flush()
        except Killed:
            self.restart()
            return False
        return True

    def pick(self, data, *statuses):
        return data.draw(st.sampled_from(self.keeper.findings.all(*statuses)))

    @rule()
    def restart(self):
        self.keeper = Keeper(Corpus(self.folder))

    @rule(
        op=st.sampled_from(OPS), width=st.integers(9, 12), stack=st.sampled_from(STACKS), kill=kills
    )
    def fail(self, op, width, stack, kill):
        if self.apply(kill, transitions.failed, failure(op, width, stack)):
            self.sightings[op] += 1
            self.failing.add((op, stack.identity()))

    @precondition(lambda self: self.keeper.findings.all("pending", "unconfirmed"))
    @rule(data=st.data(), kill=kills)
    def triage(self, data, kill):
        suspect = self.pick(data, "pending", "unconfirmed")
        known = [one.id for one in self.keeper.findings.all("confirmed") if one.ops == suspect.ops]
        events = [
            (transitions.did_not_recur,),
            (transitions.reproduced, suspect.case),
            (transitions.confirmed, shrunk(suspect)),
            *((transitions.recognised, name) for name in known),
        ]
        transition, *arguments = data.draw(st.sampled_from(events))
        self.apply(kill, transition, suspect.key, *arguments)

    @precondition(lambda self: self.keeper.findings.all("confirmed"))
    @rule(data=st.data(), kill=kills)
    def explain(self, data, kill):
        finding = self.pick(data, "confirmed")
        points = (Point(finding.site.kernel.features, {"width": 1}, True),)
        found = Explanation(
            Rule(finding.site.kernel.name, (), text="always", evidence="some"), points
        )
        if self.apply(kill, transitions.explained, finding.key, found):
            self.apply(kill, transitions.merged, finding.key)

    @precondition(lambda self: self.keeper.findings.all("confirmed"))
    @rule(data=st.data(), stack=st.sampled_from(STACKS), kill=kills)
    def pass_on(self, data, stack, kill):
        finding = self.pick(data, "confirmed")
        self.failing.discard((finding.ops[0], stack.identity()))
        self.apply(kill, transitions.passed, finding.key, stack)

    @invariant()
    def the_disk_holds_every_failure_and_each_stack_that_it_fails_on(self):
        stored = Corpus(self.folder).findings(pytest.fail)
        for op, count in self.sightings.items():
            assert sum(finding.count for finding in stored if op in finding.ops) >= count
        unfixed = {
            (finding.ops[0], result.stack.identity())
            for finding in stored
            for result in finding.results
            if result.state == "fails" and not finding.fixed_on
        }
        assert self.failing <= unfixed

    @invariant()
    def every_suspect_has_triage_waiting_on_its_own_stack(self):
        findings = self.keeper.findings
        for suspect in findings.all("pending", "unconfirmed"):
            waiting = [Queue(stack, Budget()).jobs(findings) for stack in STACKS]
            assert sum(job.finding is suspect for jobs in waiting for job in jobs) == 1


TestLife = Life.TestCase
TestLife.settings = settings(
    max_examples=40, stateful_step_count=20, deadline=None, database=None, derandomize=True
)


def after(*events):
    findings = Findings()
    for transition, *arguments in events:
        findings = transition(findings, *arguments)
    return findings


def test_look_alikes_are_all_kept_and_their_op_rests_instead():
    seen = [failure("torch.exp", width) for width in range(1, 6)]
    findings = after(*((transitions.failed, one) for one in seen))
    assert Queue(STACKS[0], Budget()).pause(findings).ops == {"torch.exp"}
    assert not Queue(STACKS[2], Budget()).pause(findings).ops  # They are stale there.

    for one in seen:
        findings = transitions.did_not_recur(findings, one.key)
    assert [one.case for one in findings.all("unconfirmed")] == [one.case for one in seen]


def test_a_suspect_whose_triage_breaks_does_not_keep_its_op_at_rest():
    findings = after((transitions.failed, failure("torch.exp", symptom="hang")))
    queue = Queue(STACKS[0], Budget())
    job = queue.take(findings, Role.HANGS, busy=(), now=0)
    assert queue.pause(findings).ops == {"torch.exp"}

    queue.finish(job, findings, seconds=1, is_news=False, now=1)
    assert not queue.pause(findings).ops
    assert queue.backlog(findings) == 0


def test_an_outage_is_one_finding_that_keeps_the_bystanders_programs():
    culprit, bystander = (failure(op, symptom="error") for op in OPS)
    findings = after(
        (transitions.failed, bystander),
        (transitions.took_down, culprit, None),
        (transitions.stood_by, bystander.case),
    )

    (finding,) = findings.by_key.values()
    assert (finding.id, finding.case.also_running) == (culprit.id, (bystander.case.program,))
    assert Budget().forbids(finding)
    assert not Budget().forbids(transitions.came_back(findings, STACKS[0]).by_key[culprit.key])
    rebooted = Findings.at_start([finding], None)
    assert Budget().forbids(transitions.came_back(rebooted, STACKS[0]).by_key[culprit.key])


@pytest.mark.parametrize(
    ("spans", "familiar", "expected"),
    [
        ([(0.0, 1.0), (0.999, 0.9995)], [False, False], 0),  # The second was only quicker to raise.
        ([(0.0, 1.5), (0.9, 1.0)], [False, False], 1),
        ([(0.0, 1.0), (1.1, 1.2)], [True, False], 1),
    ],
)
def test_the_blame_for_an_outage(spans, familiar, expected):
    suspects = [
        Suspect(case(symptom="error"), span, None, known) for span, known in zip(spans, familiar)
    ]

    assert likeliest(suspects) is suspects[expected]


def test_a_finding_outlives_an_error_in_its_report(tmp_path, monkeypatch):
    monkeypatch.setattr(repro, "render", lambda finding: 1 / 0)
    Keeper(corpus := Corpus(tmp_path)).apply(transitions.failed, failure("torch.exp"))

    (finding,) = corpus.findings(pytest.fail)
    assert "ZeroDivisionError" in (corpus.folder(finding) / "report.md").read_text()
    assert finding.id in page.render([finding], None)
