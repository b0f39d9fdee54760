"""Intel's XPU."""

from fuzzer.backends.backend import GPU_NUMERICS, Backend
from fuzzer.program.workarounds import Workaround

BACKEND = Backend(
    "xpu",
    device="xpu",
    nicknames=("intel", "sycl"),
    sayings={
        "device fault": (
            "UR_RESULT_ERROR_DEVICE_LOST",
            "UR_RESULT_ERROR_OUT_OF_RESOURCES",
            "UR_RESULT_ERROR_UNKNOWN",
            "AssertHandler::printMessage",
        ),
        "out of memory": (
            "UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY",
            "UR_RESULT_ERROR_OUT_OF_HOST_MEMORY",
            "can NOT allocate memory block",
        ),
        "unsupported": ("Required aspect fp64 is not supported",),
        "cpu fallback": ("Aten Op fallback from XPU to CPU", "is falling back to run on the CPU"),
    },
    most_workers=2,
    may_drive_a_display=True,
    prefixes="ZE_ SYCL_ UR_ ONEAPI_ OCL_ IGC_",
    worker_defaults={"PYTORCH_DEBUG_XPU_FALLBACK": "1"},  # Or only the first fallback is told of.
    switches="PYTORCH_ENABLE_XPU_FALLBACK SYCL_UR_USE_LEVEL_ZERO_V2",
    machine_switches="ZE_AFFINITY_MASK ONEAPI_DEVICE_SELECTOR UR_L0_ENABLE_RELAXED_ALLOCATION_LIMITS",
    workarounds={
        Workaround("flag", "cuda.flash_sdp"): ("attention",),
        Workaround("switch", "SYCL_UR_USE_LEVEL_ZERO_V2=1"): (),
    },
    tf32={"matmul": ("mkldnn.allow_tf32",), "conv": ("mkldnn.allow_tf32",)},
    **GPU_NUMERICS,
)
