"""Judges a running script's kernels on their real values, with the fuzzer's own oracle."""

import atexit
import os
import sys
import threading
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map

from fuzzer.app import events, inside
from fuzzer.app.excerpt import worst_part
from fuzzer.app.public import Public, public_call
from fuzzer.app.ranges import Range, Ranges, widen
from fuzzer.backends import messages
from fuzzer.generate import capture
from fuzzer.ops import calls, forms
from fuzzer.ops.table import OPS
from fuzzer.oracle import judge as oracle
from fuzzer.oracle import pieces
from fuzzer.oracle.reference import Reference
from fuzzer.program.codec import pack
from fuzzer.program.outcomes import Mismatch
from fuzzer.program.progress import Progress
from fuzzer.program.recorded import RecordedCall
from fuzzer.program.steps import Call, Program, Ref
from fuzzer.runtime import kernels, recipes
from fuzzer.worker.device import Device
from fuzzer.worker.errors import text_of
from fuzzer.worker.watch import on_host

_MOST_CHECKS = 24  # Of one call.
_MOST_SITES = 200_000
_LARGE = 2**16
_IMPLICIT = torch._C.DispatchKey.CompositeImplicitAutograd
_OVERWRITES = ("copy", "fill", "zero")  # What their first operand holds is of no account.


def start(folder: Path) -> None:
    checker = _Checker(folder, heals=not os.environ.get("FUZZER_CHECK_ONLY"))
    inside.in_every_thread(lambda: _Mode(checker))


class _Mode(kernels.Interceptor):
    def __init__(self, checker: "_Checker") -> None:
        super().__init__()
        self._checker = checker

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types or not kernels.launches_kernel(func):  # A tensor subclass has kernels of its own.
            return func(*args, **(kwargs or {}))
        # Under `inference_mode`, an op such as `linear` arrives before it is split into kernels.
        if kernels.wrapper_key(func, _device_type(args)) == _IMPLICIT:
            with self:
                return func._op_dk(_IMPLICIT, *args, **(kwargs or {}))
        return self._checker.call(func, args, kwargs or {})


def _device_type(args: Any) -> str:
    return next((arg.device.type for arg in args if isinstance(arg, Tensor)), "cpu")


@dataclass
class _Site:
    """Calls that differ only in their values."""

    index: int
    ranges: list[Range]
    checks: int = 0
    failed: bool = False


