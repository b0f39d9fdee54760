"""Decides whether a result is right, wrong, or too close to call. See docs/oracle.md."""

import contextlib
import math
import time
from typing import Literal

import torch
from msgspec.structs import replace
from torch import Tensor

from fuzzer.ops.calls import resolve
from fuzzer.ops.table import is_custom
from fuzzer.oracle import checksum
from fuzzer.oracle.mismatches import describe, wrong_dtype, wrong_shape
from fuzzer.oracle.numerics import Numerics
from fuzzer.oracle.precision import Precision
from fuzzer.oracle.reference import Reference, root_mean_square
from fuzzer.oracle.rounding import Rounding
from fuzzer.program.outcomes import Mismatch
from fuzzer.program.sizes import value_of
from fuzzer.runtime import recipes

Judgement = Literal["passed", "inconclusive"] | Mismatch
_TRIALS = 15
_JUMP_TRIALS, _AMPLIFIED = 10, 4
_TRIAL_SECONDS = 2.0
_MOST_DRIFT = 0.05  # Of a float32 sum, however long.


def judge(
    got: list[Tensor], reference: Reference, numerics: Numerics, nan_defined: bool
) -> Judgement:
    if checksum.applies(reference) and checksum.agrees(got[0], reference, numerics):
        return "passed"
    if len(got) != len(reference.expected):
        return Mismatch(0, (), 1, got=f"{len(got)} results", expected=str(len(reference.expected)))
    verdict: Judgement = "passed"
    for index, result in enumerate(got):
        one = _judge_result(index, result, reference, numerics, nan_defined)
        if isinstance(one, Mismatch):
            return one
        verdict = one if one == "inconclusive" else verdict
    return verdict


def _judge_result(
    index: int, got: Tensor, reference: Reference, numerics: Numerics, nan_defined: bool
) -> Judgement:
    expected, op = reference.expected[index], reference.op
    if got.shape != expected.shape:
        return wrong_shape(index, got.shape, expected.shape)
    if not is_custom(reference.call.op):  # A user's reference need not have the kernel's dtype.
        if expected.is_floating_point():
            if not got.is_floating_point():
                return wrong_dtype(index, got, "a floating-point type")
        elif got.dtype not in (expected.dtype, numerics.narrowed.get(expected.dtype)):
            return wrong_dtype(index, got, str(expected.dtype))
    if not got.numel():
        return "passed"
    if op.random:
        return _judge_random(index, got, expected, op.random)
    if got.is_floating_point() and not (op.exact and reference.gradient is None):
        return _Rounded(index, got, reference, numerics, nan_defined).judge()
    expected = expected.to(got.dtype)
    if torch.equal(got, expected):
        return "passed"
    if op.picks and not got.is_floating_point() and not reference.call.kwargs.get("stable"):
        source, dim = next(iter(reference.operands.values())), reference.call.kwargs["dim"]
        assert isinstance(dim, int)
        got, expected = (recipes.picked(source, found, dim) for found in (got, expected))
    wrong = (got != expected) & ~(got.isnan() & expected.isnan())
    return describe(index, got, expected, wrong) if wrong.any() else "passed"


def _judge_random(index: int, got: Tensor, other: Tensor, span: tuple[float, float]) -> Judgement:
    if got.numel() < 1024:
        return "inconclusive"
    found, expected = recipes.moments(got, *span), recipes.moments(other, *span)
    # Ten standard errors of a difference, and the bias of rounding to the coarsest type.
    atol = expected[1].item() * (10 * math.sqrt(2 / got.numel()) + 0.02)
    wrong = ~((found - expected).abs() <= torch.tensor([atol, atol, 0]))
    return replace(describe(index, found, expected, wrong), atol=atol) if wrong.any() else "passed"


