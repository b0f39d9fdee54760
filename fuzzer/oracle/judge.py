"""Decides whether a call's results are right. See docs/oracle.md."""

import contextlib
from typing import Literal

import torch
from msgspec.structs import replace
from torch import Tensor

from fuzzer.ops.calls import is_inexact, resolve
from fuzzer.oracle import checksum, factors, facts, pieces
from fuzzer.oracle.bounds import MARGIN, Comparison, Excess, Simulation, is_plainly_right, real
from fuzzer.oracle.mismatches import describe, wrong_shape
from fuzzer.oracle.numerics import Numerics
from fuzzer.oracle.precision import HALVES, Precision, may_be_fused
from fuzzer.oracle.reference import Reference
from fuzzer.program.outcomes import HALF_SUMS, Mismatch
from fuzzer.runtime import recipes

Judgement = Literal["passed", "inconclusive"] | Mismatch
_MANY_ROWS = 8


def prepare(reference: Reference) -> None:
    """Raises if the call is invalid."""
    if not checksum.applies(reference):
        pieces.shapes_of(reference)


def judge(
    got: list[Tensor],
    reference: Reference,
    numerics: Numerics,
    nan_defined: bool,
    suspected: bool = False,
) -> Judgement:
    """`nan_defined`: the operands hold NaN or infinity on purpose, so a NaN result is required.

    `suspected`: a call just like it was proved wrong, so a gross error needs less proof.
    """
    if checksum.applies(reference) and checksum.agrees(got[0], reference, numerics):
        return facts.wrong_dtype(got, reference, numerics) or "passed"
    if (cutting := reference.cutting()) is None:
        return _judge_whole(got, reference, numerics, nan_defined, suspected)
    [result], [shape] = got, pieces.shapes_of(reference)
    if result.shape != shape:
        return wrong_shape(0, result.shape, shape)
    verdict: Judgement = "passed"
    for whole in pieces.pieces(reference, cutting):
        piece = pieces.screened(whole, result, numerics.is_host)
        found = _judge_whole([piece.of(result)], piece.reference, numerics, nan_defined, suspected)
        if isinstance(found, Mismatch) and not found.excuse:
            return pieces.in_whole(found, piece, result, reference)
        if isinstance(found, Mismatch) and not isinstance(verdict, Mismatch):
            verdict = pieces.in_whole(found, piece, result, reference)
        elif verdict == "passed":
            verdict = found
    return verdict


def _judge_whole(
    got: list[Tensor], reference: Reference, numerics: Numerics, nan_defined: bool, suspected: bool
) -> Judgement:
    if wrong := facts.wrong_dtype(got, reference, numerics):
        return wrong
    if wrong := facts.wrong_form(got, reference, numerics):
        return replace(wrong, by_formula=reference.by_formula and not reference.op.unfused)
    if reference.op.random:  # Its values are judged over several calls.
        return "passed"
    if reference.op.definition and reference.gradient is None:
        return factors.undefined(got, reference) or "passed"
    # Even the size or the sign of a complex number takes arithmetic.
    is_complex = any(operand.is_complex() for operand in reference.operands.values())
    is_exact = (
        reference.op.exact
        and reference.gradient is None
        and not (is_complex and reference.op.pointwise)
    )
    rounded = []
    for index, result in enumerate(got):
        if is_inexact(result) and not is_exact:
            rounded += [index] * bool(result.numel())
        elif wrong := facts.unequal(index, result, reference):
            wrong = replace(wrong, by_formula=reference.by_formula)
            return "inconclusive" if may_be_fused(reference, numerics) else wrong
    return (
        _judge_rounded(got, rounded, reference, numerics, nan_defined, suspected)
        if rounded
        else "passed"
    )


def _judge_rounded(
    got: list[Tensor],
    places: list[int],
    reference: Reference,
    numerics: Numerics,
    nan_defined: bool,
    suspected: bool,
) -> Judgement:
    precision, op = Precision.of(reference, got, numerics), reference.op
    cancels = op.reach != "element" and not (op.relative and reference.gradient is None)
    places = [
        n for n in places if not is_plainly_right(got[n], reference.expected[n], precision, cancels)
    ]
    if not places:
        return "passed"
    if suspected and len(got) == 1 and (piece := pieces.worst_piece(reference, got[0])):
        found = _judge_whole([piece.of(got[0])], piece.reference, numerics, nan_defined, True)
        if isinstance(found, Mismatch) and not found.excuse:
            return pieces.in_whole(found, piece, got[0], reference)
    reference.prefer_formula()
    comparisons = [Comparison.of(index, got[index], reference, nan_defined) for index in places]
    simulation = Simulation(reference, [one for one in comparisons if one.error.any()])
    if suspected and (excess := simulation.excess(precision.but(drifts=True), only_gross=True)):
        return _mismatch(excess, reference, precision, nan_defined)
    if (excess := simulation.excess(precision)) is None:
        return "inconclusive" if any(one.is_lost() for one in comparisons) else "passed"
    if _is_reference_unsure(excess, reference, numerics):
        return "inconclusive"
    # Long sums may drift, which nothing forbids, but which would hide too much if it always passed.
    precision = precision.but(drifts=True)
    if "sum" in simulation.met and (excess := simulation.excess(precision)) is None:
        return "inconclusive"
    assert excess
    return replace(
        _mismatch(excess, reference, precision, nan_defined),
        excuse=_excuse(excess, simulation, precision),
    )


