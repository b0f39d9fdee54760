"""The terms that each element of a kernel's result sums, found by running the kernel itself."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuzzer.ops.calls import is_inexact

PRODUCTS = "mm addmm bmm baddbmm addbmm mv addmv dot vdot".split()
CONVOLUTIONS = ("convolution", "convolution_backward")
# Each term is a product of operands' elements, so the kernel sums their squares if given squares.
_PLAIN = re.compile(
    "|".join([*PRODUCTS, *CONVOLUTIONS])
    + "|sum|nansum|cumsum|trace|index_add|scatter_add|scatter_reduce|index_put(_impl)?|col2im"
    "|(embedding_dense|unfold|.*max_pool.*|.*_pad.d|upsample_nearest.*)_backward"
)
# Linear in their first operand, with weights of their own.
_WEIGHTED = re.compile(
    "mean|(adaptive_)?avg_pool.*|embedding_bag.*|nll_loss(2d)?_forward|grid_sampler.*"
    "|upsample_(bi|tri)?(linear|cubic).*"
)
# Any GPU adds these up with atomics, in the result's own type.
_ATOMIC = re.compile(
    r"index_.*|scatter_.*|col2im|embedding_bag.*|.*_backward|addbmm|segment_reduce"
)
_RESAMPLING = re.compile("grid_sampler.*|upsample_(bi|tri)?(linear|cubic).*")
_SAMPLE = 256


class Terms(NamedTuple):
    """For each element of one result."""

    number: Tensor
    typical: Tensor  # The root of the sum of their squares: what they come to with random signs.
    total: Tensor  # At least the sum of their magnitudes.


@functools.cache
def is_sum(name: str) -> bool:
    return bool(_PLAIN.fullmatch(name) or _WEIGHTED.fullmatch(name))


def is_plain(name: str) -> bool:
    return _PLAIN.fullmatch(name) is not None


def is_atomic(name: str) -> bool:
    return _ATOMIC.fullmatch(name) is not None


def resamples(name: str) -> bool:
    return _RESAMPLING.fullmatch(name) is not None


def terms(name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Terms | None]:
    """One for each result, or None where that is no sum."""
    args = [arg.abs() if isinstance(arg, Tensor) and arg.is_complex() else arg for arg in args]
    kwargs = {k: torch.float64 if v is torch.complex128 else v for k, v in kwargs.items()}
    if is_plain(name):
        squared = {k: v * v if k in ("alpha", "beta") else v for k, v in kwargs.items()}
        unscaled = {k: int(v != 0) if k in ("alpha", "beta") else v for k, v in kwargs.items()}
        squares = _run(func, args, squared, lambda x: _finite(x).square_())
        counts = _run(func, args, unscaled, lambda x: (x != 0).to(x.dtype))
        return [
            None if q is None or n is None else Terms(n, q.abs().sqrt(), (n * q).abs_().sqrt_())
            for q, n in zip(squares, counts)
        ]
    first, *others = args
    squares = _floats(func(_finite(first).square_(), *others, **kwargs))
    weights = _floats(func(torch.ones_like(first), *others, **kwargs))
    if squares[0] is None or weights[0] is None:
        return []
    total = (squares[0] * weights[0]).abs_().sqrt_().nan_to_num_(0, 0)
    if resamples(name) and first.numel():  # Weights may be negative, and coordinates are rounded.
        total = (weights[0].abs() + 1) * _finite(first).abs().max()
    number = torch.tensor(_most_terms(name, func, args, total), dtype=total.dtype)
    return [Terms(number, total / number.sqrt(), total)]


def are_whole(args: Sequence[Any]) -> bool:
    floats = (arg for arg in args if isinstance(arg, Tensor) and is_inexact(arg))
    return all(not x.is_complex() and torch.equal(x, x.round()) for x in floats)


def are_repetitive(name: str, args: Sequence[Any]) -> bool:
    """Equal terms round alike, so their errors add up."""
    if name.startswith("embedding_bag"):  # A bag may hold one row many times.
        return True
    floats = [arg for arg in args if isinstance(arg, Tensor) and arg.is_floating_point()]
    samples = [
        x.flatten()[::step][:_SAMPLE]
        for x in floats
        if x.numel()
        for step in {1, x.shape[-1] if x.dim() else 1}
    ]
    return any(len(sample.unique()) * 4 < len(sample) for sample in samples)


def _most_terms(name: str, func: Any, args: Sequence[Any], result: Tensor) -> float:
    named = dict(zip((parameter.name for parameter in func._schema.arguments), args))
    ratio = args[0].numel() / max(result.numel(), 1)
    if name.startswith("nll_loss"):
        return max(args[1].numel() / max(result.numel(), 1), 1)
    if name.startswith(("embedding_bag", "grid_sampler")):
        return max(ratio, named["indices"].numel() if "indices" in named else 16, 1)
    window = math.prod(named.get("kernel_size", ())) * (16 if resamples(name) else 1)
    sides = zip(args[0].shape[2:], result.shape[2:]) if name != "mean" else ()
    shrinking = math.prod(before / max(after, 1) + 1 for before, after in sides if before > after)
    return max(ratio, shrinking, 1) * window


def _finite(x: Tensor) -> Tensor:
    return x.nan_to_num(0, 0, 0)


def _run(
    func: Any, args: Sequence[Any], kwargs: dict[str, Any], change: Callable[[Tensor], Tensor]
) -> list[Tensor | None]:
    is_float = (isinstance(arg, Tensor) and arg.is_floating_point() for arg in args)
    return _floats(
        func(*(change(arg) if yes else arg for arg, yes in zip(args, is_float)), **kwargs)
    )


def _floats(result: Any) -> list[Tensor | None]:
    results = result if isinstance(result, tuple | list) else [result]
    return [one if isinstance(one, Tensor) and one.is_floating_point() else None for one in results]
