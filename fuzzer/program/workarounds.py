"""Workarounds, as data."""

from typing import Literal

from msgspec import Struct

from fuzzer.program.rules import Rule
from fuzzer.program.switches import flag_statement

Kind = Literal["formula", "contiguous", "dtype", "halves", "flag", "switch", "cpu"]
# Harmless ones only: none changes the architecture or lifts a memory limit. With each, the words
# in the names of the kernels that it can affect, and the type of device that reads it.
SWITCH_REMEDIES = {
    "HSA_ENABLE_SDMA=0": ((), "cuda"),
    "HSA_ENABLE_INTERRUPT=0": ((), "cuda"),
    "ZLUDA_WAVE64_SLOW_MODE=1": ((), "cuda"),
    "TORCH_BLAS_PREFER_HIPBLASLT=0": (("mm",), "cuda"),
    "DISABLE_ADDMM_CUDA_LT=1": (("mm",), "cuda"),
    "MIOPEN_DEBUG_CONV_IMPLICIT_GEMM=0": (("conv",), "cuda"),
    "MIOPEN_FIND_MODE=2": (("conv",), "cuda"),
    "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL=1": (("attention",), "cuda"),
    "SYCL_UR_USE_LEVEL_ZERO_V2=1": ((), "xpu"),
}
FLAG_REMEDIES = {
    "cudnn.enabled": (("conv", "batch_norm", "grid_sample"), "cuda"),
    "cuda.cudnn_sdp": (("attention",), "cuda"),
    "cuda.flash_sdp": (("attention",), ""),
    "cuda.mem_efficient_sdp": (("attention",), "cuda"),
    "cuda.cudnn_sdp cuda.flash_sdp cuda.mem_efficient_sdp": (("attention",), ""),
    "mkldnn.enabled": (("conv", "mm", "gelu"), "cpu"),
}
_DETAILS = {
    "dtype": ("float32", "float64"),
    "halves": ("rows", "columns", "inner", "dim"),
    "flag": tuple(FLAG_REMEDIES),
    "switch": tuple(SWITCH_REMEDIES),
}


class Workaround(Struct, frozen=True, omit_defaults=True):
    kind: Kind
    detail: str = ""
    cost: str = ""
    verified: str = ""

    def __post_init__(self) -> None:
        if self.detail not in _DETAILS.get(self.kind, ("",)):  # It ends up in code.
            raise ValueError(f"unknown workaround {self.kind} {self.detail!r}")

    def flag_statements(self) -> list[str]:
        return [flag_statement(flag, False) for flag in self.detail.split() if self.kind == "flag"]

    def __str__(self) -> str:
        return {
            "formula": "write the op out as its formula",
            "contiguous": "make the operands fresh and contiguous",
            "dtype": f"run it in {self.detail}",
            "halves": f"run it in chunks along {'the summed axis' if self.detail == 'dim' else self.detail}",
            "flag": "; ".join(self.flag_statements()),
            "switch": f"set {self.detail}",
            "cpu": "run these calls on the CPU",
        }[self.kind]


class Route(Struct, frozen=True):
    """A workaround, with the fault that it is for."""

    finding: str
    headline: str
    device: str  # Its type.
    rule: Rule
    workaround: Workaround


def switches_of(routes: tuple[Route, ...]) -> dict[str, str]:
    settings = (one.workaround.detail for one in routes if one.workaround.kind == "switch")
    return dict(setting.split("=") for setting in settings)
