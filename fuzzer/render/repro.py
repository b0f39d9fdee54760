"""Renders a case as repro.py: a script that needs only torch."""

import re
from collections.abc import Callable

from fuzzer.backends import backend_of, switches
from fuzzer.corpus.finding import Finding
from fuzzer.ops import forms
from fuzzer.ops.table import OPS, is_custom
from fuzzer.program.flags import changed_flags, flag_statement
from fuzzer.program.layouts import PLAIN
from fuzzer.program.outcomes import SILENT, Mismatch
from fuzzer.program.stacks import Stack
from fuzzer.program.steps import FLOAT_TYPES, INTEGER_TYPES, Action, Call, Input, Ref, Step
from fuzzer.render.inputs import Inputs
from fuzzer.render.source import helpers_for
from fuzzer.render.statements import Statements, indented, variable

WRONG = " wrong: "  # In what a script says of a wrong result, unless it leaves the words to torch.
_WATCHDOG = "faulthandler.dump_traceback_later(30, exit=True)  # Ends a hang."
_USES_BACKEND = re.compile(r"\bbackend\.")
_BACKEND = "backend = getattr(torch, device.type)"
_SYNCHRONIZE = "backend.synchronize()"
_FACTS = {  # A test for each, and what to say.
    "shape": (
        "got.shape != expected.shape or got.cpu().shape != expected.shape",
        "got shape {got.shape}, expected {expected.shape}",
    ),
    "dtype": (
        "str(got.dtype) != EXPECTED",
        "its dtype is {got.dtype}",
    ),
    "missing": ("got is None", "there is no gradient"),
}
_CPU = '"cpu"'
# The set-up file may hold secrets, so it is never copied.
_SETUP = [
    'if sys.argv[1:] and sys.argv[-1].endswith(".py"):',
    '    runpy.run_path(sys.argv.pop(), run_name="setup")',
    "else:",
    '    print("No set-up file was given, so the fault may not show.", file=sys.stderr)',
]


def render(finding: Finding) -> str:
    case, stack = finding.case, finding.case.stack
    body = "\n".join(_Body(finding).lines())
    code = "\n\n".join([*helpers_for(body), body])
    portable = switches.portable(stack.switches)
    headline = "".join(c for c in finding.headline if c.isprintable() and c not in '"\\')
    hangs = "hang" in (case.failure.symptom, *case.ways) or case.failure.symptom == "freeze"
    modules = {
        "contextlib": "contextlib." in code,
        "faulthandler": hangs,
        "math": "math." in code,
        "os": portable or "os." in finding.imports,
        "runpy": stack.setup,
        "sys": True,
        "time": "time." in code,
    }
    lines = [
        f'"""{headline}"""',
        *[f"# Usage: {usage(finding)}"] * bool(stack.setup),
        *(f"import {name}" for name, is_used in modules.items() if is_used),
        *(f"os.environ.setdefault({k!r}, {v!r})" for k, v in portable.items()),
        *(f"# Found with {k}={v}" for k, v in stack.switches.items() if k not in portable),
        *["# Found with other variables from --env, which are not recorded."]
        * bool(stack.variables),
        "import torch",
        *["import torch.nn.attention"] * ("torch.nn.attention" in code),
        *["import torch.nn.functional as F"] * ("F." in code),
        "",
        *(flag_statement(*flag) for flag in changed_flags(stack.flags).items()),
        *_SETUP * bool(stack.setup),
        *finding.imports.splitlines(),
        *[_WATCHDOG] * hangs,
        f"device = torch.device(sys.argv[1] if sys.argv[1:] else {stack.device!r})",
        *_backend(stack, code),
    ]
    text = "\n".join(lines) + "\n" * (1 + code.startswith("def")) + code + "\n"
    if len(_USES_BACKEND.findall(text)) == 1:
        text = _USES_BACKEND.sub("getattr(torch, device.type).", text.replace(f"{_BACKEND}\n", ""))
    return text


def usage(finding: Finding) -> str:
    return "python repro.py [DEVICE]" + " SETUP.py" * bool(finding.case.stack.setup)


def _backend(stack: Stack, code: str) -> list[str]:
    lines = []
    if opening := backend_of(stack).opening:
        lines += [f"if device.type == {stack.type!r}:", *indented(opening.splitlines())]
    if backend_of(stack).computes_on_host:
        lines.append(f"torch.set_num_threads({stack.threads})")
    if "backend." not in code:
        return lines
    lines.append(_BACKEND)
    if "backend.empty_cache" in code:
        lines.append('backend.empty_cache = getattr(backend, "empty_cache", lambda: None)')
    return lines + ["backend.set_device(device)"] * (":" in stack.device)


