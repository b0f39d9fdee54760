"""Runs as `sitecustomize` in a script's Python, and loads workarounds and our watcher after torch.

It must not import torch itself: scripts set GPU variables first.
"""

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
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

            def execute_and_start(module: ModuleType) -> None:
                sys.meta_path.remove(self)
                execute(module)
                _start()

            spec.loader.exec_module = execute_and_start  # type: ignore[method-assign]
        return spec


def _start() -> None:
    if path := os.environ.get("FUZZER_WORKAROUNDS"):
        spec = importlib.util.spec_from_file_location("workarounds", path)
        assert spec and spec.loader
        if "workarounds" not in sys.modules:  # Or it is the one that is importing torch.
            spec.loader.exec_module(
                sys.modules.setdefault("workarounds", importlib.util.module_from_spec(spec))
            )
    if name := os.environ.get("FUZZER_INSIDE"):
        try:
            inside = importlib.import_module(f"fuzzer.app.{name}")
        except ImportError as error:
            print(f"fuzzer: install it in the script's own Python ({error})", file=sys.stderr)
        else:
            inside.start(Path(_HERE))


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AfterTorch())
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    _ours = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):  # The one that this file stands in front of.
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, _ours)
