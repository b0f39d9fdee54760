"""Runs one program on the device, and judges each step on the inputs that it really had."""

import contextlib
import math
import time
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from msgspec.structs import replace
from torch import Tensor

from fuzzer import platforms
from fuzzer.ops import calls, forms
from fuzzer.ops.table import OPS, is_custom
from fuzzer.oracle import factors, facts, mismatches
from fuzzer.oracle import judge as oracle
from fuzzer.oracle.reference import Reference
from fuzzer.program.layouts import PLAIN
from fuzzer.program.outcomes import (
    REGIONS,
    Checked,
    Failure,
    Mismatch,
    Outcome,
    Phase,
    Symptom,
    Verdict,
    failing_op,
)
from fuzzer.program.progress import Progress
from fuzzer.program.protocol import Request
from fuzzer.program.sizes import shape_of, value_of
from fuzzer.program.steps import (
    PAUSE_SECONDS,
    Action,
    Call,
    Input,
    Ref,
    Step,
    op_of,
)
from fuzzer.runtime import patterns, recipes
from fuzzer.worker import errors, evidence, regions, transfers
from fuzzer.worker.device import Device
from fuzzer.worker.memory import StorageMemory, ValueMemory, differences
from fuzzer.worker.watch import Avoided, Watch

_MOST_SWEPT_WORDS = 2**26
_LEAST_DRAWS = 1024  # To judge a random op by.


