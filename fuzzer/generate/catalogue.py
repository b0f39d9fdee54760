"""Loads strategy files, and picks strategies by the names that people use."""

import difflib
import functools
import re
import traceback
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fuzzer.errors import UsageError
from fuzzer.generate import lessons, regions
from fuzzer.generate.strategy import ALL_TYPES, FLOATS, NUMBERS, Declared, Strategy
from fuzzer.ops.custom import files_at, run_file
from fuzzer.ops.table import OPS
from fuzzer.program.steps import short_name
from fuzzer.resources import bundled

_OWN_WEIGHT = 20
LESSONS = bundled("strategies") / "learned.json"


@functools.cache
def built_in() -> list[Strategy]:
    written = list(map(_in_every_dtype, load([bundled("strategies")])))
    return [*written, *lessons.load(LESSONS), *regions.strategies_over(written)]


def _in_every_dtype(one: Strategy) -> Strategy:
    """Unless it has picked its dtypes one by one."""
    if one.op not in OPS or one.dtypes not in (FLOATS, NUMBERS, ALL_TYPES) or OPS[one.op].random:
        return one
    return replace(one, dtypes=tuple(dict.fromkeys(one.dtypes + OPS[one.op].dtypes)))


def load(paths: Sequence[str | Path]) -> list[Strategy]:
    found: list[Strategy] = []
    for file in files_at(paths):
        try:
            values = run_file(file).values()
        except (Exception, SystemExit) as error:
            raise UsageError(blame(error, file)) from None
        found += [
            one for value in values if isinstance(value, Declared) for one in value.strategies
        ]
    return list(dict.fromkeys(found))


def chosen(
    paths: Sequence[str], only: Sequence[str] = (), skip: Sequence[str] = ()
) -> list[Strategy]:
    """The built-in strategies and the user's own, which get a larger share of the time."""
    own = load(paths)
    if paths and not own:
        raise UsageError(f"no @strategy is declared in {', '.join(paths)}")
    return select(
        [*built_in(), *(replace(one, weight=one.weight * _OWN_WEIGHT) for one in own)], only, skip
    )


def blame(error: BaseException, file: Path) -> str:
    """The error, at the last line of the user's file that it passed through."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if Path(f.filename) == file]
    line = frames[-1].lineno if frames else getattr(error, "lineno", None)
    message = error.msg if isinstance(error, SyntaxError) else error
    return f"{file}{f':{line}' if line else ''}: {type(error).__name__}: {message}"


def plain_name(name: str) -> str:
    """`F.softmax`, `aten::_softmax` and `nn.Softmax` are all `softmax`."""
    last = short_name(name.strip().removesuffix(".default").replace("::", "."))
    plain = last.lower().removeprefix("native_").replace("_", "") + "_" * last.endswith("_")
    return {"sdpa": "scaleddotproductattention", "convolution": "conv"}.get(plain, plain)


def select(
    strategies: Sequence[Strategy], only: Sequence[str] = (), skip: Sequence[str] = ()
) -> list[Strategy]:
    wanted = _matching(strategies, only) if only else set(strategies)
    wanted -= _matching(strategies, skip)
    if not wanted:
        raise UsageError("--only and --skip leave no op to test")
    return [one for one in strategies if one in wanted]


def _matching(strategies: Sequence[Strategy], names: Sequence[str]) -> set[Strategy]:
    by_name: dict[str, set[Strategy]] = {}
    for one in strategies:
        for name in one.name, one.family:
            by_name.setdefault(plain_name(name), set()).add(one)
    matching: set[Strategy] = set()
    for name in names:
        if plain_name(name) not in by_name:  # Any op runs in place too, if it can.
            name = next(
                (n for n in (name.removesuffix("_"), f"{name}_") if plain_name(n) in by_name), name
            )
        if plain_name(name) not in by_name:
            known = {word for one in strategies for word in (one.name, one.family)}
            near = difflib.get_close_matches(re.split(r"\.|::", name)[-1].lower(), known, 3)
            hint = f"Did you mean {' or '.join(near)}?" if near else "See `fuzzer strategies list`."
            raise UsageError(f"unknown op or family {name!r}. {hint}")
        found = by_name[plain_name(name)]
        # A qualified name means the op itself, even where a family shares its name.
        exact = {one for one in found if plain_name(one.name) == plain_name(name)}
        matching |= exact if exact and re.search(r"\.|::", name) else found
    return matching
