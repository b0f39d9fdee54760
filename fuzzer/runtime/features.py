"""The facts about a kernel's arguments that a rule may mention."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map

from fuzzer.program.rules import Features, finite
from fuzzer.runtime.recipes import move

Fetch = Callable[[Tensor], Tensor]
_MOST_VALUES = 2**24
_UNWRITTEN = ("target", "out")


def downloaded(tensor: Tensor) -> Tensor:
    return move(tensor, "cpu")


def features_of(named: dict[str, Any], fetch: Fetch | None = None) -> Features:
    """With `fetch`, which brings a tensor to the host, there are facts about values too."""
    features: Features = {}
    dims = _dims(named)
    for name, arg in named.items():
        if isinstance(arg, list | tuple) and any(isinstance(item, Tensor) for item in arg):
            tensors = [item for item in arg if isinstance(item, Tensor)]
            features[f"{name}.count"] = len(tensors)
            features[f"{name}.total"] = sum(tensor.numel() for tensor in tensors)
            features[f"{name}.largest"] = max(tensor.numel() for tensor in tensors)
            found = _tensor_features(tensors[0], dims, fetch)
            for layout in map(_layout, tensors[1:]):  # One odd tensor makes the list odd.
                found |= {key: True for key, present in layout.items() if present}
            features |= {f"{name}.{key}": value for key, value in found.items()}
        elif isinstance(arg, Tensor):
            found = _tensor_features(arg, dims, None if name in _UNWRITTEN else fetch)
            features |= {f"{name}.{key}": value for key, value in found.items()}
            features[name] = "given"
        elif isinstance(arg, list | tuple) and all(isinstance(item, int | float) for item in arg):
            features |= {f"{name}[{place - len(arg)}]": item for place, item in enumerate(arg)}
            features[f"{name}.count"] = len(arg)
            if arg and name != "dim" and not isinstance(arg[0], bool):
                features |= {f"prod({name})": math.prod(arg), f"largest({name})": max(arg)}
        elif isinstance(arg, torch.dtype):
            features[name] = str(arg).removeprefix("torch.")
        elif isinstance(arg, bool | int | float | str) and name != "dim":
            features[name] = arg
    first = next((arg for arg in named.values() if isinstance(arg, Tensor)), None)
    if dims and first is not None and first.dim():
        features["dim is last"] = {dim % first.dim() for dim in dims} == {first.dim() - 1}
        features["dim is first"] = {dim % first.dim() for dim in dims} == {0}
    return {key: finite(value) for key, value in features.items() if not key.startswith("dim[")}


def result_size(op: Any, args: Any, kwargs: dict[str, Any]) -> int | None:
    def meta(arg: Any) -> Any:
        if isinstance(arg, Tensor):
            return torch.empty_strided(arg.shape, arg.stride(), dtype=arg.dtype, device="meta")
        return torch.device("meta") if isinstance(arg, torch.device) else arg

    is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(
        op.name(), "CompositeImplicitAutograd"
    )
    if is_composite or op in torch._decomp.decomposition_table:
        return None  # Its meta kernel would import the compiler, in each new worker.
    try:
        return int(tree_flatten(op(*tree_map(meta, args), **tree_map(meta, kwargs)))[0][0].numel())
    except Exception:  # There is no meta kernel, or the result depends on values.
        return None


def _dims(named: dict[str, Any]) -> list[int]:
    """The axes that the kernel works along."""
    if "normalized_shape" in named:
        return list(range(-len(named["normalized_shape"]), 0))
    dim = named.get("dim")
    return [dim] if isinstance(dim, int) else list(dim or ())


def _tensor_features(tensor: Tensor, dims: list[int], fetch: Fetch | None) -> Features:
    shape, rank = tuple(tensor.shape), tensor.dim()
    found: Features = {
        "dtype": str(tensor.dtype).removeprefix("torch."),
        "rank": rank,
        "numel": tensor.numel(),
        "bytes": tensor.numel() * tensor.element_size(),
        **{f"shape[{axis}]": shape[axis] for axis in range(-rank, min(rank, 2))},
        **_layout(tensor),
    }
    along = {dim % rank for dim in dims if -rank <= dim < rank}
    if along:
        found["shape[dim]"] = math.prod(shape[axis] for axis in along)
        found["slices"] = math.prod(n for axis, n in enumerate(shape) if axis not in along)
    if rank >= 2:
        found |= {"rows": math.prod(shape[:-1]), "batches": math.prod(shape[:-2])}
        found["plane"] = shape[-2] * shape[-1]
        found |= {"area": math.prod(shape[2:]), "sample": math.prod(shape[1:])}
        found["per_channel"] = shape[0] * math.prod(shape[2:])
    if fetch and 0 < tensor.numel() <= _MOST_VALUES and tensor.dtype != torch.bool:
        found |= _values(fetch(tensor), sorted(along) or [-1])
    return found


def _layout(tensor: Tensor) -> Features:
    axes = [(n, step) for n, step in zip(tensor.shape, tensor.stride()) if n > 1]
    span = 1 + sum((n - 1) * step for n, step in axes)
    steps = [step for _, step in axes if step]
    strided = not tensor.is_contiguous()
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    channels_last = formats.get(tensor.dim())
    return {
        "strided": strided,
        "gapped": 0 < tensor.numel() < span,
        "offset": tensor.storage_offset() > 0,
        "unaligned": tensor.storage_offset() * tensor.element_size() % 16 != 0,
        "expanded": len(steps) < len(axes),
        "permuted": steps != sorted(steps, reverse=True),
        "inner_stride": tensor.dim() > 0 and tensor.shape[-1] > 1 and tensor.stride(-1) != 1,
        "channels_last": bool(
            strided and channels_last and tensor.is_contiguous(memory_format=channels_last)
        ),
    }


def _values(host: Tensor, dims: list[int]) -> Features:
    if not (host.is_floating_point() or host.is_complex()):
        distinct = host.long().unique()
        repeats = len(distinct) < host.numel()
        return {"max": int(distinct[-1]), "min": int(distinct[0]), "repeats": repeats}
    host = host.real
    if host.dtype == torch.float64:  # Its largest numbers must not pass for infinities.
        host = host.where(host.isinf(), host.clamp(-3.4e38, 3.4e38))
    host = host.float()
    finite = host.nan_to_num(0, 0, 0)
    low, high = finite.min().item(), finite.max().item()
    return {
        "max": high,
        "min": low,
        "magnitude": max(high, -low),
        "spread": (finite.amax(dims) - finite.amin(dims)).max().item(),
        "nonfinite": not host.isfinite().all().item(),
    }
