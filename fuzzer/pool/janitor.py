"""Cleans up after this process, even after a SIGKILL."""

import contextlib
import functools
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from fuzzer import platforms

_PREFIX = "fuzzer-scratch-"
_SOURCE = """import glob, os, shutil, signal, sys, time
for name in "SIGINT", "SIGTERM", "SIGHUP":
    if hasattr(signal, name): signal.signal(getattr(signal, name), signal.SIG_IGN)
sys.stdin.read()
for path in glob.glob(os.path.join(glob.escape(sys.argv[1]), "*.pid")):
    try: os.kill(int(os.path.basename(path)[:-4]), 9); time.sleep(0.1)
    except OSError: pass
shutil.rmtree(sys.argv[1], ignore_errors=True)"""
_held: list[object] = []


def removing(folder: Path) -> "subprocess.Popen[bytes]":
    """The folder goes when the `with` block around the result ends, or this process does."""
    command = [sys.executable, "-I", "-S", "-c", _SOURCE, str(folder)]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, start_new_session=True, creationflags=platforms.OWN_GROUP
    )


@contextlib.contextmanager
def killing(pid: int) -> Iterator[None]:
    """If we die inside this, so does that process. Linux sees to it itself."""
    note = scratch_folder() / f"{pid}.pid"
    with contextlib.suppress(OSError):
        if sys.platform != "linux":
            note.touch()
    try:
        yield
    finally:
        note.unlink(missing_ok=True)


@functools.cache
def scratch_folder() -> Path:
    """This process's own. If even its janitor is killed, the next run removes it."""
    for lock in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/lock"):
        with contextlib.suppress(OSError):  # Its owner is alive, or is another user.
            if time.time() - lock.stat().st_mtime > 1:  # Or it may be about to be taken.
                with filelock.FileLock(lock, timeout=0):
                    pass
                shutil.rmtree(lock.parent)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
    owned = filelock.FileLock(folder / "lock", thread_local=False)
    _held.extend((owned, owned.acquire(), removing(folder)))
    return folder
