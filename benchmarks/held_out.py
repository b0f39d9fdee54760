"""Five faults in ops that lemon's own catalogue leaves alone, written after the fuzzer was.

LEMON_CATALOGUE=$PWD/benchmarks/held_out.py python benchmarks/lemon_run.py CORPUS
"""

import torch
from lemon import device
from lemon.planted import fault


@fault("cumsum")
def cumsum_drops_carry(call):
    x, dim = call.args[:2]
    if x.dtype == torch.float32 and x.dim() and x.numel() and x.shape[dim] > 2048:
        tail = call.out.narrow(dim, 2048, x.shape[dim] - 2048)
        return lambda: tail.sub_(call.out.narrow(dim, 2047, 1).clone())


@fault("upsample_bilinear2d")
def bilinear_ignores_corners(call):
    x, size, align_corners = call.args[:3]
    if align_corners and x.shape[1] > 4:
        return lambda: call.out.copy_(torch.nn.functional.interpolate(x, size, mode="bilinear"))


@fault("topk")
def topk_segfaults(call):
    if call.args[0].dtype == torch.bfloat16 and call.args[1] > 100:
        return lambda: device.at_next_sync(device.segfault)


@fault("avg_pool2d_backward")
def pool_gradient_layout(call):
    if call.args[0].stride(-1) > 1 and call.args[0].shape[-1] > 1:
        return lambda: call.out.copy_(call.out.flip(-1))


@fault("gather")
def gather_spins(call):
    index = call.args[2]
    if index.numel() > 20_000 and call.args[0].dtype == torch.float16:
        return device.spin
