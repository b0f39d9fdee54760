"""Whether the supervisor's memory levels off.

    python benchmarks/memory.py [MINUTES]

Its workers pass every step without running it, so ten minutes feed them as many cases as a few hours would.
It exits 1 if the memory grows by more than 5% in the second half.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from lemon_run import status_of
from targets import Targets

HOOKS = Path(__file__).resolve().parent / "speed/hooks.py"


def main():
    minutes, samples = int(sys.argv[1]) if sys.argv[1:] else 10, []
    with tempfile.TemporaryDirectory() as folder:
        corpus = Path(folder, "corpus")
        command = [sys.executable, "-m", "fuzzer", "run", "--device=cpu", f"--setup={HOOKS}"]
        command += [f"--duration={60 * minutes + 5}s", f"--corpus={corpus}"]
        env = os.environ | {"SPEED_HOOK": "idle", "SPEED_NOTES": str(Path(folder, "notes"))}
        with subprocess.Popen(command, env=env, stderr=subprocess.DEVNULL) as run:
            for minute in range(1, minutes + 1):
                time.sleep(60)
                samples.append(psutil.Process(run.pid).memory_info().rss >> 20)
                cases = status_of(corpus)["tally"]["cases"]
                print(f"minute {minute}: {samples[-1]} MB, {cases:,} cases", flush=True)
    targets = Targets()
    targets.at_most("growth in the second half", samples[-1] / samples[minutes // 2 - 1] - 1, 0.05)
    return targets.exit_status


if __name__ == "__main__":
    sys.exit(main())
