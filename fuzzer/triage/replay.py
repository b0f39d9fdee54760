"""Runs a stored case again, and says what has become of its fault."""

import time
from dataclasses import dataclass
from typing import Literal

from fuzzer.corpus.finding import subject
from fuzzer.program.cases import Case
from fuzzer.program.outcomes import Failure, Outcome
from fuzzer.program.protocol import Wait
from fuzzer.program.steps import Program
from fuzzer.triage.trial import Runs, careful, wait_for

TIME_LIMIT = 300.0
_CONFIDENCE = 0.99999


@dataclass(frozen=True)
class Replayed:
    result: Literal["still fails", "fails another way", "does not reproduce", "could not tell"]
    detail: str
    failure: Failure | None = None


def replay(runner: Runs, case: Case, limit: float = TIME_LIMIT) -> Replayed:
    """It does not reproduce only if it ran, was judged and passed, as often as its rate demands."""
    deadline, results = time.monotonic() + limit, []
    for program in case.program, *case.also_running:
        results.append(last := _replay(runner, case, program, deadline))
        if last.failure:
            return last
    return min(results, key=lambda replayed: replayed.result != "could not tell")


def _replay(runner: Runs, case: Case, program: Program, deadline: float) -> Replayed:
    if not runner.fits(program):
        return Replayed("could not tell", "it needs more memory than is free")
    tries = case.rate.tries_to_see(_CONFIDENCE)
    # What fails only once in a process needs a process for each try.
    request = careful(
        program, tries=1 if case.first_call else tries, most_bytes=runner.most_bytes()
    )

    def run(wait: Wait) -> Outcome:
        return runner.run(request, fresh=True, wait=wait, limit=deadline - time.monotonic())

    for _ in range(tries if case.first_call else 1):
        outcome = run(wait_for(case.failure))
        if outcome.failure and outcome.failure.symptom == "hang" and case.failure.symptom != "hang":
            outcome = run("long")
        if failure := outcome.failure:
            same = case.matches(failure) or case.failure.symptom == "freeze"
            return Replayed(
                "still fails" if same else "fails another way", describe(failure), failure
            )
        if outcome.verdict != "passed" or _was_unjudged(outcome, case):
            verdict = "unjudged" if outcome.verdict == "passed" else outcome.verdict
            return Replayed("could not tell", f"{verdict}: {outcome.reason}".rstrip(": "))
    return Replayed("does not reproduce", f"passed {tries:,} times")


def _was_unjudged(outcome: Outcome, case: Case) -> bool:
    return case.failure.symptom == "wrong" and any(
        c.verdict == "unjudged" for c in outcome.checked[-1:]
    )


def describe(failure: Failure) -> str:
    return f"{subject(failure)}, {failure.phase} phase: {failure.message.partition(chr(10))[0]}"
