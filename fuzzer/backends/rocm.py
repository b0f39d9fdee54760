"""AMD's ROCm, which torch calls cuda."""

from fuzzer.backends import cuda
from fuzzer.backends.backend import GPU_NUMERICS, Backend
from fuzzer.program.workarounds import Workaround

BACKEND = Backend(
    "rocm",
    device="cuda",
    claims=lambda stack: "hip" in stack.versions,
    nicknames=("hip", "rocm", "amd"),
    sayings={
        "device fault": (
            "Memory access fault by GPU node-",
            "HW Exception by GPU node-",
            "HSA_STATUS_ERROR_MEMORY_APERTURE_VIOLATION",
        ),
        "missing binary": ("invalid device function", "rocBLAS error: Cannot read"),
        "out of memory": ("HIPBLAS_STATUS_ALLOC_FAILED", "hipErrorOutOfMemory"),
    },
    advice=(
        "Attach the output of `rocminfo --support`, and of `dmesg` from just after a run of repro.py.",
        "For the failing kernel's name, run `AMD_SERIALIZE_KERNEL=3 AMD_LOG_LEVEL=3 python repro.py` "
        "and take the last `ShaderName` line.",
    ),
    most_workers=1,  # Some cards hang with three or four processes.
    may_drive_a_display=True,
    prefixes="HSA_ HIP ROCR_ ROCM_ ROCBLAS_ MIOPEN_ AMD_ GPU_",
    switches="""PYTORCH_HIP_ALLOC_CONF PYTORCH_NO_HIP_MEMORY_CACHING HSA_ENABLE_SDMA HSA_XNACK
        HSA_ENABLE_INTERRUPT HIP_LAUNCH_BLOCKING AMD_SERIALIZE_KERNEL AMD_SERIALIZE_COPY
        GPU_MAX_HW_QUEUES TORCH_BLAS_PREFER_HIPBLASLT ROCBLAS_USE_HIPBLASLT MIOPEN_FIND_MODE
        MIOPEN_DEBUG_CONV_IMPLICIT_GEMM PYTORCH_MIOPEN_SUGGEST_NHWC
        TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL""",
    machine_switches="HSA_OVERRIDE_GFX_VERSION HIP_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES",
    worker_defaults={"HSA_DISABLE_COREDUMP_ON_EXCEPTION": "1"},  # They would fill the disk.
    workarounds={
        Workaround("switch", "HSA_ENABLE_SDMA=0"): (),
        Workaround("switch", "HSA_ENABLE_INTERRUPT=0"): (),
        Workaround("switch", "TORCH_BLAS_PREFER_HIPBLASLT=0"): ("mm",),
        Workaround("switch", "MIOPEN_DEBUG_CONV_IMPLICIT_GEMM=0"): ("conv",),
        Workaround("switch", "MIOPEN_FIND_MODE=2"): ("conv",),
        Workaround("switch", "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL=1"): ("attention",),
    },
    borrows=("cuda",),
    tf32=cuda.BACKEND.tf32,
    flushes_half_denormals=True,  # As MI200 does.
    has_tf32=lambda stack: stack.architecture.startswith(("gfx94", "gfx95")),
    **GPU_NUMERICS,
)