class _Rounded:
    """The comparison of one floating-point result."""

    def __init__(
        self, index: int, got: Tensor, reference: Reference, numerics: Numerics, nan_defined: bool
    ) -> None:
        self.index, self.reference, self.numerics = index, reference, numerics
        self.got, self.largest = got.double(), torch.finfo(got.dtype).max
        self.nan_defined = nan_defined
        self.precision = Precision.of(reference, got.dtype, numerics)
        self.terms = reference.terms(got, value_of(reference.call.work, reference.program.sizes))
        self.summing, self.rtol = (
            self.precision.summing(self.terms),
            self.precision.rtol(self.terms),
        )

    @property
    def expected(self) -> Tensor:
        return self.reference.expected[self.index].double()

    def judge(self) -> Judgement:
        error = (self.got - self.expected).abs_()
        atol = self._atol()
        if error.max() <= atol or (error - self.rtol * self.expected.abs()).max() <= atol:
            return "passed"
        self.reference.prefer_formula()
        return self._judge_by_simulation()

    def _atol(self) -> float:
        atol = self.rtol * root_mean_square(self.expected) + self.precision.floor
        if self.reference.op.resamples:  # A coordinate's error times the slope between pixels.
            tensors = [self.got, *self.reference.operands.values()]
            side = max(n for tensor in tensors for n in tensor.shape[2:])
            slope = max(self.reference.largest_operand(), self.expected.abs().max().item(), 2)
            atol += 8 * side * self.precision.accumulator * slope
        return atol

    def _judge_by_simulation(self) -> Judgement:
        precision, expected = self.precision, self.expected
        size = expected.abs().nan_to_num(0, 0)
        error, plain_bound = self._error(self.got), self.rtol * size + self._atol()
        rounding = Rounding(precision.roundoff, precision.floor)
        moved, bound = torch.zeros_like(expected), plain_bound
        margin, started = precision.margin, time.monotonic()
        for trial in range(_TRIALS):
            if (error <= bound).all():
                return "passed"
            if trial >= 3 and time.monotonic() - started > _TRIAL_SECONDS:
                margin *= 2
                moved += root_mean_square(moved)  # Few trials miss some elements' worst case.
                bound = plain_bound + moved * (3 + self.summing / precision.roundoff)
                break
            shift = self.reference.shift(self.index, rounding, trial).double()
            shift = shift.nan_to_num_(math.inf, math.inf).masked_fill_(~expected.isfinite(), 0)
            moved = torch.maximum(moved, self._by_row(shift))
            bound = plain_bound + moved * (3 + self.summing / precision.roundoff)
        if (error <= bound).all():
            return "passed"
        # How large the summed terms are, which cancellation hides from the result.
        scale = size + root_mean_square(expected) + moved / precision.roundoff
        wrong = error > margin * bound + self._drift() * scale
        wrong &= self.got.isfinite() | (8 * scale < self.largest)
        if wrong.any():
            wrong &= error > 2 * self._amplified_shift()
        if self.reference.is_norm:
            wrong &= ~self.reference.unsteady(rounding, wrong.shape)
        if not wrong.any() or self._may_overflow(rounding) or self._cpu_errs_too(error, wrong):
            return "inconclusive"
        return self._mismatch(error, bound * margin * 0.75, wrong)

    def _amplified_shift(self) -> Tensor:
        """A saturated softmax may switch keys under one rounding, and not under those we tried."""
        rounding = Rounding(_AMPLIFIED * self.precision.roundoff, self.precision.floor)
        moved, started = torch.zeros_like(self.got), time.monotonic()
        for trial in range(_JUMP_TRIALS):
            if trial and time.monotonic() - started > _TRIAL_SECONDS:
                break
            shift = self.reference.shift(self.index, rounding, 3 * trial)
            moved = torch.maximum(moved, shift.nan_to_num(0, 0))
        return self._by_row(moved)

    def _by_row(self, shift: Tensor) -> Tensor:
        """A row of attention shares its weights, so what moves one element could move any."""
        if self.reference.op.unfused:
            return shift.amax(-1, keepdim=True).expand_as(shift)
        return shift

    def _error(self, got: Tensor) -> Tensor:
        """Zero where torch defines no answer, and infinite for a NaN or infinity out of place."""
        expected = self.expected
        # An infinity stands for anything from the largest finite value on.
        saturated = got.isinf() & (got.sign() == expected.sign())
        error = torch.where(saturated, (self.largest - expected.abs()).clamp(min=0), got - expected)
        excused = got.isnan() & expected.isnan()
        if self.reference.gradient is not None:
            excused |= ~expected.isfinite()
        elif not self.nan_defined:
            excused |= expected.isnan()
        return error.abs_().nan_to_num_(math.inf, math.inf).masked_fill_(excused, 0)

    def _drift(self) -> float:
        """The worst case of a plain running sum, whose roundings need not cancel."""
        drift = min(self.terms * self.precision.accumulator, _MOST_DRIFT)
        if not self.precision.narrow_sums:
            return drift
        if self.reference.op.reach == "scatter":
            return drift + 4 * self.reference.most_terms() * self.precision.roundoff
        return max(drift, min(self.terms * self.precision.roundoff, 4 * _MOST_DRIFT))

    def _may_overflow(self, rounding: Rounding) -> bool:
        largest, op = rounding.largest, self.reference.op
        is_loss = op.reach == "whole" and not op.widens and op.tf32 != "conv" and not op.exact
        if is_loss or self.reference.gradient is not None:  # These square values inside a kernel.
            largest = max(largest, self.reference.largest_operand() ** 2)
        if is_loss or op.totals:
            largest = max(largest, self.terms * max(self.reference.largest_operand(), 1))
        return 4 * largest > self.precision.inner_max

    def _cpu_errs_too(self, error: Tensor, wrong: Tensor) -> bool:
        """With no formula to appeal to, a device that is as good as the CPU is not at fault."""
        is_own_kernel = self.numerics.is_host and not is_custom(self.reference.call.op)
        if is_own_kernel or self.reference.op.formula:
            return False
        for second_opinion in self.reference.at_working_precision, self.reference.in_channels_last:
            with contextlib.suppress(RuntimeError):  # The CPU lacks some dtypes and mixtures.
                own = second_opinion()[self.index].double()
                if (error <= 4 * self._error(own))[wrong].all():
                    return True
        return False

    def _mismatch(self, error: Tensor, allowed: Tensor, wrong: Tensor) -> Mismatch:
        expected = self.expected
        badness = (error / allowed).nan_to_num(0).masked_fill_(~wrong, -1)
        found = describe(self.index, self.got, expected, error > allowed, badness)
        size = expected.abs().nan_to_num(0, 0)
        rtol = float(f"{self.rtol * self.precision.margin * 0.75:.2g}")
        atol = max((allowed - rtol * size).max().item(), 0) * 1.05
        everywhere = (
            error[found.worst] > 1.1 * (atol + rtol * size[found.worst])
            and (size + allowed).max() < self.largest
            and (self.nan_defined or expected.isfinite().all())
        )
        if not everywhere:
            rtol, atol = 0, allowed[found.worst].item()
        return replace(
            found,
            rtol=rtol,
            atol=float(f"{atol:.2g}"),
            worst_only=not everywhere,
            by_formula=self.reference.by_formula and self._needs_formula(allowed),
        )

    def _needs_formula(self, allowed: Tensor) -> bool:
        """Whether the op itself, in float64 on the CPU, is no good as a reproducer's reference."""
        reference = self.reference
        try:
            own = reference.rerun(recipes.exact, resolve(reference.call.op))[self.index]
        except RuntimeError:
            return True
        return bool((self._error(own) > allowed / 4).any())
