"""Runs the fuzzer on lemon, and scores what it finds.

    python benchmarks/lemon_run.py CORPUS [--faults all] [--duration 15m] [--seed 1]

It reports when each fault first struck and when its finding was shrunk, and samples the
supervisor's memory, open files and rate of cases each minute. It exits with score.py's status.
A longer run leaves the findings of its first 15 minutes in CORPUS-15m.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

LEMON = Path(__file__).resolve().parent.parent / "tests/lemon"


def lemon_env(faults, **more):
    path = os.pathsep.join(filter(None, (str(LEMON), os.environ.get("PYTHONPATH"))))
    return os.environ | {"PYTHONPATH": path, "LEMON_FAULTS": faults, "LEMON_QUIRKS": "all"} | more


def status_of(corpus):
    path = corpus / ".state/status.json"
    return json.loads(path.read_text()) if path.exists() else {"tally": {"cases": 0}}


def copy_findings(corpus, copy):
    for path in corpus.glob("*/repro.py"):
        shutil.copytree(path.parent, copy / path.parent.name, dirs_exist_ok=True)


def watch(process, corpus, log):
    """The second at which each fault first struck, and at which each finding appeared."""
    started, struck, found, minute, cases = time.monotonic(), {}, {}, 1, 0
    while process.poll() is None:
        elapsed = round(time.monotonic() - started)
        for fault in set(log.read_text().split()):
            struck.setdefault(fault, elapsed)
        for path in corpus.glob("*/repro.py"):
            found.setdefault(path.parent.name, elapsed)
        if elapsed >= 60 * minute:
            supervisor, total = psutil.Process(process.pid), status_of(corpus)["tally"]["cases"]
            memory, files = supervisor.memory_info().rss >> 20, supervisor.num_fds()
            print(
                f"minute {minute}: {memory} MB, {files} files, {(total - cases) // 60} cases/s",
                flush=True,
            )
            if minute == 15:
                copy_findings(corpus, corpus.with_name(f"{corpus.name}-15m"))
            minute, cases = minute + 1, total
        time.sleep(1)
    return struck, found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--faults", default="all")
    options, flags = parser.parse_known_args()
    command = [sys.executable, "-m", "fuzzer", "run", "--device=lemon", "--duration=15m"]
    with tempfile.NamedTemporaryFile() as log:
        env = lemon_env(options.faults, LEMON_LOG=log.name)
        process = subprocess.Popen([*command, f"--corpus={options.corpus}", *flags], env=env)
        struck, found = watch(process, options.corpus, Path(log.name))
    print("first struck:", ", ".join(f"{fault} {second} s" for fault, second in struck.items()))
    print(f"{sum(second <= 60 for second in struck.values())} of {len(struck)} within a minute")
    kept = sorted(second for name, second in found.items() if (options.corpus / name).exists())
    print(
        f"{sum(second <= 300 for second in kept)} findings were shrunk within 5 minutes: {kept}",
        flush=True,
    )
    wanted = (
        []
        if options.faults == "all"
        else [f"--at-least={len(options.faults.replace(',', ' ').split())}"]
    )
    return subprocess.call([sys.executable, LEMON / "score.py", options.corpus, *wanted])


if __name__ == "__main__":
    sys.exit(main())
