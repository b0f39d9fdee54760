"""A program's live tensors, with a host copy of what each one's storage should hold.

Storages come back flat, and views are rebuilt on the host. Otherwise a faulty strided download
would frame the op before it.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from fuzzer.program.steps import Ref

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def viewed_like(flat: Tensor, tensor: Tensor) -> Tensor:
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def differences(got: Tensor, expected: Tensor) -> Tensor | None:
    """Where two flat tensors differ in their bits, if anywhere."""
    got, expected = got[: len(expected)], expected[: len(got)]  # Allocators may round up.
    bits = _BITS[got.element_size()]
    if torch.equal(got.view(bits), expected.view(bits)):
        return None
    differs = (got != expected) & ~(got.isnan() & expected.isnan())
    return differs if differs.any() else None


class Memory:
    def __init__(self, download: Callable[[Tensor], Tensor]) -> None:
        self._download = download
        self._tensors: dict[str, list[Tensor]] = {}
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}  # The owner keeps its address taken.

    def __getitem__(self, ref: Ref) -> Tensor:
        return self._tensors[ref.name][ref.index]

    def refs(self) -> list[Ref]:
        return [Ref(name, i) for name, found in self._tensors.items() for i in range(len(found))]

    def keep(self, name: str, tensors: list[Tensor]) -> None:
        replaces = name in self._tensors
        self._tensors[name] = [tensor.detach() for tensor in tensors]
        if replaces:
            self.forget_unnamed()

    def free(self, name: str) -> None:
        self._tensors.pop(name, None)
        self.forget_unnamed()

    def forget_unnamed(self) -> None:
        live = {_address(tensor) for found in self._tensors.values() for tensor in found}
        self._copies = {key: pair for key, pair in self._copies.items() if key in live}

    def expect(self, tensor: Tensor, flat: Tensor) -> None:
        self._copies[_address(tensor)] = tensor.detach(), flat

    def flat(self, tensor: Tensor) -> Tensor:
        if _address(tensor) not in self._copies:
            self.expect(tensor, self._download(tensor))
        return self._copies[_address(tensor)][1]

    def host(self, tensor: Tensor) -> Tensor:
        if not tensor.numel():
            return torch.empty(tensor.shape, dtype=tensor.dtype)
        return viewed_like(self.flat(tensor), tensor)

    def accept_write(self, tensor: Tensor) -> None:
        """Expect the new values inside this view, and still the old ones around it."""
        if tensor.numel():
            flat = self.flat(tensor).clone()
            viewed_like(flat, tensor).copy_(viewed_like(self._download(tensor), tensor))
            self.expect(tensor, flat)

    def changed(self, refs: Iterable[Ref]) -> tuple[Ref, Tensor, Tensor] | None:
        """The first tensor whose storage is not as expected, with what it holds and where."""
        by_storage = {_address(self[ref]): ref for ref in reversed(list(refs)) if self[ref].numel()}
        for address, ref in by_storage.items():
            if address in self._copies:
                now = self._download(self[ref])
                if (wrong := differences(now, self._copies[address][1])) is not None:
                    return ref, now, wrong
        return None
