"""What a fleet's head and its agents say to each other."""

import re
import tempfile
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from fuzzer.corpus.finding import Finding
from fuzzer.corpus.reading import DATA, SUBFOLDERS, read_finding
from fuzzer.errors import UsageError
from fuzzer.ops.custom import import_lines
from fuzzer.settings import Settings

Files = dict[str, bytes]
_PLACE = re.compile(rf"(?:(?:{'|'.join(SUBFOLDERS)})/)?\w[\w-]{{0,150}}", re.ASCII)


class Assignment(Struct):
    settings: Settings  # Its paths are those of `files`.
    files: Files
    supervisors: int = 1  # That share the node's cores and memory.


class Question(Struct):
    versions: dict[str, str]  # Of the findings that the head has, by their places in the corpus.
    shared: dict[str, Files]  # Other nodes' findings.
    stop: bool


class News(Struct):
    versions: dict[str, str]  # Of all its findings.
    changed: dict[str, Files]
    status: bytes
    running: list[str]  # Ops.
    exit_status: int | None
    last_words: str


def finding_in(place: str, files: Files) -> Finding:
    """It is read as a stranger's folder is, and brings no code."""
    if not _PLACE.fullmatch(place) or place in (*SUBFOLDERS, "superseded") or files.keys() - DATA:
        raise UsageError(f"{place[:60]!r} is not a finding")
    with tempfile.TemporaryDirectory() as root:
        (folder := Path(root, place)).mkdir(parents=True)
        for name, content in files.items():
            (folder / name).write_bytes(content)
        finding = read_finding(folder)
    return replace(finding, imports=import_lines(one.op for one in finding.case.program.calls()))
