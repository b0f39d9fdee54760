"""The questions that a backend's file answers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from fuzzer.program.stacks import Stack
from fuzzer.program.workarounds import Workaround

# In order: a lost device may mention memory too.
Meaning = Literal[
    "device fault", "missing binary", "out of memory", "unsupported", "layout", "cpu fallback"
]

# What any healthy GPU may do.
GPU_NUMERICS: dict[str, Any] = {
    "half_sums": "cumsum cumprod logcumsumexp nll_loss_forward nll_loss2d_forward",
    "one_pass_variance": True,
    "winograd": True,
    # OpenCL's limits, which libraries for GPUs keep to.
    "ulps": {"erf": 16, "erfc": 16, "pow": 16, "atan2": 6, "atan": 5, "tan": 5, "tanh": 5},
}


@dataclass(frozen=True)
class KnownBug:
    """One that everybody with this backend has."""

    issue: int  # In pytorch/pytorch.
    reported_for: str  # A version of torch.
    ops: str
    saying: str = ""  # Of its error. Without one, it is a wrong result.
    strided: bool = False  # It needs an operand that is not contiguous.
    dtypes: str = ""

    def __str__(self) -> str:
        link = f"https://github.com/pytorch/pytorch/issues/{self.issue}"
        return f"{link}, reported for torch {self.reported_for}"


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
    # Each holds a context, and triage adds up to three. With one worker, it adds one.
    most_workers: int = 4
    may_drive_a_display: bool = False  # The driver then resets a kernel after about two seconds.
    known_bugs: tuple[KnownBug, ...] = ()

    # The variables that a finding records. Names are exact, as some `HSA_` ones load libraries.
    switches: str = ""
    machine_switches: str = ""  # Never applied: they describe one machine, or lift its limits.
    prefixes: str = ""  # Of the variables that choose or set up its devices and libraries.
    worker_defaults: Mapping[str, str] = field(default_factory=dict)

    # Harmless ones only. With each, the words in the names of the kernels that it can affect.
    workarounds: Mapping[Workaround, tuple[str, ...]] = field(default_factory=dict)
    borrows: tuple[str, ...] = ()  # Backends whose workarounds may apply too.

    # Numerics: the legal ways in which its results differ from the CPU's.
    tf32: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # The flags that allow it.
    has_tf32: Callable[[Stack], bool] = lambda _: True  # Whether the card has the hardware.
    half_sums: str = ""  # Kernels that may keep a half type's sum in it, beyond those with atomics.
    one_pass_variance: bool = False  # Norms may take the mean square less the squared mean.
    winograd: bool = False  # Convolutions may use it, or FFT, which mix neighbouring terms.
    flushes_half_denormals: bool = False  # In matrix products and convolutions.
    ulps: Mapping[str, float] = field(default_factory=dict)  # In float32, where above the usual 4.
