"""Describes how a result is wrong."""

import math
from collections.abc import Sequence

import torch
from msgspec.structs import replace
from torch import Tensor

from fuzzer.program.outcomes import Mismatch

_PICTURE = 32, 96


def describe(
    index: int, got: Tensor, expected: Tensor, wrong: Tensor, badness: Tensor | None = None
) -> Mismatch:
    worst = place_of(wrong.to(torch.uint8) if badness is None else badness)
    shown = {"got": _shown(got[worst].item()), "expected": _shown(expected[worst].item())}
    return located(replace(Mismatch(index, (), 0, worst=worst), **shown), wrong)


def place_of(badness: Tensor) -> tuple[int, ...]:
    position, worst = int(badness.argmax()), list[int]()
    for size in reversed(badness.shape):
        position, place = divmod(position, size)
        worst.insert(0, place)
    return tuple(worst)


def located(mismatch: Mismatch, wrong: Tensor) -> Mismatch:
    lines = [wrong.movedim(a, 0).reshape(n, -1).any(1).nonzero() for a, n in enumerate(wrong.shape)]
    return replace(
        mismatch,
        shape=tuple(wrong.shape),
        wrong=int(wrong.sum()),
        first=tuple(int(line[0]) for line in lines),
        last=tuple(int(line[-1]) for line in lines),
        picture=picture(wrong),
    )


def _shown(value: complex) -> str:
    return str(int(value)) if isinstance(value, int) else f"{value:.7g}"


def wrong_shape(index: int, got: Sequence[int], expected: Sequence[int]) -> Mismatch:
    shapes = f"shape {tuple(got)}", f"shape {tuple(expected)}"
    return Mismatch(
        index, tuple(got), math.prod(got), got=shapes[0], expected=shapes[1], kind="shape"
    )


def wrong_dtype(index: int, got: Tensor, expected: torch.dtype) -> Mismatch:
    found = Mismatch(index, tuple(got.shape), got.numel(), kind="dtype")
    return replace(found, got=str(got.dtype), expected=str(expected))


def picture(wrong: Tensor) -> tuple[str, ...]:
    """The last axis across and all others down, with `#` wherever a cell holds a wrong element."""
    grid = wrong.reshape(-1, wrong.shape[-1] if wrong.dim() else 1)
    for axis, most in enumerate(_PICTURE):
        parts = grid.tensor_split(min(most, grid.shape[axis]), axis)
        grid = torch.stack([part.any(axis) for part in parts], axis)
    return tuple("".join("#" if cell else "." for cell in row) for row in grid.tolist())
