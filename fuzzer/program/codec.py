"""Structs to msgpack and back, with their types checked."""

from typing import TypeVar

import msgspec

_Data = TypeVar("_Data")


def pack(data: object) -> bytes:
    return msgspec.msgpack.encode(data)


def unpack(packed: bytes, kind: type[_Data]) -> _Data:
    """Raises ValueError for bytes of any other form."""
    try:
        return msgspec.msgpack.decode(packed, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None
