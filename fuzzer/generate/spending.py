"""Spends a case's budget on its named sizes."""

import math
import random
import statistics
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from fuzzer.generate.builder import COUNTS, Template
from fuzzer.ops.table import OPS
from fuzzer.program.sizes import shape_of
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
    habits = template.habits
    # Tensor cores, and the kernels that are built on them, want multiples of 8.
    is_product = any(OPS[call.op].product for call in program.calls()[:1])
    alignment = 8 if is_product and rng.random() < 0.3 else 1
    keeps_habits = rng.random() < 0.85
    # A model's weights first, and tokens with what is left.
    if style == "model" and budget < 2**27:
        names.sort(key=lambda name: habits[name].typical is COUNTS)
    meter = template.meter

    def load() -> float:
        elements, cost, _ = meter.load(sizes)
        return max(cost / budget, elements / most_elements)

    spent = load()
    highs = {name: min(program.limits_of(name)[1], habits[name].seldom_above) for name in names}
    unbounded = sum(high > 64 for high in highs.values())
    for name in names:
        least, high = sizes[name], highs[name]
        sizes[name] = least + 64
        slope = max(load() - spent, 1e-12) / 64
        cap = min(high, least + int(max(1 - spent, 0) / slope))
        if style == "balanced" and high > 64:
            cap = min(cap, least + int(2 * (1 / spent) ** (1 / unbounded)))
            unbounded -= 1
        typical = [size for size in habits[name].typical if least <= size <= cap]
        if style == "model" and typical:
            size = max(rng.choices(typical, k=3 if budget > 2**25 else 2 if large else 1))
        else:
            size = _size(cap, typical, greedy=budget > 2**15 and high > 64, rng=rng)
        size = min(size, cap)
        if (multiple := habits[name].multiple if keeps_habits else 1) > 1:
            size = max(size // multiple, 1) * multiple
            least = max(least, multiple)
        elif size > alignment:
            size -= size % alignment
        sizes[name] = max(least, size)
        while (spent := load()) > 1 and sizes[name] > least:  # It grows faster than linearly.
            sizes[name] = max(least, sizes[name] // 2 // multiple * multiple)
    may_be_empty = [name for name in names if program.limits_of(name)[0] == 0]
    if may_be_empty and not large and rng.random() < 0.04:
        sizes[rng.choice(may_be_empty)] = 0
    if GIANT_SIZE in sizes:
        sizes[GIANT_SIZE] = rng.choice(_GIANTS)
    return program


def widest(template: Template) -> Iterator[Program]:
    """Each width in turn at the most that real models have, and the others at their median."""
    program, typical = (
        template.program,
        {name: habit.typical for name, habit in template.habits.items()},
    )
    widths = [name for name in program.sizes if typical[name] is not COUNTS]
    allowed = {}
    for name in widths:
        low, high = program.limits_of(name)
        allowed[name] = [size for size in typical[name] if low <= size <= high] or [max(low, 1)]
    usual = program.sizes | {name: statistics.median_low(allowed[name]) for name in widths}
    for name in widths:
        if max(allowed[name]) > usual[name]:
            yield replace(program, sizes=usual | {name: max(allowed[name])})


def stretched(template: Template, edge: int, rng: random.Random) -> Iterator[Program]:
    """Each size in turn just past the edge, or at 0, while the others are tiny."""
    program = template.program
    for name in program.sizes:
        low, high = program.limits_of(name)
        size = edge and edge + rng.choice((1, 1, 2, 3, edge // 8))
        if low <= size <= high:
            tiny = {
                other: within(
                    max(rng.choice((2, 2, 3)), template.habits[other].multiple),
                    program.limits_of(other),
                )
                for other in program.sizes
            }
            yield replace(program, sizes=tiny | {name: size})


def tallest(template: Template, elements: int) -> Iterator[Program]:
    """With at least so many elements in its last result, for each size that can bring that about."""
    program, shape = template.program, template.program.calls()[-1].shape or ()
    usual = {
        name: within(min(habit.typical[len(habit.typical) // 2], 64), program.limits_of(name))
        for name, habit in template.habits.items()
    }
    for name in program.sizes:
        counts = (math.prod(shape_of(shape, usual | {name: size})) for size in (2**20, 2**21))
        if slope := -(next(counts) - next(counts)) / 2**20:
            size = math.ceil(elements / slope) + 64
            if 0 < size <= min(program.limits_of(name)[1], template.habits[name].seldom_above):
                yield replace(program, sizes=usual | {name: size})


def within(size: int, limits: tuple[int, int]) -> int:
    return min(max(size, limits[0]), limits[1])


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
