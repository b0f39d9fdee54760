"""What a worker is asked, and what comes of it."""

import math
import re
from typing import Literal

from msgspec import Struct

from fuzzer.program.rules import Kernel, Rule
from fuzzer.program.steps import Input, Program, Ref, Step, op_of

Symptom = Literal["crash", "hang", "error", "wrong", "overwrite", "freeze"]
Phase = Literal[
    "start", "open", "idle", "upload", "kernel", "backward", "synchronize", "download", "reference"
]
Verdict = Literal[
    "passed",
    "failed",
    "inconclusive",  # Rounding could explain the difference, but need not.
    "unjudged",  # An operand had overflowed, so torch defines no answer.
    "unsupported",
    "out of memory",
    "cpu fallback",
    "invalid",  # The CPU refuses it too.
    "avoided",  # It is inside the rule of a known fault.
    "lost",  # The worker was killed from outside, or died in the CPU reference.
]
SILENT: tuple[Symptom, ...] = ("wrong", "overwrite")  # The worker survives these.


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
    picture: tuple[str, ...] = ()  # Rows of `#` for wrong and `.` for right.
    victim: Ref | None = None  # The tensor that was overwritten.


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
    instead: Program | None = None  # The real culprit was a transfer, which this shows alone.

    def way(self) -> str:
        """Equal for failures of the same kind, whatever their sizes and addresses."""
        if self.symptom != "error":
            return self.symptom
        return self.cause or re.sub(r"0x[0-9a-f]+|[\d, ]*\d|\b(Half|BFloat16|Float|Double)\b", "#",
                                    self.message.partition("\n")[0])[:80]  # fmt: skip


class Rate(Struct, frozen=True):
    """How often a case failed."""

    failures: int
    tries: int

    def tries_to_see(self, confidence: float) -> int:
        if self.failures >= self.tries:
            return 1
        # The rate is itself an estimate, so take its lower side.
        low = max(self.failures - math.sqrt(self.failures), 0.5) / self.tries
        return min(math.ceil(math.log(1 - confidence) / math.log(1 - low)), 1_000_000)

    def __str__(self) -> str:
        return f"{self.failures:,} of {self.tries:,} tries"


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


class Avoid(Struct, frozen=True):
    """A known fault to steer around."""

    finding: str
    rule: Rule
    fatal: bool
    ops: tuple[str, ...] | None  # The ops whose kernels to watch for it. None: all.


class Focus(Struct, frozen=True, omit_defaults=True):
    """Report the kernels that one step launches, before each launch."""

    step: str
    backward: bool = False
    inside: bool = True  # False: report only the public call.
    only: str | None = None  # Run every other kernel on the CPU; "" moves them all.
    ordinal: int | None = None  # Of the launches of `only`, keep just this one on the device.


class Site(Struct, frozen=True):
    """The launch that is at fault, and how to watch it again."""

    kernel: Kernel
    focus: Focus
    launches: int = 1  # In the same step.

    @property
    def is_direct(self) -> bool:
        own_backward = "backward" in self.kernel.name
        return self.launches == 1 and (own_backward or not self.kernel.backward)


class Request(Struct, frozen=True, omit_defaults=True):
    program: Program
    tries: int = 1  # Run until the first failure, at most this often
    seconds: float = 0.0  # and, if set, for about this long.
    careful: bool = False  # Check every upload, and every live tensor after every step.
    judge: bool = True  # False: look only for deaths and errors.
    measure: bool = False  # Report `device_seconds` and `peak_bytes`.
    evidence: bool = False  # Report `tensors` and `launched`.
    focus: Focus | None = None
    avoid: tuple[Avoid, ...] | None = ()  # None: as in the last request.


class Stack(Struct, frozen=True, tag="stack", omit_defaults=True):
    """What a worker found when it opened the device."""

    device: str
    name: str = ""
    architecture: str = ""
    versions: dict[str, str] = {}
    switches: dict[str, str] = {}
    flags: dict[str, bool] = {}
    device_count: int = 1
    free_memory: int | None = None
    automatic_cpu: bool = False  # No device was named, and this build of torch has no other.

    def __str__(self) -> str:
        return (
            f"{self.name or self.device} ({self.device}), torch {self.versions.get('torch', '?')}"
        )


class Launch(Struct, frozen=True, tag="launch"):
    kernel: Kernel


class Refusal(Struct, frozen=True, tag="refusal"):
    """The worker could not start."""

    message: str
    by_device: bool


# A worker answers a list of requests with the outcomes up to the first that needs attention.
Reply = list[Outcome] | Stack | Launch | Refusal


class WorkerSettings(Struct, frozen=True):
    device: str | None
    env: dict[str, str] = {}
    flags: dict[str, bool] = {}
    setup: str | None = None
    workarounds: str | None = None
    strategies: tuple[str, ...] = ()  # Files that may define kernels.
    threads: int = 1
