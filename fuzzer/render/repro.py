"""Renders a case as repro.py: a script that needs only torch."""

from collections.abc import Callable

from fuzzer.corpus.finding import Case, Finding
from fuzzer.ops.table import OPS
from fuzzer.program import switches
from fuzzer.program.layouts import PLAIN
from fuzzer.program.outcomes import SILENT, Mismatch
from fuzzer.program.steps import FLOAT_TYPES, Action, Call, Input, Ref, Step
from fuzzer.render.source import helpers_for
from fuzzer.render.statements import Statements, indented, variable

_HANG_SECONDS, _OTHER_SECONDS = 30, 600
_SYNCHRONIZE = "backend.synchronize()"
_CPU = '"cpu"'


def render(case: Case, finding: Finding) -> str:
    body = "\n".join(_Body(case).lines())
    code = "\n\n".join([*helpers_for(body), body])
    seconds = _HANG_SECONDS if case.failure.symptom == "hang" else _OTHER_SECONDS
    recorded = case.stack.switches
    headline = "".join(c for c in finding.headline if c.isprintable() and c not in '"\\')
    lines = [
        f'"""{headline}',
        "",
        'Usage: python repro.py [DEVICE]. It exits 0 on a healthy device.\n"""',
        "import faulthandler",
        *["import math"] * ("math." in code),
        *["import os"] * bool(switches.portable(recorded) or finding.setup or finding.imports),
        "import sys",
        "",
        *(f"os.environ.setdefault({k!r}, {v!r})" for k, v in switches.portable(recorded).items()),
        *(f"# Found with {k}={v}" for k, v in recorded.items() if k in switches.MACHINE_SWITCHES),
        "import torch",
        *["import torch.nn.attention"] * ("torch.nn.attention" in code),
        *["import torch.nn.functional as F"] * ("F." in code),
        "",
        *(
            switches.flag_statement(*flag)
            for flag in switches.changed_flags(case.stack.flags).items()
        ),
        *finding.setup.strip().splitlines(),
        *finding.imports.splitlines(),
        f"faulthandler.dump_traceback_later({seconds}, exit=True)  # Ends a hang.",
        f"device = torch.device(sys.argv[1] if sys.argv[1:] else {case.stack.device!r})",
        *_backend(case, code),
    ]
    return "\n".join(lines) + "\n\n" + code + "\n"


def _backend(case: Case, code: str) -> list[str]:
    if "backend." not in code:
        return []
    lines = ["backend = getattr(torch, device.type)"]
    if "backend.empty_cache" in code:
        lines.append('backend.empty_cache = getattr(backend, "empty_cache", lambda: None)')
    return lines + ["backend.set_device(device)"] * (":" in case.stack.device)


