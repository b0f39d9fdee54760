"""A healthy lemon that takes 2 s to compile each new shape of convolution.

    python benchmarks/compiling.py CORPUS [--duration 3m] [other flags of `fuzzer run`]

It exits 1 if over half of the workers' time goes into compiling, or if a hang is reported.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from lemon_run import LEMON, lemon_env

from fuzzer.corpus import status
from fuzzer.corpus.store import Corpus

WORKERS, SECONDS = 2, 2


def main():
    corpus = Corpus(Path(sys.argv[1]))
    flags = "--device=lemon", "--duration=3m", f"--workers={WORKERS}", f"--corpus={corpus.root}"
    with tempfile.NamedTemporaryFile() as log:
        env = lemon_env(
            "each_shape_compiles",
            LEMON_CATALOGUE=str(LEMON.parent / "planted.py"),
            LEMON_LOG=log.name,
            COMPILE_SECONDS=str(SECONDS),
        )
        subprocess.run([sys.executable, "-m", "fuzzer", "run", *flags, *sys.argv[2:]], env=env)
        compiled = len(log.read().split())
    share = compiled * SECONDS / (WORKERS * status.read(corpus).duration)
    hangs = [one for one in corpus.findings(print) if one.case.failure.symptom == "hang"]
    print(f"{compiled} compilations took {share:.0%} of the time. Hangs: {len(hangs)}")
    return int(share > 0.5 or bool(hangs))


if __name__ == "__main__":
    sys.exit(main())
