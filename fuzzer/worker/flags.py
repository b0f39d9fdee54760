"""Reads and sets the `torch.backends` flags that a finding records."""

import functools
from typing import Any

import torch

from fuzzer.program.flags import FLAGS


def _owner(flag: str) -> tuple[Any, str]:
    *path, name = flag.split(".")
    return functools.reduce(getattr, path, torch.backends), name


def read_flags() -> dict[str, bool]:
    flags = {}
    for flag in FLAGS:
        owner, name = _owner(flag)
        try:
            is_function = name.endswith("_sdp")
            flags[flag] = (
                getattr(owner, f"{name}_enabled")() if is_function else getattr(owner, name)
            )
        except (AttributeError, AssertionError):  # This version of torch has no such flag.
            continue
        except RuntimeError:  # The set-up used `fp32_precision`, which hides the older flag.
            flags[flag] = getattr(owner, "conv", owner).fp32_precision == "tf32"
    return {flag: value for flag, value in flags.items() if value is not None}  # Nor this build.


def apply_flags(flags: dict[str, bool]) -> None:
    present = read_flags() if flags else {}
    for flag, value in flags.items():
        if present.get(flag, value) != value:
            owner, name = _owner(flag)
            if name.endswith("_sdp"):
                getattr(owner, f"enable_{name}")(value)
            else:
                setattr(owner, name, value)
