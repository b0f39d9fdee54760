"""What ran in a worker before each suspect, in case its fault needs that."""

import zlib
from collections.abc import Container, Sequence

from fuzzer.corpus.finding import Key
from fuzzer.program.codec import pack, unpack
from fuzzer.program.steps import Program


class Histories:
    """Packed, since each is thousands of programs, and a suspect may wait for hours."""

    def __init__(self) -> None:
        self._packed: dict[Key, bytes] = {}

    def keep(self, key: Key, programs: Sequence[Program]) -> None:
        self._packed[key] = zlib.compress(pack(programs), 1)

    def of(self, key: Key) -> list[Program]:
        packed = self._packed.get(key)
        return unpack(zlib.decompress(packed), list[Program]) if packed else []

    def forget(self, key: Key) -> None:
        self._packed.pop(key, None)

    def keep_only(self, keys: Container[Key]) -> None:
        self._packed = {key: one for key, one in self._packed.items() if key in keys}
