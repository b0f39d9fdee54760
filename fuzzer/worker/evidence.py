"""What a maintainer asks for: the tensors, and the names of the kernels that ran."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fuzzer.oracle.bounds import real
from fuzzer.program.outcomes import SavedTensor

MOST_ELEMENTS = 50_000


def saved(tensors: Mapping[str, Tensor]) -> dict[str, SavedTensor]:
    if sum(tensor.numel() for tensor in tensors.values()) > MOST_ELEMENTS:
        return {}
    return {
        name: SavedTensor(
            str(t.dtype).removeprefix("torch."), tuple(t.shape), real(t).flatten().tolist()
        )
        for name, t in tensors.items()
    }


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
