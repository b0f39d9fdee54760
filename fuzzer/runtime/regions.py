"""Other ways to run a function of tensors. Reproducers carry copies of them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Function = Callable[..., Sequence[Tensor]]


def on_side_stream(
    function: Function, inputs: Sequence[Tensor], device: torch.device
) -> list[Tensor]:
    """Only events order the work: a copy before it and one after it run on the main stream."""
    module = getattr(torch, device.type)
    main, side, copies = module.current_stream(), module.Stream(), [x.clone() for x in inputs]
    side.wait_event(main.record_event())
    with module.stream(side):
        results = function(*copies)
    main.wait_event(side.record_event())
    return [y.clone() for y in results]


def compiled(function: Function, inputs: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    torch._dynamo.reset()
    return list(torch.compile(function, dynamic=False)(*inputs))


def replayed(function: Function, inputs: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Captured on zeros, and replayed on the inputs."""
    module, static = getattr(torch, device.type), [torch.zeros_like(x) for x in inputs]
    function(*static)  # Libraries must not start during a capture.
    with module.graph(graph := getattr(module, f"{device.type.upper()}Graph")()):
        results = function(*static)
    for target, x in zip(static, inputs):
        target.copy_(x)
    graph.replay()
    return [y.clone() for y in results]
