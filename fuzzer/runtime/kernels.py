"""Names ATen calls so that one kernel has one name, whichever spelling reached it."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_NO_KERNEL = frozenset(
    """empty empty_like empty_strided new_empty new_empty_strided detach alias unsafe_view resize
    set lift_fresh reshape_alias local_scalar_dense is_pinned pin_memory is_same_size sym_size
    fused_sdp_choice unsafe_split""".split()
)
# What lies inside these differs from stack to stack, and has no counterpart on the CPU.
_OPAQUE = ("convolution", "attention", "_norm")
_GEMMS = {"addmm": "mm", "baddbmm": "bmm"}
_GEMM_OPERANDS = {"self": "bias", "batch1": "mat1", "batch2": "mat2"}
_DISPATCH_KEYS = {"cpu": "CPU", "cuda": "CUDA", "xpu": "XPU", "mps": "MPS"}


class Interceptor(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or torch imports its compiler, which takes each worker seconds.


@functools.cache
def plain_name(func: Any) -> str:
    return str(func.overloadpacket.__name__).strip("_").removeprefix("native_")


@functools.cache
def launches_kernel(func: Any) -> bool:
    return not func.is_view and plain_name(func) not in _NO_KERNEL


@functools.cache
def wrapper_key(func: Any, device_type: str) -> Any:
    """If the op only calls others on this device, as `embedding` calls `index_select`: where that code is."""
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    if has_kernel(_DISPATCH_KEYS.get(device_type, "PrivateUse1")):
        return None
    if has_kernel("CompositeImplicitAutograd"):  # Seen only where autograd is skipped.
        return torch._C.DispatchKey.CompositeImplicitAutograd
    key = "CompositeExplicitAutograd"
    if not has_kernel(key) and not has_kernel("CPU"):
        key += "NonFunctional"
    is_wrapper = (
        has_kernel(key)
        and not func._schema.is_mutable
        and not any(word in func.name() for word in _OPAQUE)
    )
    return getattr(torch._C.DispatchKey, key) if is_wrapper else None


def identify(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The kernel's name, and its arguments by name."""
    name, parameters = plain_name(func), func._schema.arguments
    given = dict(zip((p.name for p in parameters), args)) | kwargs
    named = {p.name: given.get(p.name, p.default_value) for p in parameters}
    if name == "copy":
        target = named["self"]
        return transfer(named["src"], target.device, target.dtype, named["non_blocking"], target)
    if name == "to_copy":
        source = torch.as_tensor(named["self"])  # Python gets a wrapped scalar as a number.
        device, dtype = named["device"] or source.device, named["dtype"] or source.dtype
        return transfer(source, device, dtype, named["non_blocking"])
    if name in _GEMMS:
        name, named = (
            _GEMMS[name],
            {_GEMM_OPERANDS.get(key, key): arg for key, arg in named.items()},
        )
    first = "mat1" if name in _GEMMS.values() else "input"
    named = {first if key == "self" else key: arg for key, arg in named.items()}
    return name, named | {"in_place": func._schema.is_mutable}


def transfer(
    source: Any,
    device: torch.device,
    dtype: torch.dtype,
    non_blocking: bool,
    target: Tensor | None = None,
) -> tuple[str, dict[str, Any]]:
    source = torch.as_tensor(source)
    from_host, to_host = source.device.type == "cpu", device.type == "cpu"
    name = "copy" if from_host == to_host else "upload" if from_host else "download"
    named = {"source": source, "to": dtype, "casts": dtype != source.dtype}
    return name, named | {"non_blocking": non_blocking, "target": target}
