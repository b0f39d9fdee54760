"""Runs a user's script once under the checker, and says what went wrong in it."""

import contextlib
import math
import signal
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from fuzzer import platforms
from fuzzer.app import events, launching
from fuzzer.app.events import Failed, Opened, Seen, Totals
from fuzzer.pool.stalls import Patience, StallWatch
from fuzzer.program.progress import Progress
from fuzzer.program.stacks import Stack

_ON_THE_DEVICE = ("kernel", "synchronize", "download")
_GRACE_SECONDS = 10


@dataclass(frozen=True)
class Limits:
    """For a server, or a training run that never ends."""

    seconds: float = math.inf
    calls: float = math.inf
    patience: float = 180


@dataclass
class Pass:
    stack: Stack | None = None
    failures: list[tuple[Seen, Failed]] = field(default_factory=list)
    totals: Totals = field(default_factory=Totals)
    checks: int = 0
    code: int | None = None  # None: we ended it.


def run(command: Sequence[str], limits: Limits, workarounds: Path | None, heals: bool) -> Pass:
    with launching.boot_folder() as folder:
        (folder / events.EVENTS).touch()
        ours = {"FUZZER_INSIDE": "checker", "FUZZER_CHECK_ONLY": "1" * (not heals)}
        with (
            contextlib.closing(Progress.create(folder / events.PROGRESS)) as progress,
            launching.launch(command, folder, ours, workarounds) as script,
        ):
            try:
                hung = _watch(script, folder, progress, limits)
                code = script.poll()
            finally:
                _end(script)
            at = progress.read()
        found, seen, ended = Pass(code=code), dict[int, Seen](), False
        for event in events.read(folder):
            match event:
                case Opened(stack):
                    found = Pass(
                        stack, code=code
                    )  # What the CPU did before the GPU opened is dropped.
                case Seen():
                    seen[event.site] = event
                    found.checks += not event.call.uncovered
                case Failed() if event.site in seen:
                    found.failures.append((seen[event.site], event))
                case Totals():
                    found.totals, ended = event, True
    has_died = code is not None and not ended and not platforms.killed_from_outside(code)
    if (
        (hung or (has_died and (code or at.phase in _ON_THE_DEVICE)))
        and at.phase != "reference"
        and at.step.isdigit()
    ):
        how = hung or f"died of {platforms.exit_name(code or 0)}"
        if last := seen.get(int(at.step)):
            found.failures.append((last, Failed(last.site, "hang" if hung else "crash", how)))
    return found


def _watch(
    script: "subprocess.Popen[bytes]", folder: Path, progress: Progress, limits: Limits
) -> str:
    """Until it ends, reaches a limit, or hangs. Returns how it hung."""
    deadline, watch = time.monotonic() + limits.seconds, None
    while script.poll() is None and time.monotonic() < deadline:
        time.sleep(0.05)
        if (at := progress.read()).request >= limits.calls:
            break
        if (
            watch is None
            and (opened := next(events.read(folder), None))
            and isinstance(opened, Opened)
        ):
            with contextlib.suppress(psutil.Error):
                watch = StallWatch(
                    psutil.Process(opened.pid), Patience(limits.patience / 4, limits.patience)
                )
        if watch and watch.is_stuck(at) and at.phase in _ON_THE_DEVICE:
            return watch.describe()
    return ""


def _end(script: "subprocess.Popen[bytes]") -> None:
    """As Ctrl-C would, and then for good."""
    with contextlib.suppress(psutil.Error):
        family = (
            []
            if script.poll() is not None
            else [root := psutil.Process(script.pid), *root.children(True)]
        )
        for process in family:
            with contextlib.suppress(
                psutil.Error, ValueError
            ):  # Windows has no such signal to send.
                process.send_signal(signal.SIGINT)
        for process in psutil.wait_procs(family, _GRACE_SECONDS)[1]:
            process.kill()
