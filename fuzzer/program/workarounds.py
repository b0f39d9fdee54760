"""Workarounds, as data."""

from typing import Literal

from msgspec import Struct

from fuzzer.program.flags import flag_statement
from fuzzer.program.rules import Rule

Kind = Literal["formula", "contiguous", "dtype", "halves", "flag", "switch", "cpu"]
_WRITTEN_OUT = """softmax log_softmax safe_softmax softmax_backward_data log_softmax_backward_data layer_norm
    gelu silu mish""".split()


class Workaround(Struct, frozen=True, omit_defaults=True):
    kind: Kind
    detail: str = ""
    cost: str = ""
    verified: str = ""
    whole: bool = False  # It is for every call of the kernel, since no rule is sure.

    def flag_statements(self) -> list[str]:
        return [flag_statement(flag, False) for flag in self.detail.split() if self.kind == "flag"]

    def __str__(self) -> str:
        is_route = self.kind not in ("flag", "switch")
        return self._words() + ", for every call of the kernel" * (self.whole and is_route)

    def _words(self) -> str:
        return {
            "formula": "write the op out as its formula",
            "contiguous": "make the operands fresh and contiguous",
            "dtype": f"run it in {self.detail}",
            "halves": f"run it in chunks along {'the summed axis' if self.detail == 'dim' else self.detail}",
            "flag": "; ".join(self.flag_statements()),
            "switch": f"set {self.detail}",
            "cpu": "run it on the CPU" if self.whole else "run these calls on the CPU",
        }[self.kind]


class Route(Struct, frozen=True):
    """A workaround, with the fault that it is for."""

    finding: str
    headline: str
    device: str  # Its type.
    rule: Rule
    workaround: Workaround


def formula_for(kernel: str) -> str | None:
    """What to hook, to write a kernel out. Each backend has its own names for the fused ones."""
    if "attention" in kernel:
        return "F.scaled_dot_product_attention"
    if "rms_norm" in kernel:
        return "F.rms_norm"
    return kernel if kernel in _WRITTEN_OUT else None


def switches_of(routes: tuple[Route, ...]) -> dict[str, str]:
    settings = (one.workaround.detail for one in routes if one.workaround.kind == "switch")
    return dict(setting.split("=") for setting in settings)
