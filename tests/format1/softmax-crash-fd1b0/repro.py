"""softmax: crashes when dtype is float32 and width > 1536; any layout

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

width = 1537
x = uniform(441, (width,), -2.0, 2.0, torch.float32).to(device)
y = torch.softmax(x, dim=-1)
backend.synchronize()
print("ok")
