"""A folder of findings."""

import contextlib
import difflib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from fuzzer import files, platforms
from fuzzer.corpus import reading
from fuzzer.corpus.finding import Entry, Finding
from fuzzer.errors import UsageError
from fuzzer.program.codec import pack, unpack
from fuzzer.program.outcomes import SavedTensor
from fuzzer.program.rules import Point
from fuzzer.render import markdown, repro

CASE, FINDING = "case.msgpack", "finding.json"
_Read = TypeVar("_Read")
OnDamage = Callable[[UsageError], object]


class Corpus:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.state = root / ".state"
        self._apart = root / "unconfirmed"
        self._drafts = self.state / "drafts"

    def require(self) -> "Corpus":
        if not self.root.is_dir():
            raise UsageError(f"there is no corpus at {self.root}")
        return self

    def folders(self) -> list[Path]:
        """Confirmed findings come first."""
        return [
            folder
            for parent in (self.root, self._apart)
            if parent.is_dir()
            for folder in sorted(parent.iterdir())
            if (folder / FINDING).exists() or (folder / CASE).exists()
        ]

    def findings(self, on_damage: OnDamage) -> list[Finding]:
        return list(self._each(read_finding, on_damage))

    def entries(self, on_damage: OnDamage) -> list[Entry]:
        return list(self._each(read_entry, on_damage))

    def _each(self, read: Callable[[Path], _Read], on_damage: OnDamage) -> Iterator[_Read]:
        for folder in self.folders():
            try:
                yield read(folder)
            except UsageError as error:
                if folder.exists():  # Or a run has just merged it into another.
                    on_damage(error)

    def folder(self, finding: Finding) -> Path:
        return (self.root if finding.status == "confirmed" else self._apart) / finding.id

    def find(self, name: str) -> Path:
        """A finding's folder, from its path, its id or the start of either."""
        path = Path(name)
        if (path / FINDING).exists() or (path / CASE).exists():
            return path
        corpus = self if len(path.parts) == 1 else Corpus(path.parent)
        folders = corpus.folders()
        exact = [folder for folder in folders if folder.name == path.name]
        matches = exact or [f for f in folders if f.name.lower().startswith(path.name.lower())]
        confirmed = [folder for folder in matches if folder.parent == corpus.root]
        if len(confirmed or matches) == 1 or exact:
            return matches[0]
        if matches:
            raise UsageError(f"{name} could be {', '.join(f.name for f in matches[:5])}")
        near = difflib.get_close_matches(path.name, [folder.name for folder in folders], 1)
        raise UsageError(
            f"no finding {path.name!r} in {corpus.root}"
            + "".join(f"; did you mean {n}?" for n in near)
        )

    @staticmethod
    def holding(folder: Path) -> "Corpus":
        parent = folder.absolute().parent
        return Corpus(parent.parent if parent.name == "unconfirmed" else parent)

    def check_writable(self) -> None:
        """Without creating anything."""
        nearest = next(
            path for path in (self.root, *self.root.absolute().parents) if os.path.exists(path)
        )
        try:
            tempfile.TemporaryFile(dir=nearest).close()
        except OSError as error:
            raise UsageError(f"cannot write to the corpus {self.root}: {error.strerror}") from None

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """For writing. The system drops the lock when its holder dies."""
        import filelock  # It takes a tenth of a second, which `list` should not pay.

        lock = filelock.FileLock(self.state / "lock", timeout=0, thread_local=False)
        try:
            self.state.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise UsageError(
                f"another fuzzer is writing to {self.root}; see `fuzzer status`"
            ) from None
        except OSError as error:
            raise UsageError(f"cannot write to the corpus {self.root}: {error.strerror}") from None
        try:
            shutil.rmtree(self._drafts, ignore_errors=True)
            yield
        finally:
            lock.release()

    def save(self, entry: Entry) -> None:
        """A new folder appears whole. In an old one, each file changes at once."""
        folder, contents = self.folder(entry.finding), _contents(entry)
        if folder.exists():
            for name, content in contents.items():
                if not (folder / name).exists() or (folder / name).read_bytes() != content:
                    files.replace_file(folder / name, content)
            return
        draft = self._drafts / uuid.uuid4().hex
        try:
            draft.mkdir(parents=True)
            for name, content in contents.items():
                files.write_durably(draft / name, content)
            platforms.flush_folder(draft)
            folder.parent.mkdir(exist_ok=True)
            draft.rename(folder)
            platforms.flush_folder(folder.parent)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def remove(self, finding: Finding) -> None:
        if self.folder(finding).exists():
            self._drafts.mkdir(exist_ok=True)
            shutil.rmtree(self.folder(finding).rename(self._drafts / uuid.uuid4().hex))


def _contents(entry: Entry) -> dict[str, bytes]:
    script = repro.render(entry.case, entry.finding)
    return {
        "original.msgpack": pack(entry.original),
        CASE: pack(entry.case),
        **({"points.msgpack": pack(entry.points)} if entry.points else {}),
        # The standard library keeps NaN and infinity, which strict JSON would turn into null.
        **(
            {"tensors.json": json.dumps(msgspec.to_builtins(entry.tensors)).encode()}
            if entry.tensors
            else {}
        ),
        "repro.py": script.encode(),
        "report.md": markdown.render(entry, script).encode(),
        FINDING: msgspec.json.format(msgspec.json.encode(entry.finding)) + b"\n",
    }


def read_finding(folder: Path) -> Finding:
    finding = reading.read_finding(folder / FINDING)
    # People rename and move folders, and the folder is what they see.
    finding.id = folder.absolute().name
    if folder.absolute().parent.name != "unconfirmed":
        finding.status = "suspected freeze" if finding.status == "suspected freeze" else "confirmed"
    return finding


def read_entry(folder: Path) -> Entry:
    entry = Entry(read_finding(folder), case := reading.read_case(folder / CASE), case)
    if (folder / "original.msgpack").exists():
        entry.original = reading.read_case(folder / "original.msgpack")
    try:
        if (path := folder / "points.msgpack").exists():
            entry.points = unpack(files.read_limited(path), list[Point])
        if (path := folder / "tensors.json").exists():
            entry.tensors = msgspec.convert(
                json.loads(files.read_limited(path)), dict[str, SavedTensor]
            )
    except (ValueError, msgspec.ValidationError) as error:
        raise UsageError(f"{path}: damaged ({error})") from None
    return entry
