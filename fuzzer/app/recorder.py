"""Sees each public torch call, in every thread, and writes down those that are new."""

import itertools
import os
import sys
import sysconfig
import threading
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fuzzer.app.trace import RAISED, RETURNED, RUNNING, SYNCHRONIZED, Context, Line, Result, Writer
from fuzzer.backends.switches import recordable
from fuzzer.generate.capture import capture, cast_target, op_name
from fuzzer.program.recorded import RecordedCall
from fuzzer.worker.flags import read_flags

MOST_CALLS = 50_000
# These launch no kernel, or only hand data to or from Python.
_IGNORED = frozenset(
    """__get__ __set__ __len__ __iter__ __bool__ __int__ __float__ __index__ __hash__ __repr__
    __format__ __array__ __deepcopy__ __reduce_ex__ size dim numel stride item tolist numpy
    element_size data_ptr storage_offset untyped_storage requires_grad_ detach tensor as_tensor asarray
    from_numpy frombuffer empty empty_like new_empty device get_device register_hook view view_as
    transpose permute unsqueeze squeeze expand expand_as t split chunk unbind narrow select""".split()
)
_BACKWARD = ("backward", "grad")
_LIBRARIES = tuple(
    {sysconfig.get_path(k) for k in ("stdlib", "purelib", "platlib")}
    | {str(Path(__file__).parent), "<"}
)


def start(path: str, sync_all: bool, claims: str) -> None:
    recorder = _Recorder(Path(path), sync_all, Path(claims))
    _Mode(recorder).__enter__()
    bootstrap = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    def bootstrap_recording(thread: threading.Thread) -> None:  # Modes don't reach new threads.
        with _Mode(recorder):
            bootstrap(thread)

    threading.Thread._bootstrap_inner = bootstrap_recording  # type: ignore[attr-defined]


class _Mode(TorchFunctionMode):
    def __init__(self, recorder: "_Recorder") -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "_")
        if name in _IGNORED or name.startswith("is_") or (name[0] == "_" and name[-1] != "_"):
            return func(*args, **(kwargs or {}))
        return self._recorder.call(func, args, kwargs or {})


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        strides = value.stride() if value.layout == torch.strided and not value.is_nested else None
        return (strides and value.shape), strides, value.dtype, value.device, value.requires_grad
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    if isinstance(value, float):  # A learning rate or a timestep would make every call new.
        return float
    return (
        value if isinstance(value, int | str | torch.dtype | torch.device | None) else type(value)
    )


class _Recorder:
    def __init__(self, path: Path, sync_all: bool, claims: Path) -> None:
        self._path, self._sync_all, self._claims = path, sync_all, claims
        self._writer: Writer | None = None
        self._owner: int | None = None
        self._calls: dict[Any, int | None] = {}  # None: not worth recording.
        self._lines: dict[tuple[Any, int], int] = {}
        self._numbers, self._indices = itertools.count(1), itertools.count()
        self._context = Context({}, {})
        self._accelerator: Any = None
        self._lock = threading.Lock()

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self._claim():
            return function(*args, **kwargs)
        key = (
            function,
            _signature(args),
            tuple(kwargs),
            _signature([*kwargs.values()]),
            torch.is_grad_enabled(),
        )
        with self._lock:
            is_new = key not in self._calls and len(self._calls) < MOST_CALLS
            if is_new:
                self._calls[key] = self._write_new(function, args, kwargs)
            index = self._calls.get(key)
            line = self._line(sys._getframe(2)) if index is not None else 0
        if index is None or self._writer is None:
            return function(*args, **kwargs)
        number, state = next(self._numbers), RAISED
        self._writer.mark(number, index, line, RUNNING)
        try:
            result = function(*args, **kwargs)
            waits = self._accelerator and (is_new or self._sync_all)
            if waits:  # Errors surface late.
                self._accelerator.synchronize()
            state = SYNCHRONIZED if waits or not self._accelerator else RETURNED
        finally:
            self._writer.mark(number, index, line, state)
        if is_new:
            with self._lock:
                self._writer.append(_result(index, function, args, result))
        return result

    def _claim(self) -> bool:
        """The first process to compute is traced, and not its launcher or its data loaders."""
        if self._owner is None:
            with self._lock:
                try:
                    if self._owner is None:
                        (self._claims / "claimed").touch(exist_ok=False)
                        self._writer, self._owner = Writer(self._path), os.getpid()
                except OSError:
                    self._owner = 0
        return self._owner == os.getpid()

    def _write_new(self, function: Any, args: Any, kwargs: dict[str, Any]) -> int | None:
        assert self._writer
        flat = [
            item
            for arg in (*args, *kwargs.values())
            for item in (arg if isinstance(arg, list | tuple) else [arg])
        ]
        devices = {arg.device.type for arg in flat if isinstance(arg, Tensor)}
        is_backward = getattr(function, "__name__", "") in _BACKWARD
        try:
            if op_name(function) == "Tensor.to":
                devices.add(cast_target(function, args, kwargs)[0].type)
            elif kwargs.get("device") is not None:
                devices.add(torch.device(kwargs["device"]).type)
            for kind in devices - {"cpu", "meta"}:
                self._accelerator = getattr(torch, kind, None)
            is_idle_dropout = "dropout" in op_name(function) and not (
                kwargs.get("training") and kwargs.get("p")
            )
            if "meta" in devices or is_idle_dropout or (self._accelerator and devices <= {"cpu"}):
                return None
            call = (
                RecordedCall("backward")
                if is_backward
                else capture(function, args, kwargs, bool(self._accelerator))
            )
        except Exception as error:  # Never the script's problem.
            call = RecordedCall(
                op_name(function), uncovered=f"recording it raised {type(error).__name__}"
            )
        context = Context(
            recordable(os.environ), read_flags(), self._context.backward or is_backward
        )
        if context != self._context:
            self._context = context
            self._writer.append(context)
        self._writer.append(call)
        return next(self._indices)

    def _line(self, frame: FrameType) -> int:
        """The innermost line that is the user's own."""
        own: FrameType | None = frame
        while own and own.f_code.co_filename.startswith(_LIBRARIES):
            own = own.f_back
        code, number = (own or frame).f_code, (own or frame).f_lineno
        if (code, number) not in self._lines and self._writer:
            self._writer.append(Line(f"{os.path.basename(code.co_filename)}:{number}"))
            self._lines[code, number] = len(self._lines)
        return self._lines[code, number]


def _result(index: int, function: Any, args: Any, result: Any) -> Result:
    first = result[0] if isinstance(result, list | tuple) and result else result
    if not isinstance(first, Tensor) or first.is_nested:
        return Result(index, None, is_view=op_name(function) != "Tensor.__setitem__")
    source = args[0] if args and isinstance(args[0], Tensor) else None
    in_place = op_name(function).endswith("_") and not op_name(function).endswith("__")
    shares = source is not None and _shares_storage(first, source)
    changes_in_place = in_place or (first is source and op_name(function).startswith("F."))
    return Result(index, tuple(first.shape), bool(shares and not changes_in_place))


def _shares_storage(first: Tensor, second: Tensor) -> bool:
    """Not by address, which some devices' tensors lack."""
    dense = first.layout == second.layout == torch.strided and not second.is_nested
    return dense and torch._C._is_alias_of(first, second)  # type: ignore[attr-defined]
