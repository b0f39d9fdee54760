"""Runs as `sitecustomize` in the traced script's Python, and starts recording once torch loads.

It must not import torch itself: scripts set GPU variables first.
"""

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))


class _AfterTorch:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "torch" or self not in sys.meta_path:
            return None
        sys.meta_path.remove(self)
        try:
            spec = importlib.util.find_spec(name)
        finally:  # Libraries look torch up without importing it.
            sys.meta_path.insert(0, self)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_record(module: ModuleType) -> None:
                sys.meta_path.remove(self)
                execute(module)
                _record()

            spec.loader.exec_module = execute_and_record  # type: ignore[method-assign]
        return spec


def _record() -> None:
    try:
        from fuzzer.app.recorder import start
    except ImportError as error:
        print(
            f"fuzzer: cannot trace; install it in the script's own Python ({error})",
            file=sys.stderr,
        )
    else:
        start(os.environ["FUZZER_TRACE"], bool(os.environ.get("FUZZER_TRACE_SYNC")), _HERE)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AfterTorch())
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    _ours = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):  # The one that this file stands in front of.
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, _ours)
