"""From the kernel that a script launches to the call by which a program would launch it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fuzzer.ops.table import OPS
from fuzzer.runtime.kernels import identify, plain_name

# Their arguments are those of the function.
_FUNCTIONAL = """gelu silu mish relu hardswish hardsigmoid leaky_relu hardtanh softplus pixel_shuffle
    pixel_unshuffle glu""".split()
_Named = dict[str, Any]


class Public(NamedTuple):
    op: str
    args: list[Any]
    kwargs: _Named
    in_place: bool = False
    first_only: bool = False  # The kernel's other results are for its backward pass.


def _attention(a: _Named) -> Public:
    mask = a.get("attn_mask", a.get("attn_bias"))
    options = {key: a.get(key) for key in ("dropout_p", "is_causal", "scale")} | {"attn_mask": mask}
    options["enable_gqa"] = a["query"].shape[:-2] != a["key"].shape[:-2] and a["query"].dim() == 4
    return Public(
        "F.scaled_dot_product_attention",
        [a["query"], a["key"], a["value"]],
        options,
        first_only=True,
    )


def _norm(op: str, *keys: str) -> Callable[[_Named], Public]:
    return lambda a: Public(
        op, [a["input"], a["normalized_shape"]], {key: a[key] for key in keys}, first_only=True
    )


def _softmax(op: str) -> Callable[[_Named], Public]:
    return lambda a: Public(
        op, [a["input"]], {"dim": a["dim"], "dtype": torch.float32 if a["half_to_float"] else None}
    )


def _batch_norm(a: _Named) -> Public:
    options = {key: a[key] for key in ("weight", "bias", "training")}
    options["momentum"] = a.get("momentum", a.get("exponential_average_factor"))
    options["eps"] = a.get("eps", a.get("epsilon"))
    return Public(
        "F.batch_norm", [a["input"], a["running_mean"], a["running_var"]], options, first_only=True
    )


def _max_pool(a: _Named) -> Public:
    options = {key: a[key] or None for key in ("stride", "padding", "dilation", "ceil_mode")}
    return Public("F.max_pool2d", [a["input"], a["kernel_size"]], options, first_only=True)


_FUSED: dict[str, Callable[[_Named], Public]] = {
    "softmax": _softmax("torch.softmax"),
    "log_softmax": _softmax("torch.log_softmax"),
    "layer_norm": _norm("F.layer_norm", "weight", "bias", "eps"),
    **dict.fromkeys(("rms_norm", "fused_rms_norm"), _norm("F.rms_norm", "weight", "eps")),
    **dict.fromkeys(("batch_norm", "cudnn_batch_norm", "miopen_batch_norm"), _batch_norm),
    "group_norm": lambda a: Public(
        "F.group_norm",
        [a["input"], a["group"]],
        {key: a[key] for key in ("weight", "bias", "eps")},
        first_only=True,
    ),
    "max_pool2d_with_indices": _max_pool,
    "upsample_nearest2d": lambda a: Public(
        "F.interpolate", [a["input"]], {"size": a["output_size"]}
    ),
}


def public_call(func: Any, args: Any, kwargs: _Named) -> Public:
    name = plain_name(func)
    if name == "to_copy":
        device, dtype = kwargs.get("device") or args[0].device, kwargs.get("dtype") or args[0].dtype
        return Public("Tensor.to", [args[0], device], {"dtype": dtype})
    if name.startswith("scaled_dot_product") and "backward" not in name:
        return _attention(identify(func, args, kwargs)[1])
    if name in _FUSED and not func._schema.is_mutable:
        return _FUSED[name](identify(func, args, kwargs)[1])
    kwargs = {key: arg for key, arg in kwargs.items() if key not in ("layout", "pin_memory")}
    op, in_place = _op_for(func)
    if op in ("torch.max", "torch.min") and len(args) == 1:
        op = op.replace("torch", "Tensor")
    return Public(op, list(args), kwargs, in_place)


@functools.cache
def _op_for(func: Any) -> tuple[str, bool]:
    name = str(func.overloadpacket.__name__)
    plain = name.removesuffix("_")
    spaces = ["aten", "torch", "Tensor", *["F"] * (plain in _FUNCTIONAL)]
    exact = (f"{space}.{name}" for space in spaces)
    written = (f"{space}.{plain}" for space in spaces if plain != name)
    if op := next((one for one in exact if one in OPS), None):
        return op, False
    op = next((one for one in written if one in OPS and OPS[one].in_place), None)
    return op or f"aten.{name}", op is not None
