"""Kernels that can't be called without a step that differs from device to device."""

import torch
from torch import Tensor


def int4_matmul(x: Tensor, weight: Tensor, group: int, scales_and_zeros: Tensor) -> Tensor:
    """`weight` holds numbers from 0 to 15, which each backend packs in a way of its own."""
    if x.device.type == "cpu":
        packed = torch._convert_weight_to_int4pack_for_cpu(weight, 2)
        return torch._weight_int4pack_mm_for_cpu(x, packed, group, scales_and_zeros)
    pairs = (weight[:, ::2] << 4 | weight[:, 1::2]).to(torch.uint8)
    packed = torch._convert_weight_to_int4pack(pairs, 2)
    return torch._weight_int4pack_mm(x, packed, group, scales_and_zeros)
