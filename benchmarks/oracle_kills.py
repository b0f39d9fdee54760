"""Plants errors in the results of every op, and counts those that the oracle reports as wrong.

    python benchmarks/oracle_kills.py [--seed N] [--only OP,...] [--share 1/2]

A combination is an op, a direction, a dtype, a size and a kind of error. It gets 50 generated cases
in which the error changes the result. The device is taken for an unknown GPU, whose numerics are the
most lenient. It lists the survivors, and exits 1 if over 1% survive.
"""

import argparse
import itertools
import math
import random
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
from msgspec.structs import replace

from fuzzer.generate import catalogue
from fuzzer.generate.spending import spend
from fuzzer.generate.strategy import draw_templates, sequences
from fuzzer.generate.variants import Variant
from fuzzer.ops.table import OPS
from fuzzer.oracle import judge as oracle
from fuzzer.oracle.numerics import Numerics
from fuzzer.program.layouts import PLAIN
from fuzzer.program.outcomes import Mismatch
from fuzzer.program.progress import Progress
from fuzzer.program.protocol import Request
from fuzzer.program.stacks import Stack
from fuzzer.program.steps import Input
from fuzzer.runtime import recipes
from fuzzer.worker.device import Device
from fuzzer.worker.execute import Execution
from fuzzer.worker.watch import Watch

CASES = 50
BUDGETS = {"small": (6, 12), "large": (16, 18)}  # Powers of two.
SCALES = {torch.bfloat16: 1.02, torch.float16: 1.003, torch.float32: 1.0001}
NUMERICS = Numerics.of(Stack("unknown"))


def changed(x, change):
    copy = x.clone(memory_format=torch.contiguous_format)
    change(copy.view(-1))
    return copy


def place(x, rng):
    return rng.randrange(x.numel())


def scale(x, reference, rng):
    return (x.double() * SCALES[x.dtype]).to(x.dtype) if x.dtype in SCALES else None


def one_zeroed(x, reference, rng):
    return changed(x, lambda flat: flat[place(x, rng)].zero_())


def one_nan(x, reference, rng):
    return (
        changed(x, lambda flat: flat[place(x, rng)].fill_(math.nan))
        if x.is_floating_point()
        else None
    )


def two_swapped(x, reference, rng):
    places = [place(x, rng), place(x, rng)]
    return changed(x, lambda flat: flat.__setitem__(places, flat[places[::-1]]))


def dropped_term(x, reference, rng):
    """As if the kernel had not read the last element of its first operand, or of the gradient."""
    floats = [one for one in reference.operands.values() if one.is_floating_point() and one.numel()]
    if reference.op.reach == "element" or reference.op.exact or not floats:
        return None
    skipped = floats[0] if reference.gradient is None else reference.gradient

    def prepare(tensor):
        exact = recipes.exact(tensor)
        return changed(exact, lambda flat: flat[-1:].zero_()) if tensor is skipped else exact

    shift = reference.rerun(prepare)[0] - reference.expected[0]
    return (x.double() + shift.nan_to_num(0, 0, 0)).to(x.dtype)


def zero_gradient(x, reference, rng):
    return None if reference.gradient is None else torch.zeros_like(x)


def wrong_dtype(x, reference, rng):
    others = {torch.float32: torch.bfloat16, torch.int64: torch.int32, torch.bool: torch.uint8}
    return x.to(others.get(x.dtype, torch.float32))


ERRORS = scale, one_zeroed, one_nan, two_swapped, dropped_term, zero_gradient, wrong_dtype


class Planter:
    """Stands in for the oracle: it passes the true result, after trying each error in it."""

    def __init__(self, op, rng):
        self.op, self.rng, self.tries, self.killed = op, rng, Counter(), set()
        self._judge = oracle.judge

    def alive(self):
        return [one for one in self.tries if one not in self.killed and self.tries[one] < CASES]

    def __call__(self, got, reference, _, nan_defined, _suspected):
        direction = "forward" if reference.gradient is None else "backward"
        errors = ERRORS[-1:] if reference.op.random else ERRORS  # Any draw may come anywhere.
        for error in errors if reference.call.op == self.op and got[0].numel() else ():
            key = direction, error.__name__
            if key in self.killed or self.tries[key] >= CASES:
                continue
            spoiled = error(got[0], reference, self.rng)
            if spoiled is not None and not is_same(spoiled, got[0]):
                self.tries[key] += 1
                found = self._judge([spoiled, *got[1:]], reference, NUMERICS, nan_defined)
                if isinstance(found, Mismatch) and not found.excuse:
                    self.killed.add(key)
        return "passed"


def is_same(first, second):
    return first.dtype == second.dtype and bool(
        ((first == second) | (first.isnan() & second.isnan())).all()
    )


def contiguous(program):
    """Some layouts crash the CPU's own kernels, and the oracle sees only values."""
    steps = [replace(s, layout=PLAIN) if isinstance(s, Input) else s for s in program.steps]
    for place, step in enumerate(steps):
        if getattr(step, "backward", None):
            steps[place] = replace(step, backward=replace(step.backward, layout=PLAIN))
    return replace(program, steps=tuple(steps))


def survivors_of(strategy, dtype, size, rng, execute):
    """The number of combinations, and those that survived."""
    templates = draw_templates(sequences(strategy, ()), 20, rng.getrandbits(32))
    planter, wants_backward = Planter(strategy.op, rng), strategy.backward and "float" in dtype
    with mock.patch.object(oracle, "judge", planter):
        for attempt in range(12 * CASES):
            has_backward = any(direction == "backward" for direction, _ in planter.tries)
            if (
                attempt >= (20 if wants_backward and not has_backward else 3)
                and not planter.alive()
            ):
                break
            template, budget = rng.choice(templates), int(2 ** rng.uniform(*BUDGETS[size]))
            sized = spend(template, budget, 2**22, rng)
            if not all(sized.sizes.values()):  # Nothing can be planted, and pdist crashes on it.
                continue
            if size == "small" or sized.cost() > budget / 8 or attempt > 4 * CASES:
                execute(contiguous(Variant(template, sized, dtype, True, rng).program()))
    return len(planter.tries), sorted(planter.tries.keys() - planter.killed)


def measure(strategies, seed, sizes=tuple(BUDGETS)):
    total, survivors = 0, []
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        device, progress = Device("cpu"), Progress.create(Path(folder, "progress"))
        watch = Watch(device, progress, print)

        def execute(program):
            Execution(Request(program), device, watch, progress).run()

        for strategy in strategies:
            dtypes = [
                one for one in strategy.dtypes if one in ("float32", "float16", "bfloat16", "int64")
            ]
            for dtype, size in itertools.product(dtypes, sizes):
                rng = random.Random(f"{seed} {strategy.op} {dtype} {size}")
                count, left = survivors_of(strategy, dtype, size, rng, execute)
                total += count
                survivors += [f"{strategy.op} {way} {dtype} {size}: {error}" for way, error in left]
    return total, survivors


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="")
    parser.add_argument("--share", default="1/1", help="to split the work among processes")
    options = parser.parse_args()
    torch.set_num_threads(1)
    chosen = catalogue.select(catalogue.built_in(), options.only.replace(",", " ").split())
    part, parts = map(int, options.share.split("/"))
    strategies = [one for one in chosen if one.op in OPS and not one.giant][part - 1 :: parts]
    total, survivors = measure(strategies, options.seed)
    print(*survivors, sep="\n")
    print(
        f"{total - len(survivors)} of {total} combinations reported ({1 - len(survivors) / total:.2%})"
    )
    return int(len(survivors) > total / 100)


if __name__ == "__main__":
    sys.exit(main())
