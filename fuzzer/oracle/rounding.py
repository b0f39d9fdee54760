"""Simulates a kernel's rounding inside a float64 computation."""

import functools
import random
import re
from typing import Any

import torch
from torch import Tensor

from fuzzer.runtime.kernels import Interceptor

# Kernels that only move or select values, and so round nothing.
_NEVER_ROUND = re.compile(
    "max|min$|median|sort|topk|kth|clamp|where|clone|copy|view|cat|stack|neg|abs|sgn"
    "|sign|ones|zeros|full|empty|scalar|fill|relu$|gather|index_select|detach"
)
# Kernels that add to 1 and then take it away, so that their error doesn't shrink with the result.
_THROUGH_ONE = re.compile(
    "log_softmax$|logsumexp|logcumsumexp$|logaddexp$|log_sigmoid|softplus|^c?elu|cross_entropy|erfc"
)
# Fast versions of these bound their absolute error, at float32's precision.
_FAST_MATHS = re.compile("erf|tanh|sin|cos|log|log2|log10")
_POOL = 16381


@functools.cache
def _noise_pool() -> Tensor:
    return torch.rand(2 * _POOL, dtype=torch.float64, generator=torch.Generator()) * 2 - 1


class Rounding(Interceptor):
    """Moves every intermediate of a float64 computation by up to one roundoff, at random."""

    def __init__(self, roundoff: float, floor: float) -> None:
        super().__init__()
        self._roundoff, self._floor = roundoff, floor
        self._random = random.Random(0)  # The same case always gets the same verdict.
        self.largest = 0.0
        self.coherent = False  # Equal values round alike, so their errors need not cancel.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if func.is_view or func._schema.is_mutable or not isinstance(result, Tensor):
            return result
        if _NEVER_ROUND.search(name.replace("softmax", "")):
            return result
        if _FAST_MATHS.fullmatch(name):
            return self.shake(result, min(self._roundoff, 2.0**-22))
        return self.shake(result, self._roundoff if _THROUGH_ONE.search(name) else 0)

    def shake(self, tensor: Tensor, absolute: float = 0) -> Tensor:
        if not tensor.is_floating_point() or not tensor.numel():
            return tensor
        size = tensor.abs()
        self.largest = max(self.largest, size.nan_to_num(0, 0).max().item())
        noise = self._by_value(size) if self.coherent else self._by_place(size)
        moved = (size * (1 + self._roundoff * noise)).add_(noise, alpha=self._floor).clamp_(min=0)
        moved = moved.masked_fill_(size == 0, 0).add_(noise, alpha=absolute)
        moved = torch.where(tensor.signbit(), -moved, moved)
        return torch.empty_like(tensor).copy_(moved)

    def _by_place(self, size: Tensor) -> Tensor:
        start, count = self._random.randrange(_POOL), size.numel()
        noise = _noise_pool()[start : start + min(count, _POOL)]
        return noise.repeat(count // _POOL + 1)[:count].view(size.shape)

    def _by_value(self, size: Tensor) -> Tensor:
        phase = size.frexp().mantissa.mul_(self._random.uniform(1e4, 1e5)).nan_to_num_(0, 0)
        return phase.sin_().sign_()
