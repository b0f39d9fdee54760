"""A large call as many small ones, so that no float64 copy of it is ever whole."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from fuzzer.ops.calls import resolve
from fuzzer.ops.cutting import Box, Cutting
from fuzzer.oracle import mismatches
from fuzzer.oracle.bounds import real
from fuzzer.oracle.reference import Reference
from fuzzer.program.outcomes import Mismatch
from fuzzer.program.steps import Arg, Ref

_WORST_ROWS, _SPREAD_ROWS = 8, 8
_SCREENED_ELEMENTS, _SAMPLED_ELEMENTS = 2**20 + 2**19, 2**14


class Piece(NamedTuple):
    reference: Reference
    box: Box
    rows: Tensor | None = None  # If it keeps only these of the box's rows, for each head.

    def of(self, result: Tensor) -> Tensor:
        for axis, span in self.box.items():
            result = result.narrow(axis, span.start, len(span))
        return result if self.rows is None else result.take_along_dim(self.rows, -2)


def pieces(reference: Reference, cutting: Cutting | None) -> Iterator[Piece]:
    if cutting is None:
        return iter([Piece(reference, {})])
    return (_piece(reference, cutting, box) for box in cutting.boxes())


def _piece(reference: Reference, cutting: Cutting, box: Box) -> Piece:
    call = reference.call
    parts = {
        place: reference.operands[arg][
            tuple(slice(span.start, span.stop) for span in cutting.part(place, box))
        ]
        for place, arg in enumerate((*call.args, *call.kwargs.values()))
        if isinstance(arg, Ref)
    }
    piece = _with_operands(reference, parts)
    if call.kwargs.get("is_causal") and (rows := box[-2]).start:
        piece = _causal(piece, torch.arange(rows.start, rows.stop)[:, None])
    return Piece(piece, box)


def shapes_of(reference: Reference) -> list[tuple[int, ...]]:
    """Of the true results. Raises if the call is invalid."""
    if (cutting := reference.cutting()) is None:
        return [tuple(result.shape) for result in reference.expected]
    corner = _piece(reference, cutting, dict.fromkeys(cutting.lengths, range(1)))
    shape = list(corner.reference.expected[0].shape)
    for axis, length in cutting.lengths.items():
        shape[axis] = length
    return [tuple(shape)]


def fill(results: list[Tensor], reference: Reference) -> None:
    """Writes the true results into those that have their shapes."""
    cutting = reference.cutting()
    for place, (result, shape) in enumerate(zip(results, shapes_of(reference))):
        if result.shape == shape:
            for piece in pieces(reference, cutting):
                piece.of(result).copy_(piece.reference.expected[place].to(result.dtype))


def screened(piece: Piece, got: Tensor, is_host: bool) -> Piece:
    """Attention's rows that are furthest from a float32 result, with some others, for each head."""
    reference, mine = piece.reference, piece.of(got)
    if not reference.op.unfused or mine.shape[-2] <= 4 * (_WORST_ROWS + _SPREAD_ROWS):
        return piece
    true = _estimate(reference, mine, trusts_kernel=not is_host)
    sizes = true.abs().mean(-1, keepdim=True).add_(torch.finfo(true.dtype).tiny)
    errors = (mine - true).abs_().amax(-1, keepdim=True) / sizes
    errors = errors.nan_to_num_(torch.inf).masked_fill_(true.isnan().all(-1, keepdim=True), 0)
    errors[..., :: mine.shape[-2] // _SPREAD_ROWS + 1, :] = torch.inf
    count = _WORST_ROWS + _SPREAD_ROWS
    rows, call = errors.topk(count, -2).indices, reference.call
    parts = {}
    for place, arg in enumerate((*call.args, *call.kwargs.values())):
        if isinstance(arg, Ref):
            parts[place] = operand = reference.operands[arg]
            if place not in (1, 2):
                operand = operand.expand(*mine.shape[:-1], operand.shape[-1])
                parts[place] = operand.take_along_dim(rows, -2)
    excerpt = _with_operands(reference, parts)
    return Piece(
        _causal(excerpt, rows) if call.kwargs.get("is_causal") else excerpt, piece.box, rows
    )


def in_whole(found: Mismatch, piece: Piece, got: Tensor, reference: Reference) -> Mismatch:
    """The mismatch of one piece, with the elements of all pieces that are past its tolerance.

    That tolerance may be too tight for the other pieces, so a script may use it only at the worst.
    """
    if found.kind != "values":
        return replace(found, shape=tuple(got.shape), wrong=got.numel())
    worst = list(found.worst)
    if piece.rows is not None:
        worst[-2] = int(piece.rows[(*worst[:-1], 0)])
    for axis, span in piece.box.items():
        worst[got.dim() + axis] += span.start
    wrong = torch.zeros(got.shape, dtype=torch.bool)
    for other in pieces(reference, reference.cutting()):
        mine = other.of(got)
        true = _estimate(other.reference, mine)
        mine = mine.to(true.dtype)
        other.of(wrong).copy_(~torch.isclose(mine, true, found.rtol, found.atol, equal_nan=True))
    if found.complex:
        wrong = wrong[..., None].expand(real(got).shape).clone()
    wrong[tuple(worst)] = True
    if not found.bias:
        atol = found.atol + found.rtol * abs(float(found.expected)) if found.rtol else found.atol
        found = replace(found, rtol=0, atol=atol, worst_only=bool(atol))
    return replace(mismatches.located(found, wrong), worst=tuple(worst))


def worst_piece(reference: Reference, got: Tensor) -> Piece | None:
    """A small one, around the element that is furthest off."""
    if (cutting := reference.cutting(_SAMPLED_ELEMENTS)) is None or got.is_complex():
        return None
    if (steps := cutting.steps()) == cutting.lengths:
        return None
    true = reference.expected[0]
    errors = (got - true).abs_().nan_to_num_(torch.inf).masked_fill_(~true.isfinite(), 0)
    place = mismatches.place_of(errors)
    starts = {axis: place[axis] // step * step for axis, step in steps.items()}
    box = {a: range(n, min(n + steps[a], cutting.lengths[a])) for a, n in starts.items()}
    return _piece(reference, cutting, box)


def _estimate(reference: Reference, like: Tensor, trusts_kernel: bool = False) -> Tensor:
    """Attention is so much work that float32 must do. The CPU's fused kernel is the fastest."""
    if not reference.op.unfused or like.dtype == torch.float64:
        return reference.expected[0]
    floats = {r: _as_single(x) for r, x in reference.operands.items()}
    single = Reference(reference.call, reference.program, floats, reference.by_formula)
    if trusts_kernel:
        [fused] = single.rerun(Tensor.contiguous, resolve(single.call.op))
        if fused.isfinite().all():
            return fused
    estimate = torch.empty(like.shape)
    for piece in pieces(single, single.cutting(_SCREENED_ELEMENTS)):
        piece.of(estimate).copy_(piece.reference.rerun(Tensor.contiguous)[0])
    return estimate


def _as_single(x: Tensor) -> Tensor:
    return (
        x.to(torch.float32, memory_format=torch.contiguous_format) if x.is_floating_point() else x
    )


def _with_operands(reference: Reference, parts: Mapping[int, Tensor]) -> Reference:
    """Each position gets an operand of its own, as one tensor may be cut in two ways."""
    call, operands = reference.call, {}

    def renamed(place: int, arg: Arg) -> Arg:
        if isinstance(arg, Ref):
            operands[arg := Ref(arg.name, place)] = parts[place]
        return arg

    args = tuple(renamed(place, arg) for place, arg in enumerate(call.args))
    kwargs = {
        name: renamed(place, arg)
        for place, (name, arg) in enumerate(call.kwargs.items(), len(args))
    }
    call = replace(call, args=args, kwargs=kwargs, work=0)
    return Reference(call, reference.program, operands, reference.by_formula)


def _causal(reference: Reference, rows: Tensor) -> Reference:
    """With the mask that these rows have in the whole."""
    call = reference.call
    query, key = call.operands()[:2]
    mask, keys = Ref(query.name, 99), reference.operands[key].shape[-2]
    call = replace(call, kwargs=call.kwargs | {"is_causal": False, "attn_mask": mask})
    operands = {**reference.operands, mask: torch.arange(keys) <= rows}
    return Reference(call, reference.program, operands, reference.by_formula)
