"""What is about to run goes to disk first, so that a frozen machine leaves a suspect behind."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import structlog
from msgspec import Struct

from fuzzer import platforms
from fuzzer.corpus.finding import Case, Entry, new_entry, now, title
from fuzzer.corpus.store import Corpus, read_entry
from fuzzer.errors import UsageError
from fuzzer.pool import janitor
from fuzzer.program.codec import pack, unpack
from fuzzer.program.outcomes import Failure, Stack
from fuzzer.program.steps import Program, op_of

log = structlog.get_logger()


class Record(Struct):
    boot: str
    stack: Stack
    programs: Sequence[Program]
    finding: str = ""  # The suspected freeze that is being replayed.


class Journal:
    def __init__(self, folder: Path, freeze: str | None) -> None:
        self.freeze = freeze  # The finding that the last journal became, if any.
        self._folder, self._boot = folder, platforms.boot_id()

    def record(
        self, lane: str, stack: Stack, programs: Sequence[Program], finding: str = ""
    ) -> None:
        packed = pack(Record(self._boot, stack, list(programs), finding))
        # Overwritten in place: that needs no new blocks on a full disk, and no rename to flush.
        with contextlib.suppress(OSError):
            path = self._folder / lane
            is_new = not path.exists()
            with path.open("wb" if is_new else "r+b", buffering=0) as file:
                file.write(len(packed).to_bytes(4, "little") + packed)
                os.fsync(file.fileno())
            if is_new:
                platforms.flush_folder(self._folder)


@contextlib.contextmanager
def keeping(corpus: Corpus, save: Callable[[Entry], None] | None = None) -> Iterator[Journal]:
    """Turns what a freeze left behind into a finding, and starts afresh. Hold the corpus's lock."""
    parent = corpus.state / "journal"
    if entry := _suspected_freeze(corpus, list(_records(parent))):
        (save or corpus.save)(entry)
    shutil.rmtree(parent, ignore_errors=True)
    folder = parent / str(os.getpid())
    folder.mkdir(parents=True)
    with janitor.removing(folder):  # So only the machine's own end leaves a journal.
        yield Journal(folder, entry.finding.id if entry else None)


def _records(parent: Path) -> Iterator[Record]:
    for path in sorted(parent.glob("*/*")):
        with contextlib.suppress(OSError, ValueError):  # Torn: so its programs had not started.
            content = path.read_bytes()
            record = unpack(content[4 : 4 + int.from_bytes(content[:4], "little")], Record)
            if record.boot != platforms.boot_id() and record.programs:
                yield record


def _suspected_freeze(corpus: Corpus, records: list[Record]) -> Entry | None:
    if not records:
        return None
    program, *others = (program for record in records for program in record.programs)
    step = (program.calls() or program.steps)[-1]
    message = f"the machine went down while {f'one of {len(others) + 1} programs' if others else 'this program'} was running"
    failure = Failure("freeze", step.name, op_of(step), "kernel", message)
    case = Case(
        program=program, failure=failure, stack=records[0].stack, also_running=tuple(others)
    )
    entry = _replayed(corpus, records[0].finding) or new_entry("suspected freeze", case)
    if entry.case is not case:
        entry.case, entry.finding.title = case, title(failure)
        entry.finding.count, entry.finding.last_seen = entry.finding.count + 1, now()
    log.warning("suspected freeze", finding=entry.finding.id, detail=message)
    return entry


def _replayed(corpus: Corpus, finding: str) -> Entry | None:
    with contextlib.suppress(UsageError):
        return read_entry(corpus.find(finding)) if finding else None
    return None
