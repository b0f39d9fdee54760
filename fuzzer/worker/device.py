"""One torch device of any kind, and the facts about it."""

import contextlib
import os
import platform
import warnings
from typing import Any

import torch

from fuzzer.backends import backend_of
from fuzzer.backends.switches import recordable
from fuzzer.oracle.numerics import Numerics
from fuzzer.program.stacks import Stack
from fuzzer.runtime import recipes
from fuzzer.runtime.versions import stack_versions
from fuzzer.worker.flags import read_flags

_WIDE_TYPES = (torch.float64, torch.int64)


class Device:
    def __init__(self, name: str | None) -> None:
        self.automatic = name is None
        self.name = name or _accelerator()
        backend = backend_of(Stack(self.name))
        self._wait, self._scope = backend.wait, {"torch": torch}
        exec(backend.opening, self._scope)
        self.torch = torch.device(self.name)
        self.type = self.torch.type
        self.is_host = self.type == "cpu"
        self._module = None if self.is_host else getattr(torch, self.type, None)
        with warnings.catch_warnings():
            # torch explains a missing driver in a warning, and then raises something vaguer.
            warnings.filterwarnings("error", "(CUDA|XPU) initialization")
            self.round_trip()
        if self.torch.index is not None:
            self._optional("set_device", self.torch)
        self.opaque = not recipes.has_strides(self.torch)
        self.stack = self._describe()
        self.numerics = Numerics.of(
            self.stack, self._narrowed() if self.opaque else {}, self.opaque
        )

    def round_trip(self) -> None:
        """The least that a live context can do. It needs no kernel, which may be missing."""
        torch.zeros(1).to(self.torch).cpu()

    def synchronize(self) -> None:
        if self._wait:
            exec(self._wait, self._scope)
        else:
            self._optional("synchronize")

    def can_allocate(self, size: int) -> bool:
        try:
            torch.empty(size, dtype=torch.uint8, device=self.torch)
            self.empty_cache()
        except Exception:
            return False
        return True

    def empty_cache(self) -> None:
        self._optional("empty_cache")

    def take_peak_bytes(self) -> int:
        """The most memory in use since the last call, or 0 if the backend keeps no count."""
        peak = self._fact("max_memory_allocated")
        self._fact("reset_peak_memory_stats")
        return int(peak or 0)

    def _narrowed(self) -> dict[torch.dtype, torch.dtype]:
        """Some backends keep 64-bit types in 32 bits, by design."""
        kept = {}
        for dtype in _WIDE_TYPES:
            with contextlib.suppress(Exception):
                kept[dtype] = torch.zeros(1, dtype=dtype).to(self.torch).dtype
        return {dtype: other for dtype, other in kept.items() if other != dtype}

    def _describe(self) -> Stack:
        versions = stack_versions() | {"python": platform.python_version()}
        properties = self._fact("get_device_properties", self.torch)
        if driver := getattr(properties, "driver_version", None):
            versions["driver"] = str(driver)
        return Stack(
            device=self.name,
            name=str(self._model() or self.type.upper()),
            architecture=self._architecture(),
            versions=versions,
            switches=recordable(os.environ),
            flags=read_flags(),
            device_count=self._fact("device_count") or 1,
            free_memory=self.free_memory(),
            own_memory=not getattr(properties, "is_integrated", True),
            automatic_cpu=self.automatic and self.is_host,
            threads=torch.get_num_threads(),
            opaque=self.opaque,
        )

    def _optional(self, function: str, *args: object) -> Any:
        found = getattr(self._module, function, None)
        return found(*args) if found else None

    def _fact(self, function: str, *args: object) -> Any:
        """Half-working stacks refuse queries, and are still worth testing."""
        with contextlib.suppress(Exception):
            return self._optional(function, *args)

    def free_memory(self) -> int | None:
        if free_and_total := self._fact("mem_get_info"):
            return int(free_and_total[0] + (self._fact("memory_reserved") or 0))
        properties = self._fact("get_device_properties", self.torch)
        total = getattr(properties, "total_memory", None) or self._fact("recommended_max_memory")
        return int(total) if total else None

    def _model(self) -> str | None:
        if self.type == "mps":
            return getattr(torch.backends.mps, "get_name", str)()
        return self._fact("get_device_name", self.torch)  # type: ignore[no-any-return]

    def _architecture(self) -> str:
        if self.is_host:
            capability = getattr(getattr(torch.backends, "cpu", None), "get_cpu_capability", str)
            return f"{platform.machine()} {capability()}".strip()
        properties = self._fact("get_device_properties", self.torch)
        if torch.version.hip:
            name = getattr(properties, "gcnArchName", "")
        elif hasattr(properties, "major"):
            name = f"sm_{properties.major}{properties.minor}"
        else:
            name = ""
        wave = getattr(properties, "warp_size", None)
        return f"{name}, wave size {wave}" if wave else str(name)


def _accelerator() -> str:
    """The device that this torch was built for, whether or not it can be opened."""
    extension = getattr(torch._C, "_get_privateuse1_backend_name", str)()
    if extension and hasattr(torch, extension):
        return str(extension)
    if torch.version.cuda or torch.version.hip:
        return "cuda"
    if getattr(torch._C, "_has_xpu", False):
        return "xpu"
    return "mps" if torch.backends.mps.is_built() else "cpu"
