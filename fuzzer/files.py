"""Reads files that may be huge or odd, and writes files that survive a power cut."""

import os
from pathlib import Path

from fuzzer.errors import UsageError

MAX_FILE_BYTES = 8 * 2**20


def read_limited(path: Path) -> bytes:
    try:
        if not path.is_file():  # Opening a pipe would block.
            raise UsageError(f"{path}: no such file")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UsageError(f"{path}: larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None


def write_durably(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def replace_file(path: Path, content: bytes) -> None:
    """A reader, or the next run after a crash, sees the old content or the new."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        write_durably(draft, content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def replace_if_changed(path: Path, content: bytes) -> None:
    if not path.exists() or path.read_bytes() != content:
        replace_file(path, content)


def check_replaceable(path: Path, mark: bytes, kind: str) -> None:
    """Only a file of ours, which has the mark near its start, may be written over."""
    try:
        if not path.exists():
            return
        if path.is_file():
            with path.open("rb") as file:
                if not (start := file.read(1000)) or mark in start:
                    return
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    raise UsageError(f"{path} exists, and is not {kind}; choose another --output")
