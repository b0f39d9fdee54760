"""Measures the fuzzer against its peers and its limit, and exits 1 if a target is missed.

python -m venv PEER && PEER/bin/pip install torch==2.13.0 nnsmith==0.1.0
python benchmarks/throughput.py PEER [SECONDS]
"""

import itertools
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from targets import Targets

from fuzzer import platforms
from fuzzer.backends import generic
from fuzzer.corpus import status
from fuzzer.corpus.store import Corpus

SPEED = Path(__file__).resolve().parent / "speed"
LIKE_WORK = f"--strategies={SPEED / 'like_work.py'}", "--only=like_work", "--dtype=float32"


def fuzz(folder, seconds, *flags, hook=None):
    """Checked steps a second, and the file of the hook's notes."""
    corpus = Path(tempfile.mkdtemp(dir=folder))
    notes = corpus.with_suffix(".notes")
    command = [sys.executable, "-m", "fuzzer", "run", "--device=cpu", "--seed=1", *flags]
    command += [f"--duration={seconds}s", f"--corpus={corpus}"]
    command += [f"--setup={SPEED / 'hooks.py'}"] if hook else []
    env = os.environ | {"SPEED_HOOK": hook or "", "SPEED_NOTES": str(notes)}
    subprocess.run(command, env=env, check=True, capture_output=True)
    ended = status.read(Corpus(corpus))
    return ended.tally.checked / ended.elapsed, notes


def in_process(folder, seconds):
    command = [sys.executable, SPEED / "in_process.py", str(seconds)]
    return float(subprocess.check_output(command, cwd=folder))


def nnsmith(folder, seconds, peer):
    """Op calls a second, taking every model to have its full five."""
    options = "model.type=torch backend.type=torchjit mgen.max_nodes=5 fuzz.seed=1".split()
    options += [f"fuzz.time={seconds}s", f"fuzz.root={folder / 'nnsmith'}"]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    output["env"] = os.environ | {"OMP_NUM_THREADS": "1"}  # It is faster so.
    done = subprocess.run([peer / "bin/nnsmith.fuzz", *options], cwd=folder, check=True, **output)
    return 5 * int(re.search(r"Total (\d+) testcases", done.stdout)[1]) / seconds


def limit(folder, seconds):
    """One bare loop for each core, on the very programs of a real run."""
    lines = fuzz(folder, seconds, *LIKE_WORK, hook="keep")[1].read_text().splitlines()
    loops, cores = [], platforms.usable_cores()
    for core in range(cores):
        (share := folder / f"share{core}").write_text("\n".join(lines[core::cores]))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        pipes["env"] = os.environ | generic.BACKEND.worker_defaults
        loops.append(subprocess.Popen([sys.executable, SPEED / "bare_loop.py", share], **pipes))
    for loop in loops:
        loop.stdout.readline()
    for loop in loops:
        loop.stdin.close()
    return sum(float(loop.stdout.read()) for loop in loops)


def crash_cost(folder, seconds):
    """The median time from a crash in fuzzing until fuzzing runs its next case, beside triage."""
    notes = fuzz(folder, seconds, "--workers=1", hook="crash")[1]
    events = [line.split() for line in notes.read_text().splitlines()]
    pairs = itertools.pairwise(events)
    return statistics.median(float(b[1]) - float(a[1]) for a, b in pairs if a[0] == "crash")


def main():
    peer, seconds = Path(sys.argv[1]).absolute(), int(sys.argv[2]) if sys.argv[2:] else 30
    targets = Targets()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ours = fuzz(folder, seconds, *LIKE_WORK)[0]
        print(f"fuzzer run: {ours:.0f} checked steps a second", flush=True)
        for name, measure, target in (
            ("the in-process test", lambda: in_process(folder, seconds / 2), 5),
            ("NNSmith", lambda: nnsmith(folder, seconds, peer), 25),
            ("the limit", lambda: limit(folder, seconds / 2), 0.7),
        ):
            theirs = measure()
            targets.at_least(f"against {name}, at {theirs:.0f}", ours / theirs, target)
        targets.at_most("seconds for a crash", crash_cost(folder, seconds / 2), 0.2)
        targets.at_least("steps a second fed", fuzz(folder, seconds, hook="idle")[0], 5000)
    return targets.exit_status


if __name__ == "__main__":
    sys.exit(main())