def _excuse(excess: Excess, simulation: Simulation, precision: Precision) -> str:
    """The shortcut that would account for the errors, if there is one."""
    one = excess.comparison
    if not one.got[one.error > 0].isfinite().all() or _is_patchy(excess):
        return ""
    # A constant that is kept in float32 does scale a float64 result.
    if precision.working != torch.float64 and _is_only_scaled(one, precision):
        return ""
    shortcuts = []
    if "sum" in simulation.met and precision.working in HALVES:
        shortcuts.append((HALF_SUMS, precision.but(half_sums=True)))
    if "variance" in simulation.met and not precision.one_pass_variance:
        shortcuts.append(
            ("its variance is taken in one pass", precision.but(one_pass_variance=True))
        )
    if precision.working == torch.float64:
        shortcuts.append(("it has only float32's precision", precision.but(working=torch.float32)))
    return next((words for words, looser in shortcuts if simulation.excess(looser) is None), "")


def _is_patchy(excess: Excess) -> bool:
    """Whether elements are lost, or far off amid sound ones. A shortcut's errors come in all sizes."""
    one = excess.comparison
    wrong = one.error > excess.allowed
    if not wrong.any():
        return False
    stand_out = 2 * wrong.sum() <= wrong.numel() and (one.error > 3 * excess.allowed)[wrong].all()
    return bool(stand_out or not one.got[wrong].any())


def _is_only_scaled(one: Comparison, precision: Precision) -> bool:
    """Whether many rows are off by one factor. A shortcut's error differs from row to row."""
    if one.got.numel() < _MANY_ROWS * max(one.got.shape, default=1):
        return False
    if len(one.expected.flatten()[:4096].unique()) < _MANY_ROWS * 8:  # Equal sums drift alike.
        return False
    scaled = one.expected * (1 + one.bias(one.got))
    return is_plainly_right(one.got, scaled, precision, cancels=True)


def _is_reference_unsure(excess: Excess, reference: Reference, numerics: Numerics) -> bool:
    """With no formula to appeal to, the CPU's two kernels for images must agree."""
    has_images = any(operand.dim() == 4 for operand in reference.operands.values())
    if numerics.is_host or reference.op.formula or not has_images:
        return False
    with contextlib.suppress(RuntimeError):
        other = real(reference.in_channels_last()[excess.comparison.index])
        return bool(((other - excess.comparison.expected).abs() > excess.allowed).any())
    return False


def _mismatch(
    excess: Excess, reference: Reference, precision: Precision, nan_defined: bool
) -> Mismatch:
    """With a tolerance that a script can use."""
    one, allowed = excess.comparison, excess.allowed
    by_formula = reference.by_formula and (
        (reference.op.formula_only and not reference.op.unfused)
        or _needs_formula(excess, reference)
    )
    common = {"by_formula": by_formula, "complex": reference.expected[one.index].is_complex()}
    if excess.allowed_bias:
        found = describe(one.index, one.got, one.expected, one.error > 0, one.error)
        return replace(
            found, bias=one.bias(one.got), rtol=_rounded_down(excess.allowed_bias), **common
        )
    wrong = one.error > allowed
    badness = (one.error / allowed).nan_to_num(0).masked_fill_(~wrong, -1)
    found = describe(one.index, one.got, one.expected, wrong, badness)
    rtol = float(f"{(2 * MARGIN + 1) * precision.roundoff + 32 * precision.inner:.2g}")
    atol = max((allowed - rtol * one.size).max().item(), 0) * 1.05
    everywhere = (
        one.error[found.worst] > 1.1 * (atol + rtol * one.size[found.worst])
        and (one.size + allowed).max() < one.largest
        and (nan_defined or one.expected.isfinite().all())
    )
    if not everywhere:
        rtol, atol = 0, min(allowed[found.worst].item(), 1e300)
    return replace(found, rtol=rtol, atol=_rounded_down(atol), worst_only=not everywhere, **common)


def _rounded_down(bound: float) -> float:
    """A shrunk case only just exceeds its bound, and its script must fail too."""
    return float(f"{bound * 0.995:.3g}")


def _needs_formula(excess: Excess, reference: Reference) -> bool:
    """Whether the op itself, in float64 on the CPU, is no good as a script's reference."""
    try:
        own = reference.rerun(recipes.exact, resolve(reference.call.op))[excess.comparison.index]
    except RuntimeError:
        return True
    expected = excess.comparison.expected
    return not bool(
        (
            ((own - expected).abs() <= excess.allowed / 4) | (own == expected) | expected.isnan()
        ).all()
    )
