"""Is it the op, or the whole device?"""

import random

import pytest
from conftest import wait_for
from programs import case, unary

from fuzzer.corpus.finding import new_finding, of_trouble
from fuzzer.program.outcomes import Failure, Outcome
from fuzzer.program.troubles import Trouble, largest_tensor
from fuzzer.supervisor import transitions
from fuzzer.supervisor.findings import Findings
from fuzzer.triage.health import Examination


class Sick:
    takedowns = 0

    def __init__(self, fails):
        self._fails = fails

    def run(self, request, **_):
        program, op = request.program, request.program.calls()[0].op
        rounds = next((count for count, _ in program.segments() if count != 1), 1)
        if any(self._fails(program, op) for _ in range(rounds)):
            return Outcome("failed", Failure("wrong", "y", op, "kernel", "it went wrong"))
        return Outcome("passed")


def diagnosis(fails, worked_for=None):
    suspect = case(unary(width=50_000, dtype="float16"))
    found = Examination(Sick(fails), suspect, (), (), worked_for).diagnose()
    return found and found[0]


def test_each_trouble_gets_its_own_verdict():
    rng = random.Random(0)

    assert diagnosis(lambda *_: True) == Trouble("everything")
    assert diagnosis(lambda *_: True, worked_for=90.2) == Trouble("late", seconds=90)
    assert diagnosis(lambda program, _: program.dtype == "float16") == Trouble("dtype", "float16")
    assert diagnosis(lambda program, _: largest_tensor(program) > 65536) == Trouble(
        "size", elements=65537
    )
    assert diagnosis(lambda *_: rng.random() < 0.005) == Trouble("sporadic")


@pytest.mark.parametrize("rate", [1, 0.2])
def test_faults_in_a_few_ops_are_no_trouble_of_the_device(rate):
    rng = random.Random(0)

    assert (
        diagnosis(lambda _, op: op in ("torch.softmax", "torch.mul") and rng.random() < rate)
        is None
    )


def test_a_trouble_takes_in_only_what_it_covers():
    half, other_half, single = (
        new_finding("pending", case(unary(width=n, dtype=d)))
        for n, d in ((5, "float16"), (6, "float16"), (7, "float32"))
    )
    findings = Findings()
    for seen in half, single:
        findings = transitions.failed(findings, seen)
    findings = transitions.troubled(
        findings, half.key, of_trouble(Trouble("dtype", "float16"), half.case)
    )
    findings = transitions.failed(findings, other_half)

    assert {(one.title, one.count) for one in findings.by_key.values()} == {
        ("the device: every float16 kernel gives wrong values", 2),
        (single.title, 1),
    }


def test_a_bad_place_in_memory_is_found_by_the_sweep(lemon):
    lemon.plant("one_bad_cell")
    process = lemon.fuzz("--only=neg", "--dtype=fp32", "--fail-on-finding", "--duration=20s")
    wait_for(lemon.having("script"))
    lemon.stop(process, status=1)

    (finding,) = lemon.findings()
    assert (finding["title"], finding["script"]) == (
        "the device: a place in its memory is bad",
        "fails",
    )
    assert "replace the card" in lemon.fuzzer("show", finding["id"]).stdout
