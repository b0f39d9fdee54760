"""One torch device of any kind, and the facts about it."""

import contextlib
import os
import platform
import warnings
from typing import Any

import torch

from fuzzer.program.outcomes import Stack
from fuzzer.program.switches import recordable
from fuzzer.worker.flags import read_flags


class Device:
    def __init__(self, name: str | None) -> None:
        self.automatic = name is None
        self.name = name or _accelerator()
        self.torch = torch.device(self.name)
        self.type = self.torch.type
        self.is_host = self.type == "cpu"
        self._module = None if self.is_host else getattr(torch, self.type, None)
        with warnings.catch_warnings():
            # torch explains a missing driver in a warning, and then raises something vaguer.
            warnings.filterwarnings("error", "(CUDA|XPU) initialization")
            torch.zeros(1).to(self.torch).cpu()  # Transfers need no kernel, which may be missing.
        if self.torch.index is not None:
            self._optional("set_device", self.torch)
        self.flags = read_flags()

    def synchronize(self) -> None:
        self._optional("synchronize")

    def empty_cache(self) -> None:
        self._optional("empty_cache")

    def take_peak_bytes(self) -> int:
        """The most memory in use since the last call, or 0 if the backend keeps no count."""
        peak = self._fact("max_memory_allocated")
        self._fact("reset_peak_memory_stats")
        return int(peak or 0)

    def allows_tf32(self, kind: str | None) -> bool:
        flag = {"matmul": "cuda.matmul.allow_tf32", "conv": "cudnn.allow_tf32"}.get(kind or "")
        if flag and self.type == "xpu":
            return self.flags.get("mkldnn.allow_tf32", False)
        if flag is None or self.type != "cuda":
            return False
        # Convolutions fall back on matrix products.
        return self.flags.get(flag, False) or self.flags.get("cuda.matmul.allow_tf32", False)

    def stack(self) -> Stack:
        versions = {"torch": str(torch.__version__), "python": platform.python_version()}
        for runtime in "cuda", "hip", "xpu":
            if version := getattr(torch.version, runtime, None):
                versions[runtime] = str(version)
        versions["system"] = f"{platform.system()} {platform.release()} {platform.machine()}"
        return Stack(
            device=self.name,
            name=str(self._model() or self.type.upper()),
            architecture=self._architecture(),
            versions=versions,
            switches=recordable(os.environ),
            flags=self.flags,
            device_count=self._fact("device_count") or 1,
            free_memory=self.free_memory(),
            automatic_cpu=self.automatic and self.is_host,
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
            name = getattr(properties, "driver_version", "")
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
