"""What drivers and torch say when things go wrong. An unknown backend may use anyone's words."""

import functools
from typing import get_args

from fuzzer.backends import every
from fuzzer.backends.backend import Meaning


@functools.cache
def _sayings() -> list[tuple[Meaning, str]]:
    return [
        (kind, saying)
        for kind in get_args(Meaning)
        for backend in every().values()
        for saying in backend.sayings.get(kind, ())
    ]


def meaning(text: str) -> tuple[Meaning | None, str]:
    """What an error message means, and the words that say so."""
    found = (pair for pair in _sayings() if pair[1] in text and pair[0] != "cpu fallback")
    return next(found, (None, ""))


def telling_line(stderr: str, died: bool = False) -> str:
    """The first line in which a driver reports a fault. A library that goes on has found its kernel."""
    faults = ("device fault", "missing binary") if died else ("device fault",)
    return next((line.strip() for line in stderr.splitlines() if meaning(line)[0] in faults), "")


def fallback_sayings() -> list[str]:
    return [saying for kind, saying in _sayings() if kind == "cpu fallback"]


def fell_back(stderr: str) -> bool:
    return any(saying in stderr for saying in fallback_sayings())
