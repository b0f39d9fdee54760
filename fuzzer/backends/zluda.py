"""ZLUDA, which runs torch's CUDA build on ROCm."""

from fuzzer.backends.backend import GPU_NUMERICS, Backend
from fuzzer.program.workarounds import Workaround

BACKEND = Backend(
    "zluda",
    device="cuda",
    claims=lambda stack: any("ZLUDA" in word for word in (stack.name.upper(), *stack.switches)),
    nicknames=("zluda",),
    sayings={"missing binary": ("named symbol not found",)},
    advice=(
        "Give ZLUDA's version (4 or later), and the wave size from the Architecture row.",
        "Dump each kernel's PTX with the trace. On Windows: `zluda.exe --zluda-trace -- python repro.py`, "
        "which writes to `%TEMP%\\zluda`. On Linux: `ZLUDA_CUDA_LIB=<zluda>/libcuda.so "
        "LD_LIBRARY_PATH=<zluda>/trace ZLUDA_LOG_DIR=trace python repro.py`. Attach that folder.",
    ),
    most_workers=1,  # As on ROCm.
    may_drive_a_display=True,
    prefixes="ZLUDA",
    switches="ZLUDA_WAVE64_SLOW_MODE",
    workarounds={Workaround("switch", "ZLUDA_WAVE64_SLOW_MODE=1"): ()},
    borrows=("cuda", "rocm"),
    **GPU_NUMERICS,
)
