"""batch_norm backward: wrong when dtype is float32 or float64 and grad_out is contiguous and input is contiguous and weight is not contiguous and grad_out.dim() <= 2

Usage: python repro.py [DEVICE]. It exits 0 on a healthy device.
"""
import faulthandler
import math
import sys

import torch
import torch.nn.functional as F

faulthandler.dump_traceback_later(600, exit=True)  # Ends a hang.
device = torch.device(sys.argv[1] if sys.argv[1:] else 'cpu')
torch.set_num_threads(1)

def uniform(seed, shape, low, high, dtype):
    count = math.prod(shape)
    pool = torch.rand(min(count, 65521), generator=torch.Generator().manual_seed(seed))
    pool = (pool.double() * (high - low) + low).float().to(dtype)
    return pool.repeat(count // 65521 + 1)[:count].view(shape)

def strided(x, strides, offset):
    span = offset + 1 + sum((max(n - 1, 0) * step for n, step in zip(x.shape, strides)))
    source = x[tuple((slice(None if step else 1) for step in strides))]
    base = x.new_full((span,), 7 if x.is_floating_point() else 0)
    base.as_strided(source.shape, strides, offset).copy_(source)
    return base.as_strided(x.shape, strides, offset)

def storage(x):
    return x.detach().as_strided((x.untyped_storage().nbytes() // x.element_size(),), (1,), 0)

def move(x, device):
    return storage(x).to(device, copy=True).as_strided(x.shape, x.stride(), x.storage_offset())

def exact(x):
    dtype = torch.float64 if x.is_floating_point() else x.dtype
    return x.to(dtype, memory_format=torch.contiguous_format, copy=True)

channels = 2
batch = 2
x_host = uniform(718, (batch, channels), -2.0, 2.0, torch.float32)
x = x_host.to(device)
weight_host = strided(uniform(97, (channels,), -2.0, 2.0, torch.float32), strides=(2,), offset=0)
weight = move(weight_host, device)
x_ref = x_host.double().requires_grad_()
weight_ref = exact(weight_host)
y_ref = F.batch_norm(x_ref, None, None, weight=weight_ref, training=True)
x = x.detach().requires_grad_()
y = F.batch_norm(x, None, None, weight=weight, training=True)
gradient = uniform(150, y.shape, -2.0, 2.0, y.dtype)
gradients = torch.autograd.grad(y, (x,), gradient.to(device))
got, expected = move(gradients[0], "cpu"), torch.autograd.grad(y_ref, x_ref, exact(gradient))[0]
got, expected = got[(1, 1)], expected[(1, 1)]
wrong = ~torch.isclose(got.double(), expected.double(), rtol=0.0, atol=7e-06, equal_nan=True)
if wrong.any():
    sys.exit(f"{wrong.sum()} of {wrong.numel()} elements are wrong: "
             f"got {got[wrong][:4].tolist()}, expected {expected[wrong][:4].tolist()}")
print("ok")
# fuzzer 104807f6
