"""Simulates a kernel's rounding inside a float64 computation."""

import contextlib
import functools
import math
import random
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fuzzer.oracle import models, sums
from fuzzer.oracle.precision import HALVES, ROUNDOFFS, TF32, Precision
from fuzzer.oracle.sums import Terms
from fuzzer.runtime import kernels, recipes
from fuzzer.runtime.kernels import Interceptor

# Kernels that only move or select values, and so round nothing.
_EXACT = re.compile(
    "a?m(ax|in)(imum)?|f?m(ax|in)|median|sort|topk|kthvalue|clamp.*|where|clone|copy|to_copy|cat|stack|neg|abs"
    "|sgn|sign|(new_)?(ones|zeros?|full)(_like)?|scalar_tensor|fill|masked_.*|relu|hardtanh.*|gather"
    "|index(_select|_copy|_fill)?|scatter|embedding|flip|roll|tri[lu]|repeat|im2col|pixel_.*|.*_pad_nd"
    "|.*_pad.d|.*max_pool.d(_with_indices)?|upsample_nearest(_exact)?.d|floor|ceil|round|trunc"
    "|eq|ne|[lg][te]|is(nan|inf)|(logical|bitwise)_.*|any|all|arg(max|min)|nonzero|bucketize"
    "|nan_to_num|(threshold|select|slice|diagonal)_backward"
)
_COMPARES = re.compile("[lg][te]|sgn|sign|(threshold|hardtanh)_backward")
_TAKES_CONSTANTS = re.compile("clamp.*|(new_)?full(_like)?|scalar_tensor")
# One operation, which is rounded once.
_ARITHMETIC = re.compile(
    "add|sub|rsub|mul|div|reciprocal|r?sqrt|remainder|fmod|floor_divide|arange"
)
# One function of a maths library. It may reduce its argument in float32.
_FUNCTIONS = re.compile("exp(2|m1)?|log(2|10|1p)?|a?(sin|cos|tan)h?|atan2|erfc?|sigmoid|pow|hypot")
# Fast versions of these bound their absolute error, and not their relative one.
_ABSOLUTE = re.compile("erfc?|tanh|sin|cos|log(2|10)?")
# Fused kernels that add to 1 and then take it away, so that their error doesn't shrink with the result.
_THROUGH_ONE = re.compile(
    "logcumsumexp|logaddexp2?|log_sigmoid_forward|softplus|c?elu|binary_cross_entropy"
    "|special_(.*polynomial.*|airy_ai|(spherical_)?bessel.*)"
)
_CANCELS_INSIDE = re.compile("(.*loss|gelu|silu|mish)_backward")
_WHOLE = ("logcumsumexp", "arange", "celu")  # Wrappers that are better judged as one kernel.
# These scale an exponential down, which may overflow first.
_REACHES = {"sinh": 0.49, "cosh": 0.49, "i0": 0.03, "i1": 0.03}
# These mix a whole matrix, so a small element is off by as much as a large one.
_FACTORS = re.compile("linalg_(eigh?|eigvals|svd|pinv|qr|lstsq|matrix_exp)|geqrf")
_SOLVERS = re.compile("linalg_(solve|inv|lu_factor)_ex")
_USUAL_ULPS = 4
_WINOGRAD = 4  # Roundoffs of the largest sum nearby, which its transforms spread around.
_POOL = 16381
_SIGN = -(2**63)
_LOUD = 2.5  # Louder noise finds jumps, as when a saturated softmax switches keys.
PLAIN = -2  # The trial in which every intermediate is really rounded to the working type.
OVERFLOW = -1  # The trial in which nothing is rounded, and all that can overflow does.


@functools.cache
def _noise_pool() -> Tensor:
    """Of size one half to one, so that a single rounding never looks harmless by luck."""
    noise = torch.rand(2 * _POOL, dtype=torch.float64, generator=torch.Generator()) - 0.5
    return noise + noise.sign() / 2


