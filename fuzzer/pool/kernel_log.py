"""The GPU driver's latest lines in the kernel log, where this user may read them."""

import re
import subprocess

from fuzzer.corpus.privacy import scrub

_GPU_LINE = re.compile(
    r"amdgpu|\bkfd\b|gfxhub|GCVM_L2|ring \S+ timeout|MES failed|GPU reset|VRAM is lost|NVRM"
    r"|\bi915\b|\bxe \d|Engine reset|Timedout job|VM worker error"
)
_COMMANDS = (
    ("journalctl", "--dmesg", "--quiet", "--no-pager", "--output=cat", "--since=-30s"),
    ("dmesg", "--notime", "--since=-30s"),
)


def gpu_lines(log: str) -> str:
    return scrub("\n".join([line for line in log.splitlines() if _GPU_LINE.search(line)][-30:]))


def recent() -> str:
    for command in _COMMANDS:
        try:
            done = subprocess.run(
                command, capture_output=True, text=True, errors="replace", timeout=3
            )
        except (OSError, subprocess.TimeoutExpired):
            continue
        if lines := gpu_lines(done.stdout):
            return lines
    return ""
