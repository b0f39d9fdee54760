"""One worker process, seen from outside. Nothing that it does can hold us up for long."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from msgspec.structs import replace

from fuzzer import platforms
from fuzzer.backends import messages
from fuzzer.pool import janitor
from fuzzer.pool.growth import GrowthWatch
from fuzzer.pool.stalls import Patience, StallWatch
from fuzzer.program.codec import pack, unpack
from fuzzer.program.outcomes import BETWEEN_CALLS, Checked, Failure, Outcome, Symptom, failing_op
from fuzzer.program.progress import Progress
from fuzzer.program.protocol import Launch, Refusal, Reply, Request, WorkerSettings
from fuzzer.program.rules import Kernel
from fuzzer.program.stacks import Stack
from fuzzer.program.steps import Program, op_of
from fuzzer.worker import entry

_POLL_SECONDS = 0.1
_TAIL_BYTES = 4000
_MOST_OUTPUT_BYTES = 2**20
_OVERDUE = Outcome("lost", reason="it reached the time limit", retire=True)
_NO_STATUS = 255  # What multiprocess reports once the forkserver is dead.
_OUTGROWN = Outcome("out of memory", reason="it nearly filled the host", retire=True)


class Stopped(Exception):
    """The run is over."""


class Worker:
    def __init__(
        self, context: Any, settings: WorkerSettings, stem: Path, stop: threading.Event
    ) -> None:
        self._stop = stop
        self._paths = stem.with_suffix(".progress"), stem.with_suffix(".output")
        self._progress = Progress.create(self._paths[0])
        self._output = self._paths[1].open("w+b", buffering=0)
        self._connection, theirs = context.Pipe()
        self._process = context.Process(
            target=entry.main, args=(theirs, pack(settings), *map(str, self._paths))
        )
        self._handle: psutil.Process | None = None
        self._parent: psutil.Process | None = None
        self._guard = contextlib.ExitStack()
        self._deadline = math.inf
        self._killed: Program | None = None
        self.slowest = Patience(0, 0)  # The longest device call that did return.
        try:
            self._process.start()
            self._guard.enter_context(janitor.killing(self._process.pid))
            # By its id: after the forkserver's death, multiprocess can no longer kill it.
            with contextlib.suppress(psutil.NoSuchProcess):
                self._handle = psutil.Process(self._process.pid)
                self._parent = self._handle.parent()
        except BaseException:
            self.close()
            raise
        finally:
            theirs.close()

    def open(self, patience: Patience) -> Stack | Refusal | Outcome:
        reply = self._receive([Program()], patience)
        assert not isinstance(reply, Launch)
        self.slowest = Patience(0, 0)
        output = self._take_output()
        if not isinstance(reply, list):
            return reply
        if (failure := reply[-1].failure) is None:
            return reply[-1]
        if failure.phase == "start" and self._process.exitcode == 1:  # Python raised, in an import.
            last_words = output.strip().rpartition("\n")[2]
            return Refusal(f"cannot start a worker: {last_words}", by_device=False)
        return replace(reply[-1], failure=replace(failure, stderr=output))

    def run(
        self, requests: Sequence[Request], patience: Patience, limit: float, killed: Program | None
    ) -> list[Outcome]:
        """The outcomes of the first few requests. Only the last of them can be a failure.

        `killed` was running when the last worker was killed, so a second kill is no accident.
        """
        self._deadline, self._killed = time.monotonic() + limit, killed
        with contextlib.suppress(OSError):  # If it is dead, the reply says how.
            self._connection.send_bytes(pack(requests))
        programs = [request.program for request in requests]
        kernels: list[Kernel] = []
        while isinstance(reply := self._receive(programs, patience), Launch):
            kernels.append(reply.kernel)
            del kernels[:-200]
        assert isinstance(reply, list)
        last = replace(reply[-1], kernels=tuple(kernels))
        return [*reply[:-1], _with_output(last, programs[len(reply) - 1], self._take_output())]

    def lower_priority(self) -> None:
        if self._handle:
            with contextlib.suppress(psutil.Error):
                self._handle.nice(getattr(psutil, "IDLE_PRIORITY_CLASS", 10))

    def close(self) -> None:
        """Kills it. A worker that is stuck in the driver may outlast even that."""
        if self._handle:
            with contextlib.suppress(psutil.Error):
                for process in *self._handle.children(recursive=True), self._handle:
                    process.kill()
            self._process.join(2)
        self._guard.close()
        self._connection.close()
        self._progress.close()
        self._output.close()
        for path in self._paths:
            with contextlib.suppress(OSError):
                path.unlink()

    def _receive(self, programs: Sequence[Program], patience: Patience) -> Reply:
        watch = growth = None
        try:
            while not self._connection.poll(_POLL_SECONDS):
                if self._stop.is_set():
                    raise Stopped
                if self._handle is None or not self._process.is_alive():
                    return self._cut_short(programs, self._death)
                if time.monotonic() > self._deadline:
                    return self._cut_short(programs, lambda _: _OVERDUE)
                if os.fstat(self._output.fileno()).st_size > _MOST_OUTPUT_BYTES:
                    self._output.truncate(0)
                growth = growth or GrowthWatch(self._handle)
                if programs[0].steps and growth.is_too_large():
                    return self._cut_short(programs, lambda _: _OUTGROWN)
                watch = watch or StallWatch(self._handle, patience)
                if watch.is_stuck(self._progress.read()):
                    return self._cut_short(programs, partial(self._hang, watch=watch))
            reply: Reply = unpack(self._connection.recv_bytes(), Reply)  # type: ignore[arg-type]
        except (EOFError, OSError, ValueError):
            return self._cut_short(programs, self._death)
        if watch:
            self.slowest = self.slowest.covering(watch.longest)
        return reply

    def _cut_short(
        self, programs: Sequence[Program], ending: Callable[[Program], Outcome]
    ) -> list[Outcome]:
        """The programs before the last did not fail, but their counts died with the worker."""
        place = self._progress.read().request
        return [*[Outcome("unjudged")] * place, ending(programs[place])]

    def _take_output(self, keep: bool = False) -> str:
        size = os.fstat(self._output.fileno()).st_size
        if not size:
            return ""
        self._output.seek(max(size - _TAIL_BYTES, 0))
        tail = self._output.read(_TAIL_BYTES)
        if not keep:
            self._output.truncate(0)
        return tail.decode(errors="replace").partition("\nExtension modules:")[0]

    def _death(self, program: Program) -> Outcome:
        self._process.join(5)
        if self._stop.is_set():
            raise Stopped
        code, output = self._process.exitcode, self._take_output(keep=True)
        if code == _NO_STATUS and self._lost_its_server():
            return Outcome("lost", reason="killed with the forkserver", retire=True)
        # A small case can't exhaust memory, whatever a driver or the OOM killer makes of it.
        is_small = bool(program.steps) and program.is_small()
        if code is not None and platforms.killed_from_outside(code):
            if not (is_small and program == self._killed):
                reason = f"killed from outside ({platforms.exit_name(code)})"
                return Outcome("lost", reason=reason, retire=True)
        meaning, saying = messages.meaning(output)
        if meaning == "out of memory" and not is_small:
            return Outcome("out of memory", reason=saying, retire=True)
        how = "its pipe closed" if code is None else platforms.exit_name(code)
        message = ": ".join(
            filter(None, (f"died of {how}", messages.telling_line(output, died=True)))
        )
        cause = saying if meaning == "missing binary" else ""
        return self._ended(program, "crash", message, cause)

    def _lost_its_server(self) -> bool:
        """A live server reaps a worker before it reports the status."""
        if self._handle is None or self._parent is None or self._handle.is_running():
            return True
        try:
            return self._parent.status() == psutil.STATUS_ZOMBIE
        except psutil.Error:
            return True

    def _hang(self, program: Program, watch: StallWatch) -> Outcome:
        assert self._handle
        with contextlib.suppress(psutil.Error):
            platforms.ask_for_stack(self._handle)
            time.sleep(0.1)
        return self._ended(program, "hang", watch.describe())

    def _ended(self, program: Program, symptom: Symptom, message: str, cause: str = "") -> Outcome:
        at = self._progress.read()
        step = next((step for step in program.steps if step.name == at.step), None)
        name, op = (step.name, failing_op(step, at.phase)) if step else ("", "open")
        failure = Failure(
            symptom, name, op, at.phase, message, at.backward, cause, region=at.region
        )
        if program.steps and (step is None or at.phase in ("reference", "idle")):
            if symptom == "hang":
                return Outcome("lost", reason=f"the CPU reference made {message}", retire=True)
            failure = _outside_calls(program, failure)
        checked = Checked(failure.op + " backward" * failure.backward, program.dtype, "failed")
        return Outcome(
            "failed",
            failure,
            (checked,) * (failure.op != BETWEEN_CALLS),
            step=failure.step,
            tries=at.attempt + 1,
            retire=True,
            span=(at.entered, time.perf_counter()),
        )


def _outside_calls(program: Program, failure: Failure) -> Failure:
    """A driver's thread or our own code may have died. Only triage, which adds a pause, can tell."""
    *work, last = program.steps
    if not work or op_of(last) != "pause":
        return replace(failure, step=last.name, op=BETWEEN_CALLS, phase="idle", backward=False)
    step = (program.calls() or work)[-1]
    return replace(failure, step=step.name, op=op_of(step), phase="idle", backward=False)


def _with_output(outcome: Outcome, program: Program, output: str) -> Outcome:
    """Some drivers only print their errors and fallbacks."""
    if not output:
        return outcome
    if outcome.failure:
        return replace(outcome, failure=replace(outcome.failure, stderr=output))
    if line := messages.telling_line(output):
        step = (program.calls() or program.steps)[-1]
        failure = Failure("error", step.name, op_of(step), "synchronize", line, stderr=output)
        span = (time.perf_counter(),) * 2
        return replace(outcome, verdict="failed", failure=failure, retire=True, span=span)
    if messages.fell_back(output):
        checked = tuple(replace(one, verdict="cpu fallback") for one in outcome.checked)
        return replace(outcome, verdict="cpu fallback", checked=checked)
    return outcome
