"""A call's true answer in float64."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fuzzer.ops.calls import HOST, Binding, Operands, gradients, resolve_for_host, with_leaves
from fuzzer.ops.table import OPS
from fuzzer.program.steps import Call, Program
from fuzzer.runtime import formulas, recipes
from fuzzer.runtime.kernels import Interceptor


class Reference:
    """Computes on contiguous copies, because the CPU has layout bugs in float64 too."""

    def __init__(self, call: Call, program: Program, operands: Operands, by_formula: bool) -> None:
        self.call, self.program, self.operands = call, program, operands
        self.op = OPS[call.op]
        self.by_formula = self.op.formula is not None and (by_formula or self.op.unfused)
        self.gradient: Tensor | None = None
        self._first_run: tuple[Operands, list[Tensor]] | None = None

    def compute(self) -> tuple[Operands, list[Tensor]]:
        """The operands and results in float64. Raises if the call is invalid."""
        self._first_run = self._first_run or self._forward(recipes.exact, self._function())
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

        def plain(tensor: Tensor) -> Tensor:
            return tensor.clone(memory_format=torch.contiguous_format)

        leaves, results = self._forward(plain, resolve_for_host(self.call.op), widen=False)
        return self._finish(leaves, results, plain)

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
        widen: bool = True,
    ) -> tuple[Operands, list[Tensor]]:
        leaves = with_leaves(self.call, {ref: prepare(t) for ref, t in self.operands.items()})
        binding = Binding.of(self.call, self.program, leaves, HOST, widen and not self.op.exact)
        with mode or contextlib.nullcontext():
            results = binding.run(self.call, function)
        return leaves, results * 3 if self.call.tiles else results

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
        with mode or contextlib.nullcontext():
            return gradients(self.call, leaves, results[0], gradient)
