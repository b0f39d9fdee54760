"""Sees each public torch call, in every thread, and writes down those that are new."""

import itertools
import os
import sys
import threading
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fuzzer.app import inside
from fuzzer.app.trace import RAISED, RETURNED, RUNNING, SYNCHRONIZED, Context, Line, Result, Writer
from fuzzer.backends.switches import recordable
from fuzzer.generate.capture import capture, cast_target, op_name
from fuzzer.ops.table import OPS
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


def start(folder: Path) -> None:
    recorder = _Recorder(
        Path(os.environ["FUZZER_TRACE"]), bool(os.environ.get("FUZZER_TRACE_SYNC")), folder
    )
    inside.in_every_thread(lambda: _Mode(recorder))


class _Mode(TorchFunctionMode):
    def __init__(self, recorder: "_Recorder") -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "_")
        is_private = name[0] == "_" and name[-1] != "_" and op_name(func) not in OPS
        if name in _IGNORED or name.startswith("is_") or is_private:
            return func(*args, **(kwargs or {}))
        return self._recorder.call(func, args, kwargs or {})


class _Recorder:
    def __init__(self, path: Path, sync_all: bool, claims: Path) -> None:
        self._path, self._sync_all, self._claim = path, sync_all, inside.Claim(claims, self._open)
        self._writer: Writer | None = None
        self._calls: dict[Any, int | None] = {}  # None: not worth recording.
        self._lines: dict[str, int] = {}
        self._numbers, self._indices = itertools.count(1), itertools.count()
        self._context = Context({}, {})
        self._accelerator: Any = None
        self._lock = threading.Lock()

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self._claim.holds():
            return function(*args, **kwargs)
        key = (
            function,
            inside.signature(args),
            tuple(kwargs),
            inside.signature([*kwargs.values()]),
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

    def _open(self) -> None:
        self._writer = Writer(self._path)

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
        if (line := inside.users_line(frame)) not in self._lines and self._writer:
            self._writer.append(Line(line))
            self._lines[line] = len(self._lines)
        return self._lines[line]


def _result(index: int, function: Any, args: Any, result: Any) -> Result:
    first = result[0] if isinstance(result, list | tuple) and result else result
    if not isinstance(first, Tensor) or first.is_nested:
        name = op_name(function)  # Optimizers and assignments compute, but return nothing.
        return Result(index, None, is_view=not name.endswith("_") and name not in OPS)
    source = args[0] if args and isinstance(args[0], Tensor) else None
    in_place = op_name(function).endswith("_") and not op_name(function).endswith("__")
    shares = source is not None and _shares_storage(first, source)
    changes_in_place = in_place or (first is source and op_name(function).startswith("F."))
    return Result(index, tuple(first.shape), bool(shares and not changes_in_place))


def _shares_storage(first: Tensor, second: Tensor) -> bool:
    """Not by address, which some devices' tensors lack."""
    dense = first.layout == second.layout == torch.strided and not second.is_nested
    return dense and torch._C._is_alias_of(first, second)  # type: ignore[attr-defined]
