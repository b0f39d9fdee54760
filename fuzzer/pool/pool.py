"""One device: opening workers on it, its health, and the memory that it has to spare."""

import hashlib
import os
import threading
import time
from pathlib import Path
from typing import Any

import structlog
from msgspec.structs import replace

from fuzzer import backends, platforms
from fuzzer.backends import messages, switches
from fuzzer.corpus.privacy import scrub, scrubbed
from fuzzer.errors import UsageError
from fuzzer.generate.room import Room
from fuzzer.pool.launcher import Launcher
from fuzzer.pool.outages import Outages
from fuzzer.pool.process import Stopped, Worker
from fuzzer.pool.sharing import DeviceLock
from fuzzer.pool.stalls import Patience
from fuzzer.program.cases import Case
from fuzzer.program.codec import pack
from fuzzer.program.outcomes import Failure, Outcome
from fuzzer.program.protocol import Refusal, WorkerSettings
from fuzzer.program.stacks import Stack
from fuzzer.program.steps import Program
from fuzzer.program.workarounds import Route, switches_of
from fuzzer.render import workarounds

log = structlog.get_logger()
_LEAST_MEMORY = 48 * 2**20


class DeviceGone(Exception):
    """The device stayed down for longer than we wait."""


class CannotOpen(Exception):
    """Opening the device crashes or hangs, which is itself a finding."""

    def __init__(self, case: Case) -> None:
        super().__init__(case.failure.message)
        self.case = case


