"""Runs generated programs on a healthy lemon with all its quirks, through one worker.

    python benchmarks/false_alarms.py SEED STEPS [--mostly-small] [--keep FOLDER] [--only OP,...]

Cases have up to 2^22 elements. Those from 2^17 get a quarter of their usual time, and a million steps take
about 45 minutes. `--mostly-small` halves that, by giving all from 2^12 a quarter of their time again.
Lemon runs torch's CPU kernels, so it has their bugs: a failure that the CPU shares is listed, but is
no alarm. It exits 1 on any other failure, or if over 0.1% of the steps are inconclusive.
"""

import argparse
import contextlib
import os
import sys
import time
from collections import Counter
from pathlib import Path

from lemon_run import lemon_env

from fuzzer.corpus.finding import new_finding
from fuzzer.corpus.status import Tally
from fuzzer.corpus.store import Corpus
from fuzzer.generate import catalogue
from fuzzer.generate.room import Room
from fuzzer.generate.schedule import INTO_OUT, Schedule, is_free
from fuzzer.pool import devices
from fuzzer.pool.launcher import Launcher
from fuzzer.pool.runner import Runner
from fuzzer.program.cases import Case
from fuzzer.program.protocol import Request
from fuzzer.render import texts
from fuzzer.settings import Settings
from fuzzer.triage.upstream import cpu_does_the_same

SMALL_TIER, LARGEST_TIER = 12, 21


def outcomes(schedule, runner, paused, mostly_small):
    while True:
        batch, started = schedule.next_batch(Room(2**32, 2**32)), time.monotonic()
        if batch.tier.high > LARGEST_TIER or batch.tier.kind in ("giant", "compile"):
            schedule.charge(batch, batch.tier.longest)
            continue
        left = list(batch.programs)
        while left := [program for program in left if is_free(program, paused)]:
            for outcome in runner.run_some(list(map(Request, left)), 2**batch.tier.high):
                yield left.pop(0), outcome
            runner.check_device()
        seconds = (time.monotonic() - started) * (4 if batch.tier.high == LARGEST_TIER else 1)
        for _ in range(4 if mostly_small and batch.tier.high > SMALL_TIER else 1):
            schedule.charge(batch, seconds, len(batch.programs))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", type=int)
    parser.add_argument("steps", type=int)
    parser.add_argument("--mostly-small", action="store_true")
    parser.add_argument("--keep", type=Path, help="a corpus for the failures")
    parser.add_argument("--only", default="")
    options = parser.parse_args()
    os.environ |= lemon_env("")
    strategies = catalogue.select(catalogue.built_in(), options.only.replace(",", " ").split())
    tally, doubts, shared, alarms = Tally(), Counter(), Counter(), 0
    paused = set()
    with contextlib.closing(Launcher()) as launcher:
        runner = Runner(devices.make_pool(launcher, Settings(workers=1), "lemon"), veteran=True)
        schedule = Schedule(strategies, options.seed)
        for program, outcome in outcomes(schedule, runner, paused, options.mostly_small):
            tally.add(outcome)
            doubts.update(one.op for one in outcome.checked if one.verdict == "inconclusive")
            if outcome.failure:
                case = Case(outcome.lead or program, outcome.failure, runner.pool.stack)
                found = new_finding("pending", case)
                if is_shared := cpu_does_the_same(runner, case):
                    shared[found.title] += 1
                    if case.out:  # As in a run: its stray writes would spoil other cases.
                        paused.add(outcome.failure.op + INTO_OUT)
                else:
                    alarms += 1
                    print(found.id, program.dtype, outcome.failure.message[:100], flush=True)
                if options.keep and shared[found.title] * is_shared <= 1:
                    Corpus(options.keep / ("shared" * is_shared)).save(found, texts.of(found))
            if tally.checked >= options.steps:
                break
    print(f"Steps: {tally.summary()}.\nInconclusive most often: {doubts.most_common(8)}")
    print(f"Torch's own bugs: {shared.most_common()}")
    print(*(f"{n}x {why}" for why, n in tally.skips.items() if "fuzzer error" in why), sep="\n")
    share = doubts.total() / tally.checked
    print(f"{alarms} alarms in {tally.checked:,} steps, and {share:.3%} inconclusive")
    return int(bool(alarms or tally.steps.get("fuzzer error")) or share > 0.001)


if __name__ == "__main__":
    sys.exit(main())
