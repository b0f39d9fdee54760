"""repro.py and report.md, which people edit. We replace only what we wrote.

Each ends in a line with a digest of all above it, which tells our text from theirs.
"""

import hashlib
import re
from pathlib import Path

from fuzzer import files

_MARKS = {".md": "<!-- fuzzer {}: notes below this line are kept -->\n", ".py": "# fuzzer {}\n"}


def marked(name: str, text: str) -> bytes:
    mark = _MARKS[Path(name).suffix].format(_digest(text.encode()))
    return (text + mark).encode()


def notes_in(path: Path) -> bytes | None:
    """What follows our text, or None if that has been changed, or is not ours."""
    content = path.read_bytes().removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
    pattern = re.escape(_MARKS[path.suffix]).replace(re.escape("{}"), r"(\w{8})") + "?"
    for mark in re.finditer(pattern.encode(), content):
        if mark[1].decode() == _digest(content[: mark.start()]):
            return content[mark.end() :]
    return None


def update(path: Path, text: str) -> None:
    """Beside a file that was edited, the new text goes into `NAME.new.SUFFIX`."""
    for target in path, path.with_suffix(f".new{path.suffix}"):
        notes = notes_in(target) if target.exists() else b""
        if notes is not None:
            files.replace_if_changed(target, marked(path.name, text) + notes)
            return


def is_untouched(path: Path) -> bool:
    return path.suffix in _MARKS and path.is_file() and notes_in(path) == b""


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:8]
