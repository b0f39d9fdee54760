"""A doubtful result is a lead: the same call runs again, on values that leave no doubt."""

from collections.abc import Callable

from msgspec.structs import replace

from fuzzer.ops.table import OPS
from fuzzer.program import probes
from fuzzer.program.outcomes import HALF_SUMS, Outcome
from fuzzer.program.protocol import Request
from fuzzer.program.steps import Call, Program


def followed(
    request: Request, outcome: Outcome, run: Callable[[Program], Outcome], doubted: str
) -> Outcome:
    """`doubted` names the step that was inconclusive."""
    failure, program = outcome.failure, request.program
    if failure and failure.mismatch and failure.mismatch.excuse == HALF_SUMS:
        # On small whole numbers even a half-precision sum is exact, so this tests the excuse.
        probe = OPS[failure.op].sums and probes.probe(program, failure.step, exact=True)
        if probe and (other := run(probe).failure) and other.symptom == "wrong":
            wrong = replace(failure, symptom="wrong", mismatch=replace(failure.mismatch, excuse=""))
            checked = (
                *outcome.checked[:-1],
                *(replace(one, verdict="failed") for one in outcome.checked[-1:]),
            )
            return replace(outcome, failure=wrong, checked=checked)
    elif doubted and not failure and not request.careful:  # Triage chooses its values itself.
        call = program.step(doubted)
        probe = isinstance(call, Call) and probes.probe(program, doubted, OPS[call.op].sums)
        if probe:
            second = run(probe)
            checked = outcome.checked + second.checked
            return (
                replace(second, lead=probe, checked=checked)
                if second.failure
                else replace(outcome, checked=checked)
            )
    return outcome
