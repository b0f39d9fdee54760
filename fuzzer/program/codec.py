"""Structs to msgpack and back, with their types checked."""

from typing import TypeVar

import msgpack
import msgspec

_Data = TypeVar("_Data")


def pack(data: object) -> bytes:
    return msgpack.packb(msgspec.to_builtins(data))  # type: ignore[no-any-return]


def unpack(packed: bytes, kind: type[_Data]) -> _Data:
    """Raises ValueError for bytes of any other form."""
    try:
        return msgspec.convert(msgpack.unpackb(packed), kind)
    except (msgspec.ValidationError, msgpack.UnpackException) as error:
        raise ValueError(str(error) or "not msgpack") from None
