"""Tells torch's own bugs, which everyone has, from those of the stack under test."""

from fuzzer.program.cases import Case
from fuzzer.program.steps import Call
from fuzzer.triage.trial import Runs, careful


def cpu_does_the_same(runner: Runs, case: Case) -> bool:
    """With the same dtypes and layouts. A wrong result must be wrong in the very same number.

    A write that goes astray may show in any way, and differently each time.
    """
    mine = case.failure
    is_call = mine.step and isinstance(case.program.step(mine.step), Call)
    if (
        case.stack.type == "cpu"
        or not is_call
        or mine.region
        or mine.cause
        or mine.symptom in ("hang", "imprecise")
    ):
        return False
    theirs = runner.run(careful(case.program, on_host=True)).failure
    if theirs and theirs.step == mine.step and case.out:
        return True
    if theirs is None or not case.matches(theirs):
        return False
    if mine.mismatch is None or theirs.mismatch is None or mine.mismatch.kind == "random":
        return True
    return (mine.mismatch.worst, mine.mismatch.got) == (theirs.mismatch.worst, theirs.mismatch.got)
