"""A program's live tensors, with a host copy of what each should hold."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from fuzzer.program.steps import Ref
from fuzzer.runtime import recipes
from fuzzer.runtime.recipes import viewed_like
from fuzzer.worker.transfers import Transfers

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Change(NamedTuple):
    ref: Ref
    now: Tensor
    expected: Tensor
    wrong: Tensor


def differences(got: Tensor, expected: Tensor) -> Tensor | None:
    """Where two flat tensors differ in their bits, if anywhere."""
    if got.shape != expected.shape:  # Allocators may round up.
        got, expected = got[: len(expected)], expected[: len(got)]
    bits = _BITS.get(got.element_size(), torch.int64)
    if torch.equal(got.view(bits), expected.view(bits)):
        return None
    if got.is_floating_point() and got.element_size() == 1:  # Torch can hardly compare these.
        got, expected = got.float(), expected.float()
    differs = (got != expected) & ~(got.isnan() & expected.isnan())
    return differs if differs.any() else None


class Memory(ABC):
    def __init__(self, transfers: Transfers) -> None:
        self._transfers = transfers
        self._tensors: dict[str, list[Tensor]] = {}
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}  # The owner keeps its key taken.

    def __getitem__(self, ref: Ref) -> Tensor:
        return self._tensors[ref.name][ref.index]

    def refs(self) -> list[Ref]:
        return [Ref(name, i) for name, found in self._tensors.items() for i in range(len(found))]

    def keep(self, name: str, tensors: list[Tensor]) -> None:
        replaces = name in self._tensors
        self._tensors[name] = list(map(_without_graph, tensors))
        if replaces:
            self.forget_unnamed()

    def free(self, name: str) -> None:
        self._tensors.pop(name, None)
        self.forget_unnamed()

    def forget_unnamed(self) -> None:
        live = {self._key(tensor) for found in self._tensors.values() for tensor in found}
        self._copies = {key: pair for key, pair in self._copies.items() if key in live}

    def changed(self, refs: Iterable[Ref]) -> Change | None:
        """The first tensor that does not hold what it should."""
        by_key = {self._key(self[ref]): ref for ref in reversed(list(refs)) if self[ref].numel()}
        for key, ref in by_key.items():
            if key in self._copies:
                now, expected = self._comparable(self[ref], self._copies[key][1])
                if (wrong := differences(now, expected)) is not None:
                    return Change(ref, now, expected, wrong)
        return None

    def _note(self, tensor: Tensor, copy: Tensor) -> None:
        self._copies[self._key(tensor)] = tensor, copy

    @abstractmethod
    def expect(self, tensor: Tensor, host: Tensor) -> None:
        """It was made from this host tensor."""

    @abstractmethod
    def host(self, tensor: Tensor) -> Tensor:
        """What it held when it was made, or was last written on purpose."""

    @abstractmethod
    def accept_write(self, tensor: Tensor) -> None: ...

    @abstractmethod
    def _key(self, tensor: Tensor) -> int: ...

    @abstractmethod
    def _comparable(self, tensor: Tensor, copy: Tensor) -> tuple[Tensor, Tensor]:
        """What it holds now and what it should, both flat."""


class StorageMemory(Memory):
    """Storages come back flat, and views are rebuilt on the host.

    So writes into a view's gaps show, and a faulty strided download can't frame the op before it.
    """

    def expect(self, tensor: Tensor, host: Tensor) -> None:
        self._note(tensor, recipes.storage(host))

    def host(self, tensor: Tensor) -> Tensor:
        if not tensor.numel():
            return torch.empty(tensor.shape, dtype=tensor.dtype)
        host = viewed_like(self._flat(tensor), tensor)
        host = host.conj().resolve_conj() if tensor.is_conj() else host
        return -host if tensor.is_neg() else host

    def accept_write(self, tensor: Tensor) -> None:
        """Expect the new values inside this view, and still the old ones around it."""
        if tensor.numel():
            flat = self._flat(tensor).clone()
            viewed_like(flat, tensor).copy_(viewed_like(self._transfers.download(tensor), tensor))
            self._note(tensor, flat)

    def _flat(self, tensor: Tensor) -> Tensor:
        if self._key(tensor) not in self._copies:
            self._note(_without_graph(tensor), self._transfers.download(tensor))
        return _reread(self._copies[self._key(tensor)][1], tensor.dtype)

    def _key(self, tensor: Tensor) -> int:
        return tensor.untyped_storage().data_ptr()

    def _comparable(self, tensor: Tensor, copy: Tensor) -> tuple[Tensor, Tensor]:
        return self._transfers.download(tensor), _reread(copy, tensor.dtype)


def _reread(flat: Tensor, dtype: torch.dtype) -> Tensor:
    """Views of one storage may differ in dtype, and the wider may not reach its end."""
    if flat.dtype == dtype:
        return flat
    ratio = max(flat.new_empty(0, dtype=dtype).element_size() // flat.element_size(), 1)
    return flat[: len(flat) // ratio * ratio].view(dtype)


class ValueMemory(Memory):
    """For a device whose tensors have no address: each is read back by value."""

    def __init__(self, transfers: Transfers, has_aliases: bool) -> None:
        """`has_aliases`: one call's result, which may be a view, can be live at another's write."""
        super().__init__(transfers)
        self._has_aliases = has_aliases

    def expect(self, tensor: Tensor, host: Tensor) -> None:
        self._note(tensor, host)

    def host(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._copies:
            self._note(tensor, self._transfers.read(tensor))
        return self._copies[id(tensor)][1]

    def accept_write(self, tensor: Tensor) -> None:
        if self._has_aliases:
            self._copies.clear()
        self._note(tensor, self._transfers.read(tensor))

    def _key(self, tensor: Tensor) -> int:
        return id(tensor)

    def _comparable(self, tensor: Tensor, copy: Tensor) -> tuple[Tensor, Tensor]:
        now = self._transfers.read(tensor)
        return now.contiguous().view(-1), copy.to(now.dtype).contiguous().view(-1)


def _without_graph(tensor: Tensor) -> Tensor:
    """On some backends a detached tensor no longer sees writes to the original."""
    return tensor.detach() if tensor.requires_grad else tensor
