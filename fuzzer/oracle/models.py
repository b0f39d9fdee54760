"""How fused kernels really compute, where that rounds or cancels more than the textbook form does."""

import math
import types
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fuzzer.oracle.precision import Precision
from fuzzer.runtime import formulas

_NORMS = ("layer_norm", "group_norm")
_REDUCED = ("mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy")


class Noise(Protocol):
    precision: Precision
    met: set[str]

    def blur(self, tensor: Tensor, amount: Tensor) -> Tensor: ...


def of_op(formula: str, noise: Noise) -> Callable[..., Any]:
    """The op's formula, over the parts that kernels fuse."""
    if formula in ("softmax", "log_softmax"):  # `of_kernel` has both their passes.
        return getattr(torch, formula)  # type: ignore[no-any-return]
    parts = {
        "standardized": lambda x, dims, eps: _Standardized.apply(x, dims, eps, noise),
        "attended": lambda scores, value: _Attended.apply(scores, value, noise),
    }
    own = getattr(formulas, formula)
    function = types.FunctionType(own.__code__, vars(formulas) | parts, None, own.__defaults__)
    function.__kwdefaults__ = own.__kwdefaults__
    return function


def of_reference(reference: Callable[..., Any], noise: Noise) -> Callable[..., Any]:
    """A user's reference. Their kernel fuses the norms that it calls, as any other kernel does."""
    norms = {getattr(torch.nn.functional, name): of_op(name, noise) for name in _NORMS}

    class Fusing(TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            return norms.get(func, func)(*args, **(kwargs or {}))

    def fused(*args: Any, **kwargs: Any) -> Any:
        with Fusing():
            return reference(*args, **kwargs)

    return fused


def of_kernel(name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Callable[[], Any] | None:
    if name not in _KERNELS and name not in _REDUCED:
        return None
    parameters = func._schema.arguments
    named = (
        {p.name: p.default_value for p in parameters}
        | dict(zip((p.name for p in parameters), args))
        | kwargs
    )
    if name in _REDUCED:
        each, reduce = named | {"reduction": 0}, (None, torch.mean, torch.sum)[named["reduction"]]
        return reduce and (lambda: reduce(func(*each.values())))
    firsts = args[0] if isinstance(args[0], list | tuple) else [args[0]]
    has_axes = all(one.numel() and one.dim() for one in firsts)
    return partial(_KERNELS[name], *named.values()) if has_axes else None


class _Standardized(torch.autograd.Function):
    """Both passes end in a scale and a shift, which cancel where the mean is far from zero."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dims: list[int], eps: float, noise: Noise) -> Tensor:
        mean, variance = _moments(x, dims, noise)
        scale = (variance + eps).rsqrt()
        ctx.save_for_backward(x, mean, scale)
        ctx.dims = dims
        return x * scale - mean * scale

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, mean, scale = ctx.saved_tensors
        average = gradient.mean(ctx.dims, keepdim=True)
        slope = (
            (average * mean - (gradient * x).mean(ctx.dims, keepdim=True)) * scale * scale * scale
        )
        return gradient * scale + (slope * x - (slope * mean + average * scale)), None, None, None


class _Attended(torch.autograd.Function):
    """Flash attention's backward pass starts from the rounded result, and from the weights' log-sum."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, value: Tensor, noise: Noise) -> Tensor:
        weights = formulas.softmax(scores, -1)
        result = weights @ value
        log_sum = scores.amax(-1, keepdim=True).abs() if scores.numel() else scores
        drift = noise.blur(torch.zeros_like(log_sum), log_sum * (4 * noise.precision.inner))
        ctx.save_for_backward(weights * drift.clamp(max=50).exp(), value, result)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weights, value, result = ctx.saved_tensors
        shift = gradient @ value.mT - (gradient * result).sum(-1, keepdim=True)
        return weights * shift, weights.mT @ gradient, None


def _moments(x: Tensor, dims: list[int], noise: Noise) -> tuple[Tensor, Tensor]:
    noise.met.add("variance")
    mean = x.mean(dims, keepdim=True)
    variance = (x - mean).square().mean(dims, keepdim=True)
    if noise.precision.one_pass_variance:
        count = x.numel() / max(mean.numel(), 1)
        share = math.sqrt(count) + 2 + min(count / 4, 2**18) * noise.precision.drifts
        variance = noise.blur(variance, (mean * mean + variance) * (share * noise.precision.inner))
    return mean, variance.clamp(min=0)


def _variance_and_mean(
    x: Tensor, dim: Any, correction: Any, keepdim: bool
) -> tuple[Tensor, Tensor]:
    dims = list(dim or range(x.dim()))
    mean = x.mean(dims, keepdim=True)
    count = x.numel() // mean.numel()
    freedom = count - (1 if correction is None else correction)
    variance = (x - mean).square().mean(dims, keepdim=keepdim) * (
        count / freedom if freedom > 0 else math.nan
    )
    return variance, mean.view(variance.shape)


def _log_sum(x: Tensor, dim: list[int], keepdim: bool) -> Tensor:
    peak = x.amax(dim, keepdim=True).nan_to_num(0, 0, 0)
    total = (x - peak).exp().sum(dim, keepdim)
    return total.log() + peak.view(total.shape)


def _length(x: Tensor, order: float, dim: Any, keepdim: bool, dtype: Any) -> Tensor:
    dims = list(dim or range(x.dim()))
    if math.isinf(order):
        return (torch.amax if order > 0 else torch.amin)(x.abs(), dims, keepdim)
    if order in (0, 1):
        return (x.abs() if order else (x != 0).double()).sum(dims, keepdim)
    return x.abs().pow(order).sum(dims, keepdim).pow(1 / order)


_KERNELS: dict[str, Callable[..., Any]] = {
    "softmax": lambda x, dim, _: formulas.softmax(x, dim),
    "log_softmax": lambda x, dim, _: formulas.log_softmax(x, dim),
    # These start from the rounded result.
    "softmax_backward_data": lambda g, y, dim, _: y * (g - (g * y).sum(dim, keepdim=True)),
    "log_softmax_backward_data": lambda g, y, dim, _: g - y.exp() * g.sum(dim, keepdim=True),
    "var": lambda *args: _variance_and_mean(*args)[0],
    "std": lambda *args: _variance_and_mean(*args)[0].sqrt(),
    "var_mean": _variance_and_mean,
    "logsumexp": _log_sum,
    "linalg_vector_norm": _length,
    "foreach_norm": lambda many, order, *_: [_length(x, order, None, False, None) for x in many],
}
