"""Whether rounding can account for the errors in a call's floating-point results."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fuzzer.ops.calls import resolve_for_host
from fuzzer.ops.table import is_custom
from fuzzer.oracle import models
from fuzzer.oracle.precision import TF32, Precision
from fuzzer.oracle.reference import Reference
from fuzzer.oracle.rounding import OVERFLOW, PLAIN, Rounding

MARGIN = 4.0  # On the most that an element has moved in any trial.
_TRIALS = 32
_ENOUGH_FOR_ONE_ROUNDING, _ENOUGH_FOR_GROSS_ERRORS, _ENOUGH_FOR_LARGE_ERRORS = 4, 6, 16
_QUICK_ROUNDOFFS = 32  # Of float32, on top of two of the result's own.


@dataclass
class Comparison:
    """One result, beside what it should be."""

    index: int
    got: Tensor
    expected: Tensor
    largest: float
    error: Tensor

    @classmethod
    def of(cls, index: int, got: Tensor, reference: Reference, nan_defined: bool) -> "Comparison":
        largest = torch.finfo(got.dtype).max
        got, expected = real(got).double(), real(reference.expected[index]).double()
        # An infinity stands for anything from the largest finite value on.
        saturated = got.isinf() & (got.sign() == expected.sign())
        error = torch.where(saturated, (largest - expected.abs()).clamp(min=0), got - expected)
        undefined = got.isnan() & expected.isnan()
        if reference.expected[index].is_complex():  # Either part makes the whole a NaN.
            undefined = got.isnan().any(-1, True) & expected.isnan().any(-1, True) | undefined
        if reference.gradient is not None:
            undefined |= ~expected.isfinite()
        elif not nan_defined:
            undefined |= expected.isnan()
        error = error.abs_().nan_to_num_(math.inf, math.inf).masked_fill_(undefined, 0)
        return cls(index, got, expected, largest, error)

    @functools.cached_property
    def size(self) -> Tensor:
        return self.expected.abs().nan_to_num_(0, 0)

    def is_lost(self) -> bool:
        """Whether the error is as large as the result, so that its being legal says little."""
        error = self.error.nan_to_num(0, 0).max().item()
        return error > max(self.size.max().item(), 1) / 2

    def bias(self, values: Tensor) -> float:
        """By what share they are too large, taken together."""
        scale = max(self.size.max().item(), 1e-300)
        expected = self.expected.nan_to_num(0, 0, 0) / scale
        shift = (values - self.expected).nan_to_num_(0, 0, 0) / scale
        return (shift * expected).sum().item() / max(expected.square().sum().item(), 1e-300)


@dataclass(frozen=True)
class Excess:
    """An error that the arithmetic does not account for."""

    comparison: Comparison
    allowed: Tensor
    allowed_bias: float = 0  # Set if each element is within its bound, but they lean one way.


def real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def is_plainly_right(got: Tensor, expected: Tensor, precision: Precision, cancels: bool) -> bool:
    """Nearly all results end here. `cancels`: its elements are sums of terms of either sign."""
    got, expected = real(got), real(expected)
    size, slack = expected.abs().double(), _QUICK_ROUNDOFFS * precision.inner
    excess = (
        got.to(torch.float64, copy=True)
        .sub_(expected)
        .abs_()
        .sub_(size, alpha=2 * precision.roundoff + slack)
    )
    if (most := excess.max().item()) <= precision.floor:
        return True
    if not cancels or not math.isfinite(most) or not size.dim():
        return False
    rows = torch.linalg.vector_norm(size, dim=-1) * (slack / math.sqrt(size.shape[-1]))
    return bool((excess.amax(-1) <= rows + precision.floor).all())


class _Tally:
    """The most that one result has moved, over the trials so far."""

    def __init__(self, comparison: Comparison, precision: Precision, by_row: bool) -> None:
        self.comparison, self._by_row = comparison, by_row
        self._moved, self._leaned = torch.zeros_like(comparison.error), 0.0
        self._least = comparison.size * precision.roundoff + precision.floor
        self._least_bias = 2 * precision.roundoff + _QUICK_ROUNDOFFS * precision.inner
        self._least_bias += (
            2 * TF32 * bool(precision.numerics.tf32 and precision.working == torch.float32)
        )
        flushes = precision.numerics.flushes_half_denormals and precision.working == torch.float16
        floor = 2.0**-14 if flushes else precision.floor  # Flushing always goes towards zero.
        self._least_bias += comparison.bias(
            comparison.expected + comparison.expected.sign() * floor
        )
        self._bias = abs(comparison.bias(comparison.got))

    def add(self, simulated: Tensor, gain: float) -> None:
        comparison = self.comparison
        shift = (simulated - comparison.expected).abs_().nan_to_num_(math.inf, math.inf)
        shift.masked_fill_(~comparison.expected.isfinite(), 0)
        if self._by_row and shift.dim():  # What moves one element of a row could move any.
            shift = shift.amax(-1, keepdim=True)
        self._moved = torch.maximum(self._moved, shift / gain)
        self._leaned = max(self._leaned, abs(comparison.bias(simulated)) / gain)

    def excuse(self, overflowed: Tensor) -> None:
        """Where an overflow on the way makes a difference, the result may show that difference."""
        comparison = self.comparison
        differs = ~torch.isclose(overflowed, comparison.expected, rtol=1e-6, atol=0, equal_nan=True)
        self._pardon(differs & (~overflowed.isinf() | ~comparison.got.isfinite()))

    def add_rounded(self, rounded: Tensor) -> None:
        """Real roundings may all go one way, or land on a pole, as a variance that underflows does."""
        self.add(rounded.where(rounded.isfinite(), self.comparison.expected), 1)
        self._pardon(
            ~rounded.isfinite()
            & ~self.comparison.got.isfinite()
            & self.comparison.expected.isfinite()
        )

    def _pardon(self, may: Tensor) -> None:
        comparison = self.comparison
        if may.any():
            self.comparison = dataclasses.replace(
                comparison,
                got=torch.where(may, comparison.expected, comparison.got),
                error=comparison.error.masked_fill(may, 0),
            )
            self._bias = abs(self.comparison.bias(self.comparison.got))

    def excess(self, margin: float, anywhere: bool = False) -> Excess | None:
        """`anywhere`: each element may move as much as any has."""
        moved = self._moved.max() if anywhere else self._moved
        # A bound is of no use against a NaN or an infinity, which only overflow excuses.
        allowed = (self._least + margin * moved).clamp_(max=1e300)
        if (self.comparison.error > allowed).any():
            return Excess(self.comparison, allowed)
        allowed_bias = self._least_bias + margin * self._leaned
        return Excess(self.comparison, allowed, allowed_bias) if self._bias > allowed_bias else None


class Simulation:
    def __init__(self, reference: Reference, comparisons: Sequence[Comparison]) -> None:
        self._reference, self._comparisons = reference, comparisons
        self.met: set[str] = set()

    def excess(self, precision: Precision, only_gross: bool = False) -> Excess | None:
        """Trials stop as soon as they account for every error, or plainly never will.

        `only_gross`: stop after two, and return only an error that is far past them.
        """
        reference = self._reference
        tallies = [_Tally(one, precision, reference.op.unfused) for one in self._comparisons]
        for trial in range(1, _TRIALS + 1):
            rounding = Rounding(precision, trial - 1)
            results = self._run(rounding)
            for tally in tallies:
                tally.add(results[tally.comparison.index], rounding.gain)
            tallies = [tally for tally in tallies if tally.excess(MARGIN)]
            if tallies and trial == 2:
                results = self._run(Rounding(precision, OVERFLOW))
                for tally in tallies:
                    tally.excuse(results[tally.comparison.index])
                if rounding.roundings > 1 or any(t.comparison.error.isinf().any() for t in tallies):
                    results = self._run(Rounding(precision, PLAIN))
                    for tally in tallies:
                        tally.add_rounded(results[tally.comparison.index])
                tallies = [tally for tally in tallies if tally.excess(MARGIN)]
            if not tallies:
                return None
            if only_gross and trial == 2:
                gross = (one for one in tallies if one.excess(4 * MARGIN, anywhere=True))
                return next((tally.excess(2 * MARGIN) for tally in gross), None)
            # A few trials may all miss a jump, such as the edge of a hinge.
            if "jump" not in self.met and (
                found := self._beyond_doubt(tallies, trial, rounding.roundings)
            ):
                return found
        return tallies[0].excess(MARGIN)

    def _beyond_doubt(
        self, tallies: Sequence[_Tally], trials: int, roundings: int
    ) -> Excess | None:
        for tally in tallies:
            if roundings <= 1 and trials == _ENOUGH_FOR_ONE_ROUNDING:
                is_sure = tally.excess(2 * MARGIN)
            elif trials >= _ENOUGH_FOR_LARGE_ERRORS:
                is_sure = tally.excess(3 * MARGIN)
            else:
                has_enough = trials >= _ENOUGH_FOR_GROSS_ERRORS and not self._reference.op.unfused
                is_sure = tally.excess(4 * MARGIN, anywhere=True) if has_enough else None
            if is_sure:
                return tally.excess(2 * MARGIN)
        return None

    def _run(self, rounding: Rounding) -> list[Tensor]:
        formula = self._reference.op.formula
        function = models.of_op(formula, rounding) if formula else None
        if is_custom(op := self._reference.call.op):
            function = models.of_reference(resolve_for_host(op), rounding)
        try:
            results = self._reference.rerun(rounding.operand, function, rounding)
        except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
            # The noise has made a matrix singular, or not finite.
            results = [torch.full_like(one, math.nan) for one in self._reference.expected]
        self.met |= rounding.met
        return [real(result).double() for result in results]
