"""A call's true answer in float64."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from fuzzer.ops import forms
from fuzzer.ops.calls import (
    HOST,
    Binding,
    Operands,
    function_of,
    gradients,
    is_inexact,
    resolve_for_host,
    with_leaves,
)
from fuzzer.ops.cutting import Cutting
from fuzzer.ops.table import OPS
from fuzzer.program.steps import Call, Program
from fuzzer.runtime import formulas, recipes
from fuzzer.runtime.kernels import Interceptor


class Reference:
    """Computes on contiguous copies, because the CPU has layout bugs in float64 too."""

    def __init__(self, call: Call, program: Program, operands: Operands, by_formula: bool) -> None:
        self.call, self.program, self.operands = call, program, operands
        self.op = OPS[call.op]
        self.by_formula = self.op.formula is not None and (by_formula or self.op.formula_only)
        self.gradient: Tensor | None = None
        self._takes_floats = False  # Its integer operands are converted before any arithmetic.
        self._first_run: tuple[Operands, list[Tensor]] | None = None

    def cutting(self, most: int = 0) -> Cutting | None:
        """How to take it in pieces, if it is too large to take whole."""
        shapes = {ref: tensor.shape for ref, tensor in self.operands.items()}
        return Cutting.of(self.call, shapes, most)

    def compute(self) -> tuple[Operands, list[Tensor]]:
        """The operands and results in float64. Raises if the call is invalid."""
        if self._first_run is None:
            self._first_run = self._forward(recipes.exact, self._function())
            if self.op.pointwise and not (self.op.exact or self.op.own_dtype):
                # For integers the CPU computes in float32, where it has faults of its own.
                if [result.dtype for result in self._first_run[1]] == [torch.float32]:
                    self._takes_floats = True
                    self._first_run = self._forward(recipes.exact, self._function())
        return self._first_run

    @functools.cached_property
    def expected(self) -> list[Tensor]:
        return [result.detach() for result in self.compute()[1]]

    def differentiate(self, gradient: Tensor) -> None:
        """From here on, `expected` and each rerun give the gradients."""
        self.gradient = gradient
        try:
            self.expected = self._finish(*self.compute(), recipes.exact)
        except RuntimeError:  # The CPU's own backward pass refuses some valid calls.
            if self.by_formula or not self.op.formula:
                raise
            self.prefer_formula()

    def prefer_formula(self) -> None:
        if self.op.formula and not self.by_formula:
            self.by_formula = True
            self.expected = self.rerun(recipes.exact)

    def at_working_precision(self) -> list[Tensor]:
        """What the CPU's own kernel gives for the device's dtypes."""
        call = self.call
        function = function_of(call) if call.in_place else resolve_for_host(call.op)
        leaves = with_leaves(call, {ref: _plain(t) for ref, t in self.operands.items()})
        results = Binding.of(call, self.program, leaves, HOST, widen=False).run(function)
        return self._finish(leaves, results * 3 if call.tiles else results, _plain)

    def in_channels_last(self) -> list[Tensor]:
        """The CPU's other kernels for images. Sometimes it is the contiguous one that is wrong."""

        def relaid(tensor: Tensor) -> Tensor:
            layout = torch.channels_last if tensor.dim() == 4 else torch.contiguous_format
            return recipes.exact(tensor).clone(memory_format=layout)

        return self.rerun(relaid)

    def _function(self) -> Callable[..., Any]:
        resolve_for_host(self.call.op)  # Even with a formula, this torch must have the op.
        if self.by_formula and self.op.formula:
            return getattr(formulas, self.op.formula)  # type: ignore[no-any-return]
        return resolve_for_host(self.call.op)

    def rerun(
        self,
        prepare: Callable[[Tensor], Tensor],
        function: Callable[..., Any] | None = None,
        mode: Interceptor | None = None,
    ) -> list[Tensor]:
        leaves, results = self._forward(prepare, function or self._function(), mode)
        return self._finish(leaves, results, prepare, mode)

    def _forward(
        self,
        prepare: Callable[[Tensor], Tensor],
        function: Callable[..., Any],
        mode: Interceptor | None = None,
    ) -> tuple[Operands, list[Tensor]]:
        """Of the plain form of the call, since the CPU's other forms have bugs of their own."""
        call, prepare = forms.functional(self.call), _plain if self.op.own_dtype else prepare
        given = {ref: self.operands[ref] for ref in call.operands()}
        if self._takes_floats:
            given = {ref: t if is_inexact(t) else t.float() for ref, t in given.items()}
        leaves = with_leaves(call, {ref: prepare(tensor) for ref, tensor in given.items()})
        binding = Binding.of(call, self.program, leaves, HOST, widen=not self.op.exact)
        with _under(mode):
            results = binding.run(function)
        for place, ref in enumerate(forms.targets(self.call)):
            if self.operands[ref].is_complex():
                results[place] = results[place].to(torch.complex128)
            elif not is_inexact(results[place]):
                results[place] = results[place].to(self.operands[ref].dtype)
        return leaves, results * 3 if call.tiles else results

    def _finish(
        self,
        leaves: Operands,
        results: list[Tensor],
        prepare: Callable[[Tensor], Tensor],
        mode: Interceptor | None = None,
    ) -> list[Tensor]:
        if self.gradient is None:
            return [result.detach() for result in results]
        gradient = prepare(self.gradient).to(results[0].dtype)
        with _under(mode):
            return gradients(self.call, leaves, results[0], gradient)


def _plain(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _under(mode: Interceptor | None) -> contextlib.AbstractContextManager[Any]:
    """And no other: a backend may be a mode that takes over every bare kernel, even on the host."""
    has_others = torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack()
    return _only_under(mode) if has_others else mode or contextlib.nullcontext()


@contextlib.contextmanager
def _only_under(mode: Interceptor | None) -> Iterator[None]:
    with (
        torch._C.DisableTorchFunction(),
        _disable_current_modes(),
        mode or contextlib.nullcontext(),
    ):
        yield
