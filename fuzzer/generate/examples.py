"""Example calls to learn from: typed by the user, or taken from a finding."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fuzzer.errors import UsageError
from fuzzer.generate import capture
from fuzzer.ops import calls, forms
from fuzzer.program.layouts import PLAIN
from fuzzer.program.recorded import RecordedCall
from fuzzer.program.sizes import shape_of
from fuzzer.program.steps import Call, Input, Program


def from_expression(text: str) -> RecordedCall:
    seen: list[tuple[Any, Any, dict[str, Any]]] = []

    class Last(TorchFunctionMode):
        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            seen.append((func, args, kwargs or {}))
            return func(*args, **(kwargs or {}))

    try:
        with Last():  # The user's own words, typed on their own command line.
            eval(text.strip(), {"torch": torch, "F": torch.nn.functional, "nn": torch.nn})
    except Exception as error:
        raise UsageError(f"the example does not run: {type(error).__name__}: {error}") from None
    if not seen:
        raise UsageError("the example calls no torch op")
    call = capture.capture(*seen[-1], mixed_devices=False)
    if reason := call.uncovered:
        raise UsageError(
            f"cannot learn {call.op}: {reason}. docs/aiming.md shows how to wrap it with `kernel`"
        )
    return call


def from_program(program: Program, step: str) -> RecordedCall:
    call = next((call for call in program.calls() if call.name == step), None)
    if call is None:
        raise UsageError("that finding is not in a call of an op")
    call, operands = forms.functional(call), {}
    for ref in call.operands():
        source = program.step(ref.name)
        assert isinstance(source, Input | Call)
        recipe = source if isinstance(source, Input) else Input(ref.name, source.shape or ())
        shape, dtype = (
            shape_of(recipe.shape, program.sizes),
            getattr(torch, recipe.dtype or program.dtype),
        )
        operands[ref] = calls.make(recipe.values, PLAIN, shape, dtype, program.sizes)
    binding = calls.Binding.of(call, program, operands, calls.HOST, widen=False)
    recorded = capture.recorded(call.op, binding.args, binding.kwargs)
    if recorded.uncovered:
        raise UsageError(f"cannot learn {call.op}: {recorded.uncovered}")
    return recorded
