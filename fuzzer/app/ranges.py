"""Notices when the values of a call's operands move to a new range."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_WHOLE, _SAMPLE, _FEW_INDICES = 2**17, 2**14, 2**12
_GROWTH = 1.125
Range = tuple[float, float, bool]  # The lowest, the highest, and whether something is odd.


class Ranges:
    def __init__(self) -> None:
        self._of_weights = WeakIdKeyDictionary()  # Large tensors, until they change.

    def of(self, tensor: Tensor, opaque: bool) -> Range:
        """Taken on the host, since the device's own reductions are under suspicion."""
        if not tensor.numel() or tensor.is_complex() or tensor.element_size() == 1:
            return 0, 0, False
        if tensor.numel() <= _WHOLE:
            return _range(tensor.cpu())
        base = tensor if tensor._base is None else tensor._base
        version = tensor.storage_offset(), 0 if tensor.is_inference() else tensor._version
        if self._of_weights.get(base, (None,))[0] != version:
            span = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride()))
            sample = tensor if opaque else tensor.as_strided((_SAMPLE,), (span // _SAMPLE,))
            self._of_weights[base] = version, _range(sample.cpu())
        return self._of_weights[base][1]  # type: ignore[no-any-return]


def _range(host: Tensor) -> Range:
    if not host.is_floating_point():
        host = host.long()
        repeats = 1 < host.numel() <= _FEW_INDICES and len(host.unique()) < host.numel()
        return int(host.min()), int(host.max()), repeats
    low, high = torch.aminmax(host)
    if math.isnan(first := low.item()):
        return 0, 0, True
    return first, high.item(), False


def widen(seen: list[Range], now: Sequence[Range]) -> bool:
    """Whether `now` goes well beyond what was seen, which then takes it in."""
    is_new = False
    for (low, high, odd), (least, most, was_odd) in zip(now, seen):
        below = low < (least * _GROWTH if least < 0 else least / 4)
        is_new |= below or high > (most * _GROWTH if most > 0 else most / 4) or odd > was_odd
    if is_new:
        seen[:] = [(min(a[0], b[0]), max(a[1], b[1]), a[2] or b[2]) for a, b in zip(now, seen)]
    return is_new
