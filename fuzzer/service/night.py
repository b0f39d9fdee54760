"""What is to run every night, and the form of a scheduler's answer."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fuzzer.backends import every
from fuzzer.backends.switches import SWITCHES
from fuzzer.errors import UsageError

MARK = "Written by `fuzzer service install`"
# Where the interpreter, its libraries and the GPU's toolchain are found.
_SEARCH_PATHS = "PATH PYTHONPATH LD_LIBRARY_PATH LD_PRELOAD CONDA_PREFIX".split()
_SECRET = re.compile("TOKEN|SECRET|PASSW|CREDENTIAL|(?<![A-Z])KEY")


@dataclass(frozen=True)
class Night:
    arguments: Sequence[str]  # Of `fuzzer run`.
    env: Mapping[str, str]
    time: str  # HH:MM
    corpus: Path


@dataclass(frozen=True)
class Scheduler:
    folder: Path
    names: Sequence[str]  # Of its files.
    render: Callable[[Night], Sequence[str]]  # Their texts.
    starting: Sequence[str]  # Commands for the user.
    stopping: Sequence[str]
    links: Sequence[str] = ()  # That starting makes.


def time_of_day(text: str) -> str:
    if not (clock := re.fullmatch(r"([01]?\d|2[0-3]):([0-5]\d)", text.strip())):
        raise UsageError(f"{text!r} is not a time of day, like 23:00")
    return f"{int(clock[1]):02}:{clock[2]}"


def of_the_stack(env: Mapping[str, str]) -> dict[str, str]:
    """Without these, the night might test another card or library. Others can read the files."""
    prefixes = tuple(prefix for one in every().values() for prefix in one.prefixes.split())
    return {
        name: value
        for name, value in sorted(env.items())
        if name in (*SWITCHES, *_SEARCH_PATHS)
        or (name.startswith(prefixes) and not _SECRET.search(name))
    }
