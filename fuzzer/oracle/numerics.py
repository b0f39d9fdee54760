"""What the oracle may know of a device."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from fuzzer.backends import backend_of
from fuzzer.program.stacks import Stack


@dataclass(frozen=True)
class Numerics:
    is_host: bool = False  # Its kernels are the reference's own.
    tf32: frozenset[str] = frozenset()  # The kinds of op that may use it.
    half_accumulation: bool = False  # In matrix products.
    flushes_half_denormals: bool = False
    narrow_scans: bool = False
    narrowed: Mapping[torch.dtype, torch.dtype] = field(default_factory=dict)  # Kept as another.

    @classmethod
    def of(cls, stack: Stack, narrowed: Mapping[torch.dtype, torch.dtype] = {}) -> "Numerics":
        backend, is_on = backend_of(stack), stack.flags.get
        return cls(
            is_host=stack.type == "cpu",
            tf32=frozenset(kind for kind, flags in backend.tf32.items() if any(map(is_on, flags))),
            half_accumulation=bool(is_on("cuda.matmul.allow_fp16_accumulation")),
            flushes_half_denormals=backend.flushes_half_denormals,
            narrow_scans=backend.narrow_scans,
            narrowed=narrowed,
        )
