"""Turns a live torch call into data, under the name by which a program would make it."""

import contextlib
import functools
import math
from typing import Any, get_args

import torch
from msgspec.structs import replace
from torch import Tensor

from fuzzer.ops import calls, forms
from fuzzer.ops.table import OPS
from fuzzer.program.recorded import Operand, RecordedCall
from fuzzer.program.steps import (
    DEVICE,
    HOST,
    Constant,
    DType,
    Ref,
    Slice,
    TypeName,
    Values,
    short_name,
)
from fuzzer.runtime.recipes import has_strides, move

_SYNONYMS = {
    "__radd__": "add", "__rmul__": "mul", "__rsub__": "rsub", "__iadd__": "add_", "__imul__": "mul_",
    "__isub__": "sub_", "__itruediv__": "div_", "__pow__": "pow", "__matmul__": "matmul",
    "__eq__": "eq", "__ne__": "ne", "__lt__": "lt", "__le__": "le", "__gt__": "gt", "__ge__": "ge",
    "__and__": "bitwise_and", "__or__": "bitwise_or", "__invert__": "bitwise_not", "__neg__": "neg",
    "__floordiv__": "floor_divide", "__mod__": "remainder", "concat": "cat", "concatenate": "cat",
    "clip": "clamp", "multiply": "mul", "log_sigmoid": "logsigmoid",
    "__truediv__": "div", "__rtruediv__": "__rdiv__", "__iand__": "bitwise_and_", "__ior__": "bitwise_or_",
    "__xor__": "bitwise_xor", "__abs__": "abs", "divide": "div", "subtract": "sub", "absolute": "abs",
}  # fmt: skip
_CASTS = frozenset("to cpu cuda xpu half float bfloat16 double long int bool type_as type".split())
# Arguments that only repeat a default, or that concern Python and not the kernel.
_IDLE = {"_stacklevel": 3, "inplace": False, "dropout_p": 0, "requires_grad": False, "pin_memory": False,
         "layout": torch.strided, "return_indices": False, "enable_gqa": False}  # fmt: skip
_ATTENTION = "attn_mask", "dropout_p", "is_causal"


class _Uncovered(Exception):
    pass


@functools.cache
def _functions() -> dict[Any, str]:
    found = {}
    for op in (op for op in OPS if not op.startswith("Tensor.")):
        with contextlib.suppress(NotImplementedError):
            found[calls.resolve(op)] = op
    return found


@functools.cache
def op_name(function: Any) -> str:
    """One of `OPS` if there is one that takes the same arguments."""
    if function in _functions():
        return _functions()[function]
    name = str(getattr(function, "__name__", function))
    name = _SYNONYMS.get(name, name)
    if name in _CASTS:
        return "Tensor.to"
    is_functional = getattr(torch.nn.functional, name, None) is function
    for namespace in ("F", "torch") if is_functional else ("torch", "Tensor", "F"):
        is_aten_form = (
            namespace == "F"
            and not is_functional
            and name.endswith(("_norm", "embedding", "dropout"))
        )
        if f"{namespace}.{name}" in OPS and not is_aten_form:
            return f"{namespace}.{name}"
    return f"{'F' if is_functional else 'torch' if hasattr(torch, name) else 'Tensor'}.{name}"


def capture(function: Any, args: Any, kwargs: dict[str, Any], mixed_devices: bool) -> RecordedCall:
    """`mixed_devices`: the script uses a GPU, so a tensor on the CPU is there on purpose."""
    op, in_place = op_name(function), bool(kwargs.get("inplace"))
    if op in ("torch.max", "torch.min") and len(args) == 1 and not kwargs:
        op = op.replace("torch", "Tensor")  # The table's name for the form without indices.
    elif op in ("torch.max", "torch.min") and len(args) == 2 and isinstance(args[1], Tensor):
        op += "imum"
    elif op not in OPS and op.endswith("_"):
        plain = (f"{space}.{op.partition('.')[2][:-1]}" for space in ("torch", "Tensor"))
        op = next((name for name in plain if name in OPS and OPS[name].in_place), op)
        in_place = op in OPS
    if op == "Tensor.to":
        device, dtype = cast_target(function, args, kwargs)
        args, kwargs = (
            [args[0], device],
            {"dtype": dtype, "non_blocking": bool(kwargs.get("non_blocking"))},
        )
    if op == "torch.where" and getattr(function, "__qualname__", "").startswith("Tensor"):
        args = [*args[1::-1], *args[2:]]
    call = recorded(op, args, kwargs, mixed_devices)
    return replace(call, in_place=in_place and op in OPS and bool(OPS[op].in_place))


