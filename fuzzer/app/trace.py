"""The trace file, which is valid at every moment, because its writer may die at any.

After the magic bytes comes a mapped ring of the last calls, and then a msgpack stream of records.
"""

import mmap
import struct
from dataclasses import dataclass, field
from pathlib import Path

import msgpack
import msgspec
from msgspec import Struct

from fuzzer.backends import switches
from fuzzer.errors import UsageError
from fuzzer.program.codec import pack
from fuzzer.program.flags import FLAGS
from fuzzer.program.recorded import RecordedCall

MAGIC = b"fuzzer trace 1\n\0"
RING = 200
MOST_BYTES = 64 * 2**20
_ENTRY = struct.Struct("<QIIB")  # Its number from 1, its call, its line and its state.
_HEAD = len(MAGIC) + RING * _ENTRY.size
RUNNING, RETURNED, SYNCHRONIZED, RAISED = range(4)


class Line(Struct, tag="line"):
    text: str


class Result(Struct, tag="result"):
    """Follows a call that returned."""

    call: int
    shape: tuple[int, ...] | None
    is_view: bool = False


class Context(Struct, tag="context"):
    switches: dict[str, str]
    flags: dict[str, bool]
    backward: bool = False


Record = RecordedCall | Line | Result | Context


class Writer:
    def __init__(self, path: Path) -> None:
        self._file = path.open("r+b", buffering=0)
        self._file.write(MAGIC.ljust(_HEAD, b"\0"))
        self._ring = mmap.mmap(self._file.fileno(), _HEAD)

    def append(self, record: Record) -> None:
        self._file.write(pack(record))

    def mark(self, number: int, call: int, line: int, state: int) -> None:
        _ENTRY.pack_into(
            self._ring, len(MAGIC) + number % RING * _ENTRY.size, number, call, line, state
        )


@dataclass(frozen=True)
class Recent:
    call: RecordedCall
    line: str
    state: int


@dataclass
class Trace:
    calls: list[RecordedCall] = field(default_factory=list)
    results: dict[int, Result] = field(default_factory=dict)
    context: Context = field(default_factory=lambda: Context({}, {}))
    recent: list[Recent] = field(default_factory=list)

    def computing(self) -> list[tuple[RecordedCall, tuple[int, ...] | None]]:
        """The calls that launch a kernel, which views don't, with their results' shapes."""
        results = (self.results.get(n, Result(n, None)) for n in range(len(self.calls)))
        return [(call, r.shape) for call, r in zip(self.calls, results) if not r.is_view]


def read(path: Path) -> Trace:
    try:
        if not path.is_file() or path.stat().st_size > MOST_BYTES:
            raise UsageError(f"{path} is not a file of at most {MOST_BYTES >> 20} MiB")
        content = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if not content.startswith(MAGIC) or len(content) < _HEAD:
        raise UsageError(
            f"{path} is not a trace that this fuzzer can read; make one with `fuzzer trace`"
        )
    trace, lines, stream = Trace(), [], msgpack.Unpacker()
    stream.feed(content[_HEAD:])
    try:
        for item in stream:  # It stops quietly at a record that was cut short.
            match msgspec.convert(item, Record):
                case RecordedCall() as call:
                    trace.calls.append(call)
                case Line(text):
                    lines.append(text)
                case Result() as result:
                    trace.results[result.call] = result
                case Context(env, flags, backward):
                    known = {name: value for name, value in flags.items() if name in FLAGS}
                    trace.context = Context(switches.recordable(env), known, backward)
    except (ValueError, msgspec.ValidationError, msgpack.UnpackException) as error:
        raise UsageError(f"{path} is damaged ({error})") from None
    for number, call, line, state in sorted(_ENTRY.iter_unpack(content[len(MAGIC) : _HEAD])):
        if number and call < len(trace.calls) and line < len(lines):
            trace.recent.append(Recent(trace.calls[call], lines[line], state))
    return trace
