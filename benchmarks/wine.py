"""Tries the fuzzer in a Windows Python, under Wine.

    python benchmarks/wine.py FOLDER PYTHON.EXE

It plants a crash and a hang in the CPU's kernels. It exits 1 if any check fails.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from fuzzer.corpus.store import Corpus

SETUP = """
import ctypes, faulthandler, torch

def neg(x):
    if x.dtype == torch.float32 and x.numel() > 1000:
        faulthandler._read_null()
    return x * -1

def relu(x):
    if x.dtype == torch.float32 and x.numel() > 40:
        open("hung", "w").close()
        ctypes.PyDLL("kernel32").Sleep(-1)  # With the GIL held, as a driver may.
    return x.clamp(min=0)

torch.planted = torch.library.Library("aten", "IMPL")
torch.planted.impl("neg", neg, "CPU")
torch.planted.impl("relu", relu, "CPU")
"""
PLANTED = "--device=cpu", "--setup=planted.py", "--patience=12s"
FOLDER = Path(sys.argv[1], "夜").absolute()  # No Western code page has this name.


def start(*arguments):
    """Through pipes, as Python under Wine refuses other handles."""
    return subprocess.Popen(
        ["wine", sys.argv[2], "-m", "fuzzer", *arguments],
        cwd=FOLDER,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )


def status_of(process):
    print(process.communicate(timeout=300)[0].decode(errors="replace"), flush=True)
    return process.returncode


def wait_for(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.5)
    return bool(condition())


def pythons():
    found = psutil.process_iter(["name", "cwd", "cmdline"])
    return [
        one for one in found if one.info["name"] == "python.exe" and one.info["cwd"] == str(FOLDER)
    ]


def shrunk():
    findings = Corpus(FOLDER / "corpus").findings(print) if (FOLDER / "corpus").exists() else []
    cases = (one.case for one in findings if one.status == "confirmed")
    return {case.failure.symptom: max(case.program.sizes.values()) for case in cases}


def checks():
    plain = f"--corpus=Z:{FOLDER}/plain", "--only=linear,softmax", "--duration=15s"
    yield "a run on the CPU", status_of(start("run", "--device=cpu", *plain)) == 0
    flags = *PLANTED, "--only=neg,relu", "--dtype=float32", "--workers=1", "--triage-budget=4m"
    run = start("run", *flags, "--seed=1")
    yield "both faults are found", wait_for(lambda: len(shrunk()) == 2, 600)
    yield f"and shrunk, to {shrunk()}", shrunk() == {"crash": 1001, "hang": 41}
    os.killpg(run.pid, signal.SIGINT)  # Wine makes this a Ctrl-C.
    yield "Ctrl-C ends the run in good order", status_of(run) == 0 and not pythons()
    for name in "neg-crash", "relu-hang":
        yield f"{name} replays", status_of(start("replay", name, *PLANTED)) == 1
    (FOLDER / "hung").unlink()
    run = start("run", *PLANTED, "--only=relu", "--workers=1", "--corpus=killed")
    yield "a worker hangs", wait_for((FOLDER / "hung").exists, 120)
    for process in pythons():
        if "run" in process.info["cmdline"]:
            process.kill()
    yield "no process outlives a kill", wait_for(lambda: not pythons(), 10)
    install = "service", "install", "--device=cpu", "--only=neg", "--duration=3s", "--folder=job"
    is_written = status_of(start(*install, "--corpus=nightly")) == 0
    yield "a task is written", is_written and (FOLDER / "job/fuzzer.xml").exists()
    script = "wine", sys.argv[2], "job/fuzzer-night.py", "--now"
    subprocess.run(script, cwd=FOLDER, input=b"", capture_output=True, check=False)
    ended = json.loads((FOLDER / "nightly/.state/status.json").read_text())["ended"]
    yield "its script runs a night", ended == "finished"


if __name__ == "__main__":
    FOLDER.mkdir(parents=True)
    (FOLDER / "planted.py").write_text(SETUP)
    failures = 0
    for what, holds in checks():
        print(f"## {'ok' if holds else 'FAILED'}: {what}", flush=True)
        failures += not holds
    sys.exit(failures > 0)
