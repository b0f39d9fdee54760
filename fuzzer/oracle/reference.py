"""A call's true answer in float64, and how far rounding alone could move it."""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fuzzer.ops.calls import HOST, Binding, Operands, gradients, resolve_for_host, with_leaves
from fuzzer.ops.table import OPS
from fuzzer.oracle.rounding import Rounding
from fuzzer.program.steps import Call, Program
from fuzzer.runtime import formulas, recipes


def _flash_attention(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """The formula, with the errors of a backward pass that reads the rounded output."""
    result = formulas.scaled_dot_product_attention(query, key, value, **options)
    if options.get("enable_gqa"):
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    masking = options.get("attn_mask"), options.get("is_causal", False), options.get("scale")
    total = formulas.attention_scores(query, key, *masking).logsumexp(-1, keepdim=True)
    rounding_error = result.detach() * 1 - result.detach()  # Zero, unless `Rounding` is on.
    # It also rebuilds the weights from their log-sum, which it keeps in float32.
    kept = total.detach()
    drift = (kept * 2.0**-22).abs().clamp(max=50).expm1() * (kept * 1e3).sin().sign()
    return result + rounding_error * (total - kept) + drift * (result - result.detach())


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

    def shift(self, index: int, rounding: Rounding, trial: int) -> Tensor:
        """How far one result moves in one simulation of rounding."""

        def prepare(tensor: Tensor) -> Tensor:
            exact = recipes.exact(tensor)
            return exact if rounding.coherent else rounding.shake(exact)

        rounding.coherent = trial % 3 == 1
        if trial % 3 == 2 and self.gradient is not None and self.by_formula:
            # A fused backward pass starts from the rounded result, which the formula's does not.
            with contextlib.suppress(RuntimeError):
                fused = _flash_attention if self.op.unfused else resolve_for_host(self.call.op)
                moved = self.rerun(prepare, fused, rounding)[index]
                start = self.expected if self.op.unfused else self.rerun(recipes.exact, fused)
                return (moved - start[index]).abs_()
        return (self.rerun(prepare, mode=rounding)[index] - self.expected[index]).abs_()

    @property
    def is_norm(self) -> bool:
        return self.op.widens and self.op.reach == "whole"

    def unsteady(self, rounding: Rounding, shape: torch.Size) -> Tensor:
        """Where rounding decides a norm's values before weight and bias, as when all are equal."""
        formula = getattr(formulas, str(self.op.formula))

        def standardized(*args: Any, **kwargs: Any) -> Any:
            call = inspect.signature(formula).bind(*args, **kwargs)
            call.arguments |= dict.fromkeys(call.arguments.keys() & {"weight", "bias"})
            return formula(*call.args, **call.kwargs)

        found = torch.zeros(shape, dtype=torch.bool)
        exact = self._forward(recipes.exact, standardized)[1][0].detach()
        rounding.coherent = True
        for _ in range(2 if exact.shape == shape else 0):
            moved = self._forward(recipes.exact, standardized, rounding)[1][0].detach()
            found |= (moved - exact).abs() > 0.1 * root_mean_square(moved)
        return found

    def most_terms(self) -> float:
        """For a scatter, which is linear: how many values land on the busiest element."""
        if self.op.totals:  # A mean of ones would hide the count.
            return max(t.numel() for t in self.operands.values() if not t.is_floating_point())

        def ones(tensor: Tensor) -> Tensor:
            plain = recipes.exact(tensor)
            return plain.fill_(1) if plain.is_floating_point() else plain

        return max((t.abs().max().item() for t in self.rerun(ones) if t.numel()), default=1)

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

    def largest_operand(self) -> float:
        sizes = (
            t.double().abs().nan_to_num(0, 0).max() for t in self.operands.values() if t.numel()
        )
        return float(max(sizes, default=0))

    def terms(self, result: Tensor, work: int) -> int:
        """At most how many values are summed into one element of this result."""
        tensors = [*self.operands.values(), *self.compute()[1]]
        count, largest = max(result.numel(), 1), max(t.numel() for t in tensors)
        longest = max(n for t in tensors for n in (1, *t.shape))
        if work:
            reads_softmax = self.op.unfused and self.gradient is not None  # Its sum over the keys.
            return max(max(work, largest) // count + 1, longest * reads_softmax)
        if self.op.reach == "element":
            return largest // count
        if self.op.reach == "axis":
            fewest = min(count, max(tensors[-1].numel(), 1))  # A gradient reads the forward sum.
            return max(largest // fewest, longest)
        if self.is_norm:
            return max(largest // count, largest // self._separate_sums(tensors[0].shape))
        return largest

    def _separate_sums(self, shape: torch.Size) -> int:
        """A norm keeps its batches apart, or else its channels."""
        if self.op.formula != "batch_norm":
            arguments = *self.call.args, *self.call.kwargs.values()
            normalized_shape = next((arg for arg in arguments if isinstance(arg, tuple)), (1,))
            shape = shape[: -len(normalized_shape)]
        return max(min(shape[:2], default=1), 1)

    def _function(self) -> Callable[..., Any]:
        resolve_for_host(self.call.op)  # Even with a formula, this torch must have the op.
        if self.by_formula and self.op.formula:
            return getattr(formulas, self.op.formula)  # type: ignore[no-any-return]
        return resolve_for_host(self.call.op)

    def rerun(
        self,
        prepare: Callable[[Tensor], Tensor],
        function: Callable[..., Any] | None = None,
        mode: Rounding | None = None,
    ) -> list[Tensor]:
        leaves, results = self._forward(prepare, function or self._function(), mode)
        return self._finish(leaves, results, prepare, mode)

    def _forward(
        self,
        prepare: Callable[[Tensor], Tensor],
        function: Callable[..., Any],
        mode: Rounding | None = None,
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
        mode: Rounding | None = None,
    ) -> list[Tensor]:
        if self.gradient is None:
            return [result.detach() for result in results]
        gradient = prepare(self.gradient).to(results[0].dtype)
        with mode or contextlib.nullcontext():
            return gradients(self.call, leaves, results[0], gradient)


def root_mean_square(tensor: Tensor) -> float:
    """Of the finite elements."""
    norm = torch.linalg.vector_norm(tensor).item()
    if not math.isfinite(norm):
        norm = torch.linalg.vector_norm(tensor.nan_to_num(0, 0, 0).clamp_(-1e38, 1e38)).item()
    return float(norm / math.sqrt(max(tensor.numel(), 1)))
