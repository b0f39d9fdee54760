"""Between the cases that the corpus stores and the culprits that triage studies."""

from msgspec.structs import replace

from fuzzer.corpus.finding import Case
from fuzzer.program.outcomes import Stack
from fuzzer.triage.trial import Culprit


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


def signature(case: Case) -> tuple[object, ...]:
    """All that tells failures apart before triage."""
    failure = case.failure
    return (failure.cause,) if failure.cause else (failure.op, failure.backward, failure.way())
