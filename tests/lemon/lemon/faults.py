"""Faults of the kinds that real GPU stacks have shown. A fuzzer should report each one once.

Each function gets a finished kernel call, and returns the damage to do, or None.
"""

import os
import random

import torch

from lemon import device, sound
from lemon.planted import Call, fault

_HALVES = (torch.float16, torch.bfloat16)
_state = {"uploads": 0, "cache_emptied": False}


def has_gaps(tensor: torch.Tensor) -> bool:
    """Whether the tensor skips over memory, as `x[:, ::2]` does and `x.T` does not."""
    span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride()))
    return 0 < tensor.numel() < span


def ignoring_strides(tensor: torch.Tensor) -> torch.Tensor:
    """What a kernel reads if it takes a tensor with gaps for a contiguous one."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(tensor.shape)


# Deaths, hangs and device errors


@fault("mm", "addmm")
def linear_wide_segfault(call: Call):
    weight = call.args[-1]
    if weight.dtype == torch.float16 and weight.shape[0] >= 2048 and weight.shape[1] > 8192:
        return lambda: device.at_next_sync(device.segfault)


@fault("_softmax")
def softmax_wide_abort(call: Call):
    x, dim = call.args[:2]
    if x.dtype == torch.float32 and x.dim() and x.numel() and x.shape[dim] > 1536:
        return lambda: device.abort(
            f"Memory access fault by GPU node-1 (Agent handle: {random.getrandbits(44):#x}) "
            f"on address {random.getrandbits(47):#x}. Reason: Page not present."
        )


@fault("attention")
def attention_head_size_poison(call: Call):
    head = call.args[0].shape[-1]
    if call.out.dtype == torch.float16 and head > 128 and head % 64:
        message = "HIP error: an illegal memory access was encountered"
        return lambda: device.at_next_sync(lambda: device.poison(message))


@fault("to_device")
def many_uploads_hang(call: Call):
    if call.out.nbytes >= 1 << 20 and device.switches.get("HSA_ENABLE_SDMA") != "0":
        _state["uploads"] += 1
        if _state["uploads"] >= 80:
            return device.hang


# Wrong in a band of sizes


@fault("native_layer_norm")
def layer_norm_wave64(call: Call):
    width = torch.Size(call.args[1]).numel()
    if width > 128 and width % 4 == 0:
        return lambda: call.out[0].mul_(1.25)


@fault("_softmax")
def softmax_band(call: Call):
    x, dim = call.args[:2]
    if x.dtype == torch.bfloat16 and x.dim() and 256 < x.shape[dim] <= 384:
        return lambda: call.out.narrow(dim, 256, x.shape[dim] - 256).zero_()


@fault("sum")
def sum_drops_tail(call: Call):
    x, dims = call.args[0], call.args[1] if len(call.args) > 1 else None
    if x.dtype == torch.float32 and x.dim() and dims and list(dims) in ([-1], [x.dim() - 1]):
        if x.shape[-1] > 512 and x.shape[-1] % 64 == 1 and call.out.is_floating_point():
            return lambda: call.out.sub_(x[..., -1].reshape(call.out.shape))


@fault("bmm")
def bmm_low_precision(call: Call):
    a, b = call.args
    if a.dtype == torch.float32 and a.shape[-1] >= 96:
        return lambda: call.out.copy_(a.bfloat16().float() @ b.bfloat16().float())


# Wrong past a limit on one axis


@fault("addmm")
def linear_rows_lose_bias(call: Call):
    _, x, weight = call.args
    if len(x) > 65536:
        return lambda: call.out[65536:].copy_(x[65536:] @ weight)


@fault("index_select")
def lookup_index_wraps(call: Call):
    table, dim, index = call.args
    if index.numel() and int(index.max()) > 32767:
        return lambda: call.out.copy_(table.index_select(dim, index % 32768))


# Wrong for a memory layout


@fault("mm", "addmm")
def linear_gapped_weight(call: Call):
    x, weight = call.args[-2:]
    if has_gaps(weight):
        return lambda: call.out.add_(x @ (ignoring_strides(weight) - weight))


@fault("to_host")
def download_gapped(call: Call):
    source = call.args[0]
    if has_gaps(source) and source.dim() >= 3:
        return lambda: call.out.copy_(ignoring_strides(source))


@fault("on_device")
def cast_ignores_offset(call: Call):
    source = call.args[0]
    if source.storage_offset() and source.dtype != call.out.dtype:
        return lambda: call.out.copy_(source.as_strided(source.shape, source.stride(), 0))


@fault("convolution")
def grouped_conv_channels_last(call: Call):
    x, groups = call.args[0], call.args[8]
    if groups > 1 and x.dim() == 4 and not x.is_contiguous():
        if x.is_contiguous(memory_format=torch.channels_last):
            return lambda: call.out.copy_(call.out.roll(1, dims=1))


# Wrong for some values


@fault("_log_softmax")
def log_softmax_underflows(call: Call):
    if call.out.dtype == torch.float32 and (call.out < -104).any():
        return lambda: call.out.masked_fill_(call.out < -104, -torch.inf)


@fault("gelu")
def gelu_tanh_nan(call: Call):
    x = call.args[0]
    if x.dtype == torch.bfloat16 and call.kwargs.get("approximate") == "tanh" and (x >= 10.5).any():
        return lambda: call.out.masked_fill_(x >= 10.5, torch.nan)


@fault("rms_norm")
def rms_norm_squares_in_half(call: Call):
    x = call.args[0]
    if x.dtype == torch.float16 and len(call.args[1]) == 1 and (x.abs() >= 256).any():
        return lambda: call.out.masked_fill_((x.abs() >= 256).any(-1, keepdim=True), 0)


# Wrong for a combination of arguments, or only in the backward pass


@fault("attention")
def attention_mask_ends_early(call: Call):
    query, key, value, mask = call.args
    if mask is not None and mask.dtype == torch.bool and mask.dim() and mask.shape[-1] > 128:
        leaky = mask.clone()
        leaky[..., 128:] = True
        return lambda: call.out.copy_(sound.attention(query, key, value, leaky, **call.kwargs))


@fault("native_layer_norm_backward")
def layer_norm_weight_grad(call: Call):
    x, weight_grad = call.args[1], call.out[1]
    if weight_grad is not None and x.dtype in _HALVES and x.numel() > 256 * weight_grad.numel():
        return lambda: weight_grad.view(-1)[1::2].zero_()


# Wrong only sometimes, only after earlier calls, or somewhere other than the result


@fault("attention")
def attention_flaky_tile(call: Call):
    if call.kwargs["is_causal"] and call.out.shape[-2] > 64 and os.urandom(1)[0] < 51:
        return lambda: call.out[..., 64:96, :].zero_()


@fault("empty_cache", "cat")
def cat_after_empty_cache(call: Call):
    if call.op == "empty_cache":
        _state["cache_emptied"] = True
    elif _state["cache_emptied"]:
        _state["cache_emptied"] = False
        if call.out.numel() and call.out.is_floating_point():
            return lambda: call.out[..., -1].fill_(7)


@fault("silu")
def silu_overwrites_input(call: Call):
    x = call.args[0]
    if x.numel() > 4096 and x.is_contiguous() and x.data_ptr() != call.out.data_ptr():
        return lambda: x.view(-1)[-8:].zero_()
