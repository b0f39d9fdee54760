"""A device with its software and settings."""

from msgspec import Struct
from msgspec.structs import replace

from fuzzer.program.flags import changed_flags

UNRECORDED = "unrecorded"  # The digest of a set-up file that format 1 knew of.


class Stack(Struct, frozen=True, tag="stack", omit_defaults=True):
    """What a worker found when it opened the device."""

    device: str
    name: str = ""
    architecture: str = ""
    versions: dict[str, str] = {}
    switches: dict[str, str] = {}
    flags: dict[str, bool] = {}
    device_count: int = 1
    threads: int = 1
    free_memory: int | None = None
    own_memory: bool = False  # It is known not to share its memory with the host.
    automatic_cpu: bool = False  # No device was named, and this build of torch has no other.
    opaque: bool = False  # Its tensors have no address, and their strides are a fiction.
    # These two may hold secrets, so only short digests are kept.
    setup: str = ""  # Of the set-up file.
    variables: str = ""  # Of those from --env that are not among `switches`.
    with_workarounds: bool = False
    node: str = ""  # Its machine, in a fleet.

    def __str__(self) -> str:
        return f"{self.name or self.device} ({self.place}), torch {self.versions.get('torch', '?')}"

    @property
    def place(self) -> str:
        return f"{self.device} on {self.node}" if self.node else self.device

    @property
    def type(self) -> str:
        return self.device.partition(":")[0]

    def brief(self) -> "Stack":
        return replace(self, flags=changed_flags(self.flags), free_memory=None)

    def identity(self) -> tuple[object, ...]:
        """What stays the same when torch or the driver is updated."""
        device = self.device.removesuffix(":0"), self.node, self.name, self.architecture
        settings = frozenset(self.switches.items()), frozenset(changed_flags(self.flags).items())
        return *device, *settings, self.variables, self.with_workarounds, self.setup

    def is_same(self, other: "Stack") -> bool:
        if UNRECORDED in (self.setup, other.setup) and self.setup and other.setup:
            other = replace(other, setup=self.setup)
        return self.identity() == other.identity()

    def is_twin(self, other: "Stack") -> bool:
        """Another card of the same model, under the same software."""
        moved = replace(other, device=self.device, node=self.node)
        return self.type == other.type and self.versions == other.versions and self.is_same(moved)

    def lacks(self, found_on: "Stack") -> str:
        """The flag that a fault was found with, and that a case can't apply by itself."""
        if found_on.setup and not self.setup:
            return "--setup"
        return "--env" if found_on.variables and not self.variables else ""
