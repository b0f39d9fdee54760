"""Decides whether an exception on the device is a finding."""

from collections.abc import Callable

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


def judge(
    failure: Failure, program: Program, step: Step, is_valid: Callable[[], bool]
) -> Failure | Verdict:
    """The failure with its cause, or why it is none."""
    meaning, saying = messages.meaning(failure.message)
    if meaning == "out of memory":
        return "out of memory"
    if failure.phase == "reference":
        return "unsupported" if meaning == "unsupported" else "invalid"
    if meaning == "missing binary":
        return replace(failure, cause=saying)
    if meaning == "unsupported":
        excused = failure.backward or not _is_basic(program, step)
        return "unsupported" if excused else replace(failure, cause=failure.way())
    return "invalid" if meaning == "layout" or (meaning is None and not is_valid()) else failure


def _is_basic(program: Program, step: Step) -> bool:
    """Whether every stack must support the step."""
    if not isinstance(step, Call) or not OPS[step.op].basic or step.autocast:
        return False
    return (
        program.dtype == "float32"
        and all(one.dtype is None and one.layout == PLAIN for one in program.inputs())
        and not step.kwargs.get("dtype")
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
    return True


def releases_memory(device: Device) -> bool:
    """Some stacks stay broken after running out of memory."""
    try:
        device.empty_cache()
    except Exception:
        return False
    return True
