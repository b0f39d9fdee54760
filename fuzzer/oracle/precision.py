"""The arithmetic that a kernel may use for one call."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fuzzer.ops.table import is_custom
from fuzzer.oracle.numerics import Numerics
from fuzzer.oracle.reference import Reference
from fuzzer.program.steps import Call

SINGLE = 2.0**-24
TF32 = 2.0**-10  # Tensor cores may truncate rather than round.
HALVES = (torch.float16, torch.bfloat16)
# Float64 is held to less than it can do, because the reference has no more precision than it.
ROUNDOFFS = {
    torch.bfloat16: 2.0**-8,
    torch.float16: 2.0**-11,
    torch.float32: SINGLE,
    torch.float64: 2.0**-44,
}
_ATTENTION_WIDENS = torch.__version__ >= "2.5"  # Until then its math backend stayed in half.


def may_be_fused(reference: Reference, numerics: Numerics) -> bool:
    program = reference.program
    return (reference.call.region == "compile" or (numerics.fuses and program.deferred)) and any(
        operand.is_floating_point() and isinstance(program.step(ref.name), Call)
        for ref, operand in reference.operands.items()
    )


@functools.cache
def _real(dtype: torch.dtype) -> torch.dtype:
    return torch.empty(0, dtype=dtype, device="cpu").real.dtype


def _promoted(operands: Sequence[Tensor]) -> set[torch.dtype]:
    """The float type that torch computes in for these. A 0-d tensor counts only among its like."""
    floats = [one for one in operands if _real(one.dtype) in ROUNDOFFS]
    dtypes = [_real(one.dtype) for one in [one for one in floats if one.dim()] or floats]
    return {min(dtypes, key=ROUNDOFFS.__getitem__)} if dtypes else set()


@dataclass(frozen=True)
class Precision:
    numerics: Numerics
    working: torch.dtype  # Any intermediate may be rounded to it.
    widens: bool = False  # Intermediates have at least float32's range all the same.
    casts: bool = False  # Operands are rounded to it too, as under autocast.
    fused: bool = False  # Operands may have had more digits than were read back.
    has_float16: bool = False  # Beside bfloat16 it has more digits, but less range.
    # These go beyond what is promised.
    drifts: bool = False  # The roundings of a long sum may all go one way.
    half_sums: bool = False
    one_pass_variance: bool = False

    def but(self, **changes: Any) -> "Precision":
        return dataclasses.replace(self, **changes)

    @property
    def roundoff(self) -> float:
        return ROUNDOFFS[self.working]

    @property
    def inner(self) -> float:
        """The roundoff of accumulators, and of the maths inside one kernel."""
        return min(self.roundoff, SINGLE)

    @property
    def floor(self) -> float:
        """A value may be off by this much however small it is. Wider denormals may be flushed."""
        return 2.0**-24 if self._ranged == torch.float16 else torch.finfo(self.working).tiny

    @property
    def _ranged(self) -> torch.dtype:
        return torch.float16 if self.has_float16 else self.working

    @property
    def narrowest(self) -> torch.dtype:
        """The type whose range every intermediate has."""
        return torch.float32 if self.widens and self.working in HALVES else self._ranged

    @property
    def largest(self) -> float:
        return torch.finfo(self.narrowest).max

    @classmethod
    def of(cls, reference: Reference, got: Sequence[Tensor], numerics: Numerics) -> "Precision":
        op, call, gradient = reference.op, reference.call, reference.gradient
        dtypes = {_real(tensor.dtype) for tensor in got}
        dtypes |= {getattr(torch, call.autocast)} if call.autocast else set()
        if "out" in call.kwargs:  # It is computed as without it, and then cast.
            given = (t for ref, t in reference.operands.items() if ref != call.kwargs["out"])
            dtypes |= _promoted(list(given))
        if gradient is not None or is_custom(call.op):
            operands = [*reference.operands.values(), *([] if gradient is None else [gradient])]
            dtypes |= {_real(tensor.dtype) for tensor in operands}
        working = max(dtypes & ROUNDOFFS.keys(), key=ROUNDOFFS.__getitem__)
        widens = op.widens and gradient is None and (_ATTENTION_WIDENS or not op.unfused)
        finer = (
            ROUNDOFFS.get(_real(t.dtype), 1) < ROUNDOFFS[working]
            for t in reference.operands.values()
        )
        if op.product == "conv" and "conv" in numerics.tf32:  # Its library may run it as products.
            numerics = dataclasses.replace(numerics, tf32=numerics.tf32 | {"matmul"})
        return cls(
            numerics,
            working,
            widens,
            bool(call.autocast) or any(finer),
            may_be_fused(reference, numerics),
            has_float16=torch.float16 in dtypes,
            one_pass_variance=numerics.one_pass_variance,
        )
