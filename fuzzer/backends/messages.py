"""What drivers and torch say when things go wrong, and what each saying means."""

from typing import Literal

Meaning = Literal["device fault", "missing binary", "out of memory", "unsupported", "layout"]

# In order: a lost device may mention memory too.
_MEANINGS: dict[Meaning, tuple[str, ...]] = {
    "device fault": (
        "an illegal memory access",
        "an illegal instruction",
        "misaligned address",
        "unspecified launch failure",
        "device-side assert triggered",
        "Memory access fault by GPU node-",
        "HW Exception by GPU node-",
        "HSA_STATUS_ERROR_MEMORY_APERTURE_VIOLATION",
        "UR_RESULT_ERROR_DEVICE_LOST",
        "UR_RESULT_ERROR_OUT_OF_RESOURCES",
        "UR_RESULT_ERROR_UNKNOWN",
        "AssertHandler::printMessage",
        "failed assertion",
        "LLVM ERROR",
        "Ignored (for causing prior/excessive GPU errors)",
        "The GPU device instance has been suspended",
        "command buffer exited with error status",
    ),
    "missing binary": (
        "no kernel image is available",
        "invalid device function",
        "TensileLibrary",
        "named symbol not found",
    ),
    "out of memory": (
        "out of memory",
        "CUBLAS_STATUS_ALLOC_FAILED",
        "CUDNN_STATUS_ALLOC_FAILED",
        "HIPBLAS_STATUS_ALLOC_FAILED",
        "hipErrorOutOfMemory",
        "UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY",
        "UR_RESULT_ERROR_OUT_OF_HOST_MEMORY",
        "can NOT allocate memory block",
        "not enough GPU video memory available",
        "Invalid buffer size",
        "DefaultCPUAllocator",
        "std::bad_alloc",
        "MemoryError",
    ),
    "unsupported": (
        "not implemented for",
        "NotImplementedError",
        "Could not run 'aten::",
        "No available kernel",
        "No viable backend",
        "is not currently implemented for",
        "CUBLAS_STATUS_NOT_SUPPORTED",
        "Required aspect fp64 is not supported",
        "Cannot convert a MPS Tensor to float64",
        "not supported",
        "doesn't support",
        "does not support",
        "unsupported autocast device_type",
        "32-bit index math",
        "canUse32BitIndexMath",
        "unexpected keyword argument",  # In an older torch.
    ),
    # Legal refusals that depend on strides, which the contiguous reference can't share.
    "layout": (
        "view size is not compatible",
        "refers to a single memory location",
        "refer to a single memory location",
    ),
}
_FALLBACKS = ("will fall back to run on the CPU", "Aten Op fallback from XPU to CPU")


def meaning(text: str) -> tuple[Meaning | None, str]:
    """What an error message means, and the words that say so."""
    for kind, sayings in _MEANINGS.items():
        for saying in sayings:
            if saying in text:
                return kind, saying
    return None, ""


def telling_line(stderr: str) -> str:
    """The first line in which a driver reports a fault."""
    lines = stderr.splitlines()
    return next(
        (s.strip() for s in lines if meaning(s)[0] in ("device fault", "missing binary")), ""
    )


def fell_back(stderr: str) -> bool:
    return any(saying in stderr for saying in _FALLBACKS)
