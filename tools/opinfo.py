"""Torch's OpInfo database, under the names that programs use."""

import functools
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db

from fuzzer.ops.table import OPS

# These compute nothing on dense tensors.
OUTSIDE = {
    "takes or makes sparse tensors": "sparse.sampled_addmm sparse.mm to_sparse",
    "returns uninitialised memory": """empty empty_like empty_strided empty_permuted new_empty
        new_empty_strided resize_ resize_as_""",
    "takes no tensor": "broadcast_shapes",
    "compiles a string of CUDA code": """jiterator_unary jiterator_binary jiterator_4inputs_with_extra_args
        jiterator_binary_return_by_ref jiterator_2inputs_2outputs""",
}
LEFT_OUT = {
    "does not check its arguments, so a stranger's case could write anywhere": """_unsafe_masked_index
        native_batch_norm _native_batch_norm_legit native_group_norm
        _unsafe_masked_index_put_accumulate max_pool2d_with_indices_backward""",
    "is a random approximation, with no one right answer": "svd_lowrank pca_lowrank",
    "exists only on CUDA, where scaled_dot_product_attention reaches it": """torch.ops.aten._flash_attention_forward
        torch.ops.aten._efficient_attention_forward""",
    "makes complex32, which programs lack": "chalf",
    "takes arguments or gives results that programs can't state": "histogramdd torch._scaled_mm_v2 _batch_norm_with_update",
}
_OTHER_NAMES = {
    **{
        name: f"Tensor.{name}_"
        for name in "cauchy exponential geometric log_normal uniform".split()
    },
    "torch._scaled_mm": "torch._scaled_mm",
    "torch.ops.aten._safe_softmax.default": "aten._safe_softmax",
    "slice": "aten.slice",
}


def reason_for(name: str, reasons: dict[str, str]) -> str | None:
    return next((why for why, names in reasons.items() if name in names.split()), None)


def op_for(name: str) -> str:
    if name in _OTHER_NAMES:
        return _OTHER_NAMES[name]
    if name.startswith("nn.functional."):
        return name.replace("nn.functional", "F")
    if f"torch.{name}" not in OPS and f"Tensor.{name}" in OPS:
        return f"Tensor.{name}"
    found = functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), torch)  # type: ignore[arg-type,return-value]
    if callable(found):
        return f"torch.{name}"
    return f"Tensor.{name}" if hasattr(torch.Tensor, name) else f"aten.{name}"


def names() -> list[str]:
    return list(dict.fromkeys(info.name for info in op_db))


def by_op() -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for info in op_db:
        if not reason_for(info.name, OUTSIDE | LEFT_OUT):
            found.setdefault(op_for(info.name), []).append(info)
    return found
