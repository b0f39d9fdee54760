"""Spends a case's budget on its named sizes."""

import math
import random
import statistics
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from fuzzer.generate.builder import COUNTS, Template
from fuzzer.program.steps import Program

_GIANTS = (2**31, 2**32)
_KINDS = ["tiny"] * 2 + ["any"] * 4 + ["power"] * 3 + ["tile"] * 3 + ["typical"]
GIANT_SIZE = "elements"  # The name of the size that a `giant` strategy's tiles add up to.


def spend(template: Template, budget: int, most_elements: int, rng: random.Random) -> Program:
    """Axes are served in random order, so that one may be huge while the others are tiny."""
    sizes = dict(template.program.sizes)
    program = replace(template.program, sizes=sizes)
    names = [name for name in sizes if name != GIANT_SIZE]
    rng.shuffle(names)
    large = budget > 2**21
    odds = (2, 1, 8) if budget > 2**25 else (5, 2, 3) if large else (5, 4, 1)
    style = rng.choices(["lopsided", "balanced", "model"], odds)[0]
    # A model's weights first, and tokens with what is left.
    if style == "model" and budget < 2**27:
        names.sort(key=lambda name: template.typical[name] is COUNTS)
    meter = template.meter

    def load() -> float:
        elements, cost, _ = meter.load(sizes)
        return max(cost / budget, elements / most_elements)

    spent = load()
    unbounded = sum(program.limits_of(name)[1] > 64 for name in names)
    for name in names:
        least, (_, high) = sizes[name], program.limits_of(name)
        sizes[name] = least + 64
        slope = max(load() - spent, 1e-12) / 64
        cap = min(high, least + int(max(1 - spent, 0) / slope))
        if style == "balanced" and high > 64:
            cap = min(cap, least + int(2 * (1 / spent) ** (1 / unbounded)))
            unbounded -= 1
        typical = [size for size in template.typical[name] if least <= size <= cap]
        if style == "model" and typical:
            size = max(rng.choices(typical, k=3 if budget > 2**25 else 2 if large else 1))
        else:
            size = _size(cap, typical, greedy=budget > 2**15 and high > 64, rng=rng)
        sizes[name] = max(least, min(size, cap))
        while (spent := load()) > 1 and sizes[name] > least:  # It grows faster than linearly.
            sizes[name] = max(least, sizes[name] // 2)
    may_be_empty = [name for name in names if program.limits_of(name)[0] == 0]
    if may_be_empty and not large and rng.random() < 0.03:
        sizes[rng.choice(may_be_empty)] = 0
    if GIANT_SIZE in sizes:
        sizes[GIANT_SIZE] = rng.choice(_GIANTS)
    return program


def widest(template: Template) -> Iterator[Program]:
    """Each width in turn at the most that real models have, and the others at their median."""
    program, typical = template.program, template.typical
    widths = [name for name in program.sizes if typical[name] is not COUNTS]
    allowed = {}
    for name in widths:
        low, high = program.limits_of(name)
        allowed[name] = [size for size in typical[name] if low <= size <= high] or [max(low, 1)]
    usual = program.sizes | {name: statistics.median_low(allowed[name]) for name in widths}
    for name in widths:
        if max(allowed[name]) > usual[name]:
            yield replace(program, sizes=usual | {name: max(allowed[name])})


def _size(cap: int, typical: Sequence[int], greedy: bool, rng: random.Random) -> int:
    """Tiny, anything, or at the edge of a tile."""
    octaves = math.log2(max(cap, 1))
    near_cap = greedy and rng.random() < 0.45
    size = int(2 ** rng.uniform(max(octaves - 2, 0) if near_cap else 0, octaves + 0.1))
    kind = rng.choice(_KINDS)
    if kind == "tiny" and not near_cap:
        return rng.choice((1, 1, 2, 2, 3, 4, 5, 7, 8))
    if kind == "typical" and typical and not near_cap:
        return rng.choice(typical)
    if kind == "power":
        return int(2 ** (size.bit_length() - 1)) + rng.choice((-1, 0, 1, 1))
    if kind == "tile":
        tile = rng.choice([step for step in (8, 32, 64, 128) if step <= size] or [1])
        return size // tile * tile + rng.choice((-1, 0, 0, 1))
    return size
