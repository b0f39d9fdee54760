"""Sends SIGKILL to the supervisor, the forkserver or a worker at random moments, with restarts.

    python benchmarks/chaos.py CORPUS [KILLS]

It exits 1 if a finding is lost, unreadable or false, or if a process is left behind.
"""

import contextlib
import random
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import psutil
from lemon_run import LEMON, lemon_env

from fuzzer.corpus.store import Corpus

FAULTS = "layer_norm_wave64,softmax_wide_abort,gelu_tanh_nan,bmm_low_precision"
OPS = "F.layer_norm,F.softmax,gelu,bmm,relu,add"


def start(corpus, *flags):
    command = [
        sys.executable,
        "-m",
        "fuzzer",
        "run",
        "--device=lemon",
        f"--corpus={corpus}",
        f"--only={OPS}",
    ]
    return psutil.Popen(
        [*command, *flags],
        env=lemon_env(FAULTS),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )


def kernels_in(corpus, problems):
    findings = Corpus(corpus).findings(lambda error: problems.append(str(error)))
    return {finding.site.kernel.name for finding in findings if finding.site}


def main():
    corpus, wanted = Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 100
    rng, kills, problems, known, seen = random.Random(0), Counter(), [], set(), set()
    supervisor = start(corpus)
    while kills.total() < wanted:
        time.sleep(rng.uniform(0.1, 3))
        if supervisor.poll() is not None:
            problems.append(f"the supervisor ended by itself, with {supervisor.returncode}")
            break
        with contextlib.suppress(psutil.NoSuchProcess):
            seen |= set(supervisor.children(recursive=True))
            alive = (p for p in supervisor.children() if p.status() != psutil.STATUS_ZOMBIE)
            servers = [p for p in alive if "forkserver" in " ".join(p.cmdline())]
            victims = {
                "supervisor": [supervisor],
                "forkserver": servers,
                "worker": [w for s in servers for w in s.children()],
            }
            kind = rng.choices(list(victims), (1, 1, 4))[0]
            if victims[kind]:
                rng.choice(victims[kind]).kill()
                kills[kind] += 1
            if kind == "supervisor":
                supervisor.wait()
                now = kernels_in(corpus, problems)
                problems += [f"the finding in {name} was lost" for name in known - now]
                known, supervisor = now, start(corpus)
    supervisor.kill()
    supervisor.wait()
    start(corpus, "--duration=20s").wait()
    left = [p for p in seen if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
    unsure = [
        f.id
        for f in Corpus(corpus).findings(problems.append)
        if f.status not in ("confirmed", "pending")
    ]
    print(
        f"kills: {dict(kills)}; processes left: {len(left)}; unconfirmed: {unsure}; problems: {problems}",
        flush=True,
    )
    score = subprocess.call([sys.executable, LEMON / "score.py", corpus, "--at-least=4"])
    return int(bool(score or left or unsure or problems))


if __name__ == "__main__":
    sys.exit(main())
