"""What the oracle may know of a device."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from fuzzer.backends import backend_of
from fuzzer.oracle import sums
from fuzzer.program.stacks import Stack


@dataclass(frozen=True)
class Numerics:
    is_host: bool = False  # Its kernels are the reference's own.
    tf32: frozenset[str] = frozenset()  # The kinds of kernel that may use it.
    half_sums: frozenset[str] = frozenset()
    one_pass_variance: bool = False
    winograd: bool = False
    flushes_half_denormals: bool = False
    ulps: Mapping[str, float] = field(default_factory=dict)
    narrowed: Mapping[torch.dtype, torch.dtype] = field(default_factory=dict)  # Kept as another.
    fuses: bool = False  # It computes on demand, and may pass a result on before it is rounded.

    @classmethod
    def of(
        cls, stack: Stack, narrowed: Mapping[torch.dtype, torch.dtype] = {}, fuses: bool = False
    ) -> "Numerics":
        backend, is_on = backend_of(stack), stack.flags.get
        tf32 = (kind for kind, flags in backend.tf32.items() if any(map(is_on, flags)))
        half_sums = backend.half_sums.split()
        if is_on("cuda.matmul.allow_fp16_accumulation"):
            half_sums += sums.PRODUCTS
        return cls(
            is_host=stack.type == "cpu",
            tf32=frozenset(tf32 if backend.has_tf32(stack) else ()),
            half_sums=frozenset(half_sums),
            one_pass_variance=backend.one_pass_variance,
            winograd=backend.winograd,
            flushes_half_denormals=backend.flushes_half_denormals,
            ulps=backend.ulps,
            narrowed=narrowed,
            fuses=fuses,
        )
