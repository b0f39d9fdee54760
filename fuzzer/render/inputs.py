"""A program's inputs as Python expressions: in plain torch where that will do, or else by helpers."""

import math
import re
from collections.abc import Mapping

from fuzzer.program.cases import Case
from fuzzer.program.layouts import PLAIN, Layout
from fuzzer.program.outcomes import SavedTensor
from fuzzer.program.sizes import Shape, shape_of
from fuzzer.program.steps import FLOAT_TYPES, Call, Input, Ref, Values
from fuzzer.render.statements import Statements

_POOL = 65521  # Past so many elements, the recipes repeat their values.
_MOST_LITERALS = 12


class Inputs:
    def __init__(
        self, write: Statements, case: Case, saved: Mapping[str, SavedTensor] | None
    ) -> None:
        """With `saved`, the plain form is wanted, which need only be like the case."""
        self._write, self._program, self._case = write, case.program, case
        self._saved, self._is_plain = saved or {}, saved is not None
        self._move = "sliced" if case.stack.opaque else "move"

    def has_view(self, step: Input) -> bool:
        return (
            self._is_plain
            and not (step.on_host or step.pinned)
            and self._view(step, "") is not None
        )

    def host(self, step: Input) -> str:
        dtype, shape = step.dtype or self._program.dtype, self._shape(step.shape)
        made = self._literal(step.name, f"torch.{dtype}") if step.layout.expanded is None else None
        made = made or self._recipe(
            step.values,
            self._write.argument(step.shape),
            shape,
            f"torch.{dtype}",
            dtype in FLOAT_TYPES,
        )
        return made if self.has_view(step) else _laid_out(made, step.layout, shape)

    def upload(self, step: Input, host: str) -> str:
        options = ", non_blocking=True" * step.non_blocking
        if step.layout == PLAIN:
            host += ".pin_memory()" * step.pinned
            return host if step.on_host else f"{host}.to(device{options})"
        if self.has_view(step):
            return f"{self._view(step, host)}"
        if self._case.stack.opaque or not (step.pinned or step.non_blocking):
            return host if step.on_host else f"{self._move}({host}, device)"
        base, shape = f"storage({host})" + ".pin_memory()" * step.pinned, self._shape(step.shape)
        view = f".as_strided({shape}, {step.layout.strides(shape)}, {step.layout.offset})"
        return base + ("" if step.on_host else f".to(device{options})") + view

    def backward(self, call: Call, may_lack: bool) -> list[str]:
        """Leaves the result's gradient, on the host, in `gradient`."""
        assert call.backward
        result, layout, shape = (
            self._write.tensor(Ref(call.name)),
            call.backward.layout,
            self._shape(call.shape or ()),
        )
        makes_complex = re.search("ft|polar|complex|cfloat|cdouble|eig", call.op)
        is_real = (
            call.shape is not None and self._program.dtype in FLOAT_TYPES and not makes_complex
        )
        made = self._recipe(
            call.backward.values, f"{result}.shape", shape, f"{result}.dtype", is_real
        )
        moved = "gradient.to(device)" if layout == PLAIN else f"{self._move}(gradient, device)"
        leaves = self._write.argument(call.backward.operands)
        return [
            f"gradient = {_laid_out(made, layout, shape)}",
            f"gradients = torch.autograd.grad({result}, {leaves}, {moved}{', allow_unused=True' * may_lack})",
        ]

    def _shape(self, shape: Shape) -> tuple[int, ...]:
        return shape_of(shape, self._program.sizes)

    def _literal(self, name: str, dtype: str) -> str | None:
        saved = self._saved.get(name)
        if (
            not saved
            or not 0 < len(saved.values) == math.prod(saved.shape) <= _MOST_LITERALS
            or len(self._program.calls()) > 1
        ):
            return None
        digits = {"float16": 5, "bfloat16": 4, "float32": 9}.get(
            saved.dtype, 17
        )  # Enough to give it back.
        items = [
            self._write.argument(float(f"{v:.{digits}g}") if isinstance(v, float) else v)
            for v in saved.values
        ]
        for size in reversed(saved.shape):
            items = [f"[{', '.join(items[n : n + size])}]" for n in range(0, len(items), size)]
        return f"torch.tensor({items[0]}, dtype={dtype})"

    def _recipe(
        self, values: Values, shape: str, sizes: tuple[int, ...], dtype: str, is_real: bool
    ) -> str:
        any_will_do = self._is_plain and not self._case.silent
        if values.kind == "uniform" and is_real and (math.prod(sizes) <= _POOL or any_will_do):
            assert isinstance(values.high, int | float)
            span = values.high - values.low
            drawn = f"torch.rand({shape}, generator=torch.Generator().manual_seed({values.seed}))"
            if (values.low, values.high) == (-2, 2):
                return f"({drawn} * 4 - 2)" + f".to({dtype})" * (dtype != "torch.float32")
            return f"({drawn}.double() * {span!r} + {values.low!r}).float().to({dtype})"
        low = values.axis if values.kind == "distinct" else values.low
        ends = f"{self._write.argument(low)}, {self._write.argument(values.high)}"
        return f"{values.kind}({values.seed}, {shape}, {ends}, {dtype})"

    def _view(self, step: Input, host: str) -> str | None:
        """The upload of a layout that one view makes."""
        rank, layout, up = (
            len(step.shape),
            step.layout,
            f".to(device{', non_blocking=True' * step.non_blocking})",
        )
        if not rank or layout == PLAIN:
            return None
        if layout == Layout(offset=layout.offset):
            padded = f"torch.nn.functional.pad({host}.flatten(), ({layout.offset}, 0))"
            return f"{padded}{up}[{layout.offset}:].view({self._write.argument(step.shape)})"
        if layout == Layout("transposed") and rank > 1:
            return f"{host}.mT.contiguous(){up}.mT"
        if layout == Layout("channels_last") and rank > 2:
            return f"{host}.movedim(1, -1).contiguous(){up}.movedim(-1, 1)"
        if layout.stepped is not None and layout == Layout(stepped=layout.stepped):
            axis = layout.stepped % rank
            return f"{host}.repeat_interleave(2, {axis}){up}[{':, ' * axis}::2]"
        return None


def _laid_out(host: str, layout: Layout, shape: tuple[int, ...]) -> str:
    if layout == PLAIN:
        return host
    return f"strided({host}, strides={layout.strides(shape)}, offset={layout.offset})"