def recorded(
    op: str,
    args: Any,
    kwargs: dict[str, Any],
    mixed_devices: bool = False,
    tensors: list[Tensor] | None = None,
) -> RecordedCall:
    """`tensors` is filled with the operands, in their order."""
    tensors = [] if tensors is None else tensors

    def encode(value: Any, nested: bool = False) -> Any:
        if isinstance(value, Tensor):
            if not any(value is tensor for tensor in tensors):
                tensors.append(value)
            return Ref(f"t{next(n for n, tensor in enumerate(tensors) if tensor is value)}")
        if isinstance(value, list | tuple) and not nested:
            return tuple(encode(item, nested=True) for item in value)
        if isinstance(value, torch.dtype):
            return DType(_type_name(value))
        if isinstance(value, torch.device):
            return HOST if mixed_devices and value.type == "cpu" else DEVICE
        if isinstance(value, slice) and all(
            type(n) in (int, type(None)) for n in (value.start, value.stop, value.step)
        ):
            return Slice(value.start, value.stop, value.step)
        if value is ... or isinstance(value, torch.memory_format):
            return Constant(str(value).removeprefix("torch."))  # type: ignore[arg-type]
        if value is None or type(value) in (bool, int, float, str):
            return value
        raise _Uncovered(f"it takes a {type(value).__name__}")

    try:
        if op not in OPS:  # Its arguments may be data, as those of `torch.tensor` are.
            encode([arg for arg in args if isinstance(arg, Tensor)])
            raise _Uncovered("the op is not one that programs can run")
        args, kwargs = _normalized(op, list(args), dict(kwargs))
        call = RecordedCall(op, tuple(map(encode, args)), {k: encode(v) for k, v in kwargs.items()})
        least = 1 if op.endswith("backward") else 8  # Elsewhere a small number is an axis.
        counts = [n for n in (*call.args, *call.kwargs.values()) if type(n) is int and n >= least]
        operands = [_operand(tensor, tensors, counts, mixed_devices) for tensor in tensors]
        for place, values in OPS[op].domains.items():
            for ref in forms.refs_in(call.args[place : place + 1]):
                operands[int(ref.name[1:])] = replace(operands[int(ref.name[1:])], values=values)
        return replace(call, operands=tuple(operands), autocast=_autocast(tensors))
    except _Uncovered as reason:
        known = (t for t in tensors if str(t.dtype).removeprefix("torch.") in get_args(TypeName))
        shapes = tuple(Operand(tuple(t.shape), (), _type_name(t.dtype), Values()) for t in known)
        return RecordedCall(op, operands=shapes, uncovered=str(reason))


def cast_target(
    function: Any, args: Any, kwargs: dict[str, Any]
) -> tuple[torch.device, torch.dtype]:
    """Where `.to()` or one of its relatives would put the tensor, and as what."""
    name, device, dtype = function.__name__, args[0].device, args[0].dtype
    if name in ("cpu", "cuda", "xpu"):
        return torch.device(name), dtype
    for value in (*args[1:], *kwargs.values(), getattr(torch, name, None)):
        if isinstance(value, Tensor):
            device, dtype = value.device, value.dtype
        elif isinstance(value, torch.dtype):
            dtype = value
        elif isinstance(value, torch.device) or (name == "to" and isinstance(value, str)):
            device = torch.device(value)
        elif name == "to" and type(value) is int:
            device = torch.device("cuda")
    return device, dtype


