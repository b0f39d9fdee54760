"""A quick way to pass a large matrix product. It never fails one: the full reference does that.

Summing the result's columns in groups, with random signs, must equal the product with the right
operand's columns summed in the same way, and that product is a sixteenth of the work.
"""

import math

import torch
from torch import Tensor

from fuzzer.oracle import sums
from fuzzer.oracle.numerics import Numerics
from fuzzer.oracle.precision import TF32, Precision
from fuzzer.oracle.reference import Reference
from fuzzer.program.sizes import value_of
from fuzzer.program.steps import Ref

LEAST_WORK = 2**28
_GROUP = 16
# Above the noise of a group's roundings, and below the least error that would be a finding.
_ALLOWED_BOUNDS = 6
_COLUMN_AXES = {"F.linear": -2, "torch.mm": -1, "torch.bmm": -1, "torch.matmul": -1}


def applies(reference: Reference) -> bool:
    call = reference.call
    if (
        call.op not in _COLUMN_AXES
        or call.backward
        or call.tiles
        or "out" in call.kwargs
        or len(call.args) < 2
    ):
        return False
    refs = [atom for atom in call.atoms() if isinstance(atom, Ref)]
    operands = list(reference.operands.values())
    return (
        value_of(call.work, reference.program.sizes) >= LEAST_WORK
        and len(refs) == len(operands)
        and all(operand.is_floating_point() and operand.dim() for operand in operands)
        and operands[1].dim() >= 2
        and all(bias.shape == operands[1].shape[:1] for bias in operands[2:])
    )


def agrees(got: Tensor, reference: Reference, numerics: Numerics) -> bool:
    (left, first), (right, second), *bias = reference.operands.items()
    axis = _COLUMN_AXES[reference.call.op]
    if got.shape[-1:] != (second.shape[axis],):
        return False
    signs = torch.randint(2, got.shape[-1:], generator=torch.Generator()).double() * 2 - 1
    operands = {left: first, right: _folded(second, axis, signs)}
    operands |= {ref: _folded(tensor, -1, signs) for ref, tensor in bias}
    [expected] = Reference(reference.call, reference.program, operands, by_formula=False).expected
    folded = _folded(got, -1, signs)
    precision = Precision.of(reference, [got], numerics)
    roundoff = (
        TF32 if got.dtype == torch.float32 and "matmul" in numerics.tf32 else precision.roundoff
    )
    rtol = 2 * roundoff + 2 * math.sqrt(first.shape[-1]) * precision.inner
    typical = torch.linalg.vector_norm(expected).item() / math.sqrt(expected.numel() * _GROUP)
    is_probe = sums.are_whole([first.flatten()[:4096], second[..., :1, :1]])  # So it must be exact.
    allowed = 0 if is_probe else _ALLOWED_BOUNDS * rtol * typical
    return folded.shape == expected.shape and bool((folded - expected).abs_().max() <= allowed)


def _folded(tensor: Tensor, axis: int, signs: Tensor) -> Tensor:
    groups = math.ceil(len(signs) / _GROUP)
    parts = tensor.movedim(axis, -1).split(groups, -1)
    total = torch.zeros_like(parts[0], dtype=torch.float64)
    widened = torch.empty_like(total)
    for part, own in zip(parts, signs.split(groups)):
        total[..., : len(own)].addcmul_(widened[..., : len(own)].copy_(part), own)
    return total.movedim(-1, axis)
