"""The CPU's own kernels."""

from fuzzer.backends.backend import Backend
from fuzzer.program.workarounds import Workaround

BACKEND = Backend(
    "cpu",
    device="cpu",
    computes_on_host=True,
    switches="ATEN_CPU_CAPABILITY ONEDNN_MAX_CPU_ISA",
    workarounds={
        Workaround("flag", "cuda.flash_sdp"): ("attention",),  # It governs the CPU's too.
        Workaround("flag", "mkldnn.enabled"): ("conv", "mm", "gelu"),
    },
)
