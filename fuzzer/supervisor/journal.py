"""What is about to run goes to disk first, so that a frozen machine leaves a suspect behind."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import structlog
from msgspec import Struct

from fuzzer import platforms
from fuzzer.corpus.finding import new_finding
from fuzzer.corpus.store import Corpus
from fuzzer.pool import janitor
from fuzzer.program.cases import Case
from fuzzer.program.codec import pack, unpack
from fuzzer.program.outcomes import Failure
from fuzzer.program.stacks import Stack
from fuzzer.program.steps import Program, op_of
from fuzzer.supervisor import transitions
from fuzzer.supervisor.keeper import Keeper

log = structlog.get_logger()
_CLOSED = ".closed"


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
        self, thread: str, stack: Stack, programs: Sequence[Program], finding: str = ""
    ) -> None:
        packed = pack(Record(self._boot, stack, list(programs), finding))
        # Overwritten in place: that needs no new blocks on a full disk, and no rename to flush.
        with contextlib.suppress(OSError):
            path = self._folder / thread
            is_new = not path.exists()
            with path.open("wb" if is_new else "r+b", buffering=0) as file:
                file.write(len(packed).to_bytes(4, "little") + packed)
                getattr(os, "fdatasync", os.fsync)(file.fileno())
            if is_new:
                platforms.flush_folder(self._folder)

    def close(self) -> None:
        """At the first sign of a shutdown, which may kill us and the janitor before we are done."""
        with contextlib.suppress(OSError):
            closed = self._folder.rename(
                self._folder.with_suffix(_CLOSED)
            )  # No thread can add to it.
            platforms.flush_folder(closed.parent)
            shutil.rmtree(closed)


@contextlib.contextmanager
def keeping(keeper: Keeper) -> Iterator[Journal]:
    """Turns what a freeze left behind into a finding, and starts afresh. Hold the corpus's lock."""
    parent = keeper.corpus.state / "journal"
    freeze = _file_freeze(
        keeper, [one for folder in sorted(parent.glob("*")) for one in _records(folder)]
    )
    if not keeper.unsaved:
        shutil.rmtree(parent, ignore_errors=True)
    folder = parent / uuid.uuid4().hex
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True)
    # So only the machine's own end leaves a journal.
    with janitor.removing(folder), contextlib.closing(Journal(folder, freeze)) as journal:
        yield journal


def forget_this_boot(corpus: Corpus) -> None:
    """Hold the corpus's lock. What an earlier boot left is still to be filed."""
    for folder in (corpus.state / "journal").glob("*"):
        if not any(_records(folder)):
            shutil.rmtree(folder, ignore_errors=True)


def running(corpus: Corpus) -> list[Program]:
    """What a live run has on its devices just now."""
    paths = (corpus.state / "journal").glob("*/*")
    return [program for record in _read(paths) for program in record.programs]


def _records(folder: Path) -> Iterator[Record]:
    """Those from before this boot."""
    records = _read(() if folder.suffix else folder.glob("*"))
    return (one for one in records if one.boot != platforms.boot_id() and one.programs)


def _read(paths: Iterable[Path]) -> Iterator[Record]:
    for path in sorted(paths):
        with contextlib.suppress(OSError, ValueError):  # Torn: so its programs had not started.
            content = path.read_bytes()
            yield unpack(content[4 : 4 + int.from_bytes(content[:4], "little")], Record)


def _file_freeze(keeper: Keeper, records: list[Record]) -> str | None:
    if not records:
        return None
    program, *others = (program for record in records for program in record.programs)
    step = (program.calls() or program.steps)[-1]
    what = f"one of {len(others) + 1} programs" if others else "this program"
    message = f"the machine went down while {what} was running"
    failure = Failure("freeze", step.name, op_of(step), "kernel", message)
    case = Case(program, failure, records[0].stack, also_running=tuple(others))
    before = keeper.findings.by_key
    after = keeper.apply(
        transitions.froze, new_finding("suspected freeze", case), records[0].finding
    )
    [name] = (key.id for key, finding in after.by_key.items() if before.get(key) is not finding)
    log.warning("suspected freeze", finding=name, detail=message)
    return name
