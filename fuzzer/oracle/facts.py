"""What must hold exactly: dtypes, shapes, integers, and values that are only copied or selected."""

import contextlib
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from fuzzer.ops.calls import is_inexact
from fuzzer.ops.table import is_custom
from fuzzer.oracle import mismatches
from fuzzer.oracle.mismatches import describe
from fuzzer.oracle.numerics import Numerics
from fuzzer.oracle.reference import Reference
from fuzzer.program.outcomes import Mismatch
from fuzzer.program.steps import DType, short_name
from fuzzer.runtime import recipes


def wrong_dtype(got: Sequence[Tensor], reference: Reference, numerics: Numerics) -> Mismatch | None:
    """Of floating-point results. It comes first, since the dtype sets the tolerance."""
    if is_custom(reference.call.op):  # A user's reference need not have the kernel's dtype.
        return None
    usual = _usual_dtypes(reference)
    for index, result in enumerate(got):
        if is_inexact(result) and result.dtype not in usual(index):
            # Torch has rules of its own for mixed types, so its word is final.
            with contextlib.suppress(RuntimeError, IndexError):
                expected = reference.at_working_precision()[index].dtype
                if result.dtype not in (expected, numerics.narrowed.get(expected)):
                    return mismatches.wrong_dtype(index, result, expected)
    return None


def _usual_dtypes(reference: Reference) -> Callable[[int], Collection[torch.dtype]]:
    call, operands = reference.call, reference.operands
    if call.backward and reference.gradient is not None:
        leaves = call.backward.operands
        return lambda index: [operands[leaves[index]].dtype]
    asked = [
        atom.name or reference.program.dtype for atom in call.atoms() if isinstance(atom, DType)
    ]
    floats = {tensor.dtype for tensor in operands.values() if is_inexact(tensor)}
    if isinstance(own := vars(torch).get(short_name(call.op)), torch.dtype):  # As `x.half()` is.
        floats = {own}
    elif call.autocast:
        floats |= {getattr(torch, call.autocast), torch.float32}
    elif asked:
        floats = {getattr(torch, asked[-1])}
    elif len(floats) > 1:
        floats = set()
    return lambda _: floats


def wrong_form(got: Sequence[Tensor], reference: Reference, numerics: Numerics) -> Mismatch | None:
    """The number of results, their shapes, and the dtypes that are not floating-point."""
    if len(got) != len(reference.expected):
        return Mismatch(0, (), 1, got=f"{len(got)} results", expected=str(len(reference.expected)))
    for index, (result, expected) in enumerate(zip(got, reference.expected)):
        if result.shape != expected.shape:
            return mismatches.wrong_shape(index, result.shape, expected.shape)
        if is_custom(reference.call.op) and result.is_complex() == expected.is_complex():
            continue
        both_float = (
            is_inexact(result)
            and is_inexact(expected)
            and result.is_complex() == expected.is_complex()
        )
        if not both_float and result.dtype not in (
            expected.dtype,
            numerics.narrowed.get(expected.dtype),
        ):
            with contextlib.suppress(RuntimeError):
                expected = reference.at_working_precision()[index]
            return mismatches.wrong_dtype(index, result, expected.dtype)
    return None


def unequal(index: int, got: Tensor, reference: Reference) -> Mismatch | None:
    expected = reference.expected[index].to(got.dtype)
    if got.is_floating_point() and got.element_size() == 1:  # Torch can hardly compare these.
        got, expected = got.float(), expected.float()
    if torch.equal(got, expected):
        return None
    if (
        reference.op.picks
        and index == len(reference.expected) - 1
        and got.dtype in (torch.int64, torch.int32)
        and not reference.call.kwargs.get("stable")
    ):
        source, dim = next(iter(reference.operands.values())), reference.call.kwargs.get("dim")
        if isinstance(dim, int) and source.dim():
            got, expected = (recipes.picked(source, found, dim) for found in (got, expected))
    wrong = (got != expected) & ~(got.isnan() & expected.isnan())
    return describe(index, got, expected, wrong) if wrong.any() else None
