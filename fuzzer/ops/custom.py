"""Users' own kernels. Only running a strategy file registers one, so a case can't load code."""

import contextlib
import os
import runpy
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fuzzer.errors import UsageError
from fuzzer.ops.table import CUSTOM, is_custom


@dataclass(frozen=True)
class CustomKernel:
    function: Callable[..., Any]
    reference: Callable[..., Any]
    imports: tuple[str, ...]  # Lines that give a reproducer both.


KERNELS: dict[str, CustomKernel] = {}
_running: list[Path] = []


def kernel(
    name: str,
    function: Callable[..., Any],
    reference: Callable[..., Any],
    *,
    writes: Sequence[int] = (),
    random: bool = False,
) -> str:
    """Register a `torch.library` op or a Python function, and return its name for `strategy`.

    `reference` takes the same arguments, as float64 tensors on the CPU.
    writes: the positions of the arguments that it may change, in its forward or backward pass.
    random: it draws random numbers, so its results are compared with the reference's as samples.
    """
    if not isinstance(writes, tuple | list) or not all(
        type(n) is int and 0 <= n < 100 for n in writes
    ):
        raise ValueError("writes takes the positions of arguments, as in writes=[0]")
    facts = [f"writes{place}" for place in sorted(set(writes))] + ["random"] * random
    op = CUSTOM + ".".join([*facts, name]) if "." not in name else ""
    if not is_custom(op):
        raise ValueError(f"{name!r} is not a name like fused_gelu")
    alias = op.replace(".", "_")
    folders = [f"sys.path.append({_impersonal(file.parent)})" for file in _running[-1:]]
    lines = (*folders, *_import(function, alias), *_import(reference, f"{alias}_reference"))
    KERNELS[op] = CustomKernel(function, reference, lines)
    return op


def _impersonal(folder: Path) -> str:
    """An expression for the folder that does not name its owner."""
    if folder.is_relative_to(Path.home()) and not Path.cwd().is_relative_to(Path.home()):
        return f"os.path.expanduser({str('~' / folder.relative_to(Path.home()))!r})"
    return repr(os.path.relpath(folder))


def _import(function: Any, alias: str) -> list[str]:
    registered = getattr(function, "_opoverload", function)  # What `custom_op` returns wraps one.
    module, name = getattr(function, "__module__", None) or "", getattr(function, "__name__", "")
    if type(registered).__module__ == "torch._ops":
        own = [f"import {file.stem}  # It registers the op." for file in _running[-1:]]
        return [*own, f"{alias} = torch.ops.{registered}"]
    if module in ("torch._C._nn", "torch.nn.functional"):
        return [f"{alias} = torch.nn.functional.{name}"]
    if not name.isidentifier() or "<locals>" in getattr(function, "__qualname__", ""):
        raise ValueError("a reproducer must import the function, so define it with a top-level def")
    return [f"from {module} import {name} as {alias}"]


def import_lines(ops: Iterable[str]) -> str:
    return "\n".join(
        dict.fromkeys(line for op in ops if op in KERNELS for line in KERNELS[op].imports)
    )


def files_at(paths: Sequence[str | Path]) -> list[Path]:
    files: list[Path] = []
    for path in map(Path, paths):
        if not path.exists():
            raise UsageError(f"there is no strategy file or folder at {path}")
        files += sorted(path.glob("*.py")) if path.is_dir() else [path]
    return files


def run_file(file: Path) -> dict[str, Any]:
    """As a module named for the file, which can import its neighbours."""
    folder = str(file.absolute().parent)
    _running.append(file.absolute())
    sys.path.append(folder)
    try:
        return runpy.run_path(str(file), run_name=file.stem)
    finally:
        _running.pop()
        with contextlib.suppress(ValueError):
            sys.path.remove(folder)
