"""A worker's life: open the device, then answer requests until the pipe closes."""

import contextlib
import functools
import os
import re
import runpy
import time
import warnings
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from fuzzer.backends import messages
from fuzzer.ops.custom import run_file
from fuzzer.program.codec import pack, unpack
from fuzzer.program.outcomes import Outcome
from fuzzer.program.progress import Progress
from fuzzer.program.protocol import Launch, Refusal, Reply, Request, WorkerSettings
from fuzzer.program.steps import Program
from fuzzer.worker import errors, leads
from fuzzer.worker.device import Device
from fuzzer.worker.evidence import kernel_names
from fuzzer.worker.execute import Execution
from fuzzer.worker.flags import apply_flags
from fuzzer.worker.watch import Watch

_MEMORY_SECONDS = 2


def serve(connection: Any, settings: WorkerSettings, progress: Progress) -> None:
    def send(reply: Reply) -> None:
        connection.send_bytes(pack(reply))

    torch.set_num_threads(settings.threads)
    doing = f"the set-up file {settings.setup} failed"
    try:
        apply_flags(settings.flags)
        if settings.setup:
            runpy.run_path(settings.setup, run_name="setup")
        for path in settings.strategies:
            doing = f"the strategy file {path} failed"
            run_file(Path(path))
        if settings.workarounds:
            doing = f"the workarounds in {settings.workarounds} failed"
            runpy.run_path(settings.workarounds, run_name="workarounds")
        doing = f"cannot open {settings.device or 'the GPU'}"
        progress.enter("open")
        device = Device(settings.device)
        _warn_of_every_fallback()
        send(device.stack)
    except (Exception, SystemExit) as error:
        send(Refusal(f"{doing}: {type(error).__name__}: {error}", progress.phase == "open"))
        return
    watch = Watch(device, progress, report=lambda kernel: send(Launch(kernel)))
    asked_at = time.monotonic()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            requests = unpack(connection.recv_bytes(), list[Request])
            outcomes = _answer_each(requests, device, watch, progress)
            short = outcomes[-1].verdict == "out of memory"
            if short or time.monotonic() - asked_at > _MEMORY_SECONDS:
                outcomes[-1] = replace(outcomes[-1], free_memory=device.free_memory())
                asked_at = time.monotonic()
            progress.request = 0
            progress.enter("idle")
            send(outcomes)


def _warn_of_every_fallback() -> None:
    """Torch and Python each tell of it only once, and the other calls would count as passes."""
    torch.set_warn_always(True)
    for saying in messages.fallback_sayings():
        warnings.filterwarnings("always", f"(?s).*{re.escape(saying)}")


def _answer_each(
    requests: list[Request], device: Device, watch: Watch, progress: Progress
) -> list[Outcome]:
    """Stops where the supervisor must act, or must read what was printed."""
    outcomes = []
    for place, request in enumerate(requests):
        progress.request = place
        try:
            last = answer(request, device, watch, progress)
        except Exception as error:  # A death here would be taken for the device's.
            reason = f"{errors.text_of(error)[:200]}, at {errors.place_of(error)}"
            last = Outcome("fuzzer error", reason=reason, retire=True)
        outcomes.append(last)
        progress.enter("idle")
        if last.failure or last.retire or last.verdict == "out of memory" or os.fstat(2).st_size:
            break
    return outcomes


def answer(request: Request, device: Device, watch: Watch, progress: Progress) -> Outcome:
    if request.on_host:
        device = _host()
        watch = Watch(device, progress, lambda _: None)
    watch.prepare(request)
    if request.evidence:
        with kernel_names(device.type) as names:
            outcome = _repeat(request, device, watch, progress)
        return replace(outcome, launched=tuple(names[:40]))
    if request.measure:
        device.take_peak_bytes()
        outcome = _repeat(request, device, watch, progress)
        return replace(outcome, peak_bytes=device.take_peak_bytes())
    return _repeat(request, device, watch, progress)


@functools.cache
def _host() -> Device:
    return Device("cpu")


def _repeat(request: Request, device: Device, watch: Watch, progress: Progress) -> Outcome:
    def run_probe(program: Program) -> Outcome:
        return Execution(replace(request, program=program), device, watch, progress).run()

    started, progress.device_seconds = time.monotonic(), 0
    for attempt in range(request.tries):
        progress.attempt = attempt
        execution = Execution(request, device, watch, progress)
        outcome = leads.followed(request, execution.run(), run_probe, execution.doubted)
        seconds = time.monotonic() - started
        if outcome.verdict not in ("passed", "inconclusive") or 0 < request.seconds < seconds:
            break
    tries, on_device = attempt + 1, progress.device_seconds
    return replace(outcome, seconds=seconds / tries, tries=tries, device_seconds=on_device)
