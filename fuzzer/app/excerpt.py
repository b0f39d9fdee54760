"""Judges a large elementwise call by its worst elements, since the oracle reruns what it doubts many times."""

from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from fuzzer.ops import forms
from fuzzer.oracle.reference import Reference
from fuzzer.program.steps import Arg, Call, Ref

_WORST, _BLOCK = 1024, 2**16


class Excerpt(NamedTuple):
    reference: Reference
    got: list[Tensor]


def one_of_each_list(call: Call, place: int) -> Call:
    def cut(arg: Arg) -> Arg:
        return arg[place : place + 1] if isinstance(arg, tuple) else arg

    return replace(call, args=tuple(map(cut, call.args)))


def worst_part(reference: Reference, got: list[Tensor]) -> Excerpt | None:
    """Its operands are flat, and the very worst element comes first."""
    call = reference.call
    is_listed = isinstance(call.args[0], tuple) and "._f" in call.op if call.args else False
    if not (reference.op.pointwise or (is_listed and reference.op.reach == "element")):
        return None
    expected = reference.expected
    if [t.shape for t in got] != [t.shape for t in expected] or not all(
        t.is_floating_point() and t.numel() for t in got
    ):
        return None
    found = [_worst_elements(mine, true) for mine, true in zip(got, expected)]
    worst = max(range(len(found)), key=lambda index: found[index][0])
    places = found[worst][1]
    shape, kept = got[worst].shape, range(len(got))
    if is_listed:
        count = len(call.args[0])  # type: ignore[arg-type]
        call, kept = one_of_each_list(call, worst % count), range(worst % count, len(got), count)

    def picked(tensor: Tensor) -> Tensor:
        return tensor.expand(shape).reshape(-1)[places] if tensor.dim() else tensor

    refs: list[Ref] = [*call.operands(), *forms.targets(call)]
    operands = {ref: picked(reference.operands[ref]) for ref in refs}
    part = Reference(call, reference.program, operands, reference.by_formula)
    return Excerpt(part, [picked(got[index]) for index in kept])


def _worst_elements(got: Tensor, expected: Tensor) -> tuple[float, Tensor]:
    """The largest relative error, and places by falling error. Blocks fit the processor's cache."""
    got, expected = got.reshape(-1), expected.reshape(-1)
    usual = expected[:: len(got) // _WORST + 1].abs().nan_to_num_(0, 0).mean().item() + 1e-30
    run = min(-(-len(got) // _WORST), _BLOCK)  # One element is kept from each.
    errors, places = [], []
    for start in range(0, len(got), step := _BLOCK // run * run):
        mine, true = got[start : start + step], expected[start : start + step]
        error = (mine - true).abs_().div_(true.abs().add_(usual))
        if error.sum().isnan():
            error.nan_to_num_(torch.inf).masked_fill_((mine == true) | true.isnan(), 0)
        padded = torch.nn.functional.pad(error, (0, -len(error) % run), value=-1)
        most, offsets = padded.view(-1, run).max(1)
        errors.append(most)
        places.append(offsets + torch.arange(start, start + len(error), run))
    ordered, order = torch.cat(errors).sort(descending=True)
    return ordered[0].item(), torch.cat(places)[order]