class Rounding(Interceptor):
    """One trial. The same trial of the same call always gives the same result."""

    def __init__(self, precision: Precision, trial: int) -> None:
        super().__init__()
        self.precision, self._overflows, self._is_plain = precision, trial < 0, trial == PLAIN
        self._decomposes = trial < 0 or trial % 4 == 1
        self._unfolding: set[Any] = set()
        self._random = random.Random(trial)
        # Equal values round alike, so their errors need not cancel.
        self._by_value = trial % 2 == 1
        self.gain = _LOUD if trial % 4 >= 2 else 1.0
        # Noise in a mean makes a variance, which damps what follows. Real means are often exact.
        self._spares_sums = trial % 8 in (4, 5)
        self.roundings = int(precision.fused or precision.casts)
        self.met: set[str] = set()  # Of "sum", "variance", and "jump": a rounded value is compared.

    def operand(self, tensor: Tensor) -> Tensor:
        exact = recipes.exact(tensor)
        if not tensor.is_floating_point():
            return exact
        if self.precision.casts:
            cast = tensor.to(self.precision.working).double()
            if not self._spares_sums:
                # A value that becomes a denormal loses more than a roundoff.
                lost = (cast - exact).abs_().nan_to_num_(0, 0)
                usual = self.precision.roundoff * exact.abs() * (cast != exact)
                self._move(exact, torch.maximum(usual, lost))
            elif (
                self._by_value
            ):  # The real cast can make close values equal, which noise never does.
                exact.copy_(cast)
        if self.precision.fused:
            self._move(exact, ROUNDOFFS[tensor.dtype] * exact.abs().nan_to_num_(0, 0))
        if self._by_value and not self._overflows:
            exact.masked_fill_(
                exact.abs() < torch.finfo(torch.float32).tiny * (tensor.dtype != torch.float64), 0
            )
        return exact

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, kernels.plain_name(func)
        is_complex = any(isinstance(arg, Tensor) and arg.is_complex() for arg in args)
        is_exact = _EXACT.fullmatch(name) and not (is_complex and name in ("abs", "sgn"))
        if name == "efficientzerotensor":  # It has no memory, so noise would crash on it.
            return torch.zeros(*args, **kwargs)
        if not kernels.launches_kernel(func):
            return func(*args, **kwargs)
        if is_exact or _only_selects(name, args):
            result = func(*args, **kwargs)
            if self.roundings and _COMPARES.fullmatch(name):
                self.met.add("jump")
            if self._is_plain and _TAKES_CONSTANTS.fullmatch(name) and result.is_floating_point():
                result.copy_(result.to(self.precision.narrowest))  # An epsilon may underflow.
            return result
        if not is_complex and (model := models.of_kernel(name, func, args, kwargs)):
            with self:
                return model()
        if sums.is_sum(name):
            return self._sum(name, func, args, kwargs)
        is_wrapper = (
            kernels.wrapper_key(func, "cpu") == torch._C.DispatchKey.CompositeExplicitAutograd
        )
        if is_wrapper and name not in _WHOLE:
            with contextlib.suppress(RuntimeError, TypeError), self:
                return func._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        if name == "trilinear":
            with self:
                return func._op_dk(
                    torch._C.DispatchKey.CompositeExplicitAutogradNonFunctional, *args, **kwargs
                )
        if (
            self._decomposes
            and func not in self._unfolding
            and (steps := _decomposition(name, func))
        ):
            self._unfolding.add(func)  # Some end in the very kernel that they stand for.
            try:
                with contextlib.suppress(Exception), self:
                    if (result := steps(*args, **kwargs)) is not NotImplemented:
                        return result
            finally:
                self._unfolding.remove(func)
        return self._other(name, func, args, kwargs)

    def blur(self, tensor: Tensor, amount: Tensor) -> Tensor:
        """For an error that a model knows of. It goes straight down where the sums are spared."""
        with torch.utils._python_dispatch._disable_current_modes():
            if self._spares_sums and self._by_value:
                return tensor.detach() - amount
            return self._move(tensor.detach().clone(), amount)

    def _other(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        precision = self.precision
        is_simple = _ARITHMETIC.fullmatch(name) and kwargs.get("alpha", 1) in (1, 2, -1, -2)
        is_function = _FUNCTIONS.fullmatch(name)
        # A fused kernel may cancel inside, which looks like a small change to its operands.
        shake = 0 if is_simple else 2 * precision.inner if is_function else self._step(name)
        self.roundings += bool(shake)
        shake *= "multilabel" not in name or "forward" in name  # It takes a mask as floats.
        written = args[0] if func._schema.is_mutable else None
        as_matrix = _FACTORS.fullmatch(name) is not None
        if as_matrix or _SOLVERS.fullmatch(name):  # Each element is updated once for each row.
            shake *= max(math.sqrt(min(args[0].shape[-2:])) / 2, 1)
        args = (
            [self._shaken(arg, shake, arg is written, as_matrix) for arg in args] if shake else args
        )
        if self._overflows and is_simple and _inexact(args):
            args = [self._as_float(arg) for arg in args]
        result = func(*args, **kwargs)
        for one in _inexact(result)[: 1 if "multilabel" in name else None]:  # It saves a mask.
            size = one.abs().nan_to_num_(0, 0)
            amount = size * self._step(name)
            if _ABSOLUTE.fullmatch(name) or _THROUGH_ONE.fullmatch(name):
                amount += 4 * precision.inner if is_function else self._step(name)
            if not (is_simple or is_function or _is_pointwise(name, func)):
                amount = self._unknown(name, args, one, amount)
            self._round(one, amount, reach=_REACHES.get(name.rpartition("_")[2], 0.99))
        return result

    def _step(self, name: str) -> float:
        """The relative error of one kernel. The margin for a finding is four times this."""
        ulps = self.precision.numerics.ulps.get(name, _USUAL_ULPS * (4 if "special" in name else 1))
        return self.precision.roundoff + ulps * self.precision.inner

    def _unknown(self, name: str, args: Any, result: Tensor, amount: Tensor) -> Tensor:
        """It may sum along any axis, or all of them."""
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        count = max([1, *(max(t.numel() // result.numel(), *t.shape, 1) for t in tensors)])
        if "multilabel" in name:  # Each label meets each class.
            count *= math.prod(tensors[1].shape[-1:])
        size = result.abs().nan_to_num_(0, 0)
        self.met.add("sum")
        unit = self.precision.roundoff if self._keeps_half(name) else self.precision.inner
        if "prod" in name:  # Its roundings are all relative.
            return amount + size * math.sqrt(count) * self.precision.roundoff
        unit *= 6 if _FACTORS.fullmatch(name) else 1  # They iterate.
        drift = min(count * unit / 4, 1) * self.precision.drifts
        return amount + (size + size.square().mean().sqrt() + ("logcum" in name)) * (
            math.sqrt(count) * unit + drift
        )

    def _keeps_half(self, name: str) -> bool:
        legal = sums.is_atomic(name) or name in self.precision.numerics.half_sums
        return self.precision.working in HALVES and (legal or self.precision.half_sums)

    def _sum(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.met.add("sum")
        if self._spares_sums:
            return func(*args, **kwargs)
        precision, numerics = self.precision, self.precision.numerics
        if kwargs.get("dtype") == torch.float64:  # Integers are rounded on their way in.
            args = [args[0].double(), *args[1:]]
        kind = "conv" if name in sums.CONVOLUTIONS else "matmul" if name in sums.PRODUCTS else ""
        partial = precision.roundoff
        if kind and precision.working == torch.float32 and numerics.tf32 & {kind}:
            partial = 2 * TF32
        flushes = kind and precision.working == torch.float16 and numerics.flushes_half_denormals
        if really_flushes := flushes and self._by_value and not self._overflows:
            args = [_flushed(arg) for arg in args]
        all_terms = sums.terms(name, func, args, kwargs)
        whole = sums.is_plain(name) and sums.are_whole(args)
        unit = precision.roundoff if self._keeps_half(name) else precision.inner
        drifts = precision.drifts or unit > precision.inner
        repetitive = drifts and sums.are_repetitive(name, args)
        result = func(*args, **kwargs)
        for one, terms in zip(result if isinstance(result, tuple) else [result], all_terms):
            if one is None or terms is None or not one.numel():
                continue
            size = one.abs().nan_to_num_(0, 0)
            # Partial sums may be rounded to the working type before they meet.
            reach = torch.minimum(size + 2 * terms.typical, terms.total + size)
            amount = reach * (partial + unit * (terms.number - 1).clamp(min=0).sqrt() / 2)
            inexact = (size + 4 * terms.typical > 1 / partial) | (not whole)
            amount *= inexact
            if drifts:
                coherent = terms.total if repetitive else (size - 3 * terms.typical).clamp_(min=0)
                # A bias may start the sum, and swamp small terms.
                if kind == "matmul" and "add" in name:
                    coherent = coherent + (args[0] * kwargs.get("beta", 1)).abs().nan_to_num_(0, 0)
                drift = coherent * (terms.number * unit / 4).clamp(max=0.25) * inexact
                if self._by_value and not self._overflows:  # It goes one way in every element.
                    share = self._random.choice((-1, 1)) * self._random.uniform(0.5, 1.5)
                    one.sub_(one.sgn() * drift * self.gain * share)
                else:
                    amount += drift
            if sums.resamples(name):
                side = max(n for tensor in (one, args[0]) for n in tensor.shape[2:])
                amount += terms.total * (partial / 2 + 4 * side * precision.inner)
            if kind == "conv" and numerics.winograd and _may_transform(func, args):
                mixing = terms.typical.max() * _WINOGRAD * precision.roundoff
                amount += mixing.clamp(max=0.12) if whole else mixing
            if self._overflows:
                self._overflow_sum(name, one, size + 3 * terms.typical, terms)
                if (
                    name == "cumsum" and one.dim() and one.is_floating_point()
                ):  # It is carried along.
                    one.add_(one.where(one.isinf(), 0).cumsum(args[1]))
            self._round(one, amount + 2.0**-15 * bool(flushes and not whole))
            if really_flushes:  # An exact zero matters to what follows, such as a ReLU's gradient.
                one.copy_(_flushed(one))
        return result

    def _overflow_sum(self, name: str, result: Tensor, reach: Tensor, terms: Terms) -> None:
        is_mean = name.startswith(("mean", "embedding_bag", "nll_loss")) and "backward" not in name
        scale = terms.number if is_mean and not self.precision.widens else 1  # It may divide last.
        partials = torch.minimum(reach, terms.total) * scale
        too_large = (partials > self.precision.largest) & result.isfinite()
        if result.is_floating_point():
            result.copy_(torch.where(too_large, result.sign().add_(0.5).sign_() * math.inf, result))

    def _as_float(self, arg: Any) -> Any:
        """Beside a float, a tensor of counts is converted to the working type, and may overflow."""
        if not isinstance(arg, Tensor) or arg.dtype != torch.int64:
            return arg
        return torch.where(
            arg.abs() > self.precision.largest, arg.double() * math.inf, arg.double()
        )

    def _shaken(self, arg: Any, step: float, in_place: bool, as_matrix: bool) -> Any:
        if (
            not isinstance(arg, Tensor)
            or arg.dtype not in (torch.float64, torch.complex128)
            or not arg.numel()
        ):
            return arg
        size = arg.abs().nan_to_num_(0, 0)
        size = (
            size.amax((-2, -1), keepdim=True).expand_as(size)
            if as_matrix and arg.dim() > 1
            else size
        )
        return self._move(arg if in_place else arg.resolve_conj().clone(), size * step)

    def _round(self, result: Tensor, amount: Tensor, reach: float = 0.99) -> None:
        self.roundings += 1
        if self._is_plain:
            if result.is_floating_point():
                result.copy_(result.to(self.precision.narrowest))
        elif self._overflows:
            too_large = result.abs() > reach * self.precision.largest
            result.copy_(torch.where(too_large, result * math.inf, result))
        else:
            self._move(result, amount.add_(result != 0, alpha=self.precision.floor))

    def _move(self, tensor: Tensor, amount: Tensor) -> Tensor:
        """In place. A value that is not zero by cancellation keeps its sign."""
        if self._overflows or not tensor.numel():
            return tensor
        if tensor.is_complex():
            for part in tensor.real, tensor.imag:
                self._move(part, amount)
            return tensor
        noise = self._noise_by_value(tensor) if self._by_value else self._noise_by_place(tensor)
        moved = torch.addcmul(tensor, amount, noise, value=self.gain)
        is_tiny = (amount <= 2 * self.precision.floor) & (moved * tensor.sign() < 0)
        return tensor.copy_(moved.masked_fill_(is_tiny, 0))

    def _noise_by_place(self, tensor: Tensor) -> Tensor:
        start, count = self._random.randrange(_POOL), tensor.numel()
        noise = _noise_pool()[start : start + min(count, _POOL)]
        return (noise if count <= _POOL else noise.repeat(count // _POOL + 1)[:count]).view(
            tensor.shape
        )

    def _noise_by_value(self, tensor: Tensor) -> Tensor:
        """A hash of the digits that the working type keeps."""
        bits = tensor.double().resolve_neg().view(torch.int64)
        dropped = 53 + round(math.log2(self.precision.roundoff))
        digits = (bits + (1 << dropped - 1)).bitwise_and_(2**52 - 1).bitwise_right_shift_(dropped)
        digits.mul_(self._random.randrange(1, _POOL, 2)).add_(self._random.randrange(_POOL))
        noise = _noise_pool().take(digits.bitwise_and_(2**14 - 1))
        noise.view(torch.int64).bitwise_xor_(bits & _SIGN)
        return noise


def _inexact(result: Any) -> list[Tensor]:
    results = result if isinstance(result, tuple | list) else [result]
    tensors = (one for one in results if isinstance(one, Tensor) and one.numel())
    return [one for one in tensors if one.is_floating_point() or one.is_complex()]


def _decomposition(name: str, func: Any) -> Any:
    """Torch's own account of what a fused kernel does inside, for one that has no model here."""
    is_known = _ARITHMETIC.fullmatch(name) or _FUNCTIONS.fullmatch(name) or name in _WHOLE
    is_quadratic = "fft" in name or name == "cumprod"  # Its account is, in time and memory.
    if is_known or func._schema.is_mutable or is_quadratic:
        return None
    if _is_pointwise(name, func) and not _CANCELS_INSIDE.fullmatch(name):
        return None
    return torch._decomp.decomposition_table.get(func)


def _only_selects(name: str, args: Sequence[Any]) -> bool:
    if name == "scatter_reduce":
        return args[4] in ("amax", "amin")
    return name.startswith("index_put") and not any(arg is True for arg in args[3:4])


def _is_pointwise(name: str, func: Any) -> bool:
    """Torch's tag is missing from most activations' gradients."""
    if getattr(torch.Tag, "pointwise", None) in func.tags:
        return True
    words = "elu|hard|soft(plus|shrink)|sigmoid|tanh|loss|entropy|mish|silu"
    return re.search(words, name) is not None and not name.startswith("multi")


def _flushed(arg: Any) -> Any:
    is_float = isinstance(arg, Tensor) and arg.is_floating_point()
    return arg.masked_fill(arg.abs() < 2.0**-14, 0) if is_float else arg


def _may_transform(func: Any, args: Sequence[Any]) -> bool:
    named = dict(zip((parameter.name for parameter in func._schema.arguments), args))
    is_dense = {*named["stride"], *named["dilation"]} == {1}
    return is_dense and math.prod(named["weight"].shape[2:]) > 1
