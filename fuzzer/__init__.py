"""The API for strategy files. It loads lazily, so that reading a corpus starts fast."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fuzzer.generate.builder import Builder, Tensor
    from fuzzer.generate.strategy import ALL_TYPES, FLOATS, NUMBERS, strategy
    from fuzzer.ops.custom import kernel
    from fuzzer.program.sizes import Dim, Size, larger, product, smaller
    from fuzzer.program.steps import DEVICE, HOST, Constant, DType, Values

__all__ = [
    "ALL_TYPES",
    "DEVICE",
    "FLOATS",
    "HOST",
    "NUMBERS",
    "Builder",
    "Constant",
    "DType",
    "Dim",
    "Size",
    "Tensor",
    "Values",
    "kernel",
    "larger",
    "product",
    "smaller",
    "strategy",
]
_HOMES = ("program.sizes", "program.steps", "ops.custom", "generate.builder", "generate.strategy")


def __getattr__(name: str) -> object:
    if name in __all__:
        modules = (importlib.import_module(f"fuzzer.{home}") for home in _HOMES)
        return next(getattr(module, name) for module in modules if hasattr(module, name))
    raise AttributeError(f"module 'fuzzer' has no attribute {name!r}")
