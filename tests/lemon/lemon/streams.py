"""Streams and graphs. Work on a side stream can be seen only by those who have waited for it."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lemon import planted
from lemon.memory import as_host, inside_device


class Stream:
    def __init__(self):
        self.written = []

    def record_event(self):
        return list(self.written)

    def wait_event(self, event):
        """A fault that spoils `written` is a wait that came too late for those results."""
        for written in event:
            with inside_device():
                planted.strike(planted.Call("wait_event", (), {}, as_host(written)))


_MAIN = Stream()


def current_stream():
    return _MAIN


class _Recording(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __init__(self, note):
        super().__init__()
        self._note = note

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self._note(func, args, kwargs or {}, result)
        return result


def _tensors(result):
    return [one for one in tree_leaves(result) if isinstance(one, torch.Tensor)]


def stream(side):
    return _Recording(lambda *call: side.written.extend(_tensors(call[-1])))


class LEMONGraph:
    def __init__(self):
        self.calls = []

    def replay(self):
        for func, args, kwargs, result in self.calls:
            for old, new in zip(_tensors(result), _tensors(func(*args, **kwargs))):
                old.copy_(new)


@contextlib.contextmanager
def graph(captured):
    with _Recording(lambda *call: captured.calls.append(call)):
        yield