class _Checker:
    def __init__(self, folder: Path, heals: bool) -> None:
        self._folder, self._heals, self._claim = folder, heals, inside.Claim(folder, self._open)
        self._sites: dict[Any, _Site] = {}
        self._ranges, self._lock = Ranges(), threading.RLock()
        self._device: Device | None = None
        self._calls = self._checks = 0
        self._unchecked: dict[str, str] = {}
        self._seconds: dict[str, float] = defaultdict(float)

    def _open(self) -> None:
        self._file = (self._folder / events.EVENTS).open("ab", buffering=0)
        self._progress = Progress(self._folder / events.PROGRESS)
        atexit.register(self._send_totals)

    def _send(self, event: events.Event) -> None:
        self._file.write(pack(event))

    def _send_totals(self) -> None:
        if self._claim.holds():  # A forked child inherits the exit handler.
            self._send(
                events.Totals(self._calls, self._checks, self._unchecked, dict(self._seconds))
            )

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        flat = (
            item
            for arg in (*args, *kwargs.values())
            for item in (arg if isinstance(arg, list | tuple) else (arg,))
        )
        tensors = [one for one in flat if isinstance(one, Tensor)]
        devices = [*(tensor.device for tensor in tensors), kwargs.get("device") or calls.HOST]
        device = next((one for one in devices if one.type != "cpu"), calls.HOST)
        is_dense = all(
            t.layout == torch.strided and not t.is_nested and not t.is_quantized for t in tensors
        )
        # Once the script has a GPU, what it does on the CPU is no longer of interest.
        is_other = self._device and not self._device.is_host and device.type != self._device.type
        if device.type == "meta" or is_other or not is_dense or not self._claim.holds():
            return func(*args, **kwargs)
        with self._lock, torch._C._DisableAutocast():
            if self._device is None or (self._device.is_host and device.type != "cpu"):
                self._device = Device(str(device) if device.index else device.type)
                self._send(events.Opened(self._device.stack, os.getpid()))
            try:
                return self._watched(func, args, kwargs, tensors, self._device)
            finally:
                self._progress.enter("idle")

    def _watched(
        self, func: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor], device: Device
    ) -> Any:
        self._calls += 1
        self._progress.request = self._calls
        read = tensors[kernels.plain_name(func) in _OVERWRITES : len(tensors) - ("out" in kwargs)]
        # An earlier call's late failure shows here, under its name.
        self._progress.enter("synchronize")
        try:
            ranges = [self._ranges.of(tensor, device.opaque) for tensor in read]
        except RuntimeError as error:
            if self._progress.step:
                self._send(events.Failed(int(self._progress.step), "error", text_of(error)))
            raise
        key = func, inside.signature(args), tuple(kwargs), inside.signature([*kwargs.values()])
        if (site := self._sites.get(key)) is None and len(self._sites) < _MOST_SITES:
            site = self._sites[key] = _Site(len(self._sites), ranges)
        if site is None:
            self._unchecked["other calls"] = f"there are over {_MOST_SITES:,} distinct ones"
            return func(*args, **kwargs)
        self._progress.step = str(site.index)
        is_due = site.checks < _MOST_CHECKS and (widen(site.ranges, ranges) or not site.checks)
        if (site.failed and self._heals) or (is_due and not site.failed):
            site.checks += 1
            return self._checked(site, func, args, kwargs, device)
        return self._launch(func, args, kwargs)

    def _launch(
        self, func: Any, args: Any, kwargs: dict[str, Any], wait: Device | None = None
    ) -> Any:
        self._progress.enter("kernel")
        started = time.perf_counter()
        result = func(*args, **kwargs)
        if wait:
            wait.synchronize()
        self._seconds[kernels.plain_name(func)] += time.perf_counter() - started
        return result

    def _checked(
        self, site: _Site, func: Any, args: Any, kwargs: dict[str, Any], device: Device
    ) -> Any:
        self._progress.enter("reference")
        kernel, tensors = kernels.identify(func, args, kwargs)[0], list[Tensor]()
        public, recorded, reference = self._refer(func, args, kwargs, tensors, device)
        if not site.failed:
            shape = pieces.shapes_of(reference)[0] if reference else None
            line = inside.users_line(sys._getframe())
            self._send(events.Seen(site.index, kernel, recorded, line, shape))
        if reference is None:
            site.checks, self._unchecked[kernel] = _MOST_CHECKS, recorded.uncovered
        try:
            result = self._launch(func, args, kwargs, wait=device)
        except Exception as error:
            is_excused = messages.meaning(text_of(error))[0] in (
                "unsupported",
                "out of memory",
                "layout",
            )
            if is_excused or (reference is None and messages.meaning(str(error))[0] is None):
                raise
            self._fail(site, events.Failed(site.index, "error", text_of(error)))
            if not self._heals:
                raise
            return on_host(func, args, kwargs, device.torch)
        if reference:
            self._progress.enter("download")
            results = [one for one in tree_flatten(result)[0] if isinstance(one, Tensor)][
                : 1 if public.first_only else None
            ]
            written = (tensors[int(ref.name[1:])] for ref in forms.written(reference.call))
            results += [one for one in written if all(one is not other for other in results)]
            if len(results) != len(pieces.shapes_of(reference)):
                self._unchecked[kernel] = "its results differ from device to device"
            elif (
                site.failed or self._is_wrong(site, reference, results, tensors, device)
            ) and self._heals:
                pieces.fill(results, reference)
        return result

    def _refer(
        self, func: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor], device: Device
    ) -> tuple[Public, RecordedCall, Reference | None]:
        public = Public(f"aten.{kernels.plain_name(func)}", [], {})
        try:
            public = public_call(func, args, kwargs)
            recorded = capture.recorded(
                public.op, public.args, public.kwargs, not device.is_host, tensors
            )
            if recorded.uncovered or OPS[recorded.op].random:
                return (
                    public,
                    replace(recorded, uncovered=recorded.uncovered or "it is random"),
                    None,
                )
            recorded = replace(recorded, in_place=public.in_place, autocast=None)
            hosts = {Ref(f"t{n}"): _on_host(tensor, device) for n, tensor in enumerate(tensors)}
            call = Call("y", recorded.op, recorded.args, recorded.kwargs, in_place=public.in_place)
            pieces.shapes_of(reference := Reference(call, Program(), hosts, device.is_host))
        except Exception as error:  # Never the script's problem.
            return (
                public,
                RecordedCall(public.op, uncovered=f"the CPU can't do it: {text_of(error)[:80]}"),
                None,
            )
        return public, recorded, reference

    def _is_wrong(
        self,
        site: _Site,
        reference: Reference,
        results: list[Tensor],
        tensors: list[Tensor],
        device: Device,
    ) -> bool:
        got = [_on_host(result, device) for result in results]
        self._progress.enter("reference")
        self._checks += 1
        is_large = sum(one.numel() for one in got) > _LARGE
        try:
            part = worst_part(reference, got) if is_large else None
            verdict = oracle.judge(*(part or (reference, got))[::-1], device.numerics, False)
        except Exception as error:
            self._unchecked[reference.call.op] = (
                f"the fuzzer's own code raised {text_of(error)[:80]}"
            )
            return False
        # A bare kernel's dtypes differ from device to device.
        if (
            not isinstance(verdict, Mismatch)
            or verdict.excuse
            or (verdict.kind == "dtype" and reference.call.op.startswith("aten."))
        ):
            return False
        failed = events.Failed(
            site.index, "wrong", f"got {verdict.got}, expected {verdict.expected}"
        )
        if part := part or worst_part(reference, got):
            call = part.reference.call
            args, kwargs = tree_map(
                lambda arg: tensors[int(arg.name[1:])] if isinstance(arg, Ref) else arg,
                (call.args, call.kwargs),
            )
            if call != reference.call:
                smaller = capture.recorded(call.op, args, kwargs, not device.is_host)
                failed = replace(failed, smaller=replace(smaller, in_place=call.in_place))
            worst = (part.reference.operands[ref].flatten()[0] for ref in call.operands())
            failed = replace(
                failed,
                values=tuple(
                    (n, one.item()) for n, one in enumerate(worst) if one.is_floating_point()
                ),
            )
        self._fail(site, failed)
        return True

    def _fail(self, site: _Site, failed: events.Failed) -> None:
        if not site.failed:
            self._send(failed)
        site.failed = True


def _on_host(tensor: Tensor, device: Device) -> Tensor:
    is_whole = (
        device.opaque
        or tensor.is_conj()
        or not tensor.numel()
        or 2 * tensor.nbytes < tensor.untyped_storage().nbytes()
    )
    return (
        tensor.detach().to("cpu", copy=True).resolve_conj()
        if is_whole
        else recipes.move(tensor, "cpu")
    )
