"""Run on lemon: every workaround must have all the effects of the call that it replaces."""

import functools
import sys

import torch
import torch.nn.functional as F

from fuzzer.runtime import rerouting


def image(dtype):
    return tensor(dtype, 2, 4, 3, 3).contiguous(memory_format=torch.channels_last)


def tensor(dtype, *shape):
    return torch.linspace(-1, 2, torch.Size(shape).numel()).view(shape).to(device, dtype)


def batch_norm(dtype):
    mean, variance = tensor(dtype, 4), tensor(dtype, 4).abs()
    return F.batch_norm(image(dtype), mean, variance, training=True), mean, variance


def in_place(dtype):
    base = tensor(dtype, 4, 6)
    view = base.t()[1::2]
    return base, view, torch.tensor(view.add_(1) is view)


def into(dtype):
    values, indices = tensor(dtype, 3, 2)[:, 0], torch.zeros(3, dtype=torch.int64).to(device)
    results = torch.max(tensor(dtype, 3, 5), 1, out=(values, indices))
    return values, indices, torch.tensor(results[0] is values)


def softmax_gradient(dtype):
    x = tensor(dtype, 3, 5).requires_grad_()
    return torch.autograd.grad(x.softmax(-1), x, tensor(dtype, 3, 5))


CALLS = {
    "batch_norm": batch_norm,
    "add": in_place,
    "max": into,
    "softmax_backward_data": softmax_gradient,
    "gelu": lambda dtype: [F.gelu(image(dtype)), F.gelu(tensor(dtype, 3, 5).t())],
    "convolution": lambda dtype: [F.conv2d(image(dtype), tensor(dtype, 5, 4, 2, 2))],
    "gt": lambda dtype: [tensor(dtype, 3, 5).t() > 0],
    "sum": lambda dtype: [tensor(dtype, 3, 5).sum(1, dtype=torch.float32)],
    "F.batch_norm": batch_norm,
    "Tensor.transpose": lambda dtype: [(x := tensor(dtype, 3, 5)).transpose(0, 1).zero_(), x],
}
WORKAROUNDS = {
    "contiguous": rerouting.contiguous,
    "dtype": functools.partial(rerouting.in_dtype, dtype=torch.float32),
    "cpu": rerouting.on_cpu,
}
used = []


def noting(workaround, launch):
    used.append(launch.name)
    return workaround(launch)


for kernel, call in CALLS.items():
    for dtype in torch.float32, torch.float16:
        device = "cpu"  # Lemon's larger kernels forget channels_last, which real ones keep.
        usual = [result.stride() for result in call(dtype)]
        device = "lemon"
        expected = call(dtype)
        for name, workaround in WORKAROUNDS.items():
            used.clear()
            rerouting.reroute(kernel, "lemon", None, functools.partial(noting, workaround))
            for got, wanted, strides in zip(call(dtype), expected, usual, strict=True):
                where = f"{kernel}, {dtype}, {name}"
                assert got.device == wanted.device, where
                assert got.stride() in (strides, wanted.stride()), where
                torch.testing.assert_close(got.cpu(), wanted.cpu(), atol=5e-3, rtol=5e-3, msg=where)
            assert bool(used) == (kernel != "Tensor.transpose"), kernel
            rerouting._ROUTES[kernel].clear()
sys.stdout.write("ok")
