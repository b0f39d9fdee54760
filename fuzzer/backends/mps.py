"""Apple's Metal Performance Shaders."""

from fuzzer.backends.backend import GPU_NUMERICS, Backend, KnownBug

BACKEND = Backend(
    "mps",
    device="mps",
    nicknames=("metal", "apple"),
    sayings={
        "device fault": (
            "failed assertion",
            "LLVM ERROR",
            "Ignored (for causing prior/excessive GPU errors)",
            "command buffer exited with error status",
        ),
        "out of memory": ("Invalid buffer size",),
        "unsupported": (
            "Cannot convert a MPS Tensor to float64",
            "must be divisible by output sizes",
        ),
    },
    most_workers=2,
    may_drive_a_display=True,
    known_bugs=(
        KnownBug(118115, "2.3 (a nightly)", "addcdiv addcdiv_", strided=True),
        KnownBug(104832, "2.0", "matmul mm", strided=True),
        KnownBug(163597, "2.8", "scaled_dot_product_attention", strided=True),
        KnownBug(162730, "2.8", "linear", strided=True),
    ),
    prefixes="MTL_ DYLD_",
    switches="PYTORCH_ENABLE_MPS_FALLBACK PYTORCH_MPS_FAST_MATH PYTORCH_MPS_PREFER_METAL",
    machine_switches="PYTORCH_MPS_HIGH_WATERMARK_RATIO",
    **GPU_NUMERICS,
)