def _normalized(op: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if op == "Tensor.to" or op.startswith("aten."):
        return args, kwargs
    if op == "F.scaled_dot_product_attention":
        args, kwargs = args[:3], dict(zip(_ATTENTION, args[3:])) | kwargs
    if OPS[op].picks and "dim" not in kwargs:
        place = 2 if op in ("torch.topk", "torch.kthvalue") else 1
        if len(args) == place + 1 and type(args[-1]) is int:
            kwargs["dim"] = args.pop()
        elif len(args) == place + 2 and type(args[-2]) is int and place == 1 and "sort" not in op:
            kwargs["keepdim"], kwargs["dim"] = args.pop(), args.pop()
        elif len(args) == place and short_name(op) in (
            "topk",
            "sort",
            "argsort",
            "kthvalue",
            "mode",
        ):
            kwargs["dim"] = -1
        elif len(args) > 1 or short_name(op) not in ("argmax", "argmin"):
            raise _Uncovered("its dim is not given plainly")
    kwargs = {
        name: torch.device(value) if name == "device" and isinstance(value, str) else value
        for name, value in kwargs.items()
        if value is not None
        and not (name in _IDLE and (name in ("_stacklevel", "inplace") or value == _IDLE[name]))
    }
    if "dropout_p" in kwargs or kwargs.get("max_norm") or kwargs.get("return_indices"):
        raise _Uncovered("it is random, or writes to an argument")
    if op == "F.rms_norm" and "eps" not in kwargs and len(args) < 4:
        kwargs["eps"] = torch.finfo(torch.float32).eps
    if op == "torch.randint" or (op == "F.instance_norm" and "running_mean" in kwargs):
        raise _Uncovered("the oracle can't judge it with these arguments")
    if not any(
        isinstance(arg, Tensor | list | tuple) and _holds_tensor(arg)
        for arg in (*args, *kwargs.values())
    ):
        usual = torch.get_default_dtype()
        if "dtype" not in kwargs:
            usual = calls.resolve(op)(*args, **kwargs | {"device": "meta"}).dtype
        kwargs = {"device": torch.device("cpu"), "dtype": usual} | kwargs  # A factory.
    return args, kwargs


def _holds_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) or any(isinstance(item, Tensor) for item in value)


def _type_name(dtype: torch.dtype) -> TypeName:
    name = str(dtype).removeprefix("torch.")
    if name not in get_args(TypeName):
        raise _Uncovered(f"it uses {name}")
    return name  # type: ignore[return-value]


def _autocast(tensors: list[Tensor]) -> str | None:
    if (
        not tensors
        or not torch._C._is_any_autocast_enabled()
        or not hasattr(torch, "get_autocast_dtype")
    ):
        return None
    device = tensors[0].device.type
    return (
        _type_name(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else None
    )


def _operand(
    tensor: Tensor, tensors: list[Tensor], counts: list[int], mixed_devices: bool
) -> Operand:
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested:
        raise _Uncovered("it takes a tensor that is not dense")
    dtype = _type_name(tensor.dtype)
    return Operand(
        tuple(tensor.shape),
        tensor.stride(),
        dtype,
        _values(
            tensor, [n for other in tensors if other is not tensor for n in other.shape] + counts
        ),
        int(tensor.storage_offset()),
        mixed_devices and tensor.device.type == "cpu",
        tensor.requires_grad and torch.is_grad_enabled(),
    )


def _values(tensor: Tensor, other_sizes: list[int]) -> Values:
    """Ends are rounded to powers of two, so that even a single value stays private."""
    if tensor.dtype == torch.bool:
        return Values("keep_mask", -1.0, 3.0) if tensor.dim() else Values("integers", 0, 2)
    if not tensor.numel():
        return Values() if calls.is_inexact(tensor) else Values("integers", 0, 1)
    # On the host, because the device's own reductions are under suspicion.
    host = _on_host(tensor).real
    host = host.float() if host.element_size() == 1 and host.is_floating_point() else host
    low, high = (end.item() for end in torch.aminmax(host))
    if not host.is_floating_point():
        # An index stays below the size of whatever it indexes.
        bound = min(
            (n for n in other_sizes if n > high), default=int(_outwards(max(high, 1) + 1, True))
        )
        return Values(
            "integers", int(_outwards(low, False)), min(bound, torch.iinfo(tensor.dtype).max)
        )
    if low <= -min(torch.finfo(tensor.dtype).max / 2, 1e8) and tensor.dim():
        return Values(
            "keep_mask" if math.isinf(low) else "lowest_mask" if high == 0 else "masked", -1.0, 3.0
        )
    if low == high and low % 1 == 0 and not tensor.dim() and low >= 1:  # A count of steps.
        return Values("integers", 1, int(_outwards(high, True)) + 1)
    if not math.isfinite(low + high):
        return Values()
    most = torch.finfo(tensor.dtype).max
    return Values(low=max(_outwards(low, False), -most), high=min(_outwards(high, True), most))


_has_strides = functools.cache(has_strides)


def _on_host(tensor: Tensor) -> Tensor:
    is_flat = tensor.device.type != "cpu" and _has_strides(tensor.device)
    return move(tensor, "cpu") if is_flat else tensor.detach().cpu()


def _outwards(value: float, upwards: bool) -> float:
    if value == 0:
        return 0.0
    rounded = math.ceil if (value > 0) == upwards else math.floor
    return math.copysign(2.0 ** min(rounded(math.log2(abs(value))), 1000), value)
