"""What a worker is asked, and what it may answer."""

from typing import Literal

from msgspec import Struct

from fuzzer.program.outcomes import Outcome
from fuzzer.program.rules import Kernel, Rule
from fuzzer.program.stacks import Stack
from fuzzer.program.steps import Program

# How long a stalled worker is given: after a known hang, in fuzzing, or to rule out a compiler.
Wait = Literal["short", "usual", "long"]


class Avoid(Struct, frozen=True):
    """A known fault to steer around."""

    finding: str
    rule: Rule
    fatal: bool
    ops: tuple[str, ...] | None  # The ops whose kernels to watch for it. None: all.
    confined: bool = False  # It holds only inside those ops.


class Focus(Struct, frozen=True, omit_defaults=True):
    """Report the kernels that one step launches, before each launch."""

    step: str
    backward: bool = False
    inside: bool = True  # False: report only the public call.
    only: str | None = None  # Run every other kernel on the CPU; "" moves them all.
    ordinal: int | None = None  # Of the launches of `only`, keep just this one on the device.


class Request(Struct, frozen=True, omit_defaults=True):
    program: Program
    tries: int = 1  # Run until the first failure, at most this often
    seconds: float = 0.0  # and, if set, for about this long.
    careful: bool = False  # Check every upload, and every live tensor after every step.
    judge: bool = True  # False: look only for deaths and errors.
    suspected: bool = False  # It is a variation of a case that was proved wrong.
    edited: bool = False  # Its arguments were, so its results' declared shapes may be stale.
    measure: bool = False  # Report `peak_bytes`.
    evidence: bool = False  # Report `tensors` and `launched`.
    most_bytes: int = 0  # Of host memory, for a program whose declared sizes may be lies.
    on_host: bool = False  # Run it on the CPU instead, to see whether that fails too.
    focus: Focus | None = None
    avoid: tuple[Avoid, ...] | None = ()  # None: as in the last request.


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
