"""sin: sometimes wrong in every case tried; any dtype and layout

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

def uniform(seed, shape, low, high, dtype):
    count = math.prod(shape)
    pool = torch.rand(min(count, 65521), generator=torch.Generator().manual_seed(seed))
    pool = (pool.double() * (high - low) + low).float().to(dtype)
    return pool.repeat(count // 65521 + 1)[:count].view(shape)

for attempt in range(5728):  # It failed in 10 of 3,405 tries.
    x_host = uniform(491, (1,), -2.0, 2.0, torch.float32)
    x = x_host.to(device)
    x_ref = x_host.double()
    y_ref = torch.sin(x_ref)
    y = torch.sin(x)
    got, expected = y.cpu(), y_ref
    wrong = ~torch.isclose(got.double(), expected.double(), rtol=3.6e-06, atol=1.4e-05, equal_nan=True)
    if wrong.any():
        sys.exit(f"{wrong.sum()} of {wrong.numel()} elements are wrong: "
                 f"got {got[wrong][:4].tolist()}, expected {expected[wrong][:4].tolist()}")
print("ok")
