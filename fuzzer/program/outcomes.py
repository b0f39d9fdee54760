"""What comes of running a program."""

import math
import re
from typing import Literal

from msgspec import Struct

from fuzzer.program.rules import Kernel
from fuzzer.program.steps import Input, Program, Ref, Region, Step, op_of

Symptom = Literal["crash", "hang", "error", "wrong", "imprecise", "overwrite", "freeze"]
# "reference" is all of our own work on the host.
Phase = Literal[
    "start", "open", "idle", "upload", "kernel", "backward", "synchronize", "download", "reference"
]
Verdict = Literal[
    "passed",
    "failed",
    "imprecise",  # Only a shortcut, such as a sum in half precision, explains the difference.
    "inconclusive",  # Rounding could explain the difference, but need not.
    "unjudged",  # An operand had overflowed, so torch defines no answer.
    "unsupported",
    "out of memory",
    "cpu fallback",
    "invalid",  # The CPU refuses it too.
    "avoided",  # It is inside the rule of a known fault.
    "lost",  # The worker was killed from outside, or died in the CPU reference.
    "fuzzer error",  # Our own code raised. It says nothing of the device.
]
SILENT: tuple[Symptom, ...] = ("wrong", "imprecise", "overwrite")  # The worker survives these.
REGIONS = {
    "stream": "on a side stream",
    "compile": "under torch.compile",
    "graph": "in a replayed graph",
}
HALF_SUMS = "its sums are kept in half precision"

BETWEEN_CALLS = "between calls"  # The op of a death that no call is known to have caused.


def failing_op(step: Step, phase: Phase) -> str:
    return "download" if isinstance(step, Input) and phase == "download" else op_of(step)


class Mismatch(Struct, frozen=True, omit_defaults=True):
    """A wrong tensor, and a tolerance that separates it from a healthy one."""

    result: int  # Among results, then written operands; or among gradients.
    shape: tuple[int, ...]
    wrong: int
    first: tuple[int, ...] = ()  # The corners of the box that holds every wrong element.
    last: tuple[int, ...] = ()
    worst: tuple[int, ...] = ()
    got: str = ""
    expected: str = ""
    rtol: float = 0.0
    atol: float = 0.0
    worst_only: bool = False  # The tolerance holds only at `worst`.
    by_formula: bool = False  # The reference was the textbook formula.
    by_definition: bool = False  # `result` is among what defines a factorisation.
    picture: tuple[str, ...] = ()  # Rows of `#` for wrong and `.` for right.
    victim: Ref | None = None  # The tensor that was overwritten.
    kind: Literal["values", "shape", "dtype", "missing", "random", "unsteady"] = "values"
    bias: float = (
        0.0  # If set, the elements are this much too large together, and `rtol` bounds that.
    )
    excuse: str = ""  # The shortcut that would explain it.
    complex: bool = False  # Places have one more axis, for the real and the imaginary part.


class Failure(Struct, frozen=True, omit_defaults=True):
    symptom: Symptom
    step: str
    op: str
    phase: Phase
    message: str
    backward: bool = False
    cause: str = ""  # Set where one cause breaks any op, as a missing kernel binary does.
    mismatch: Mismatch | None = None
    stderr: str = ""
    region: Region | None = None  # Where it failed, having passed when run as usual.
    instead: Program | None = None  # The real culprit was a transfer, which this shows alone.

    def way(self) -> str:
        """Equal for failures of the same kind, whatever their sizes and addresses."""
        return self.symptom_in_full() + (f" {REGIONS[self.region]}" if self.region else "")

    def symptom_in_full(self) -> str:
        if self.mismatch and self.symptom == "imprecise":
            return f"imprecise: {self.mismatch.excuse}"
        if self.mismatch and self.mismatch.kind not in ("values", "unsteady"):
            return f"{self.symptom} {self.mismatch.kind}"
        if self.symptom != "error":
            return self.symptom
        return self.cause or re.sub(r"0x[0-9a-f]+|[\d, ]*\d|\b(Half|BFloat16|Float|Double)\b", "#",
                                    self.message.partition("\n")[0])[:80]  # fmt: skip

    def look(self) -> str:
        """What the damage is like. Two faults that fail in the same way may still differ in this."""
        if self.mismatch is None:
            return self.phase
        return "not finite" if self.mismatch.got.lstrip("-") in ("nan", "inf") else "finite"

    def extent(self) -> str:
        """How much of the result is wrong, if that is clear."""
        if self.mismatch is None or (size := math.prod(self.mismatch.shape)) < 16:
            return ""
        return "one" if self.mismatch.wrong == 1 else "most" * (2 * self.mismatch.wrong > size)

    def signature(self) -> tuple[object, ...]:
        """All that tells failures apart before triage."""
        return (self.cause,) if self.cause else (self.op, self.backward, self.way())


class Checked(Struct, frozen=True, array_like=True):
    """One compute step that ran, or was meant to."""

    op: str
    dtype: str
    verdict: Verdict
    elements: int = 0


class SavedTensor(Struct, frozen=True):
    dtype: str
    shape: tuple[int, ...]
    values: list[float | int | bool]  # In row-major order.


class Outcome(Struct, frozen=True, omit_defaults=True):
    verdict: Verdict
    failure: Failure | None = None
    checked: tuple[Checked, ...] = ()
    reason: str = ""  # Of a skip. For `avoided`, the finding's id.
    step: str = ""  # Where a skip happened.
    kernels: tuple[Kernel, ...] = ()
    seconds: float = 0.0  # For each try.
    tries: int = 1
    retire: bool = False
    free_memory: int | None = None  # On the device, every few seconds.
    device_seconds: float = 0.0
    peak_bytes: int = 0
    tensors: dict[str, SavedTensor] = {}
    launched: tuple[str, ...] = ()  # The driver's names for the kernels.
    lead: Program | None = None  # The failure is in this program, made to settle a doubt.
    span: tuple[float, float] = (0, 0)  # When the failing phase began and ended, by `perf_counter`.
