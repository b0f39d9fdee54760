"""Turns steps into tensors and torch calls, for the device and for the reference alike."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fuzzer.ops.custom import KERNELS
from fuzzer.ops.table import OPS, is_custom
from fuzzer.program.layouts import PLAIN, Layout
from fuzzer.program.sizes import Size, Sizes, value_of
from fuzzer.program.steps import Arg, Call, DType, Place, Program, Ref, Values
from fuzzer.runtime import recipes

Operands = Mapping[Ref, Tensor]
_NAMESPACES = {"torch": torch, "F": torch.nn.functional, "Tensor": Tensor}
HOST = torch.device("cpu")


@functools.cache
def resolve(op: str) -> Callable[..., Any]:
    if is_custom(op):
        if op not in KERNELS:
            raise NotImplementedError(f"{op} comes from a strategy file; pass it with --strategies")
        return KERNELS[op].function
    if op not in OPS:
        raise ValueError(f"{op} is not an op that a program may run")
    namespace, *path = op.split(".")
    try:
        return functools.reduce(getattr, path, _NAMESPACES[namespace])  # type: ignore[return-value]
    except AttributeError:
        raise NotImplementedError(f"this version of torch has no {op}") from None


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
        dtype = getattr(torch, arg.name or program.dtype)
        return torch.float64 if widen and dtype.is_floating_point else dtype
    if isinstance(arg, Place):
        return HOST if arg.host else device
    return arg


@dataclass(frozen=True)
class Binding:
    """A call's arguments as torch takes them."""

    args: list[Any]
    kwargs: dict[str, Any]

    @classmethod
    def of(
        cls, call: Call, program: Program, operands: Operands, device: torch.device, widen: bool
    ) -> "Binding":
        bind = functools.partial(_bound, program, operands, device, widen)
        return cls(list(map(bind, call.args)), {k: bind(v) for k, v in call.kwargs.items()})

    def named(self) -> dict[str, Any]:
        return {f"arg{place}": arg for place, arg in enumerate(self.args)} | self.kwargs

    def written(self, call: Call) -> list[Tensor]:
        return [
            self.args[place] for place in OPS[call.op].writes if torch.is_tensor(self.args[place])
        ]

    def run(self, call: Call, function: Callable[..., Any]) -> list[Tensor]:
        """The results, followed by any other operands that the op writes."""
        result = function(*self.args, **self.kwargs)
        results = (
            list(result) if isinstance(result, tuple | list) else [result] * (result is not None)
        )
        return results + [t for t in self.written(call) if t is not result]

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
    return torch.autograd.grad(result, leaves, gradient, allow_unused=True)


def or_zeros(call: Call, operands: Operands, found: Sequence[Tensor | None]) -> list[Tensor]:
    assert call.backward
    leaves = (operands[ref] for ref in call.backward.operands)
    return [torch.zeros(x.shape, dtype=x.dtype) if g is None else g for x, g in zip(leaves, found)]


@contextlib.contextmanager
def modes(call: Call, device_type: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        try:
            if call.autocast:
                stack.enter_context(torch.autocast(device_type, getattr(torch, call.autocast)))
            if call.attention:
                attention = importlib.import_module("torch.nn.attention")
                backend = getattr(attention.SDPBackend, call.attention)
                stack.enter_context(attention.sdpa_kernel(backend))
        except (ImportError, RuntimeError, AssertionError) as error:
            raise NotImplementedError(str(error)) from None
        yield
