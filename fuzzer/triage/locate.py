"""Finds the kernel inside a failing step that is at fault."""

import contextlib

from msgspec.structs import replace

from fuzzer.ops.table import is_custom
from fuzzer.program.cases import Site
from fuzzer.program.outcomes import REGIONS, Outcome
from fuzzer.program.protocol import Focus
from fuzzer.program.rules import Kernel
from fuzzer.program.steps import Input
from fuzzer.triage.trial import Spent, Trial


def locate(trial: Trial) -> Site | None:
    """None if the failure hides when it is watched, or no kernel is launched at all."""
    program, failure = trial.case.program, trial.case.failure
    focus = Focus(failure.step, failure.backward)
    with contextlib.suppress(Spent):
        outcome = trial.run(program, focus)
        if failure.region:  # What it launches is its own affair.
            own = [k for k in outcome.kernels if k.name.endswith(REGIONS[failure.region])]
            return Site(own[-1], replace(focus, inside=False)) if own else None
        if not trial.case.matches(outcome.failure):
            focus = replace(focus, inside=False)
            outcome = trial.run(program, focus)
        if not (kernels := _last_pass(outcome, failure.backward)):
            return None
        if isinstance(program.step(failure.step), Input):
            wanted = "download" if failure.phase == "download" else "upload"
            return Site(next((k for k in kernels[::-1] if k.name == wanted), kernels[-1]), focus)
        public, *inner = kernels
        own = [kernel for kernel in inner if not kernel.by_oracle]
        if failure.phase in ("download", "upload"):
            return Site(kernels[-1], focus)
        # An op may give its kernel bad arguments, and a user's may launch kernels that we can't see.
        may_be_own = (failure.symptom == "error" and len(own) > 1) or is_custom(failure.op)
        if (
            may_be_own
            and not trial.runner.takedowns
            and trial.fails(program, replace(focus, only=""))
        ):
            return Site(public, replace(focus, inside=False))
        if own and (not trial.case.silent or len(own) == 1):
            return Site(own[-1], focus, launches=len(own))
        return (own and _by_isolation(trial, focus, own)) or Site(
            public, replace(focus, inside=False)
        )
    return None


def _last_pass(outcome: Outcome, backward: bool) -> list[Kernel]:
    """The failing direction's launches, from the public call on."""
    kernels = [kernel for kernel in outcome.kernels if kernel.backward == backward]
    starts = [place for place, kernel in enumerate(kernels) if "." in kernel.name]
    return kernels[starts[-1] :] if starts else kernels[-2:]


def _by_isolation(trial: Trial, focus: Focus, kernels: list[Kernel]) -> Site | None:
    """The first kernel that spoils the result when every other runs on the CPU."""
    program = trial.case.program
    if trial.fails(program, replace(focus, only="")):
        return None
    for place, kernel in enumerate(kernels):
        ordinal = sum(earlier.name == kernel.name for earlier in kernels[:place])
        alone = replace(focus, only=kernel.name, ordinal=ordinal)
        if trial.fails(program, alone):
            return Site(kernel, alone, launches=len(kernels))
    return None
