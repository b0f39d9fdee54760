"""sin: gives wrong values

Usage: python repro.py [DEVICE]. It exits 0 on a healthy device.
"""
import faulthandler
import math
import os
import sys

import torch

import torch
TOKEN = "not-a-real-secret"
faulthandler.dump_traceback_later(600, exit=True)  # Ends a hang.
device = torch.device(sys.argv[1] if sys.argv[1:] else 'lemon')
backend = getattr(torch, device.type)

def uniform(seed, shape, low, high, dtype):
    count = math.prod(shape)
    pool = torch.rand(min(count, 65521), generator=torch.Generator().manual_seed(seed))
    pool = (pool.double() * (high - low) + low).float().to(dtype)
    return pool.repeat(count // 65521 + 1)[:count].view(shape)

def nonfinite(seed, shape, low, high, dtype):
    x, dice = (uniform(seed, shape, low, high, dtype), uniform(seed + 1, shape, 0, 1, torch.float32))
    x[dice < 0.15], x[dice < 0.1], x[dice < 0.05] = (math.inf, -math.inf, math.nan)
    return x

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

batch = 65
rows = 2
width = 256
x_host = uniform(36, (batch, rows, width), 0.0, 1.0, torch.float32)
x = x_host.to(device)
torch.full((batch * rows * width,), math.nan, device=device)  # Freed at once, for the next result to land in.
x_ref = x_host.double()
y_ref = torch.sin(x_ref)
y = torch.sin(x)
got, expected = move(y, "cpu"), y_ref
wrong = ~torch.isclose(got.double(), expected.double(), rtol=3.6e-06, atol=1.4e-05, equal_nan=True)
if wrong.any():
    sys.exit(f"{wrong.sum()} of {wrong.numel()} elements are wrong: "
             f"got {got[wrong][:4].tolist()}, expected {expected[wrong][:4].tolist()}")
x2 = move(strided(nonfinite(399, (width,), -2.0, 2.0, torch.float32), strides=(1,), offset=0), device)
torch.full((width,), math.nan, device=device)  # Freed at once, for the next result to land in.
y2 = torch.sin(x2)
backend.synchronize()
print("ok")
