"""A folder of findings."""

import contextlib
import difflib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

import msgspec

from fuzzer import files, platforms
from fuzzer.corpus import documents
from fuzzer.corpus.finding import FORMAT_VERSION, Finding, Summary
from fuzzer.corpus.reading import (
    CASE,
    CASE_FORMAT,
    DATA,
    FINDING,
    IMPRECISE,
    ORIGINAL,
    POINTS,
    SUBFOLDERS,
    TENSORS,
    UNCONFIRMED,
    UPSTREAM,
    read_finding,
    read_summary,
)
from fuzzer.errors import UsageError
from fuzzer.program.cases import Case
from fuzzer.program.codec import pack

_Read = TypeVar("_Read")
OnDamage = Callable[[UsageError], object]


class CorpusBusy(UsageError):
    """Another process is writing to it."""


class Corpus:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.state = root / ".state"
        self._drafts = self.state / "drafts"

    def require(self) -> "Corpus":
        if not self.root.is_dir():
            raise UsageError(f"there is no corpus at {self.root}")
        return self

    def folders(self) -> list[Path]:
        """Confirmed findings come first."""
        return [
            folder
            for parent in (self.root, *(self.root / name for name in SUBFOLDERS))
            if parent.is_dir()
            for folder in sorted(parent.iterdir())
            if (folder / FINDING).exists() or (folder / CASE).exists()
        ]

    def summaries(self, on_damage: OnDamage) -> list[Summary]:
        return list(self._each(read_summary, on_damage))

    def findings(self, on_damage: OnDamage, to_show: bool = False) -> list[Finding]:
        return list(self._each(lambda folder: read_finding(folder, to_show), on_damage))

    def _each(self, read: Callable[[Path], _Read], on_damage: OnDamage) -> Iterator[_Read]:
        for folder in self.folders():
            try:
                yield read(folder)
            except UsageError as error:
                if folder.exists():  # Or a run has just merged it into another.
                    on_damage(error)

    def folder(self, finding: Summary) -> Path:
        return self.root / place_of(finding)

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
        return Corpus(parent.parent if parent.name in SUBFOLDERS else parent)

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
            raise CorpusBusy(
                f"another fuzzer is writing to {self.root}; see `fuzzer status`"
            ) from None
        except OSError as error:
            raise UsageError(f"cannot write to the corpus {self.root}: {error.strerror}") from None
        try:
            shutil.rmtree(self._drafts, ignore_errors=True)
            yield
        finally:
            lock.release()

    def save(self, finding: Finding, texts: Mapping[str, str]) -> None:
        """A new folder appears whole. In an old one, each file changes at once."""
        folder, contents = self.folder(finding), data_files(finding)
        if folder.exists():
            for name, content in contents.items():
                files.replace_if_changed(folder / name, content)
            for name, text in texts.items():
                documents.update(folder / name, text)
            return
        contents |= {name: documents.marked(name, text) for name, text in texts.items()}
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

    def remove(self, finding: Summary) -> None:
        """A folder that holds something of the user's moves to `superseded/` instead."""
        folder = self.folder(finding)
        if not folder.exists():
            return
        if all(path.name in DATA or documents.is_untouched(path) for path in folder.iterdir()):
            self._drafts.mkdir(parents=True, exist_ok=True)
            shutil.rmtree(folder.rename(self._drafts / uuid.uuid4().hex))
        else:
            (self.root / "superseded").mkdir(exist_ok=True)
            folder.rename(self.root / "superseded" / f"{folder.name}-{uuid.uuid4().hex[:4]}")


def place_of(finding: Summary) -> str:
    """Its folder, within a corpus."""
    home = IMPRECISE if finding.imprecise else UPSTREAM if finding.upstream else ""
    home = home if finding.status == "confirmed" else UNCONFIRMED
    return f"{home}/{finding.id}" if home else finding.id


def pack_case(case: Case) -> bytes:
    return pack({"format": CASE_FORMAT, "version": FORMAT_VERSION} | msgspec.to_builtins(case))


def data_files(finding: Finding) -> dict[str, bytes]:
    contents = {ORIGINAL: pack_case(finding.original), CASE: pack_case(finding.case)}
    if finding.points:
        contents[POINTS] = pack(finding.points)
    if finding.tensors:  # The standard library keeps NaN, which strict JSON would turn into null.
        contents[TENSORS] = json.dumps(msgspec.to_builtins(finding.tensors)).encode()
    fields = msgspec.to_builtins(finding.summary()) | {"fixed_on": finding.fixed_on}
    return contents | {FINDING: msgspec.json.format(msgspec.json.encode(fields)) + b"\n"}