class _Body:
    def __init__(self, case: Case) -> None:
        self._case, self._program, self._failure = case, case.program, case.failure
        self._write = Statements(case.program)
        self._mismatch = case.failure.mismatch or Mismatch(0, (), 0, rtol=0.05, atol=0.05)
        self._compares = case.failure.symptom in SILENT
        self._waits = [] if case.stack.device == "cpu" else [_SYNCHRONIZE]
        self._later: list[str] = []

    def lines(self) -> list[str]:
        lines = []
        for count, steps in self._program.segments():
            block = [line for step in steps for line in self._step(step)]
            loop = f"for _ in range({self._write.argument(count)}):"
            lines += block if count == 1 else [loop, *indented(block)]
        if not self._program.steps:
            lines.append("torch.zeros(1).to(device).cpu()")
        if self._program.deferred or not (self._compares or lines[-1] == _SYNCHRONIZE):
            lines += self._waits
        lines += self._later
        if (tries := self._case.rate.tries_to_see(0.99999)) > 1:
            lines = [
                f"for attempt in range({tries}):  # It failed in {self._case.rate}.",
                *indented(lines),
            ]
        return [*self._write.sizes(), *lines, 'print("ok")']

    def _step(self, step: Step) -> list[str]:
        failing = step.name == self._failure.step
        if isinstance(step, Input):
            return self._input(step, failing)
        if isinstance(step, Action):
            return [self._write.action(step)]
        assert isinstance(step, Call)
        before, after = self._checks(step) if failing and self._compares else ([], [])
        lines = self._write.run(step)
        if step.backward and (not failing or self._failure.backward):
            lines += self._write.backward(step)
        if failing and self._failure.phase == "download" and not self._compares:
            after = [f"storage({self._result(step, self._write.tensor)}).cpu()"]
        if self._program.deferred:
            self._later += before + after
            return lines
        reads_at_once = self._compares and failing and "non_blocking" not in step.kwargs
        return [*before, *lines, *([] if reads_at_once else self._waits), *after]

    def _input(self, step: Input, failing: bool) -> list[str]:
        name, made = variable(step.name), self._write.host_input(step)
        if not self._keeps_host(step) and not failing:
            return [f"{name} = {self._write.upload(step, made)}"]
        lines = [f"{name}_host = {made}", f"{name} = {self._write.upload(step, f'{name}_host')}"]
        if failing and self._compares:
            lines += self._unchanged(f"{name}_host", name, step.layout == PLAIN)
        elif failing and self._failure.phase == "download":
            lines.append(f"storage({name}).cpu()")
        return lines

    def _keeps_host(self, step: Step) -> bool:
        """Whether the comparison can use the input as it was made, and need not download it."""
        if not self._compares or not isinstance(step, Input):
            return False
        if self._mismatch.victim:
            return self._program.deferred and step.name == self._mismatch.victim.name
        calls = self._program.calls()
        uses = any(c.name == self._failure.step and Ref(step.name) in c.operands() for c in calls)
        return uses and not any(OPS[c.op].writes for c in calls if c.name != self._failure.step)

    def _unchanged(self, host: str, tensor: str, plain: bool) -> list[str]:
        if plain:
            return [f"got, expected = {tensor}.cpu(), {host}", *self._verdict()]
        return [f"got, expected = storage({tensor}).cpu(), storage({host})", *self._verdict()]

    def _checks(self, call: Call) -> tuple[list[str], list[str]]:
        """What goes before the failing call, and what goes after it."""
        if victim := self._mismatch.victim:
            tensor, step = self._write.tensor(victim), self._program.step(victim.name)
            if self._keeps_host(step) and isinstance(step, Input):
                return [], self._unchanged(f"{tensor}_host", tensor, step.layout == PLAIN)
            before = [f'before = storage({tensor}).to("cpu", copy=True)']
            after = [f"got, expected = storage({tensor}).cpu(), before"]
            if OPS[call.op].writes and victim in call.args[:3]:  # Only its gaps must be unchanged.
                view = f"{tensor}.shape, {tensor}.stride(), {tensor}.storage_offset()"
                after.append(f"expected.as_strided({view}).copy_(got.as_strided({view}))")
            return before, after + self._verdict()
        before = [self._reference_operand(call, ref) for ref in call.operands()]
        formula = OPS[call.op].formula if self._mismatch.by_formula else None
        reference = self._write.expression(call, _reference_name, True, formula)
        before.append(f"{_reference_name(Ref(call.name))} = {reference}")
        return before, self._comparison(call)

    def _reference_operand(self, call: Call, ref: Ref) -> str:
        tensor = self._write.tensor(ref)
        step = self._program.step(ref.name)
        source = f"exact(move({tensor}, {_CPU}))"
        if isinstance(step, Input) and self._keeps_host(step):
            widens = (step.dtype or self._program.dtype) in FLOAT_TYPES[:3] and step.layout == PLAIN
            source = f"{tensor}_host.double()" if widens else f"exact({tensor}_host)"
            if step.dtype not in (None, *FLOAT_TYPES) and step.layout == PLAIN and not step.written:
                source = f"{tensor}_host"
        line = f"{_reference_name(ref)} = {source}"
        is_leaf = self._failure.backward and call.backward and ref in call.backward.operands
        return line + ".requires_grad_()" * bool(is_leaf)

    def _result(self, call: Call, tensor: Callable[[Ref], str]) -> str:
        index = self._mismatch.result
        if self._failure.backward:
            return f"gradients[{index}]"
        if OPS[call.op].several:
            return f"{tensor(Ref(call.name)).removesuffix('[0]')}[{index}]"
        if index and not call.tiles:  # An operand that it writes.
            return self._write.argument(call.args[OPS[call.op].writes[index - 1]], tensor)
        return tensor(Ref(call.name))

    def _comparison(self, call: Call) -> list[str]:
        op, index = OPS[call.op], self._mismatch.result
        got, expected = self._result(call, self._write.tensor), self._result(call, _reference_name)
        if self._failure.backward and call.backward:
            result = _reference_name(Ref(call.name)) + "[0]" * op.several
            leaf = _reference_name(call.backward.operands[index])
            expected = f"torch.autograd.grad({result}, {leaf}, exact(gradient))[0]"
        if call.tiles:
            tiles = self._write.argument(call.tiles)
            which = ("0", f"({tiles}) // 2", "-1")[index]
            got = f"{got}.unflatten(0, ({tiles}, -1))[{which}].clone()"
        plain = all(step.layout == PLAIN for step in self._program.inputs())
        views = any(OPS[other.op].view for other in self._program.calls())
        may_have_gaps = views or not plain or (call.backward and call.backward.layout != PLAIN)
        got = f"move({got}, {_CPU})" if may_have_gaps else f"{got}.cpu()"
        lines = [f"got, expected = {got}, {expected}"]
        if op.random:
            lines.append(
                f"got, expected = (moments(t, {op.random[0]}, {op.random[1]}) for t in (got, expected))"
            )
            return [*lines, *self._verdict(f"torch.tensor([1, 1, 0]) * {self._mismatch.atol}")]
        if op.picks and not self._failure.backward and not call.kwargs.get("stable"):
            if index or not op.several:  # Any index among ties is right.
                source, dim = (
                    _reference_name(call.operands()[0]),
                    self._write.argument(call.kwargs.get("dim")),
                )
                lines.append(
                    f"got, expected = (picked({source}, t, {dim}) for t in (got, expected))"
                )
        if self._mismatch.worst_only:
            lines.append(
                f"got, expected = got[{self._mismatch.worst}], expected[{self._mismatch.worst}]"
            )
        return lines + self._verdict()

    def _verdict(self, allowed: str | None = None) -> list[str]:
        rtol, atol = self._mismatch.rtol, self._mismatch.atol
        if allowed:
            test = f"~((got - expected).abs() <= {allowed})"
        elif rtol or atol:
            test = f"~torch.isclose(got.double(), expected.double(), rtol={rtol}, atol={atol}, equal_nan=True)"
        else:
            test = "(got != expected.to(got.dtype)) & ~(got.isnan() & expected.isnan())"
        shapes = [
            "assert got.shape == expected.shape, f'got {got.shape}, expected {expected.shape}'"
        ]
        return [
            *shapes * self._mismatch.got.startswith("shape"),
            f"wrong = {test}",
            "if wrong.any():",
            '    sys.exit(f"{wrong.sum()} of {wrong.numel()} elements are wrong: "',
            '             f"got {got[wrong][:4].tolist()}, expected {expected[wrong][:4].tolist()}")',
        ]


def _reference_name(ref: Ref) -> str:
    return f"{ref.name}{ref.index or ''}_ref"
