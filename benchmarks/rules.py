"""Compares the rules in a corpus with the conditions that the orchard planted.

    python benchmarks/rules.py SEED CORPUS

The calls are the orchard's own, on a healthy lemon. A third lie inside the condition, a third a step
from such a call, and a third anywhere. It exits 1 if fewer than 14 rules agree on 95% of them.
"""

import os
import random
import sys
import tempfile
import warnings
from pathlib import Path

from lemon_run import LEMON

sys.path.insert(0, str(LEMON))
os.environ |= {"LEMON_FAULTS": "", "LEMON_QUIRKS": "", "LEMON_CATALOGUE": ""}
warnings.simplefilter("ignore")

import orchard
import torch

from fuzzer.corpus.store import Corpus
from fuzzer.program.progress import Progress
from fuzzer.program.protocol import Focus, Request
from fuzzer.program.steps import Call, Program
from fuzzer.worker.device import Device
from fuzzer.worker.watch import Watch

CALLS = 150


def calls(fault, rng):
    family = orchard.FAMILIES[fault.family]
    while True:
        inside = orchard.draw_inside(rng, fault)
        name = rng.choice([*family.sizes, *family.options, "dtype"])
        moved = orchard.draw_call(rng, family)[name]
        if name in family.sizes:
            moved = max(round(inside[name] * rng.uniform(0.6, 1.5)) + rng.randint(-1, 1), 1)
        for facts in inside, inside | {name: moved}, orchard.draw_call(rng, family):
            is_valid = moved <= family.sizes[name] if name in family.sizes else True
            is_valid &= eval(family.cost, {}, facts) <= orchard.MOST_COST
            if is_valid and not orchard.may_lack_gaps(family, facts):
                yield facts


def launched(fault, facts, device, progress):
    kernels, family = [], orchard.FAMILIES[fault.family]
    watch = Watch(device, progress, kernels.append)
    watch.prepare(Request(Program(), focus=Focus("y", False)))
    watch.begin(Call("y", "", ()))
    with watch.call("", {}, False):
        orchard.run_call(family, facts, "lemon", getattr(torch, facts["dtype"]))
    return kernels


def agreement(rule, cases):
    return sum(
        strikes == any(k.name == rule.kernel and rule.holds(k.features) for k in kernels)
        for strikes, kernels in cases
    ) / len(cases)


def main():
    torch.set_num_threads(1)
    faults, rng, good = orchard.grow(int(sys.argv[1])), random.Random(0), 0
    rules = [one.rule for one in Corpus(Path(sys.argv[2])).findings(print) if one.rule]
    with tempfile.TemporaryDirectory() as folder:
        device, progress = Device("lemon"), Progress.create(Path(folder, "progress"))
        for fault in faults:
            cases = []
            for facts in calls(fault, rng):
                try:
                    cases.append((fault.holds(facts), launched(fault, facts, device, progress)))
                except NotImplementedError:  # Lemon lacks some dtypes.
                    continue
                if len(cases) == CALLS:
                    break
            share, text = max((agreement(one, cases), one.text) for one in rules if one.text)
            good += share >= 0.95
            print(f"{fault.name:24} {share:6.1%}  {fault.condition}\n{'':32} {text}", flush=True)
    print(f"{good} of {len(faults)} rules agree on at least 95%")
    return int(good < 14)


if __name__ == "__main__":
    sys.exit(main())
