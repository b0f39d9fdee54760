"""Starts a user's command so that our code loads in its Python, and in its children's."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from fuzzer.errors import UsageError
from fuzzer.render.workarounds import switches_in


def command_in(arguments: Sequence[str], example: str) -> list[str]:
    command = list(arguments[arguments[:1] == ["--"] :])
    if not command:
        raise UsageError(f"give the command to run, as in `fuzzer {example} -- python app.py`")
    if not shutil.which(command[0]):
        raise UsageError(f"cannot run {command[0]!r}; start the command with python")
    return command


@contextlib.contextmanager
def boot_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(Path(__file__).with_name("boot.py"), Path(folder, "sitecustomize.py"))
        yield Path(folder)


def launch(
    command: Sequence[str], folder: Path, ours: Mapping[str, str], workarounds: Path | None = None
) -> "subprocess.Popen[bytes]":
    path = os.pathsep.join(filter(None, (str(folder), os.environ.get("PYTHONPATH"))))
    routed = (
        switches_in(workarounds) | {"FUZZER_WORKAROUNDS": str(workarounds.absolute())}
        if workarounds
        else {}
    )
    return subprocess.Popen(command, env={**os.environ, **routed, **ours, "PYTHONPATH": path})


def wait_for(script: "subprocess.Popen[bytes]") -> int:
    """The terminal sends Ctrl-C to the script too. A second one ends a script that hangs."""
    signal.signal(signal.SIGINT, lambda *_: signal.signal(signal.SIGINT, lambda *_: script.kill()))
    signal.signal(signal.SIGTERM, lambda *_: script.terminate())
    return script.wait()


def exit_status(code: int) -> int:
    return 128 - code if code < 0 else code