class _Failed(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def _is_finite(tensor: Tensor) -> bool:
    return (
        not calls.is_inexact(tensor) or tensor.element_size() == 1 or bool(tensor.isfinite().all())
    )


class Execution:
    """Only calls of the device run in its phases, so that our own mistakes are never its faults."""

    def __init__(self, request: Request, device: Device, watch: Watch, progress: Progress) -> None:
        self._request, self._program = request, request.program
        self._device, self._watch, self._progress = device, watch, progress
        self._transfers = transfers.Transfers(device, watch, progress)
        self._memory = (
            ValueMemory(self._transfers, has_aliases=len(self._program.calls()) > 1)
            if device.opaque
            else StorageMemory(self._transfers)
        )
        self.doubted = ""  # The last step that was inconclusive.
        self._checked: list[Checked] = []
        self._made: dict[str, Tensor] = {}
        self._shown: dict[str, Tensor] = {}  # What a mismatch was between.
        self._firsts: dict[str, Tensor] = {}  # Results that later rounds must equal.
        self._postponed: dict[str, Callable[[], None]] = {}
        self._step: Step = Action("nothing", "synchronize")
        self._reference: Reference | None = None
        self._used = {ref.name for call in self._program.calls() for ref in call.operands()}

    def run(self) -> Outcome:
        self._progress.region = None
        self._progress.enter("reference")
        try:
            self._run_steps()
        except _Failed as failed:
            tensors = evidence.saved(self._shown) if self._request.evidence else {}
            return replace(self._ended("failed", failure=failed.failure), tensors=tensors)
        except Avoided as avoided:
            return replace(self._ended("avoided", avoided.finding), retire=avoided.retire)
        except Exception as error:
            return self._raised(error)
        finally:
            self._postponed.clear()  # They refer to this object, and would keep tensors alive.
            del self._memory
        doubtful = any(checked.verdict == "inconclusive" for checked in self._checked)
        return Outcome("inconclusive" if doubtful else "passed", checked=tuple(self._checked))

    def _run_steps(self) -> None:
        if self._program.steps:
            self._begin(self._program.steps[0])
            self._check_dtype()
        groups = forms.regions_of(self._program.steps)
        for count, steps in self._program.segments():
            for _ in range(value_of(count, self._program.sizes)):
                for step in steps:
                    self._begin(step)
                    self._watch.begin(step)
                    if isinstance(step, Input):
                        self._upload(step)
                    elif isinstance(step, Call):
                        self._call(step)
                        if step.name in groups:
                            self._run_region(groups[step.name])
                    elif isinstance(step, Action):
                        self._act(step)
        self._synchronize()
        for check in self._postponed.values():
            check()
        if len(self._program.calls()) > 1 or self._program.deferred or self._bystanders():
            self._check_unchanged(self._memory.refs())

    def _check_dtype(self) -> None:
        dtype = calls.dtype_of(self._program.dtype)
        if kept := self._device.numerics.narrowed.get(dtype):
            raise NotImplementedError(f"this device keeps {dtype} as {kept}")
        # Many GPUs lack these. Learn that here, not in a backward pass.
        if dtype in (torch.float64, torch.complex128):
            with self._progress.during("upload"):
                torch.zeros(1, dtype=torch.float64).to(self._device.torch)

    def _bystanders(self) -> bool:
        return any(step.name not in self._used for step in self._program.inputs())

    def _begin(self, step: Step) -> None:
        self._step, self._reference = step, None
        self._progress.step, self._progress.backward = step.name, False

    def _synchronize(self) -> None:
        """Where each result is read by value at once, that is the wait."""
        if self._program.deferred or not self._device.opaque:
            with self._progress.during("synchronize"):
                self._device.synchronize()

    def _upload(self, step: Input) -> None:
        self._progress.enter("reference")
        if step.name not in self._made:  # A loop makes each input once.
            shape = shape_of(step.shape, self._program.sizes)
            dtype = calls.dtype_of(step.dtype or self._program.dtype)
            with errors.invalid_if_refused():
                made = calls.make(step.values, step.layout, shape, dtype, self._program.sizes)
            if step.pinned and not self._device.is_host:
                with self._progress.during("upload"):
                    made = transfers.pinned(made)
            self._made[step.name] = made
        host, plain = self._made[step.name], step.layout == PLAIN
        if step.on_host:
            self._memory.keep(step.name, [host])
            self._memory.expect(host, recipes.move(host, "cpu"))
            return
        tensor = self._transfers.upload(host, plain, step.non_blocking)
        self._memory.keep(step.name, [tensor])
        self._memory.expect(tensor, host)
        if (self._request.careful or step.name not in self._used) and not self._program.deferred:
            self._synchronize()
            self._check_unchanged([Ref(step.name)])

    def _act(self, step: Action) -> None:
        if step.op == "sweep":
            return self._sweep(step)
        phases: dict[str, Phase] = {"synchronize": "synchronize", "pause": "idle"}
        with self._progress.during(phases.get(step.op, "kernel")):
            if step.op == "synchronize":
                self._device.synchronize()
            elif step.op == "empty_cache":
                self._device.empty_cache()
            elif step.op == "pause":
                time.sleep(PAUSE_SECONDS)
            elif step.target:
                self._memory.free(step.target.name)
            elif not self._device.opaque:  # There it would never be computed.
                count = value_of(step.elements, self._program.sizes)
                torch.full((count,), math.nan, device=self._device.torch)

    def _sweep(self, step: Action) -> None:
        found = []
        with self._progress.during("upload"):
            words = min(value_of(step.elements, self._program.sizes), _MOST_SWEPT_WORDS)
            for place in patterns.bad_places(self._device.torch, step.count, words):
                found.append(place)
                self._progress.enter("upload")
        # If most blocks are wrong, the fault is in the copies, and other cases will show it there.
        if 0 < len(bad := list(filter(None, found))) <= len(found) // 3:
            raise _Failed(self._failure("wrong", bad[0]))

    def _check_steady(self, call: Call, operands: calls.Operands) -> None:
        """The device against itself, which shows even a flipped last bit."""
        now = self._memory.host(self._forward(call, operands)[0][0]).flatten()
        first = self._firsts[call.name]
        if (wrong := differences(now, first)) is not None:
            self._fail("wrong", replace(mismatches.describe(0, now, first, wrong), kind="unsteady"))

    def _call(self, call: Call) -> None:
        operands = {ref: self._memory[ref] for ref in call.operands()}
        if call.name in self._firsts:
            return self._check_steady(call, operands)
        if self._program.deferred:
            results = self._forward(call, operands)[0]
            self._postponed[call.name] = partial(self._judge_later, call, operands, results)
            return
        self._refer(replace(call, region=None), operands)
        leaves = calls.with_leaves(call, operands)
        results, binding = self._forward(call, leaves)
        self._synchronize()
        for tensor in binding.written:
            self._memory.accept_write(tensor)
        watched = self._memory.refs() if self._request.careful else call.operands()
        self._check_unchanged(watched)
        self._judge(call, results)
        if self._program.steady:
            self._firsts[call.name] = self._memory.host(results[0]).flatten()
        if self._device.opaque and OPS[call.op].random and self._request.judge:
            self._check_drawn_once(results[0])
        if call.backward and self._same_choices(results):
            gradients = self._backward(call, leaves, results[0])
            for tensor in binding.written if is_custom(call.op) else ():
                self._memory.accept_write(tensor)
            self._check_unchanged(watched)
            missing = [place for place, gradient in enumerate(gradients) if gradient is None]
            self._judge(call, calls.or_zeros(call, leaves, gradients), missing)
            self._memory.forget_unnamed()

    def _run_region(self, group: list[Call]) -> None:
        """Its calls have just run as usual, so what fails now is the region's fault."""
        region, device = group[0].region, self._device.torch
        assert region
        self._progress.region = region
        with self._progress.during("kernel"):
            regions.check_support(region, device)
        inputs = [self._memory[ref] for ref in forms.inputs_of(group)]
        function = regions.function_of(group, self._program, device)
        with contextlib.ExitStack() as launches:
            for call in group:
                self._watch.begin(call)
                named = self._arguments(call, {ref: self._memory[ref] for ref in call.operands()})
                launches.enter_context(self._watch.launch(f"{call.op} {REGIONS[region]}", named))
            with self._progress.during("kernel"):
                results = regions.run(region, function, inputs, device)
        self._synchronize()
        for call, result in zip(group, results):
            self._memory.keep(call.name, [result])
            self._judge_later(call, {ref: self._memory[ref] for ref in call.operands()}, [result])
        self._progress.region = None

    def _judge_later(self, call: Call, operands: calls.Operands, results: list[Tensor]) -> None:
        self._begin(call)
        self._refer(call, operands)
        self._judge(call, results)

    def _refer(self, call: Call, operands: calls.Operands) -> None:
        """Before the device runs a call: a bad index would imitate a device fault."""
        hosts = {ref: self._memory.host(tensor) for ref, tensor in operands.items()}
        self._progress.enter("reference")
        computed = (t for ref, t in hosts.items() if ref.name not in self._made)
        indexes = any(t.dtype in (torch.int64, torch.int32) for t in hosts.values())
        if (self._request.judge or indexes) and all(map(_is_finite, computed)):
            self._reference = Reference(call, self._program, hosts, self._device.is_host)
            with errors.invalid_if_refused(), platforms.memory_limit(self._request.most_bytes):
                oracle.prepare(self._reference)

    def _arguments(self, call: Call, operands: calls.Operands) -> dict[str, Any]:
        """As a rule sees them. An opaque device's tensors don't know their layouts."""
        if self._device.opaque:
            inputs = {ref: self._made[ref.name] for ref in operands if ref.name in self._made}
            operands = {**operands, **inputs}
        return calls.Binding.of(call, self._program, operands, self._device.torch, False).named()

    def _forward(self, call: Call, operands: calls.Operands) -> tuple[list[Tensor], calls.Binding]:
        function = calls.function_of(call)
        binding = calls.Binding.of(call, self._program, operands, self._device.torch, widen=False)
        named = self._arguments(call, operands) if self._device.opaque else binding.named()
        named |= {"in_place": True} if call.in_place else {}
        # On the host, the device's own memory is the one to protect.
        most_bytes = self._request.most_bytes * self._device.is_host
        with (
            self._progress.during("kernel"),
            platforms.memory_limit(most_bytes),
            calls.modes(call, self._device.type),
            self._watch.call(call.op, named, False),
        ):
            if call.tiles:
                results = binding.run_tiled(function, value_of(call.tiles, self._program.sizes))
            else:
                results = binding.run(function)
        self._memory.keep(call.name, results)
        return results, binding

    def _same_choices(self, results: list[Tensor]) -> bool:
        """After another choice among ties or signs, the gradient must differ."""
        reference = self._reference
        if not results[0].requires_grad and not calls.is_inexact(results[0]):
            return False
        if reference and reference.op.definition:
            return factors.are_same(list(map(self._memory.host, results)), reference)
        if reference is None or not reference.op.picks:
            return True
        picks = self._memory.host(results[-1])
        return torch.equal(picks, reference.expected[-1].to(picks.dtype))

    def _backward(
        self, call: Call, leaves: calls.Operands, result: Tensor
    ) -> Sequence[Tensor | None]:
        assert call.backward
        self._progress.backward = True
        self._progress.enter("reference")
        values, layout = call.backward.values, call.backward.layout
        with errors.invalid_if_refused():
            declared = shape_of(call.shape or (), self._program.sizes)
            if self._request.edited and layout != PLAIN and declared != result.shape:
                raise RuntimeError("a script would give its gradient the wrong strides")
            host = calls.make(
                values, layout, tuple(result.shape), result.dtype, self._program.sizes
            )
            if self._reference:
                self._reference.differentiate(host)
        gradient = self._transfers.upload(host, layout == PLAIN)
        named = self._arguments(call, leaves)
        given = calls.Binding.of(call, self._program, leaves, calls.HOST, False).named()
        named |= {
            f"{k}.requires_grad": t.requires_grad for k, t in given.items() if torch.is_tensor(t)
        }
        named["gradient"] = host if self._device.opaque else gradient
        with self._progress.during("backward"), self._watch.call(call.op, named, True):
            found = calls.given_gradients(call, leaves, result, gradient)
        self._synchronize()
        return found

    def _judge(self, call: Call, results: list[Tensor], missing: Sequence[int] = ()) -> None:
        """`missing`: the gradients that never came, which zeros stand in for."""
        claimed = [tensor.shape for tensor in results]
        got = [self._memory.host(tensor) for tensor in results]
        self._progress.enter("reference")
        if self._reference is None or not self._request.judge:
            self._count("unjudged")
            return
        for place, shape in enumerate(claimed):
            if shape != got[place].shape:
                wrong = mismatches.wrong_shape(place, shape, got[place].shape)
                # It would stay hidden, since later cases steer around the first fault.
                if also := facts.wrong_form(got, self._reference, self._device.numerics):
                    wrong = replace(
                        wrong,
                        got=f"{wrong.got} and {also.got}",
                        expected=f"{wrong.expected} and {also.expected}",
                    )
                self._fail("wrong", wrong)
        nan_defined = any(
            isinstance(step := self._program.step(ref.name), Input)
            and step.values.kind == "nonfinite"
            for ref in call.operands()
        )
        judgement = oracle.judge(
            got, self._reference, self._device.numerics, nan_defined, self._request.suspected
        )
        if judgement == "passed" and OPS[call.op].random:
            judgement = self._judge_draws(call)
        if not isinstance(judgement, Mismatch):
            self.doubted = call.name if judgement == "inconclusive" else self.doubted
            self._count(
                judgement, max(t.numel() for t in (*got, *self._reference.operands.values()))
            )
            return
        if judgement.result in missing:
            self._fail("wrong", replace(judgement, got="no gradient", kind="missing"))
        self._shown = {ref.name: tensor for ref, tensor in self._reference.operands.items()}
        if self._reference.gradient is not None:
            self._shown["gradient"] = self._reference.gradient
        if judgement.by_definition:
            self._fail("wrong", judgement)
        result, host = results[judgement.result], got[judgement.result]
        if not self._reference.cutting():
            self._shown |= {"got": host, "expected": self._reference.expected[judgement.result]}
        located = (
            judgement.kind == "values"
            and judgement.shape == host.shape
            and len(judgement.worst) == host.dim()
        )
        in_transit = located and self._transfers.spoilt(result, host, judgement.worst)
        symptom: Symptom = "imprecise" if judgement.excuse and not in_transit else "wrong"
        self._fail(symptom, judgement, result if in_transit else None)

    def _judge_draws(self, call: Call) -> oracle.Judgement:
        reference, span = self._reference, OPS[call.op].random
        assert reference and span
        if reference.expected[0].numel() < _LEAST_DRAWS:
            return "inconclusive"

        def draw() -> Tensor:
            again, operands = replace(call, name="again"), dict(reference.operands)
            for ref, host in operands.items():  # It may write to them.
                operands[ref] = self._transfers.upload(host, plain=not host.dim())
            result = self._forward(again, operands)[0][0]
            self._synchronize()
            return self._memory.host(result)

        with torch.random.fork_rng([]):
            found = recipes.oddities(
                draw, lambda: reference.rerun(recipes.exact)[0], *span, self._device.torch
            )
        self._memory.free("again")
        return Mismatch(0, (), 1, got="; ".join(found), kind="random") if found else "passed"

    def _check_drawn_once(self, result: Tensor) -> None:
        """A device that computes on demand may draw again, which would frame the next op."""
        with self._progress.during("kernel"):
            used = result + 0
        now, read = self._transfers.read(used).flatten(), self._memory.host(result).flatten()
        if (wrong := differences(now, read)) is not None:
            mismatch = replace(
                mismatches.describe(0, now, read, wrong), victim=Ref(self._step.name)
            )
            self._fail("wrong", mismatch, cause="a random result is drawn again when it is used")

    def _check_unchanged(self, refs: list[Ref]) -> None:
        wanted = self._request.judge or self._request.careful
        if not wanted or (change := self._memory.changed(refs)) is None:
            return
        mismatch = mismatches.describe(0, change.now, change.expected, change.wrong)
        self._shown = {"got": change.now, "expected": change.expected}
        flat = None if self._device.opaque else recipes.storage(self._memory[change.ref])
        in_transit = flat is not None and self._transfers.spoilt(flat, change.now, mismatch.worst)
        is_own = in_transit or change.ref.name == self._step.name
        mismatch = replace(mismatch, victim=change.ref)
        self._fail("wrong" if is_own else "overwrite", mismatch, flat if in_transit else None)

    def _fail(
        self,
        symptom: Symptom,
        mismatch: Mismatch,
        in_transit: Tensor | None = None,
        cause: str = "",
    ) -> NoReturn:
        """`in_transit`: the tensor whose download is the real culprit."""
        own: Phase = "backward" if self._progress.backward else "kernel"
        uploads = isinstance(self._step, Input) and symptom == "wrong"
        self._progress.enter("download" if in_transit is not None else "upload" if uploads else own)
        where = f" at {list(mismatch.worst)}" if mismatch.worst else ""
        message = f"got {mismatch.got}, expected {mismatch.expected}{where}"
        if mismatch.kind == "random":
            message = mismatch.got
        elif mismatch.bias:
            message = f"{abs(mismatch.bias):.2%} too {'large' if mismatch.bias > 0 else 'small'} on the whole: {message}"
        failure = replace(self._failure(symptom, message), mismatch=mismatch, cause=cause)
        is_round_trip = uploads and isinstance(step := self._step, Input) and step.layout == PLAIN
        if in_transit is not None and not is_round_trip:
            failure = replace(failure, instead=transfers.round_trip(in_transit))
        raise _Failed(failure)

    def _failure(self, symptom: Symptom, message: str) -> Failure:
        at, step = self._progress, self._step
        return Failure(
            symptom,
            step.name,
            failing_op(step, at.phase),
            at.phase,
            message,
            at.backward,
            region=at.region,
        )

    def _count(self, verdict: Verdict, elements: int = 0) -> None:
        if isinstance(self._step, Call):
            op = f"{self._step.op} backward" if self._progress.backward else self._step.op
            op = self._progress.region or op
        elif verdict in ("unsupported", "out of memory"):
            op = op_of(next(iter(self._program.calls()), self._step))  # What the upload was for.
        else:
            return
        self._checked.append(Checked(op, self._program.dtype, verdict, elements))

    def _ended(self, verdict: Verdict, reason: str = "", failure: Failure | None = None) -> Outcome:
        if not (failure and self._program.deferred):  # There the blame may lie with any step.
            self._count("imprecise" if failure and failure.symptom == "imprecise" else verdict)
        retire = failure is not None and failure.symptom == "error"
        return Outcome(
            verdict, failure, tuple(self._checked), reason, self._step.name, retire=retire
        )

    def _raised(self, error: Exception) -> Outcome:
        span = self._progress.entered, time.perf_counter()
        failure = self._failure("error", errors.text_of(error))
        judged: Failure | Verdict
        if failure.phase == "reference" or errors.is_ours(error):
            judged, alive = errors.judge_own(error, failure), True
        else:
            self._progress.enter("synchronize")
            alive = errors.survives(self._device, failure)
            judged = errors.judge(failure, self._program, self._device, alive, self._cpu_accepts)
        if isinstance(judged, Failure):
            traceback.print_exc(limit=-3)
            return replace(self._ended("failed", failure=judged), span=span)
        reason = failure.message.partition("\n")[0][:200]
        if judged == "fuzzer error":
            reason += f", at {errors.place_of(error)}"
        return replace(self._ended(judged, reason), retire=not alive)

    def _cpu_accepts(self) -> bool:
        call = self._step
        if not isinstance(call, Call):
            return True
        try:
            hosts = {ref: self._memory.host(self._memory[ref]) for ref in call.operands()}
        except Exception:  # The device is too broken to give them back.
            return True
        with self._progress.during("reference"):
            return errors.cpu_accepts(call, self._program, hosts, self._reference)
