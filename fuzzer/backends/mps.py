"""Apple's Metal Performance Shaders."""

from fuzzer.backends.backend import GPU_NUMERICS, Backend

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
        "unsupported": ("Cannot convert a MPS Tensor to float64",),
    },
    switches="PYTORCH_ENABLE_MPS_FALLBACK PYTORCH_MPS_FAST_MATH PYTORCH_MPS_PREFER_METAL",
    machine_switches="PYTORCH_MPS_HIGH_WATERMARK_RATIO",
    **GPU_NUMERICS,
)
