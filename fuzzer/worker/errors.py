"""Decides whether an exception on the device is a finding."""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

from msgspec.structs import replace

from fuzzer.backends import messages
from fuzzer.ops import calls
from fuzzer.ops.table import OPS
from fuzzer.oracle.reference import Reference
from fuzzer.program.layouts import PLAIN
from fuzzer.program.outcomes import Failure, Verdict
from fuzzer.program.steps import Call, Program, Step
from fuzzer.worker.device import Device

_BASIC_ELEMENTS = 2**14  # Above this, a refusal may be a documented size limit.
_SLIPS = (NameError, AttributeError, KeyError, AssertionError, ImportError, StopIteration)
_SPARE_BYTES = 2**29  # More than a library takes to start, and than any small case needs.


class Invalid(Exception):
    """The CPU refuses the step too."""


@contextlib.contextmanager
def invalid_if_refused() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise Invalid(text_of(error)) from None


def text_of(error: Exception) -> str:
    name = "" if isinstance(error, Invalid) else f"{type(error).__name__}: "
    return f"{name}{error}".strip()[:2000]


def place_of(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{Path(frame.filename).name}:{frame.lineno}"


def is_ours(error: Exception) -> bool:
    """A slip in our own Python, even in the middle of a call. Torch's C++ raises none of these."""
    place = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
    return isinstance(error, _SLIPS) and place.is_relative_to(Path(__file__).parent.parent)


def survives(device: Device, failure: Failure) -> bool:
    """Whether the context still works after an error."""
    try:
        if messages.meaning(failure.message)[0] == "out of memory":
            device.empty_cache()
        device.round_trip()
    except Exception:
        return False
    return True


def judge_own(error: Exception, failure: Failure) -> Failure | Verdict:
    """For an exception in our work on the host."""
    meaning = messages.meaning(failure.message)[0]
    if meaning == "device fault":  # It surfaced late, as we read a tensor's values.
        return replace(failure, phase="synchronize")
    if meaning in ("out of memory", "unsupported"):
        return meaning
    return "invalid" if isinstance(error, Invalid) else "fuzzer error"


def judge(
    failure: Failure, program: Program, device: Device, alive: bool, is_valid: Callable[[], bool]
) -> Failure | Verdict:
    """The failure with its cause, or why it is none. The device's excuses are put to the test."""
    meaning, saying = messages.meaning(failure.message)
    if meaning == "missing binary":
        return replace(failure, cause=saying)
    if meaning == "out of memory":
        if not program.is_small():
            return "out of memory"
        if alive and device.can_allocate(_SPARE_BYTES):
            note = f"Yet the case is small, and {_SPARE_BYTES >> 20} MiB could be allocated."
            cause = f"says {saying}, with memory to spare"
            return replace(failure, message=f"{failure.message}\n{note}", cause=cause)
        return "out of memory"
    if meaning in ("unsupported", "layout") and not alive:
        return replace(
            failure, message=f"{failure.message}\nAfter it, nothing works in the process."
        )
    if meaning == "unsupported":
        excused = failure.backward or not _is_basic(program, program.step(failure.step))
        return "unsupported" if excused else replace(failure, cause=failure.way())
    return "invalid" if meaning == "layout" or (meaning is None and not is_valid()) else failure


def _is_basic(program: Program, step: Step) -> bool:
    """Whether every stack must support the step."""
    if not isinstance(step, Call) or not OPS[step.op].basic or step.autocast or step.region:
        return False
    return (
        program.dtype == "float32"
        and all(one.dtype is None and one.layout == PLAIN for one in program.inputs())
        and not step.kwargs.keys() & {"dtype", "out"}
        and not step.in_place
        and all(program.sizes.values())
        and program.elements() <= _BASIC_ELEMENTS
    )


def cpu_accepts(
    call: Call, program: Program, hosts: calls.Operands, reference: Reference | None
) -> bool:
    """In the same dtypes, or in float64 where the CPU lacks those."""
    try:
        reference = reference or Reference(call, program, hosts, by_formula=False)
        reference.compute()
        with calls.modes(replace(call, attention=None), "cpu"):
            reference.at_working_precision()
    except Exception as error:
        return messages.meaning(f"{type(error).__name__}: {error}")[0] == "unsupported"
    return all(host.numel() for host in hosts.values()) or _has_its_axes(call, program, hosts)


def _has_its_axes(call: Call, program: Program, hosts: calls.Operands) -> bool:
    """The CPU may return an empty result before it looks at the arguments."""
    filled = {ref: x.new_zeros([max(n, 1) for n in x.shape]) for ref, x in hosts.items()}
    try:
        Reference(call, program, filled, by_formula=False).compute()
    except Exception as error:
        return "Dimension out of range" not in str(error)
    return True
