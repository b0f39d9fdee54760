"""What is particular to each kind of device, as data. To add a backend, add a file with `BACKEND`."""

import functools
import importlib
import pkgutil

from fuzzer.backends.backend import Backend
from fuzzer.program.stacks import Stack
from fuzzer.program.workarounds import Workaround

_DETAILS = {"dtype": ("float32", "float64"), "halves": ("rows", "columns", "inner", "dim")}


@functools.cache
def every() -> dict[str, Backend]:
    names = (f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
    found = (getattr(importlib.import_module(name), "BACKEND", None) for name in names)
    return {backend.name: backend for backend in found if backend}


def backend_of(stack: Stack) -> Backend:
    fitting = [
        backend
        for backend in every().values()
        if backend.device == stack.type and (backend.claims is None or backend.claims(stack))
    ]
    return max(fitting, key=lambda backend: bool(backend.claims), default=every()["generic"])


def workarounds_for(stack: Stack, kernel: str) -> list[Workaround]:
    """The flags, and then the switches, that may affect this kernel."""
    own = backend_of(stack)
    found = dict.fromkeys(
        workaround
        for backend in (own, *map(every().__getitem__, own.borrows))
        for workaround, words in backend.workarounds.items()
        if not words or any(word in kernel for word in words)
    )
    return sorted(found, key=lambda workaround: workaround.kind)


def is_known(workaround: Workaround) -> bool:
    """Its detail ends up in code."""
    if workaround.kind not in ("flag", "switch"):
        return workaround.detail in _DETAILS.get(workaround.kind, ("",))
    plain = Workaround(workaround.kind, workaround.detail)
    return any(plain in backend.workarounds for backend in every().values())


def what_to_type(device: str) -> str:
    """Advice for a device that does not open."""
    kind, colon, index = device.partition(":")
    for backend in every().values():
        if kind in backend.nicknames:
            return (
                f"torch calls it {backend.device}, so pass --device {backend.device}{colon}{index}"
            )
    if kind == "gpu":
        return "leave --device out to use this machine's GPU, or pass cuda, xpu or mps"
    return "" if kind == "cpu" else "to test the CPU's kernels, pass --device cpu"
