"""PyTorch/XLA."""

from fuzzer.backends.backend import Backend

BACKEND = Backend(
    "xla",
    device="xla",
    nicknames=("tpu",),
    opening="import torch_xla",
    wait="torch_xla.sync(wait=True)",
    preload=("torch_xla",),
    sayings={"out of memory": ("RESOURCE_EXHAUSTED",), "unsupported": ("UNIMPLEMENTED",)},
    advice=("Give the version of torch-xla, and say which PJRT device it ran on.",),
    prefixes="XLA_ PJRT_ TPU_ JAX_",
    switches="XLA_USE_BF16 XLA_DOWNCAST_BF16 XLA_USE_32BIT_LONG XLA_DISABLE_FUNCTIONALIZATION",
    machine_switches="PJRT_DEVICE",
)
