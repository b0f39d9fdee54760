"""Output that can fail, to a full disk, a closed terminal or `| head`, without ending the work."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, TextIO


class Forgiving:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.error: OSError | None = None

    def write(self, text: str) -> int:
        encoding = self._stream.encoding or "utf-8"
        self._try(self._stream.write, text.encode(encoding, "replace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        self._try(self._stream.flush)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _try(self, action: Callable[..., object], *args: str) -> None:
        try:
            action(*args)
        except OSError as error:
            self.error = error


@contextlib.contextmanager
def forgiving() -> Iterator[Forgiving]:
    """Yields standard output."""
    streams: list[Any] = [Forgiving(sys.stdout), Forgiving(sys.stderr)]
    with contextlib.redirect_stdout(streams[0]), contextlib.redirect_stderr(streams[1]):
        yield streams[0]
    for stream in streams:
        stream.flush()
        if stream.error:  # Or Python fails on what is left as it exits, and changes the status.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
