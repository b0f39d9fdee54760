"""NVIDIA's CUDA."""

import re

from fuzzer.backends.backend import GPU_NUMERICS, Backend, KnownBug
from fuzzer.program.workarounds import Workaround

BACKEND = Backend(
    "cuda",
    device="cuda",
    nicknames=("nvidia",),
    sayings={
        "device fault": (
            "an illegal memory access",
            "an illegal instruction",
            "misaligned address",
            "unspecified launch failure",
            "device-side assert triggered",
            "the launch timed out and was terminated",
        ),
        "missing binary": ("no kernel image is available",),
        "out of memory": ("CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_ALLOC_FAILED"),
        "unsupported": (
            "CUBLAS_STATUS_NOT_SUPPORTED",
            # Limits that torch checks before it launches anything.
            "32-bit index math",
            "canUse32BitIndexMath",
            "can not have more than INT_MAX elements",
            "can not be handled with current algorithm",
            "cannot produce valid seed and offset",
            "needs to be greater than 16, but got",
            "needs to be greater than 0 and a multiple of 8",
        ),
    },
    advice=("To place an asynchronous error, run `CUDA_LAUNCH_BLOCKING=1 python repro.py`.",),
    may_drive_a_display=True,
    known_bugs=(
        KnownBug(142228, "2.5", "scaled_dot_product_attention", "invalid configuration argument"),
        KnownBug(
            139333, "2.4", "pad reflection_pad1d reflection_pad2d", "invalid configuration argument"
        ),
    ),
    prefixes="CUDA_ CUBLAS CUDNN_ NVIDIA_",
    switches="""PYTORCH_CUDA_ALLOC_CONF PYTORCH_NO_CUDA_MEMORY_CACHING CUDA_LAUNCH_BLOCKING
        CUDA_MODULE_LOADING CUBLAS_WORKSPACE_CONFIG NVIDIA_TF32_OVERRIDE DISABLE_ADDMM_CUDA_LT
        TORCH_ALLOW_TF32_CUBLAS_OVERRIDE TORCH_CUDNN_V8_API_DISABLED""",
    machine_switches="CUDA_VISIBLE_DEVICES",
    workarounds={
        Workaround("flag", "cudnn.enabled"): ("conv", "batch_norm", "grid_sample"),
        Workaround("flag", "cuda.cudnn_sdp"): ("attention",),
        Workaround("flag", "cuda.flash_sdp"): ("attention",),
        Workaround("flag", "cuda.mem_efficient_sdp"): ("attention",),
        Workaround("flag", "cuda.cudnn_sdp cuda.flash_sdp cuda.mem_efficient_sdp"): ("attention",),
        Workaround("switch", "DISABLE_ADDMM_CUDA_LT=1"): ("mm",),
    },
    tf32={
        "matmul": ("cuda.matmul.allow_tf32",),
        "conv": ("cudnn.allow_tf32", "cuda.matmul.allow_tf32"),  # They fall back on products.
    },
    has_tf32=lambda stack: not re.match(r"sm_[1-7]\d\b", stack.architecture),
    **GPU_NUMERICS,
)
