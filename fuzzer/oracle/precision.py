"""The precision that torch promises for one call on one device."""

import math
from dataclasses import dataclass

import torch

from fuzzer.oracle.numerics import Numerics
from fuzzer.oracle.reference import Reference

SINGLE = 2.0**-24
_TF32 = 2.0**-10  # Tensor cores may truncate rather than round.
_ATTENTION_WIDENS = torch.__version__ >= "2.5"  # Until then its math backend stayed in half.
# Float32 allows for fast maths, good to two units in the last place. Float64 is held to less than
# it can do, because the reference has no more precision than it.
_ROUNDOFFS = {
    torch.bfloat16: 2.0**-8,
    torch.float16: 2.0**-11,
    torch.float32: 4 * SINGLE,
    torch.float64: 2.0**-40,
}


@dataclass(frozen=True)
class Precision:
    roundoff: float
    accumulator: float  # The roundoff of sums.
    floor: float  # Results and intermediates this small may be flushed to zero.
    inner_max: float  # An intermediate above this may overflow.
    margin: float  # An error must exceed its bound this many times to be a finding.
    narrow_sums: bool  # Sums may be kept at `roundoff`, as atomic adds are.

    def summing(self, terms: int) -> float:
        return 2 * math.sqrt(terms) * self.accumulator

    def rtol(self, terms: int) -> float:
        """The likely error of a sum of this many terms, once it is rounded."""
        return 2 * self.roundoff + self.summing(terms)

    @classmethod
    def of(cls, reference: Reference, result: torch.dtype, numerics: Numerics) -> "Precision":
        op, call, backward = reference.op, reference.call, reference.gradient is not None
        dtypes = {result, *(t.dtype for t in reference.operands.values())}
        if call.autocast:
            dtypes.add(getattr(torch, call.autocast))
        if reference.gradient is not None:
            dtypes.add(reference.gradient.dtype)
        floats = dtypes & _ROUNDOFFS.keys()
        roundoff = max(_ROUNDOFFS[dtype] for dtype in floats)
        if torch.float32 in floats and op.tf32 in numerics.tf32:
            roundoff = max(roundoff, _TF32)
        double = floats == {torch.float64}
        wide = torch.finfo(torch.float64 if double else torch.float32)
        floor, largest = wide.tiny, wide.max
        if torch.float16 in floats:
            flushes = op.tf32 and numerics.flushes_half_denormals
            floor, largest = 2.0**-14 if flushes else 2.0**-24, torch.finfo(torch.float16).max
        widens = op.widens and not backward and (_ATTENTION_WIDENS or not op.unfused)
        accumulates_in_half = op.tf32 and numerics.half_accumulation
        return cls(
            roundoff=roundoff,
            accumulator=roundoff if double else SINGLE,
            floor=floor,
            inner_max=wide.max if widens else largest,
            margin=2 if roundoff > 1e-5 else 8,
            narrow_sums=bool(
                op.reach == "scatter"
                or accumulates_in_half
                or (op.scans and numerics.narrow_scans)
                or (op.tf32 == "conv" and backward)
            ),
        )
