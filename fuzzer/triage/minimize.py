"""Shrinks a case on real workers, and makes sure of the result."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from fuzzer.program.cases import Case, Rate
from fuzzer.program.steps import Program
from fuzzer.triage.confirm import measured
from fuzzer.triage.shrink import shrink
from fuzzer.triage.trial import Spent, Trial, careful


def minimize(new_trial: Callable[[], Trial], relatives: Sequence[Program]) -> Case:
    """Hasty verdicts and a reused worker are fast, but may mislead. If one has, start again without it."""
    for hasty, fresh in (True, False), (False, False), (False, True):
        trial = new_trial()
        if hasty and not trial.hasty:
            continue
        trial.hasty, trial.fresh = hasty, trial.fresh or fresh
        case, runner = trial.case, trial.runner
        hangs = case.failure.symptom == "hang"
        try:
            if trial.avoid and not hangs and not trial.fails(case.program):
                trial.avoid = ()  # Steering hides it.
        except Spent:
            break
        smallest = shrink(case.program, case.failure.step, trial.fails, relatives, hangs)
        if smallest == case.program or runner.takedowns >= trial.budget.takedowns:
            break
        request = careful(smallest, tries=case.rate.tries_to_explore(0.9999))
        outcome = runner.run(request, fresh=True, alone=not case.silent and not hangs)
        if outcome.failure and case.matches(outcome.failure):
            shrunk = replace(case, program=smallest, failure=outcome.failure, first_call=False)
            shrunk = replace(shrunk, ways=tuple(sorted(case.all_ways - {outcome.failure.way()})))
            if hangs:
                return shrunk
            return measured(runner, replace(shrunk, rate=Rate(1, outcome.tries)), trial.budget)
    return case if hangs else measured(runner, case, trial.budget, runs=16)
