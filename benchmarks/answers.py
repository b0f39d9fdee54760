"""How soon lemon's 22 faults are found, and how soon each has a rule and a workaround.

    python benchmarks/answers.py FOLDER SEED

It makes a run of 45 seconds, and one that it stops after 2 minutes. It exits 1 if a target is missed.
"""

import re
import subprocess
import sys
from pathlib import Path

from lemon_run import LEMON, lemon_env
from targets import Targets

from fuzzer.corpus.store import Corpus


def start(corpus, seed, duration):
    flags = "--device=lemon", f"--corpus={corpus}", f"--seed={seed}", f"--duration={duration}"
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return subprocess.Popen(
        [sys.executable, "-m", "fuzzer", "run", *flags], env=lemon_env("all"), **quiet
    )


def main():
    folder, seed, targets = Path(sys.argv[1]), int(sys.argv[2]), Targets()
    start(folder / "short", seed, "45s").wait()
    process = start(folder / "long", seed + 1, "10m")
    try:
        process.wait(120)
    except subprocess.TimeoutExpired:
        process.terminate()
        process.wait()
    score = [sys.executable, LEMON / "score.py", folder / "short"]
    verdict = subprocess.run(score, capture_output=True, text=True).stdout.splitlines()[-1]
    print(verdict)
    targets.at_least("faults found in 45 s", int(re.search(r"found (\d+)", verdict)[1]), 20)
    faults = [one for one in Corpus(folder / "long").summaries(print) if one.is_fault]
    answered = sum(bool(one.rule and one.workaround) for one in faults)
    targets.at_least("findings with a rule and a workaround after 2 minutes", answered, len(faults))
    return targets.exit_status


if __name__ == "__main__":
    sys.exit(main())
