"""Starts worker processes."""

import contextlib
import itertools
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import multiprocess
from msgspec.structs import replace

from fuzzer import backends, platforms
from fuzzer.pool import janitor
from fuzzer.pool.process import Worker
from fuzzer.program.protocol import WorkerSettings
from fuzzer.program.stacks import Stack


class Launcher:
    """Forks workers from a server that has torch imported, where that is safe."""

    _server_env: dict[str, str] | None = None  # There is one server, frozen at its launch.

    def __init__(self, spawn: bool = False) -> None:
        self.spawn = spawn or not platforms.can_fork()
        self.stop = threading.Event()
        scratch = janitor.scratch_folder()
        multiprocess.current_process()._config["tempdir"] = str(scratch)  # For its socket.
        self._folder = Path(tempfile.mkdtemp(dir=scratch))
        self._numbers, self._lock = itertools.count(), threading.Lock()

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    @contextlib.contextmanager
    def stopping_after(self, seconds: float) -> Iterator[None]:
        timer = threading.Timer(seconds, self.stop.set)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            self.stop.clear()

    @contextlib.contextmanager
    def scratch_file(self, source: str) -> Iterator[Path]:
        path = self._folder / f"{next(self._numbers)}.py"
        path.write_text(source, "utf-8")
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)

    def launch(self, settings: WorkerSettings) -> Worker:
        stem = self._folder / str(next(self._numbers))
        defaults = {
            k: v for one in backends.every().values() for k, v in one.worker_defaults.items()
        }
        env = {name: os.environ.get(name, value) for name, value in defaults.items()} | settings.env
        settings = replace(settings, env=env)
        with self._lock:
            if Launcher._server_env is None and not self.spawn:
                Launcher._server_env = settings.env
            forks = not self.spawn and settings.env == Launcher._server_env
            context = multiprocess.get_context("forkserver" if forks else "spawn")
            if forks:
                context.set_forkserver_preload(["fuzzer.worker.forkserver"])
            # Some variables are read as the interpreter starts, such as LD_LIBRARY_PATH.
            preload = backends.backend_of(Stack(settings.device or "")).preload
            # A set-up file may have to come before the backend's own import.
            env = env | {"FUZZER_PRELOAD": "" if settings.setup else " ".join(preload)}
            saved = {name: os.environ.get(name) for name in env}
            os.environ.update(env)
            try:
                return Worker(context, settings, stem, self.stop)
            finally:
                for name, value in saved.items():
                    if value is None:
                        del os.environ[name]
                    else:
                        os.environ[name] = value
