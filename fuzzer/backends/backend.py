"""The questions that a backend's file answers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from fuzzer.program.stacks import Stack
from fuzzer.program.workarounds import Workaround

# In order: a lost device may mention memory too.
Meaning = Literal[
    "device fault", "missing binary", "out of memory", "unsupported", "layout", "cpu fallback"
]


@dataclass(frozen=True)
class Backend:
    name: str
    device: str = ""  # Its type in torch.
    claims: Callable[[Stack], bool] | None = None  # Where several backends share that type.
    nicknames: tuple[str, ...] = ()  # What people type for it in vain.

    # Python statements, which workers run and reproducers carry.
    opening: str = ""  # Makes torch know the device.
    wait: str = ""  # Waits for its work, if its module in torch has no `synchronize`.
    computes_on_host: bool = False  # So its results depend on torch's number of threads.
    preload: tuple[str, ...] = ()  # Modules that are slow to import, and safe to fork after.

    sayings: Mapping[Meaning, tuple[str, ...]] = field(default_factory=dict)
    advice: tuple[str, ...] = ()  # What its maintainers ask for.
    most_workers: int = 8  # Each holds a context, which takes hundreds of megabytes on a GPU.

    # The variables that a finding records. Names are exact, as some `HSA_` ones load libraries.
    switches: str = ""
    machine_switches: str = ""  # Never applied: they describe one machine, or lift its limits.
    worker_defaults: Mapping[str, str] = field(default_factory=dict)

    # Harmless ones only. With each, the words in the names of the kernels that it can affect.
    workarounds: Mapping[Workaround, tuple[str, ...]] = field(default_factory=dict)
    borrows: tuple[str, ...] = ()  # Backends whose workarounds may apply too.

    # Numerics.
    tf32: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # The flags that allow it.
    flushes_half_denormals: bool = False  # In matrix products and convolutions.
    narrow_scans: bool = False  # A scan may keep its sum in a half type.
