"""What a maintainer asks for: the tensors, and the names of the kernels that ran."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fuzzer.program.outcomes import SavedTensor

MOST_ELEMENTS = 50_000
_PICTURE = 32, 96


def saved(tensors: Mapping[str, Tensor]) -> dict[str, SavedTensor]:
    if sum(tensor.numel() for tensor in tensors.values()) > MOST_ELEMENTS:
        return {}
    return {
        name: SavedTensor(str(t.dtype).removeprefix("torch."), tuple(t.shape), t.flatten().tolist())
        for name, t in tensors.items()
    }


def picture(wrong: Tensor) -> tuple[str, ...]:
    """The last axis across and all others down, with `#` wherever a cell holds a wrong element."""
    grid = wrong.reshape(-1, wrong.shape[-1] if wrong.dim() else 1)
    for axis, most in enumerate(_PICTURE):
        parts = grid.tensor_split(min(most, grid.shape[axis]), axis)
        grid = torch.stack([part.any(axis) for part in parts], axis)
    return tuple("".join("#" if cell else "." for cell in row) for row in grid.tolist())


@contextlib.contextmanager
def kernel_names(device_type: str) -> Iterator[list[str]]:
    """Fills the list on the way out, if the profiler can see this device."""
    names: list[str] = []
    activity: Any = getattr(torch.profiler.ProfilerActivity, device_type.upper(), None)
    if device_type == "cpu" or activity not in torch.profiler.supported_activities():
        yield names
        return
    with torch.profiler.profile(activities=[activity]) as profile:
        yield names
    events = (e for e in profile.events() or () if e.device_type.name == device_type.upper())
    names += [
        n for n in dict.fromkeys(e.name for e in events) if not n.startswith(("Memcpy", "Memset"))
    ]
