"""The oracle's own copies to and from the device. They are kernels too, and may be at fault."""

import cmath
from typing import cast

import torch
from torch import Tensor

from fuzzer.backends import messages
from fuzzer.ops.calls import HOST
from fuzzer.program.progress import Progress
from fuzzer.program.sizes import Size
from fuzzer.program.steps import Input, Program, TypeName, plain_values
from fuzzer.runtime import recipes
from fuzzer.runtime.recipes import viewed_like
from fuzzer.worker.device import Device
from fuzzer.worker.watch import Watch


class Transfers:
    def __init__(self, device: Device, watch: Watch, progress: Progress) -> None:
        self._device, self._watch, self._progress = device, watch, progress

    def download(self, tensor: Tensor) -> Tensor:
        """Its whole storage, flat."""
        with self._progress.during("download"):
            flat = recipes.storage(tensor)
            flat = flat.conj() if flat.is_conj() else flat._neg_view() if flat.is_neg() else flat
            with self._watch.transfer(flat, HOST, False):
                return flat.to(HOST, copy=True)

    def read(self, tensor: Tensor) -> Tensor:
        """By value. This is how an opaque device is waited for: it may compute only when asked."""
        # A detached copy would be computed apart, and the tensor itself again later.
        with self._progress.during("synchronize"), torch.no_grad():
            return tensor.to(HOST, copy=True)

    def upload(self, host: Tensor, plain: bool, non_blocking: bool = False) -> Tensor:
        device, opaque = self._device.torch, self._device.opaque
        source = host if plain or opaque else recipes.storage(host)
        with self._progress.during("upload"):
            with self._watch.transfer(source, device, non_blocking):
                if opaque and not plain and host.numel():
                    return recipes.sliced(host, device)
                moved = source.to(device, non_blocking=non_blocking, copy=True)
            return moved if source is host else viewed_like(moved, host)

    def spoilt(self, tensor: Tensor, host: Tensor, index: tuple[int, ...]) -> bool:
        """Whether a wrong element went wrong in its download. It is read again by another way."""
        if tensor.device.type == "cpu" or self._device.opaque:
            return False
        with self._progress.during("download"):
            again, first = tensor.detach()[index].item(), host[index].item()
        return again != first and not (cmath.isnan(again) and cmath.isnan(first))


def pinned(host: Tensor) -> Tensor:
    try:
        return viewed_like(recipes.storage(host).pin_memory(), host)
    except RuntimeError as error:
        if messages.meaning(str(error))[0] is None:
            raise NotImplementedError(f"pinned memory: {error}") from None
        raise


def round_trip(tensor: Tensor) -> Program:
    """An input that nothing uses is downloaded again at once, and compared."""
    dtype = cast(TypeName, str(tensor.dtype).removeprefix("torch."))
    steps = (Input("x", (Size("elements"),), values=plain_values(dtype)),)
    return Program(steps, {"elements": len(recipes.storage(tensor))}, dtype=dtype)
