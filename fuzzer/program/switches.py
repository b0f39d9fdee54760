"""The only variables and flags that a finding records, or that a case may set.

Names are exact, never prefixes: some `HSA_` variables load libraries.
"""

import re
from collections.abc import Mapping

# Recorded and shown, but never applied: they describe the reporter's machine, or lift its limits.
MACHINE_SWITCHES = frozenset(
    """
    HSA_OVERRIDE_GFX_VERSION CUDA_VISIBLE_DEVICES HIP_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES
    ZE_AFFINITY_MASK ONEAPI_DEVICE_SELECTOR PYTORCH_MPS_HIGH_WATERMARK_RATIO
    UR_L0_ENABLE_RELAXED_ALLOCATION_LIMITS
    """.split()
)
PORTABLE_SWITCHES = frozenset(
    """
    PYTORCH_ALLOC_CONF PYTORCH_CUDA_ALLOC_CONF PYTORCH_HIP_ALLOC_CONF PYTORCH_NO_CUDA_MEMORY_CACHING
    PYTORCH_NO_HIP_MEMORY_CACHING CUDA_LAUNCH_BLOCKING CUDA_MODULE_LOADING CUBLAS_WORKSPACE_CONFIG
    NVIDIA_TF32_OVERRIDE TORCH_ALLOW_TF32_CUBLAS_OVERRIDE TORCH_CUDNN_V8_API_DISABLED
    TORCHDYNAMO_DISABLE HSA_ENABLE_SDMA HSA_ENABLE_INTERRUPT HSA_XNACK HIP_LAUNCH_BLOCKING
    AMD_SERIALIZE_KERNEL AMD_SERIALIZE_COPY GPU_MAX_HW_QUEUES TORCH_BLAS_PREFER_HIPBLASLT
    ROCBLAS_USE_HIPBLASLT MIOPEN_FIND_MODE MIOPEN_DEBUG_CONV_IMPLICIT_GEMM PYTORCH_MIOPEN_SUGGEST_NHWC
    TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL DISABLE_ADDMM_CUDA_LT ZLUDA_WAVE64_SLOW_MODE
    PYTORCH_ENABLE_XPU_FALLBACK SYCL_UR_USE_LEVEL_ZERO_V2 PYTORCH_ENABLE_MPS_FALLBACK
    PYTORCH_MPS_FAST_MATH PYTORCH_MPS_PREFER_METAL ATEN_CPU_CAPABILITY ONEDNN_MAX_CPU_ISA
    """.split()
)
SWITCHES = MACHINE_SWITCHES | PORTABLE_SWITCHES
_PLAIN_VALUE = re.compile(r"[\w.,:;=*+\[\]> -]{0,200}", re.ASCII)

# Under `torch.backends`, with their defaults. One that ends in `_sdp` is set through a function.
FLAGS = {
    "cudnn.enabled": True,
    "cudnn.benchmark": False,
    "cudnn.deterministic": False,
    "cudnn.allow_tf32": True,
    "cuda.matmul.allow_tf32": False,
    "cuda.matmul.allow_fp16_reduced_precision_reduction": True,
    "cuda.matmul.allow_bf16_reduced_precision_reduction": True,
    "cuda.matmul.allow_fp16_accumulation": False,
    "cuda.flash_sdp": True,
    "cuda.mem_efficient_sdp": True,
    "cuda.math_sdp": True,
    "cuda.cudnn_sdp": True,
    "mkldnn.enabled": True,
    "mkldnn.allow_tf32": False,  # For XPU.
}


def changed_flags(flags: Mapping[str, bool]) -> dict[str, bool]:
    return {flag: value for flag, value in flags.items() if FLAGS[flag] != value}


def flag_statement(flag: str, value: bool) -> str:
    owner, _, name = f"torch.backends.{flag}".rpartition(".")
    return (
        f"{owner}.enable_{name}({value})" if name.endswith("_sdp") else f"{owner}.{name} = {value}"
    )


def recordable(env: Mapping[str, str]) -> dict[str, str]:
    return {
        name: env[name]
        for name in sorted(SWITCHES)
        if name in env and _PLAIN_VALUE.fullmatch(env[name])
    }


def portable(switches: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in switches.items() if name in PORTABLE_SWITCHES}
