"""Keeps the machine from sleeping in the middle of a run."""

import contextlib
import ctypes
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import structlog

log = structlog.get_logger()
_CONTINUOUS, _SYSTEM_REQUIRED = 0x80000000, 0x1
# Each holds its lock until `cat` ends, which is when we do. A logged-out user may get only the last.
_ON_LINUX = [
    ["systemd-inhibit", f"--what={what}", "--who=fuzzer", "--why=Testing the GPU", "cat"]
    for what in ("sleep:idle", "idle")
]


@contextlib.contextmanager
def kept_awake() -> Iterator[None]:
    with contextlib.ExitStack() as held:
        if sys.platform == "win32":
            set_state = ctypes.windll.kernel32.SetThreadExecutionState
            set_state(ctypes.c_uint(_CONTINUOUS | _SYSTEM_REQUIRED))
            held.callback(set_state, ctypes.c_uint(_CONTINUOUS))
        elif sys.platform == "darwin":
            _hold(["caffeinate", "-i", "cat"], held)
        elif Path("/run/systemd/system").exists():
            if not any(_hold(command, held) for command in _ON_LINUX):
                log.warning("systemd-inhibit refused, so the machine may sleep during the run")
        yield


def _hold(command: list[str], held: contextlib.ExitStack) -> bool:
    """Whether `cat` got to run."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with contextlib.suppress(OSError):
        # With no terminal, nothing asks for a password.
        process = subprocess.Popen(command, bufsize=0, start_new_session=True, **pipes)  # type: ignore[call-overload]
        held.enter_context(process)
        process.stdin.write(b"\n")
        return bool(process.stdout.read(1))
    return False
