"""A small process that cleans up after this one, even after a SIGKILL."""

import subprocess
import sys
from pathlib import Path

_SOURCE = """import shutil, signal, sys
for name in "SIGINT", "SIGTERM": signal.signal(getattr(signal, name), signal.SIG_IGN)
sys.stdin.read()
shutil.rmtree(sys.argv[1], ignore_errors=True)"""


def removing(folder: Path) -> "subprocess.Popen[bytes]":
    """The folder goes when the `with` block around the result ends, or this process does."""
    command = [sys.executable, "-I", "-S", "-c", _SOURCE, str(folder)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
