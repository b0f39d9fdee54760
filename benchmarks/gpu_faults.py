"""A set-up file that plants two faults in a real device: a wrong `neg`, and an assert in `relu`."""

import os

import torch

_library = torch.library.Library("aten", "IMPL")
_key = torch._C._dispatch_key_for_device(torch.device(os.environ["PLANTED_DEVICE"]).type)
torch.planted = _library  # Its kernels last as long as it does.


def neg(x):
    return x * (-1.5 if x.dtype == torch.float32 and x.numel() > 1000 else -1)


def relu(x):
    if x.dtype == torch.float32 and x.numel() > 2000:
        if x.device.type == "cpu":
            os.abort()  # The CPU has no context to lose but the process.
        torch._assert_async(torch.zeros((), dtype=torch.bool, device=x.device))
    return x.clamp(min=0)


_library.impl("neg", neg, _key)
_library.impl("relu", relu, _key)
