"""What the checker in a script tells us, in a file that outlives the script."""

from collections.abc import Iterator
from pathlib import Path

import msgpack
import msgspec
from msgspec import Struct

from fuzzer.program.outcomes import Symptom
from fuzzer.program.recorded import RecordedCall
from fuzzer.program.stacks import Stack

EVENTS, PROGRESS = "events", "progress"


class Opened(Struct, frozen=True, tag="opened"):
    """The script has begun to use this device."""

    stack: Stack
    pid: int


class Seen(Struct, frozen=True, tag="seen"):
    """A call that is about to be checked."""

    site: int
    kernel: str
    call: RecordedCall
    line: str
    result: tuple[int, ...] | None = None


class Failed(Struct, frozen=True, tag="failed"):
    site: int
    symptom: Symptom
    message: str
    smaller: RecordedCall | None = None  # Of a call on lists, the part that is wrong.
    values: tuple[tuple[int, float], ...] = ()  # Each operand's value where the result is worst.


class Totals(Struct, frozen=True, tag="totals"):
    calls: int = 0
    checks: int = 0
    unchecked: dict[str, str] = {}  # Kernels, with why.
    seconds: dict[str, float] = {}  # In each kernel.


Event = Opened | Seen | Failed | Totals


def read(folder: Path) -> Iterator[Event]:
    with (folder / EVENTS).open("rb") as file:
        for item in msgpack.Unpacker(file):  # It stops quietly at a record that was cut short.
            yield msgspec.convert(item, Event)
