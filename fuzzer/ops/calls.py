"""Turns steps into tensors and torch calls, for the device and for the reference alike."""

import contextlib
import functools
import importlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fuzzer.ops import forms
from fuzzer.ops.custom import KERNELS
from fuzzer.ops.table import OPS, is_custom
from fuzzer.program.layouts import PLAIN, Layout
from fuzzer.program.sizes import Size, Sizes, value_of
from fuzzer.program.steps import Arg, Call, Constant, DType, Place, Program, Ref, Slice, Values
from fuzzer.runtime import composites, recipes

Operands = Mapping[Ref, Tensor]
_NAMESPACES = {
    "torch": torch,
    "F": torch.nn.functional,
    "Tensor": Tensor,
    "aten": torch.ops.aten,
    "composite": composites,
}
HOST = torch.device("cpu")


@functools.cache
def resolve(op: str) -> Callable[..., Any]:
    if is_custom(op):
        if op not in KERNELS:
            raise NotImplementedError(f"{op} comes from a strategy file; pass it with --strategies")
        return KERNELS[op].function
    if op not in OPS:
        raise ValueError(f"{op} is not an op that a program may run")
    return _look_up(op)


@functools.cache
def _look_up(op: str) -> Callable[..., Any]:
    namespace, *path = op.split(".")
    try:
        found = functools.reduce(getattr, path, _NAMESPACES[namespace])
    except AttributeError:
        raise NotImplementedError(f"this version of torch has no {op}") from None
    return found if callable(found) else operator.attrgetter(path[-1])  # As `Tensor.mT` is.


def function_of(call: Call) -> Callable[..., Any]:
    plain = resolve(call.op)
    return _look_up(forms.spelling(call)[0]) if call.in_place else plain


def dtype_of(name: str) -> torch.dtype:
    if not hasattr(torch, name):
        raise NotImplementedError(f"this version of torch has no {name}")
    return getattr(torch, name)  # type: ignore[no-any-return]


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def resolve_for_host(op: str) -> Callable[..., Any]:
    return KERNELS[op].reference if op in KERNELS else resolve(op)


def make(
    values: Values, layout: Layout, shape: tuple[int, ...], dtype: torch.dtype, sizes: Sizes
) -> Tensor:
    """A host tensor from its recipe."""
    low = values.axis if values.kind == "distinct" else values.low
    high = value_of(values.high, sizes) if isinstance(values.high, Size) else values.high
    plain: Tensor = getattr(recipes, values.kind)(values.seed, shape, low, high, dtype)
    return (
        plain if layout == PLAIN else recipes.strided(plain, layout.strides(shape), layout.offset)
    )


def _bound(
    program: Program, operands: Operands, device: torch.device, widen: bool, arg: Arg
) -> Any:
    """Not a closure: a recursive one is a reference cycle, which would keep freed tensors alive."""
    if isinstance(arg, Ref):
        return operands[arg]
    if isinstance(arg, tuple):
        return tuple(_bound(program, operands, device, widen, item) for item in arg)
    if isinstance(arg, Size):
        return value_of(arg, program.sizes)
    if isinstance(arg, DType):
        dtype = dtype_of(arg.name or program.dtype)
        if widen and dtype.is_complex:
            return torch.complex128
        return torch.float64 if widen and dtype.is_floating_point else dtype
    if isinstance(arg, Slice):
        return slice(*_bound(program, operands, device, widen, (arg.start, arg.stop, arg.step)))
    if isinstance(arg, Constant):
        return ... if arg.name == "Ellipsis" else getattr(torch, arg.name)
    if isinstance(arg, Place):
        return HOST if arg.host else device
    return arg


@dataclass(frozen=True)
class Binding:
    """A call's arguments as torch takes them."""

    args: list[Any]
    kwargs: dict[str, Any]
    written: list[Tensor]

    @classmethod
    def of(
        cls, call: Call, program: Program, operands: Operands, device: torch.device, widen: bool
    ) -> "Binding":
        bind = functools.partial(_bound, program, operands, device, widen)
        kwargs = {name: bind(arg) for name, arg in forms.spelling(call)[1].items()}
        written = [operands[ref] for ref in forms.written(call)]
        return cls(list(map(bind, call.args)), kwargs, written)

    def named(self) -> dict[str, Any]:
        return {f"arg{place}": arg for place, arg in enumerate(self.args)} | self.kwargs

    def run(self, function: Callable[..., Any]) -> list[Tensor]:
        """The results, followed by any other operands that the op writes."""
        result = function(*self.args, **self.kwargs)
        if isinstance(result, bool | int | float | complex):
            result = torch.tensor(result)
        parts = result if isinstance(result, tuple | list) else [result]
        results = [part for part in parts if part is not None]
        returned = set(map(id, results))
        return results + [tensor for tensor in self.written if id(tensor) not in returned]

    def run_tiled(self, function: Callable[..., Any], tiles: int) -> list[Tensor]:
        """Run on many copies of the first operand's rows. Keep the first, middle and last copy."""
        first, *others = self.args
        result = function(first.repeat(tiles, 1), *others, **self.kwargs)
        rows = len(first)
        return [result[n * rows : (n + 1) * rows].clone() for n in (0, tiles // 2, tiles - 1)]


def with_leaves(call: Call, operands: Operands) -> Operands:
    if call.backward is None:
        return operands
    leaves = {ref: operands[ref].detach().requires_grad_() for ref in call.backward.operands}
    return {**operands, **leaves}


def gradients(call: Call, operands: Operands, result: Tensor, gradient: Tensor) -> list[Tensor]:
    return or_zeros(call, operands, given_gradients(call, operands, result, gradient))


def given_gradients(
    call: Call, operands: Operands, result: Tensor, gradient: Tensor
) -> Sequence[Tensor | None]:
    assert call.backward
    leaves = [operands[ref] for ref in call.backward.operands]
    found = torch.autograd.grad(result, leaves, gradient, allow_unused=True)
    # Torch has a kind of zero tensor that has no memory to read.
    return [g.clone() if g is not None and g._is_zerotensor() else g for g in found]


def or_zeros(call: Call, operands: Operands, found: Sequence[Tensor | None]) -> list[Tensor]:
    assert call.backward
    leaves = (operands[ref] for ref in call.backward.operands)
    return [torch.zeros(x.shape, dtype=x.dtype) if g is None else g for x, g in zip(leaves, found)]


def modes(call: Call, device_type: str) -> contextlib.AbstractContextManager[None]:
    is_plain = not (call.autocast or call.attention)
    return contextlib.nullcontext() if is_plain else _modes(call, device_type)


@contextlib.contextmanager
def _modes(call: Call, device_type: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        try:
            if call.autocast:
                stack.enter_context(torch.autocast(device_type, getattr(torch, call.autocast)))
            if call.attention:
                attention = importlib.import_module("torch.nn.attention")
                backend = getattr(attention.SDPBackend, call.attention)
                stack.enter_context(attention.sdpa_kernel(backend))
        except (ImportError, RuntimeError, AssertionError, AttributeError) as error:
            raise NotImplementedError(str(error)) from None
        yield
