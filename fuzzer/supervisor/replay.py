"""Runs a stored case again, and says what has become of its fault."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from fuzzer.corpus.finding import Case, subject
from fuzzer.pool.launcher import Launcher
from fuzzer.pool.pool import CannotOpen, Pool
from fuzzer.pool.runner import Runner
from fuzzer.program import switches
from fuzzer.program.outcomes import Failure, Outcome
from fuzzer.program.steps import Program
from fuzzer.settings import Settings
from fuzzer.supervisor import devices
from fuzzer.supervisor.cases import culprit_of
from fuzzer.triage.trial import careful


@dataclass(frozen=True)
class Replayed:
    result: Literal["still fails", "fails another way", "does not reproduce", "could not tell"]
    detail: str


def pool_for(launcher: Launcher, settings: Settings, case: Case) -> Pool:
    """Like the one that found it."""
    recorded = switches.portable(case.stack.switches)
    device = settings.devices[0] if settings.devices else case.stack.device
    flags = switches.changed_flags(case.stack.flags)
    return devices.make_pool(launcher, settings, device, switches=recorded, flags=flags)


def replay(
    pool: Pool, case: Case, before: Callable[[Program], object] = lambda _: None
) -> Replayed:
    runner = Runner(pool, before)
    try:
        runner.ready()
        results = [_replay(runner, case, program) for program in (case.program, *case.also_running)]
        return min(results, key=lambda r: ("fails" not in r.result, r.result != "could not tell"))
    except CannotOpen as error:
        same = not case.program.steps and error.failure.symptom == case.failure.symptom
        return Replayed("still fails" if same else "fails another way", _describe(error.failure))
    finally:
        runner.close()


def _replay(runner: Runner, case: Case, program: Program) -> Replayed:
    if not runner.fits(program):
        return Replayed("could not tell", "it needs more memory than is free")
    request = careful(program, tries=case.rate.tries_to_see(0.99999))
    outcome = runner.run(request)
    if outcome.failure and outcome.failure.symptom == "hang" and case.failure.symptom != "hang":
        outcome = runner.run(request, wait="long")
    if outcome.failure:
        same = culprit_of(case).matches(outcome.failure)
        return Replayed("still fails" if same else "fails another way", _describe(outcome.failure))
    if outcome.verdict != "passed" or _was_unjudged(outcome, case):
        return Replayed("could not tell", f"{outcome.verdict}: {outcome.reason}".rstrip(": "))
    tries = f" {outcome.tries:,} times" if outcome.tries > 1 else ""
    return Replayed("does not reproduce", f"passed{tries} on {runner.pool.stack}")


def _was_unjudged(outcome: Outcome, case: Case) -> bool:
    return case.failure.symptom == "wrong" and any(
        c.verdict == "unjudged" for c in outcome.checked[-1:]
    )


def _describe(failure: Failure) -> str:
    return f"{subject(failure)}, {failure.phase} phase: {failure.message.partition(chr(10))[0]}"
