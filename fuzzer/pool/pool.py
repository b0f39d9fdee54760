"""One device: opening workers on it, its health, and the memory that it has to spare."""

import threading
import time

import structlog
from msgspec.structs import replace

from fuzzer import platforms
from fuzzer.backends import messages
from fuzzer.corpus.privacy import scrub, scrubbed
from fuzzer.errors import UsageError
from fuzzer.pool.launcher import Launcher
from fuzzer.pool.process import Stopped, Worker
from fuzzer.pool.sharing import DeviceLock
from fuzzer.pool.stalls import Patience
from fuzzer.program.outcomes import Failure, Outcome, Refusal, Stack, WorkerSettings
from fuzzer.program.room import Room
from fuzzer.program.workarounds import Route, switches_of
from fuzzer.render import workarounds

log = structlog.get_logger()
_LEAST_MEMORY = 48 * 2**20


class DeviceGone(Exception):
    """The device stayed down for longer than we wait."""


class CannotOpen(Exception):
    """Opening the device crashes or hangs, which is itself a finding."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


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
        self.free_memory: int | None = None
        self.slowest_call = Patience(0, 0)  # Of small cases, so it is time spent compiling.
        self.epoch = 0  # Odd while the device is down.
        self.waiting_for = ""
        self._opened, self._server_deaths = False, 0
        self._down_since, self._blamed = 0.0, 0
        self._host_memory = platforms.free_host_memory(), time.monotonic()
        self._lock = threading.Lock()
        self.sharing = DeviceLock()

    def open(self) -> Worker:
        """A fresh worker, which is also the health check. It waits while the device is down."""
        delay = 0.5
        while True:
            worker, reply = self._try_opening(self.settings)
            if worker and isinstance(reply, Stack):
                self._came_up(reply)
                return worker
            assert not isinstance(reply, Stack)
            self._could_not_open(reply)
            if self.launcher.stop.wait(delay):
                raise Stopped
            delay = min(delay * 1.5, 30)

    def open_with(self, routes: tuple[Route, ...]) -> Worker | None:
        """Through the very module that the user would get."""
        with self.launcher.scratch_file(workarounds.render(routes)) as module:
            env = self.settings.env | switches_of(routes)
            return self._try_opening(replace(self.settings, env=env, workarounds=str(module)))[0]

    def claim_blame(self) -> bool:
        """True for just one of the cases that were running when the device went down."""
        with self._lock:
            outage = (self.epoch + 1) // 2
            first, self._blamed = outage > self._blamed, outage
            return first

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

    def _came_up(self, stack: Stack) -> None:
        with self._lock:
            self.stack, self.free_memory, self._opened = stack, stack.free_memory, True
            self.waiting_for = ""
            if self.epoch % 2:
                self.epoch += 1
                log.info("the device is back", device=stack.device)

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
                raise CannotOpen(scrubbed(reply.failure, self.settings.env))
            words = " ".join(message.split())
            if meaning == "missing binary":
                cause = messages.meaning(message)[1]
                raise CannotOpen(Failure("error", "", "open", "open", scrub(words), cause=cause))
            by_device = isinstance(reply, Refusal) and reply.by_device
            hint = " (to test the CPU's kernels, pass --device cpu)"
            raise UsageError(words[:600] + hint * (by_device and self.settings.device != "cpu"))
        with self._lock:
            self.waiting_for = "memory" if meaning == "out of memory" else "the device to recover"
            if self.epoch % 2 == 0:
                self.epoch, self._down_since = self.epoch + 1, time.monotonic()
                log.warning(
                    f"waiting for {self.waiting_for}",
                    device=self.stack.device,
                    reason=message[:200],
                )
        if meaning != "out of memory" and time.monotonic() - self._down_since > self._give_up:
            raise DeviceGone(
                f"{self.stack.device} stayed down for {self._give_up:.0f} s: {message[:200]}"
            )
