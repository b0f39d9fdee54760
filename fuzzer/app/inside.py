"""What the tracer and the checker both need, inside a user's process."""

import os
import sys
import sysconfig
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor

_LIBRARIES = tuple(
    {sysconfig.get_path(k) for k in ("stdlib", "purelib", "platlib")}
    | {str(Path(__file__).parent.parent), "<"}
)


def in_every_thread(mode: Callable[[], AbstractContextManager[Any]]) -> None:
    """Torch's modes don't reach new threads."""
    mode().__enter__()
    bootstrap = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    def bootstrap_in_mode(thread: threading.Thread) -> None:
        with mode():
            bootstrap(thread)

    threading.Thread._bootstrap_inner = bootstrap_in_mode  # type: ignore[attr-defined]


class Claim:
    """The first process to compute is watched, and not its launcher or its data loaders."""

    def __init__(self, folder: Path, on_claiming: Callable[[], object]) -> None:
        self._folder, self._on_claiming = folder, on_claiming
        self._owner: int | None = None
        self._lock = threading.Lock()

    def holds(self) -> bool:
        if self._owner is None:
            with self._lock:
                try:
                    if self._owner is None:
                        (self._folder / "claimed").touch(exist_ok=False)
                        self._on_claiming()
                        self._owner = os.getpid()
                except OSError:
                    self._owner = 0
        return self._owner == os.getpid()


def signature(value: Any) -> Any:
    """Equal for calls that differ only in their values."""
    if isinstance(value, Tensor):
        strides = value.stride() if value.layout == torch.strided and not value.is_nested else None
        return (strides and value.shape), strides, value.dtype, value.device, value.requires_grad
    if isinstance(value, list | tuple):
        return tuple(map(signature, value))
    if isinstance(value, float):  # A learning rate or a timestep would make every call new.
        return float
    return (
        value if isinstance(value, int | str | torch.dtype | torch.device | None) else type(value)
    )


def users_line(frame: FrameType) -> str:
    """The innermost line that is the user's own. A backward pass may run in a thread that has none."""
    for own in frame, sys._current_frames().get(threading.main_thread().ident or 0):
        while own and own.f_code.co_filename.startswith(_LIBRARIES):
            own = own.f_back
        if own:
            break
    return f"{os.path.basename((own or frame).f_code.co_filename)}:{(own or frame).f_lineno}"
