"""Troubles of a whole device, which no op is to blame for."""

import math
from typing import Literal

from msgspec import Struct

from fuzzer.program.cases import Case
from fuzzer.program.sizes import shape_of
from fuzzer.program.steps import Call, DType, Input, Program

Kind = Literal["everything", "dtype", "size", "late", "sporadic", "memory"]
_ADVICE: dict[Kind, str] = {
    "everything": "Check that this build of torch is meant for this card and driver. If you override the card's "
    "architecture, as with HSA_OVERRIDE_GFX_VERSION, try another value. No workaround can help.",
    "dtype": "Run your models in another dtype, and turn autocast off if it uses this one.",
    "size": "Keep tensors below that size: use smaller batches or tiles. It is likely a limit in the driver.",
    "late": "Suspect heat or power. Watch the temperature under load, clean the cooler, and lower the power limit.",
    "sporadic": "Suspect the hardware. Undo any overclock or undervolt, and test the memory. Trust no result until then.",
    "memory": "The card's memory is faulty there. Lower its clock or turn ECC on, and if that fails, replace the card.",
}


class Trouble(Struct, frozen=True, omit_defaults=True):
    kind: Kind
    dtype: str = ""
    elements: int = 0  # The fewest that fail.
    seconds: int = 0  # For how long the device was seen to work.

    @property
    def advice(self) -> str:
        return _ADVICE[self.kind]

    def cause(self, verb: str) -> str:
        """It names no measurement, so that it is the same in every run."""
        return {
            "everything": f"every kernel {verb}",
            "dtype": f"every {self.dtype} kernel {verb}",
            "size": f"every kernel {verb} past a size",
            "late": f"every kernel {verb} after a time under load",
            "sporadic": f"any kernel {verb} now and then",
            "memory": "a place in its memory is bad",
        }[self.kind]

    def detail(self) -> str:
        if self.elements:
            return f" (from {self.elements:,} elements)"
        return f" (it still worked after {self.seconds} s)" if self.kind == "late" else ""

    def covers(self, case: Case) -> bool:
        """Whether the case was bound to fail. A sporadic trouble and a bad place bind none."""
        if self.kind == "dtype":
            return self.dtype in _dtypes_in(case.program)
        if self.kind == "size":
            return largest_tensor(case.program) >= self.elements
        return self.kind in ("everything", "late")


def largest_tensor(program: Program) -> int:
    steps = [step for step in program.steps if isinstance(step, Input | Call)]
    return max((math.prod(shape_of(step.shape or (), program.sizes)) for step in steps), default=0)


def _dtypes_in(program: Program) -> set[str | None]:
    asked = (
        atom.name for call in program.calls() for atom in call.atoms() if isinstance(atom, DType)
    )
    return {
        program.dtype,
        *asked,
        *(s.dtype for s in program.inputs()),
        *(c.autocast for c in program.calls()),
    }
