"""What a shrunk case shows to matter, since shrinking has removed all that does not."""

from msgspec.structs import replace

from fuzzer.program import edits
from fuzzer.program.cases import Case
from fuzzer.program.rules import CALLS
from fuzzer.program.steps import Action, Input, Loop, Program, label, plain_values
from fuzzer.rules.candidates import FLOAT_VALUES, INDICES

_INCIDENTAL = ("dirty", "pause")  # Both happen sooner or later without our help.


def unusual_inputs(program: Program) -> list[Input]:
    """After shrinking, these are the inputs whose values matter."""
    return [
        step
        for step in program.inputs()
        if not step.fixed_values
        and step.values.kind != "sparse"  # Those only let the oracle see more.
        and replace(step.values, seed=0) != plain_values(step.dtype or program.dtype)
    ]


def irrelevant_features(program: Program) -> list[str]:
    """A shrunk case keeps a loop, or unusual values, only if they matter."""
    ignored = [] if program.has_loop() else [CALLS]
    if not unusual_inputs(program):
        indexes = any(
            step.values.kind in ("integers", "distinct")
            for step in program.inputs()
            if step.fixed_values
        )
        ignored += [FLOAT_VALUES] if indexes else [FLOAT_VALUES, INDICES]
    return ignored


def trust_in_passes(case: Case) -> float:
    """A flaky fault passes by luck, and a wrong result may be too small to see. A crash is neither."""
    return 1 if not case.rate.never_missed else 1.5 if case.silent else 4


def prerequisites(program: Program, failing: str) -> tuple[str, ...]:
    """The steps that a shrunk case needs although the failing step doesn't use their results."""
    feeding = {step.name for step in edits.only(program, failing).steps}
    others = (step for step in program.steps if step.name not in feeding)
    needed = (s for s in others if not isinstance(s, Input | Loop))
    return tuple(
        sorted({label(s) for s in needed if not isinstance(s, Action) or s.op not in _INCIDENTAL})
    )
