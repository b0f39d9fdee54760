"""group_norm backward: crashes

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

width = 2
x = move(strided(uniform(698, (1, 1, 1, width), -2.0, 2.0, torch.float32), strides=(2, 1, 2, 1), offset=0), device)
weight = uniform(422, (1,), -2.0, 2.0, torch.float32).to(device)
weight = weight.detach().requires_grad_()
y = F.group_norm(x, 1, weight=weight)
gradient = uniform(479, y.shape, -2.0, 2.0, y.dtype)
gradients = torch.autograd.grad(y, (weight,), gradient.to(device))
print("ok")
# fuzzer c189b683
