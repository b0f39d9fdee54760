"""A program's steps as Python statements."""

import math
from collections.abc import Callable

from fuzzer.backends import backend_of
from fuzzer.ops import forms
from fuzzer.ops.table import OPS, is_custom
from fuzzer.program.sizes import Size, substitute
from fuzzer.program.stacks import Stack
from fuzzer.program.steps import (
    PAUSE_SECONDS,
    Action,
    Arg,
    Call,
    Constant,
    DType,
    Place,
    Program,
    Ref,
    Slice,
)
from fuzzer.render.source import helper_names

_RESERVED = {
    "torch",
    "math",
    "os",
    "sys",
    "device",
    "got",
    "expected",
    "gradient",
    "gradients",
    "backend",
    "time",
    "wrong",
    "before",
    "region",
    "firsts",
}
_ATTRIBUTES = ("T", "H", "mT", "mH")
_SPACES = {"Tensor": "torch.Tensor.", "aten": "torch.ops.aten.", "composite": ""}


def variable(name: str) -> str:
    return f"{name}_" if name in _RESERVED | helper_names() else name


def indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


class Statements:
    def __init__(self, program: Program, stack: Stack) -> None:
        self.program, self._stack = program, stack
        self._differentiates = any(call.backward for call in program.calls())
        self._ones = {name: 1 for name, size in program.sizes.items() if size == 1}

    def sizes(self) -> list[str]:
        sizes = {name: str(size) for name, size in self.program.sizes.items() if size != 1}
        return [f"{', '.join(sizes)} = {', '.join(sizes.values())}"] * bool(sizes)

    def tensor(self, ref: Ref) -> str:
        step = self.program.step(ref.name)
        several = isinstance(step, Call) and OPS[step.op].several
        return variable(ref.name) + (f"[{ref.index}]" if several else "")

    def argument(
        self, arg: Arg, tensor: Callable[[Ref], str] | None = None, reference: Call | None = None
    ) -> str:
        if isinstance(arg, Ref):
            return (tensor or self.tensor)(arg)
        if isinstance(arg, tuple):
            items = [self.argument(item, tensor, reference) for item in arg]
            period = next((n for n in range(1, 6) if items == items[:n] * (len(items) // n)), 0)
            if period and len(items) > 8:
                return f"({', '.join(items[:period])},) * {len(items) // period}"
            return f"({', '.join(items)}{',' * (len(items) == 1)})"
        if isinstance(arg, Size):
            return str(substitute(arg, self._ones))
        if isinstance(arg, DType):
            name: str = arg.name or self.program.dtype
            if reference and not OPS[reference.op].exact:
                name = "float64" if "float" in name else name.replace("complex64", "complex128")
            return f"torch.{name}"
        if isinstance(arg, Slice):
            return f"slice{self.argument((arg.start, arg.stop, arg.step))}"
        if isinstance(arg, Constant):
            return "..." if arg.name == "Ellipsis" else f"torch.{arg.name}"
        if isinstance(arg, Place):
            return '"cpu"' if arg.host or reference else "device"
        if isinstance(arg, float) and not math.isfinite(arg):
            return f'float("{arg}")'
        return repr(arg)

    def expression(
        self,
        call: Call,
        tensor: Callable[[Ref], str] | None = None,
        reference: bool = False,
        function: str | None = None,
    ) -> str:
        of = call if reference else None
        op, kwargs = forms.spelling(forms.functional(call) if reference else call)
        args = [self.argument(arg, tensor, of) for arg in call.args]
        if call.tiles and not reference:
            args[0] += f".repeat({self.argument(call.tiles)}, 1)"
        args += [f"{name}={self.argument(arg, tensor, of)}" for name, arg in kwargs.items()]
        if is_custom(call.op):
            function = call.op.replace(".", "_") + "_reference" * reference
        if call.op == "Tensor.__getitem__" and len(args) == 2:
            return f"{args[0]}[{args[1]}]"
        if op.startswith("Tensor.") and call.args and isinstance(call.args[0], Ref):
            name = op.removeprefix("Tensor.")
            text = f"{args[0]}.{name}" + f"({', '.join(args[1:])})" * (name not in _ATTRIBUTES)
        else:
            space, _, name = op.partition(".")
            text = f"{function or _SPACES.get(space, f'{space}.') + name}({', '.join(args)})"
        return f"torch.tensor({text})" if OPS[call.op].number else text

    def run(self, call: Call) -> list[str]:
        lines = []
        for ref in call.backward.operands if call.backward else ():
            if self.tensor(ref) != variable(ref.name):
                lines.append(f"{variable(ref.name)} = list({variable(ref.name)})")
            lines.append(f"{self.tensor(ref)} = {self.tensor(ref)}.detach().requires_grad_()")
        modes = []
        # Its operands may still belong to an earlier step's graph, and autograd refuses such writes.
        if forms.written(call) and not call.backward and self._differentiates:
            modes.append("torch.no_grad()")
        if call.autocast:
            modes.append(f"torch.autocast(device.type, torch.{call.autocast})")
        if call.attention:
            backend = f"torch.nn.attention.SDPBackend.{call.attention}"
            modes.append(f"torch.nn.attention.sdpa_kernel({backend})")
        statements = self.assignment(call, variable(call.name), self.expression(call), self.tensor)
        return lines + (
            [f"with {', '.join(modes)}:", *indented(statements)] if modes else statements
        )

    def assignment(
        self,
        call: Call,
        name: str,
        expression: str,
        tensor: Callable[[Ref], str],
        reference: bool = False,
    ) -> list[str]:
        """Some writers return nothing."""
        writes_first = 0 in OPS[call.op].writes or (call.in_place and not reference)
        if (
            writes_first
            and not is_custom(call.op)
            and (call.op == "Tensor.__setitem__" or "._" in call.op)
        ):
            first = call.args[0]
            target = first[0] if isinstance(first, tuple) and not OPS[call.op].several else first
            return [expression, f"{name} = {self.argument(target, tensor)}"]
        return [f"{name} = {expression}"]

    def region(self, group: list[Call]) -> list[str]:
        inputs = ", ".join(map(self.tensor, forms.inputs_of(group)))
        results = ", ".join(variable(call.name) for call in group)
        body = [f"{variable(call.name)} = {self.expression(call)}" for call in group]
        function = forms.REGION_FUNCTIONS[str(group[0].region)]
        return [
            f"def region({inputs}):",
            *indented([*body, f"return [{results}]"]),
            f"[{results}] = {function}(region, [{inputs}], device)",
        ]

    def reads(self, call: Call) -> list[str]:
        name = variable(call.name)
        return [f"[part.cpu() for part in {name}]" if OPS[call.op].several else f"{name}.cpu()"]

    def action(self, step: Action) -> list[str]:
        if step.target:
            return [f"del {variable(step.target.name)}"]
        if step.op == "sweep":
            return [
                f"for place in filter(None, bad_places(device, {step.count}, {self.argument(step.elements)})):",
                '    sys.exit(f"Its memory is wrong: {place}")',
            ]
        if step.op == "pause":
            return [f"time.sleep({2 * PAUSE_SECONDS})  # It dies a moment later."]
        if not self._stack.opaque:
            filled = f"torch.full(({self.argument(step.elements)},), math.nan, device=device)"
            dirty = f"{filled}  # Freed at once, for the next result to land in."
            return [dirty if step.op == "dirty" else f"backend.{step.op}()"]
        if step.op == "synchronize" and (wait := backend_of(self._stack).wait):
            return [f"if device.type == {self._stack.type!r}:", *indented([wait])]
        return []
