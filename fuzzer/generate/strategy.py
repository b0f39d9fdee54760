"""The `strategy` decorator, and drawing templates from what it declares."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import hypothesis
from hypothesis import strategies as st
from hypothesis.configuration import set_hypothesis_home_dir

from fuzzer.generate.builder import Builder, Template, Tensor
from fuzzer.program.steps import FLOAT_TYPES, INTEGER_TYPES, Region, TypeName, short_name

FLOATS = FLOAT_TYPES
NUMBERS = (*FLOATS, *INTEGER_TYPES)
ALL_TYPES: tuple[TypeName, ...] = (*NUMBERS, "bool")
Build = Callable[[Builder, str], Tensor | None]
_MOST_FOLLOWERS = 4
# Hypothesis writes a cache even with no database. It does without one that it can't write.
set_hypothesis_home_dir(os.devnull)


@dataclass(frozen=True, eq=False)
class Strategy:
    op: str
    build: Build
    family: str
    dtypes: tuple[TypeName, ...]
    weight: float
    backward: bool
    nonfinite: bool
    follows: bool
    giant: bool
    region: Region | None = None  # Where its calls run a second time.
    learned: bool = False

    @property
    def name(self) -> str:
        return short_name(self.op)

    @property
    def file(self) -> Path:
        return Path(self.build.__code__.co_filename)


@dataclass(frozen=True)
class Declared:
    strategies: tuple[Strategy, ...]


def strategy(
    ops: str,
    *,
    family: str = "custom",
    dtypes: Sequence[TypeName] = FLOATS,
    weight: float = 1,
    backward: bool = True,
    nonfinite: bool = False,
    follows: bool = False,
    giant: bool = False,
) -> Callable[[Build], Declared]:
    """Declare `build(builder, op)` as the strategy for each op in the space-separated `ops`.

    It returns a tensor of the program's dtype for later steps to use, or None.

    weight: its share of the time, against other ops.
    backward: its calls can be differentiated.
    nonfinite: torch defines its answer for NaN and infinite operands.
    follows: it starts from `subject` or `along`, so it can continue another op's program.
    giant: its call has `tiles`.
    """

    if not isinstance(ops, str) or not ops.split():
        raise TypeError('name the op, as in @strategy("torch.softmax")')
    if unknown := set(dtypes) - set(get_args(TypeName)):
        raise ValueError(f"unknown dtype {unknown.pop()!r}; use names such as 'float16'")

    def declare(build: Build) -> Declared:
        facts = family, tuple(dtypes), weight, backward, nonfinite, follows, giant
        return Declared(tuple(Strategy(op, build, *facts) for op in ops.split()))

    return declare


def sequences(first: Strategy, followers: Sequence[Strategy]) -> st.SearchStrategy[Template]:
    """The op alone, again with one choice changed, or feeding further ops."""
    floats = [dtype for dtype in first.dtypes if dtype in FLOATS]

    @st.composite
    def sequence(draw: st.DrawFn) -> Template:
        builder = Builder(draw)
        builder._start(None, first.backward)
        result = first.build(builder, first.op)
        if first.region:
            return builder._template(False, first.dtypes)
        form = draw(
            st.sampled_from(["alone", "chain", "alone", "alone", "again", "alone", "chain"])
        )
        if form == "again" and not first.giant:
            builder._start_again()
            first.build(builder, first.op)
        elif form == "chain" and followers and floats and result and result.shape:
            for _ in range(draw(st.integers(1, _MOST_FOLLOWERS))):
                follower = draw(st.sampled_from(followers))
                builder._start(result, follower.backward)
                result = follower.build(builder, follower.op) or result
            return builder._template(nonfinite=False, dtypes=floats)
        return builder._template(first.nonfinite, first.dtypes)

    return sequence()


def draw_templates(templates: st.SearchStrategy[Template], count: int, seed: int) -> list[Template]:
    drawn: list[Template] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
        derandomize=False,
    )
    @hypothesis.given(templates)
    def collect(template: Template) -> None:
        drawn.append(template)

    collect()
    return drawn
