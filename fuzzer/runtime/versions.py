"""The versions that a stack's faults depend on. workarounds.py carries a copy."""

import contextlib
import platform
import warnings

import torch


def stack_versions() -> dict[str, str]:
    """Without opening a device. On Linux, AMD's and Intel's drivers are part of the system."""
    found = {
        "torch": str(torch.__version__),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
    }
    found |= {
        name: str(v) for name in ("cuda", "hip", "xpu") if (v := getattr(torch.version, name, None))
    }
    with contextlib.suppress(OSError), open("/sys/module/nvidia/version") as file:
        found["nvidia"] = file.read().strip()
    return found


def warn_if_changed(verified: dict[str, str]) -> None:
    now = stack_versions()
    if changed := [f"{k} is {now[k]}, not {v}" for k, v in verified.items() if now.get(k, v) != v]:
        advice = "Run `fuzzer fix` again, as the faults may have changed."
        warnings.warn(
            f"These workarounds were verified on another stack: {'; '.join(changed)}. {advice}",
            stacklevel=2,
        )
