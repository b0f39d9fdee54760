"""Textbook forms of fused ops, made of elementwise maths, sums and matrix products.

They share no kernel with the op itself, on the CPU either. Reproducers carry copies of them.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Tensors = Sequence[Tensor]


def softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    x = x.to(dtype or x.dtype)
    powers = (x - x.detach().amax(dim, keepdim=True)).exp() if x.numel() else x
    return powers / powers.sum(dim, keepdim=True)


def log_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    x = x.to(dtype or x.dtype)
    shifted = x - x.detach().amax(dim, keepdim=True) if x.numel() else x
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + torch.erf(x * math.sqrt(0.5)))


def silu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(x)


def mish(x: Tensor) -> Tensor:
    return x * torch.tanh(torch.logaddexp(x, torch.zeros_like(x)))


def glu(x: Tensor, dim: int = -1) -> Tensor:
    first, second = x.chunk(2, dim)
    return first * torch.sigmoid(second)


def linspace(start: float, end: float, steps: int, dtype: torch.dtype, device: str) -> Tensor:
    step = (end - start) / (torch.ones((), dtype=dtype, device=device) * max(steps - 1, 1))
    return start + torch.arange(steps, dtype=dtype, device=device) * step


def standardized(x: Tensor, dims: list[int], eps: float) -> Tensor:
    """A scale and a shift, as in torch's kernels: their gradients cancel in the same places."""
    mean = x.mean(dims, keepdim=True)
    scale = ((x - mean).square().mean(dims, keepdim=True) + eps).rsqrt()
    return x * scale - mean * scale


def affine(y: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int = 0) -> Tensor:
    index = (..., *[None] * trailing)
    y = y if weight is None else y * weight[index]
    return y if bias is None else y + bias[index]


def layer_norm(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    return affine(standardized(x, list(range(-len(shape), 0)), eps), weight, bias)


def rms_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None = None, *, eps: float
) -> Tensor:
    mean_square = (x * x).mean(list(range(-len(shape), 0)), keepdim=True)
    return affine(x * (mean_square + eps).rsqrt(), weight, None)


def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    grouped = x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups)
    return affine(standardized(grouped, [2], eps).reshape(x.shape), weight, bias, x.dim() - 2)


def instance_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    return affine(standardized(x, list(range(2, x.dim())), eps), weight, bias, x.dim() - 2)


def batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    dims, trailing = [0, *range(2, x.dim())], x.dim() - 2
    if running_mean is not None and running_var is not None:
        if not training:
            scale = (running_var + eps).rsqrt()
            return affine(affine(x, scale, -running_mean * scale, trailing), weight, bias, trailing)
        running_mean.lerp_(x.detach().mean(dims), momentum)
        running_var.lerp_(x.detach().var(dims), momentum)
    return affine(standardized(x, dims, eps), weight, bias, trailing)


def attention_scores(
    query: Tensor, key: Tensor, attn_mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=query.device).tril()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        return scores.where(attn_mask, -math.inf)
    return scores if attn_mask is None else scores + attn_mask


def attended(scores: Tensor, value: Tensor) -> Tensor:
    return softmax(scores, -1) @ value


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    return attended(attention_scores(query, key, attn_mask, is_causal, scale), value)


def arange(*ends: float, dtype: torch.dtype, device: str) -> Tensor:
    start, end, step = (*[0] * (len(ends) == 1), *ends, 1)[:3]
    places = (
        torch.ones(math.ceil((end - start) / step), dtype=torch.int64, device=device).cumsum(0) - 1
    )
    return (places.double() * step + start).to(dtype)


def int_mm(left: Tensor, right: Tensor) -> Tensor:
    return (left.double() @ right.double()).int()


def scaled_mm(
    left: Tensor, right: Tensor, scale_a: Tensor, scale_b: Tensor, out_dtype: torch.dtype
) -> Tensor:
    return (left * scale_a) @ (right * scale_b)


def weight_int8pack_mm(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    return x @ (weight.to(x.dtype) * scales[:, None]).T


def unpacked_int4_matmul(x: Tensor, weight: Tensor, group: int, scales_and_zeros: Tensor) -> Tensor:
    scales, zeros = scales_and_zeros.repeat_interleave(group, 0).unbind(-1)
    return x @ ((weight.T - 8).to(x.dtype) * scales + zeros)


def unscaled(gradients: Sequence[Tensor], found: Tensor, inverse_scale: Tensor) -> None:
    for gradient in gradients:
        found.masked_fill_(~gradient.isfinite().all(), 1)
        gradient.mul_(inverse_scale.view(()))


def updated_scale(
    scale: Tensor, successes: Tensor, found: Tensor, growth: float, backoff: float, interval: int
) -> None:
    grows = (found == 0) & (successes + 1 == interval)
    scale.copy_(torch.where(found != 0, scale * backoff, torch.where(grows, scale * growth, scale)))
    successes.copy_(torch.where((found != 0) | grows, 0, successes + 1))


def sgd(parameters: Tensors, gradients: Tensors, buffers: Tensors, **options: Any) -> None:
    for place, (p, g) in enumerate(zip(parameters, gradients)):
        g = (-g if options["maximize"] else g) + options["weight_decay"] * p
        if momentum := options["momentum"]:
            moved = momentum * buffers[place] + (1 - options["dampening"]) * g
            buffers[place].copy_(g if options["is_first_step"] else moved)
            g = g + momentum * buffers[place] if options["nesterov"] else buffers[place]
        p.sub_(options["lr"] * g)


def adam(*lists: Tensors, decoupled: bool = False, **options: Any) -> None:
    parameters, gradients, means, squares, peaks, steps = lists
    beta1, beta2, decay = options["beta1"], options["beta2"], options["weight_decay"]
    for place, (p, g, mean, square) in enumerate(zip(parameters, gradients, means, squares)):
        g = (-g if options["maximize"] else g) + (0 if decoupled else decay) * p
        mean.copy_(beta1 * mean + (1 - beta1) * g)
        square.copy_(beta2 * square + (1 - beta2) * g * g)
        if options["amsgrad"]:
            square = peaks[place].copy_(torch.maximum(peaks[place], square))
        step = steps[place].item()
        scale = square.sqrt() / math.sqrt(1 - beta2**step) + options["eps"]
        update = mean / scale * (options["lr"] / (1 - beta1**step))
        p.copy_(p * (1 - options["lr"] * decay * decoupled) - update)


def adamw(*lists: Tensors, **options: Any) -> None:
    adam(*lists, decoupled=True, **options)


def adagrad(
    parameters: Tensors, gradients: Tensors, sums: Tensors, steps: Tensors, **options: Any
) -> None:
    for p, g, total, step in zip(parameters, gradients, sums, steps):
        g = (-g if options["maximize"] else g) + options["weight_decay"] * p
        rate = options["lr"] / (1 + (step.item() - 1) * options["lr_decay"])
        total.copy_(total + g * g)
        p.sub_(g / (total.sqrt() + options["eps"]) * rate)