class Pool:
    def __init__(
        self,
        launcher: Launcher,
        settings: WorkerSettings,
        workers: int = 1,
        patience: float = 180,
        give_up: float = 1800,
        devices: int = 1,
    ) -> None:
        self.launcher, self.settings, self.workers = launcher, settings, workers
        self.patience, self._give_up, self._devices = patience, give_up, devices
        self.stack = Stack(settings.device or "unknown")
        self._started_with = _started_with(settings)
        self.free_memory: int | None = None
        self.slowest_call = Patience(0, 0)  # Of small cases, so it is time spent compiling.
        self.epoch = 0  # Odd while the device is down.
        self.waiting_for = ""
        self._opened, self._server_deaths = False, 0
        self._down_since, self._why_down = 0.0, ""
        self._host_memory = platforms.free_host_memory(), time.monotonic()
        self._lock = threading.Lock()
        self.sharing = DeviceLock()
        self.outages = Outages(self.sharing)

    @property
    def is_down(self) -> bool:
        return self.epoch % 2 == 1

    def open(self) -> Worker:
        """A fresh worker. It waits while the device is down or full."""
        delay = 0.5
        while (worker := self.try_open()) is None:
            if self.is_down and time.monotonic() - self._down_since > self._give_up:
                raise DeviceGone(
                    f"{self.stack.device} stayed down for {self._give_up:.0f} s: {self._why_down}"
                )
            if self.launcher.stop.wait(delay):
                raise Stopped
            delay = min(delay * 1.5, 30)
        return worker

    def try_open(self) -> Worker | None:
        """One attempt, which is also the health check."""
        epoch = self.epoch
        worker, reply = self._try_opening(self.settings)
        if isinstance(reply, Stack):
            self._came_up(reply, epoch)
        else:
            self._could_not_open(reply)
        return worker

    def open_with(self, routes: tuple[Route, ...]) -> Worker | None:
        """Through the very module that the user would get."""
        with self.launcher.scratch_file(workarounds.render(routes)) as module:
            env = self.settings.env | switches_of(routes)
            return self._try_opening(replace(self.settings, env=env, workarounds=str(module)))[0]

    def room(self, shares: int | None = None) -> Room:
        if time.monotonic() - self._host_memory[1] > 1:
            self._host_memory = platforms.free_host_memory(), time.monotonic()
        host = self._host_memory[0] // self._devices
        device = host if self.free_memory is None else self.free_memory
        shares = shares or self.workers
        return Room(int(host * 0.7 / shares), int(device * 0.8 / shares))

    def is_full(self) -> bool:
        room = self.room(1)
        return min(room.host, room.device) < _LEAST_MEMORY

    def _try_opening(
        self, settings: WorkerSettings
    ) -> tuple[Worker | None, Stack | Refusal | Outcome]:
        try:
            worker = self.launcher.launch(settings)
        except (EOFError, OSError) as error:
            # If the forkserver can't import torch, a spawned worker will show why.
            self._server_deaths += not self._opened and isinstance(error, EOFError)
            self.launcher.spawn |= self._server_deaths > 1  # Once may be a kill from outside.
            return None, Outcome("lost", reason=f"cannot start a worker: {error!r}")
        try:
            reply = worker.open(Patience(idle=self.patience / 3, busy=self.patience))
        except Stopped:
            worker.close()
            raise
        if isinstance(reply, Stack):
            return worker, reply
        worker.close()
        if isinstance(reply, Refusal) and "fork" in reply.message and not self.launcher.spawn:
            self.launcher.spawn = True  # Importing this stack opens the device.
            return self._try_opening(settings)
        return None, reply

    def _came_up(self, stack: Stack, epoch: int) -> None:
        with self._lock:
            self.stack, self.free_memory, self._opened = (
                self._described(stack),
                stack.free_memory,
                True,
            )
            if epoch != self.epoch:  # It may have opened just before the device went down.
                return
            self.waiting_for, recovered = "", self.is_down
            self.epoch += recovered
        if recovered:
            log.info("the device is back", device=stack.device)
            self.outages.watcher.came_back(self.stack)

    def _described(self, stack: Stack) -> Stack:
        """With what the worker was started with."""
        return replace(stack, **self._started_with)

    def _cannot_open(self, failure: Failure) -> CannotOpen:
        cause = failure.cause or f"{failure.symptom} while opening the device"
        recorded = switches.recordable({**os.environ, **self.settings.env})
        stack = Stack(self.settings.device or "cuda", switches=recorded)
        return CannotOpen(Case(Program(), replace(failure, cause=cause), self._described(stack)))

    def _could_not_open(self, reply: Refusal | Outcome) -> None:
        if isinstance(reply, Refusal):
            message, meaning = reply.message, messages.meaning(reply.message)[0]
        else:
            message, meaning = reply.failure.message if reply.failure else reply.reason, None
        if isinstance(reply, Outcome) and not reply.failure:
            if not self.launcher.stop.is_set():
                log.warning("a worker was lost while starting", reason=message)
            return
        if not self._opened and meaning not in ("device fault", "out of memory"):
            if isinstance(reply, Outcome) and reply.failure:
                raise self._cannot_open(scrubbed(reply.failure, self.settings.env))
            words = " ".join(message.split())
            if meaning == "missing binary":
                cause = messages.meaning(message)[1]
                raise self._cannot_open(
                    Failure("error", "", "open", "open", scrub(words), cause=cause)
                )
            by_device = isinstance(reply, Refusal) and reply.by_device
            hint = backends.what_to_type(self.settings.device or "") if by_device else ""
            raise UsageError(words[:600] + f" ({hint})" * bool(hint))
        with self._lock:
            waiting_for = "memory" if meaning == "out of memory" else "the device to recover"
            if waiting_for != self.waiting_for:
                log.warning(
                    f"waiting for {waiting_for}", device=self.stack.device, reason=message[:200]
                )
            self.waiting_for = waiting_for
            if meaning != "out of memory" and not self.is_down:
                self.epoch += 1
                self._down_since, self._why_down = time.monotonic(), message[:200]


def _started_with(settings: WorkerSettings) -> dict[str, Any]:
    def digest(content: bytes) -> str:
        return hashlib.sha256(content).hexdigest()[:4]  # Too short to test guesses at a secret.

    others = sorted(settings.env.items() - switches.recordable(settings.env).items())
    return {
        "setup": digest(b" ".join(Path(settings.setup).read_bytes().split()))
        if settings.setup
        else "",
        "variables": digest(pack(others)) if others else "",
        "with_workarounds": bool(settings.workarounds),
    }
