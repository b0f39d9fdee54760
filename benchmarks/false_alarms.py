"""Runs generated programs on a healthy lemon with all its quirks, in this process.

    python benchmarks/false_alarms.py SEED STEPS [--keep FOLDER]

It is the worker's own code without the supervisor. Cases have up to 2^22 elements, and the larger
ones get a quarter of their usual time, so that millions of steps take under an hour. It exits 1 on
any failure, or if over 0.1% of the steps are inconclusive.
"""

import argparse
import os
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests/lemon"))
os.environ |= {"LEMON_QUIRKS": "all", "LEMON_FAULTS": ""}

import torch

from fuzzer.corpus.finding import new_finding
from fuzzer.corpus.status import Tally
from fuzzer.corpus.store import Corpus
from fuzzer.generate import catalogue
from fuzzer.generate.schedule import Schedule
from fuzzer.program.cases import Case
from fuzzer.program.progress import Progress
from fuzzer.program.protocol import Request
from fuzzer.program.room import Room
from fuzzer.render import texts
from fuzzer.worker.device import Device
from fuzzer.worker.serve import answer
from fuzzer.worker.watch import Watch

LARGEST_TIER = 21


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", type=int)
    parser.add_argument("steps", type=int)
    parser.add_argument("--keep", type=Path, help="a corpus for the failures")
    parser.add_argument("--only", default="")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    strategies = catalogue.select(catalogue.load(), options.only.replace(",", " ").split())
    schedule, tally, doubts, alarms = Schedule(strategies, options.seed), Tally(), Counter(), 0
    with tempfile.TemporaryDirectory() as folder:
        device, progress = Device("lemon"), Progress.create(Path(folder, "progress"))
        watch = Watch(device, progress, print)
        while tally.checked < options.steps:
            batch, started = schedule.next_batch(Room(2**32, 2**32)), time.monotonic()
            if batch.tier.high > LARGEST_TIER or batch.tier.giant:
                schedule.charge(batch, batch.tier.longest)
                continue
            for program in batch.programs:
                tally.add(outcome := answer(Request(program), device, watch, progress))
                doubts.update(one.op for one in outcome.checked if one.verdict == "inconclusive")
                if outcome.failure:
                    alarms += 1
                    found = new_finding(
                        "pending", Case(outcome.lead or program, outcome.failure, device.stack)
                    )
                    print(found.id, program.dtype, outcome.failure.message[:100], flush=True)
                    if options.keep:
                        Corpus(options.keep).save(found, texts.of(found))
            seconds = (time.monotonic() - started) * (4 if batch.tier.high == LARGEST_TIER else 1)
            schedule.charge(batch, seconds, len(batch.programs))
    print(f"Steps: {tally.summary()}.\nInconclusive most often: {doubts.most_common(8)}")
    print(*(f"{n}x {why}" for why, n in tally.skips.items() if "fuzzer error" in why), sep="\n")
    share = doubts.total() / tally.checked
    print(f"{alarms} alarms in {tally.checked:,} steps, and {share:.3%} inconclusive")
    return int(bool(alarms or tally.steps.get("fuzzer error")) or share > 0.001)


if __name__ == "__main__":
    sys.exit(main())
