"""The `torch.backends` flags that a finding records, and that a case may set."""

from collections.abc import Mapping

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
