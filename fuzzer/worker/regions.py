"""Runs several calls again as one function: on a side stream, compiled, or as a replayed graph."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuzzer.ops import calls, forms
from fuzzer.program.outcomes import REGIONS
from fuzzer.program.steps import Call, Program, Ref, Region
from fuzzer.runtime import regions


class _Slot(NamedTuple):
    place: int


def check_support(region: Region, device: torch.device) -> None:
    if not _works(region, device):
        raise NotImplementedError(f"this stack runs nothing {REGIONS[region]}")


@functools.cache
def _works(region: Region, device: torch.device) -> bool:
    """A stack that lacks the feature, or its compiler, refuses in words of its own."""
    try:
        run(region, lambda x: [x + 1], [torch.ones(2).to(device)], device)
    except Exception:
        return False
    return True


def run(
    region: Region, function: regions.Function, inputs: Sequence[Tensor], device: torch.device
) -> list[Tensor]:
    return getattr(regions, forms.REGION_FUNCTIONS[region])(function, inputs, device)  # type: ignore[no-any-return]


def function_of(group: Sequence[Call], program: Program, device: torch.device) -> regions.Function:
    """From the inputs to each call's result. It is plain enough for the compiler to see through."""
    refs = [*forms.inputs_of(group), *(Ref(call.name) for call in group)]
    slots: Any = {ref: _Slot(place) for place, ref in enumerate(refs)}
    bindings = (calls.Binding.of(call, program, slots, device, widen=False) for call in group)
    plan: list[tuple[Callable[..., Tensor], list[Any], dict[str, Any]]] = [
        (calls.function_of(call), bound.args, bound.kwargs) for call, bound in zip(group, bindings)
    ]

    def function(*inputs: Tensor) -> list[Tensor]:
        values = list(inputs)
        for op, args, kwargs in plan:
            named = {name: _filled(arg, values) for name, arg in kwargs.items()}
            values.append(op(*[_filled(arg, values) for arg in args], **named))
        return values[len(inputs) :]

    return function


def _filled(arg: Any, values: list[Tensor]) -> Any:
    if isinstance(arg, _Slot):
        return values[arg.place]
    return tuple(_filled(item, values) for item in arg) if isinstance(arg, tuple) else arg
