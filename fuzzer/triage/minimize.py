"""Shrinks a culprit on real workers, and makes sure of the result."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from fuzzer.program.outcomes import Rate
from fuzzer.program.steps import Program
from fuzzer.triage.confirm import measured
from fuzzer.triage.shrink import shrink
from fuzzer.triage.trial import Culprit, Spent, Trial, careful


def minimize(new_trial: Callable[[], Trial], relatives: Sequence[Program]) -> Culprit:
    """Reusing a worker is fast, but state may leak between candidates. If it has, start again."""
    for fresh in False, True:
        trial = new_trial()
        trial.fresh |= fresh
        culprit, runner = trial.culprit, trial.runner
        hangs = culprit.failure.symptom == "hang"
        try:
            if trial.avoid and not hangs and not trial.fails(culprit.program):
                trial.avoid = ()  # Steering hides it.
        except Spent:
            break
        smallest = shrink(culprit.program, culprit.failure.step, trial.fails, relatives, hangs)
        if smallest == culprit.program or runner.takedowns >= trial.budget.takedowns:
            break
        request = careful(smallest, tries=culprit.rate.tries_to_see(0.9999))
        outcome = runner.run(request, fresh=True, alone=not culprit.silent and not hangs)
        if outcome.failure and culprit.matches(outcome.failure):
            shrunk = Culprit(smallest, outcome.failure, culprit.rate, culprit.ways)
            if hangs:
                return shrunk
            return measured(runner, replace(shrunk, rate=Rate(1, outcome.tries)), trial.budget)
    return culprit
