"""Judges a factorisation by what defines it."""

import math

import torch
from msgspec.structs import replace
from torch import Tensor

from fuzzer.oracle.mismatches import describe
from fuzzer.oracle.precision import ROUNDOFFS
from fuzzer.oracle.reference import Reference
from fuzzer.program.outcomes import Mismatch
from fuzzer.runtime import definitions, recipes

_ROUNDOFFS = (
    96  # Of the largest element, for each root of the matrix's side. Jacobi methods need them.
)


def undefined(got: list[Tensor], reference: Reference) -> Mismatch | None:
    assert reference.op.definition
    define = getattr(definitions, reference.op.definition)
    matrix = next(iter(reference.operands.values()))
    if not all(operand.numel() for operand in reference.operands.values()):
        return None
    share = _ROUNDOFFS * ROUNDOFFS[got[0].real.dtype] * math.sqrt(max(matrix.shape[-2:]))
    found, wanted = (
        define(recipes.exact(matrix), *map(recipes.exact, results))
        for results in (got, reference.expected)
    )
    for place, (mine, true) in enumerate(zip(found, wanted)):
        allowed = float(f"{share * true.abs().max().item():.3g}") if true.numel() else 0
        error = (mine - true).abs().nan_to_num(math.inf)
        if (wrong := error > allowed).any():
            return replace(
                describe(place, mine, true, wrong, error), atol=allowed, by_definition=True
            )
    return None


def are_same(got: list[Tensor], reference: Reference) -> bool:
    """Whether the device has made the reference's choices, on which gradients depend."""
    pairs = zip(map(recipes.exact, got), reference.expected)
    return all(a.shape == b.shape and torch.allclose(a, b, rtol=0, atol=1e-3) for a, b in pairs)
