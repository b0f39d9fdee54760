"""Runs on a healthy lemon that is wedged for a minute, slow to open, or short of memory.

    python benchmarks/troubles.py FOLDER

It exits 1 if the wedge gives more than one finding or ends the fuzzing, or if another gives any.
"""

import subprocess
import sys
import time
from pathlib import Path

from lemon_run import lemon_env, status_of

from fuzzer.corpus.store import Corpus


def start(corpus, seconds, **env):
    flags = "--device=lemon", f"--corpus={corpus}", f"--duration={seconds}s"
    return subprocess.Popen(
        [sys.executable, "-m", "fuzzer", "run", *flags], env=lemon_env("", **env)
    )


def findings_after(process, corpus):
    assert process.wait() == 0
    return [finding.status for finding in Corpus(corpus).findings(sys.exit)]


def wedged(corpus):
    wedge = corpus.with_suffix(".wedge")
    process = start(corpus, 135, LEMON_WEDGED_WHILE=str(wedge))
    time.sleep(25)
    wedge.touch()
    time.sleep(60)
    before = status_of(corpus)["tally"]["cases"]
    wedge.unlink()
    found = findings_after(process, corpus)
    resumed = status_of(corpus)["tally"]["cases"] - before
    print(f"## wedged: findings {found}, then {resumed} more cases", flush=True)
    return len(found) <= 1 and "confirmed" not in found and resumed > 0


def hampered(corpus, **env):
    found = findings_after(start(corpus, 90, **env), corpus)
    print(f"## {env}: findings {found}", flush=True)
    return not found


def main():
    (folder := Path(sys.argv[1])).mkdir(parents=True)
    survived = (
        wedged(folder / "wedged"),
        hampered(folder / "slow", LEMON_INIT_SECONDS="3"),
        hampered(folder / "small", LEMON_MEMORY=str(256 * 2**20)),
    )
    return int(not all(survived))


if __name__ == "__main__":
    sys.exit(main())
