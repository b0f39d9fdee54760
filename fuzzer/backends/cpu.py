"""The CPU's own kernels."""

from fuzzer.backends.backend import Backend, KnownBug
from fuzzer.program.workarounds import Workaround

BACKEND = Backend(
    "cpu",
    device="cpu",
    computes_on_host=True,
    most_workers=8,
    known_bugs=(
        KnownBug(191763, "2.13", "fused_sgd_", dtypes="float16 bfloat16"),
        KnownBug(193754, "2.13", "floor_divide div", dtypes="float16 bfloat16"),
    ),
    prefixes="ATEN_ ONEDNN_ DNNL_ MKL_ OMP_ KMP_",
    switches="ATEN_CPU_CAPABILITY ONEDNN_MAX_CPU_ISA",
    workarounds={
        Workaround("flag", "cuda.flash_sdp"): ("attention",),  # It governs the CPU's too.
        Workaround("flag", "mkldnn.enabled"): ("conv", "mm", "gelu"),
    },
)