class _Body:
    def __init__(self, finding: Finding) -> None:
        case = finding.case
        self._case, self._program, self._failure = case, case.program, case.failure
        # A check of a whole storage needs the very layout.
        self._plain = finding.plain and not (case.failure.mismatch and case.failure.mismatch.victim)
        self._write = Statements(case.program, case.stack)
        self._inputs = Inputs(self._write, case, finding.tensors if self._plain else None)
        self._inlined: dict[Ref, str] = {}
        self._mismatch = case.failure.mismatch or Mismatch(0, (), 0, rtol=0.05, atol=0.05)
        self._compares = case.failure.symptom in SILENT
        self._opaque = case.stack.opaque
        waits = case.stack.type != "cpu" and (case.program.deferred or not self._opaque)
        self._waits = self._write.action(Action("wait", "synchronize")) if waits else []
        self._later: list[str] = []

    def lines(self) -> list[str]:
        lines = []
        for count, steps in self._program.segments():
            block = [line for step in steps for line in self._step(step)]
            loop = f"for _ in range({self._write.argument(count)}):"
            lines += block if count == 1 else [loop, *indented(block or ["pass"])]
        if not self._program.steps:
            lines.append("torch.zeros(1).to(device).cpu()")
        if self._program.deferred or not (self._compares or lines[-1] == _SYNCHRONIZE):
            lines += self._waits
        lines += self._later
        if not self._case.rate.is_certain and not self._case.first_call:
            tries = self._case.rate.tries_to_see(0.99999)
            if self._failure.symptom == "hang":  # Many healthy tries must not add up to one.
                lines.insert(0, _WATCHDOG)
            lines = [
                f"for attempt in range({tries}):  # It failed in {self._case.rate}.",
                *indented(lines),
            ]
        firsts = ["firsts = {}"] * (self._mismatch.kind == "unsteady")
        return [*self._write.sizes(), *firsts, *lines, 'print("ok")']

    def _step(self, step: Step) -> list[str]:
        failing = step.name == self._failure.step
        if isinstance(step, Input):
            return self._input(step, failing)
        if isinstance(step, Action):
            return self._write.action(step)
        assert isinstance(step, Call)
        if step.region and self._failure.region:
            return self._region(forms.regions_of(self._program.steps).get(step.name, []))
        before, after = self._checks(step) if failing and self._compares else ([], [])
        lines = self._write.run(step)
        differentiates = step.backward and (not failing or self._failure.backward)
        if self._opaque and (differentiates or not after):  # It computes only what is read.
            reads = self._later if self._program.deferred else lines
            reads += self._write.reads(step)
        if differentiates:
            lines += self._inputs.backward(step, may_lack=self._mismatch.kind == "missing")
            lines += ["[g.cpu() for g in gradients]"] * (self._opaque and not after)
        if failing and self._failure.phase == "download" and not self._compares:
            after = [f"storage({self._result(step, self._write.tensor)}).cpu()"]
        if self._program.deferred:
            self._later += before + after
            return lines
        reads_at_once = self._compares and failing and "non_blocking" not in step.kwargs
        return [*before, *lines, *([] if reads_at_once else self._waits), *after]

    def _region(self, group: list[Call]) -> list[str]:
        failing = (call for call in group if call.name == self._failure.step and self._compares)
        checks = [line for call in failing for part in self._checks(call) for line in part]
        return [*self._write.region(group), *checks] if group else []

    def _input(self, step: Input, failing: bool) -> list[str]:
        name, made = variable(step.name), self._inputs.host(step)
        if not self._keeps_host(step) and not failing:
            return [f"{name} = {self._inputs.upload(step, made)}"]
        lines = [f"{name}_host = {made}", f"{name} = {self._inputs.upload(step, f'{name}_host')}"]
        if failing and self._compares:
            lines += self._unchanged(f"{name}_host", name, step.layout == PLAIN)
        elif failing and self._opaque:
            lines.append(f"{name}.cpu()")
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
        return uses and not any(forms.written(c) for c in calls if c.name != self._failure.step)

    def _unchanged(self, host: str, tensor: str, plain: bool) -> list[str]:
        if plain or self._opaque:
            return [f"got, expected = {tensor}.cpu(), {host}", *self._verdict()]
        return [f"got, expected = storage({tensor}).cpu(), storage({host})", *self._verdict()]

    def _checks(self, call: Call) -> tuple[list[str], list[str]]:
        """What goes before the failing call, and what goes after it."""
        if self._mismatch.kind == "unsteady":
            now = f"{self._write.tensor(Ref(call.name))}.cpu()"
            return [], [f"got, expected = {now}, firsts.setdefault(0, {now})", *self._verdict()]
        if victim := self._mismatch.victim:
            tensor, step = self._write.tensor(victim), self._program.step(victim.name)
            if self._keeps_host(step) and isinstance(step, Input):
                return [], self._unchanged(f"{tensor}_host", tensor, step.layout == PLAIN)
            if victim.name == call.name:  # It changed after it was read.
                readings = f"expected, got = {tensor}.cpu(), ({tensor} + 0).cpu()"
                return [], [readings, *self._verdict()]
            if self._opaque:
                before = [f"before = {tensor}.cpu().clone()"]
                return before, [f"got, expected = {tensor}.cpu(), before", *self._verdict()]
            before = [f'before = storage({tensor}).to("cpu", copy=True)']
            after = [f"got, expected = storage({tensor}).cpu(), before"]
            if victim in forms.written(call):  # Only its gaps must be unchanged.
                view = f"{tensor}.shape, {tensor}.stride(), {tensor}.storage_offset()"
                after.append(f"expected.as_strided({view}).copy_(got.as_strided({view}))")
            return before, after + self._verdict()
        if (span := OPS[call.op].random) and self._mismatch.kind == "random":
            saved = [
                f"{_saved_name(ref)} = {self._download(self._write.tensor(ref), True)}"
                for ref in call.operands()
            ]
            return saved, self._randomness(call, span)
        before = [
            line
            for ref in forms.functional(call).operands()
            for line in self._reference_operand(call, ref)
        ]
        formula = OPS[call.op].formula if self._mismatch.by_formula else None
        reference = self._write.expression(call, self._reference, True, formula)
        before += self._write.assignment(
            call, _reference_name(Ref(call.name)), reference, _reference_name, True
        )
        return before, self._comparison(call)

    def _randomness(self, call: Call, span: tuple[float, float]) -> list[str]:
        def copy(ref: Ref) -> str:  # The op may write to it.
            return f"{'sliced' if self._opaque else 'move'}({_saved_name(ref)}, device)"

        reference = self._write.expression(call, lambda ref: f"exact({_saved_name(ref)})", True)
        return [
            f"draw, reference = lambda: {self._write.expression(call, copy)}.cpu(), lambda: {reference}",
            f"if found := oddities(draw, reference, {', '.join(map(self._write.argument, span))}, device):",
            f'    sys.exit(f"The result is{WRONG}{{found}}")',
        ]

    def _reference_operand(self, call: Call, ref: Ref) -> list[str]:
        tensor = self._write.tensor(ref)
        step = self._program.step(ref.name)
        source = f"exact({self._download(tensor, may_have_gaps=True)})"
        if isinstance(step, Input) and self._keeps_host(step):
            is_dense = step.layout == PLAIN or self._inputs.has_view(step)
            widens = (step.dtype or self._program.dtype) in FLOAT_TYPES[:3] and is_dense
            source = f"{tensor}_host.double()" if widens else f"exact({tensor}_host)"
            if step.dtype in (*INTEGER_TYPES, "bool") and is_dense and not step.written:
                source = f"{tensor}_host"
        if OPS[call.op].own_dtype:
            source = f"{self._download(tensor, may_have_gaps=True)}.clone()"
        line = f"{_reference_name(ref)} = {source}"
        is_leaf = self._failure.backward and call.backward and ref in call.backward.operands
        if not is_leaf and not OPS[call.op].writes and self._keeps_host(step):
            self._inlined[ref] = source
            return []
        return [line + ".requires_grad_()" * bool(is_leaf)]

    def _reference(self, ref: Ref) -> str:
        return self._inlined.get(ref) or _reference_name(ref)

    def _download(self, tensor: str, may_have_gaps: bool) -> str:
        return (
            f"move({tensor}, {_CPU})"
            if may_have_gaps and not (self._opaque or self._plain)
            else f"{tensor}.cpu()"
        )

    def _result(self, call: Call, tensor: Callable[[Ref], str]) -> str:
        index = self._mismatch.result
        if self._failure.backward:
            return f"gradients[{index}]"
        if OPS[call.op].several:
            return f"{tensor(Ref(call.name)).removesuffix('[0]')}[{index}]"
        if (writes := OPS[call.op].writes) and (index or is_custom(call.op)) and not call.tiles:
            name, operands = tensor(Ref(call.name)), list(map(tensor, forms.written(call)))
            if is_custom(call.op):  # It may return nothing, or what it writes.
                return f"[t for t in dict.fromkeys([{', '.join([name, *operands])}]) if t is not None][{index}]"
            return operands[index - (0 not in writes)]
        return tensor(Ref(call.name))

    def _comparison(self, call: Call) -> list[str]:
        op, index = OPS[call.op], self._mismatch.result
        if self._mismatch.by_definition:
            return self._definition(call) + self._verdict()
        got, expected = self._result(call, self._write.tensor), self._result(call, _reference_name)
        if self._failure.backward and call.backward:
            result = _reference_name(Ref(call.name)) + "[0]" * op.several
            is_plain = call.backward.layout == PLAIN
            exact_gradient = f"gradient.to({result}.dtype)" if is_plain else "exact(gradient)"
            leaf = _reference_name(call.backward.operands[index])
            expected = f"torch.autograd.grad({result}, {leaf}, {exact_gradient})[0]"
        if call.tiles:
            tiles = self._write.argument(call.tiles)
            which = ("0", f"({tiles}) // 2", "-1")[index]
            got = f"{got}.unflatten(0, ({tiles}, -1))[{which}].clone()"
        plain = all(step.layout == PLAIN for step in self._program.inputs())
        views = any(OPS[other.op].view for other in self._program.calls())
        may_have_gaps = views or not plain or (call.backward and call.backward.layout != PLAIN)
        if self._mismatch.kind != "values":
            return [f"got, expected = {got}, {expected}", *self._verdict()]
        lines = [f"got, expected = {self._download(got, bool(may_have_gaps))}, {expected}"]
        if self._mismatch.complex:
            lines.append("got, expected = torch.view_as_real(got), torch.view_as_real(expected)")
        if op.picks and not self._failure.backward and not call.kwargs.get("stable"):
            if (index or not op.several) and "dim" in call.kwargs:  # Any index among ties is right.
                source, dim = (
                    self._reference(call.operands()[0]),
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

    def _definition(self, call: Call) -> list[str]:
        op, matrix = OPS[call.op], self._reference(call.operands()[0])
        got, expected = (
            name if op.several else f"[{name}]"
            for name in (variable(call.name), _reference_name(Ref(call.name)))
        )
        return [
            "# Signs and orders are free, so this compares what defines the factors.",
            f"got = {op.definition}({matrix}, *(exact(t.cpu()) for t in {got}))[{self._mismatch.result}]",
            f"expected = {op.definition}({matrix}, *{expected})[{self._mismatch.result}]",
        ]

    def _verdict(self) -> list[str]:
        rtol, atol = self._mismatch.rtol, self._mismatch.atol
        if self._mismatch.kind in _FACTS:
            test, words = _FACTS[self._mismatch.kind]
            test = test.replace("EXPECTED", repr(self._mismatch.expected))
            return [f"if {test}:", f'    sys.exit(f"The result is{WRONG}{words}")']
        if self._mismatch.bias:
            return [
                "error, expected = (t.double().nan_to_num(0, 0, 0) for t in (got - expected, expected))",
                "bias = (error * expected).sum() / expected.square().sum()",
                f"if bias.abs() > {rtol}:",
                f'    sys.exit(f"The result is{WRONG}it is off by {{bias:+.3%}} on the whole")',
            ]
        if self._mismatch.by_definition or rtol or atol:
            pair = (
                "got, expected"
                if self._mismatch.by_definition
                else "got.double(), expected.double()"
            )
        else:
            pair = "got, expected.to(got.dtype)"
        return [f"torch.testing.assert_close({pair}, rtol={rtol}, atol={atol}, equal_nan=True)"]


def _saved_name(ref: Ref) -> str:
    return f"{ref.name}{ref.index or ''}_saved"


def _reference_name(ref: Ref) -> str:
    return f"{ref.name}{ref.index or ''}_ref"
