"""Loads strategy files, and picks strategies by the names that people use."""

import difflib
import re
import runpy
from collections.abc import Sequence
from pathlib import Path

from fuzzer.errors import UsageError
from fuzzer.generate.strategy import Declared, Strategy

_PACKAGE = Path(__file__).parent.parent
# Inside the package in a wheel, and beside it in a checkout.
BUILT_IN = next(p for p in (_PACKAGE / "strategies", _PACKAGE.parent / "strategies") if p.is_dir())


def load(path: Path = BUILT_IN) -> list[Strategy]:
    files = sorted(path.glob("*.py")) if path.is_dir() else [path]
    found = (value for file in files for value in runpy.run_path(str(file)).values())
    return [one for value in found if isinstance(value, Declared) for one in value.strategies]


def plain_name(name: str) -> str:
    """`F.softmax`, `aten::_softmax` and `nn.Softmax` are all `softmax`."""
    last = re.split(r"\.|::", name.strip().removesuffix(".default"))[-1]
    plain = last.lower().removeprefix("native_").replace("_", "") + "_" * last.endswith("_")
    return {"sdpa": "scaleddotproductattention", "convolution": "conv"}.get(plain, plain)


def select(
    strategies: Sequence[Strategy], only: Sequence[str] = (), skip: Sequence[str] = ()
) -> list[Strategy]:
    wanted = _matching(strategies, only) if only else set(strategies)
    chosen = [one for one in strategies if one in wanted - _matching(strategies, skip)]
    if not chosen:
        raise UsageError("--only and --skip leave no op to test")
    return chosen


def _matching(strategies: Sequence[Strategy], names: Sequence[str]) -> set[Strategy]:
    by_name: dict[str, set[Strategy]] = {}
    for one in strategies:
        for name in one.name, one.family:
            by_name.setdefault(plain_name(name), set()).add(one)
    matching: set[Strategy] = set()
    for name in names:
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
