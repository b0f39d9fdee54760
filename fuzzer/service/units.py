"""Fills in the systemd units."""

import getpass
import os
import re
import string
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from fuzzer.backends.switches import SWITCHES
from fuzzer.errors import UsageError
from fuzzer.resources import bundled

NAMES = "fuzzer.service", "fuzzer.timer"
# Where the interpreter, its libraries and the GPU's toolchain are found.
_SEARCH_PATHS = "PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "ROCM_PATH", "CUDA_HOME"
# A user's manager can't set these up without a user namespace, which loses the render group.
_SYSTEM_HARDENING = """ProtectSystem=full
ProtectControlGroups=yes
ProtectKernelTunables=yes
ProtectKernelModules=yes
ProtectHostname=yes
CapabilityBoundingSet="""


def folder(system: bool) -> Path:
    if system:
        return Path("/etc/systemd/system")
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "systemd/user")


def _literal(text: str) -> str:
    if not text.isprintable():
        raise UsageError(f"a unit can't hold {text!r}, which has a control character")
    return text.replace("%", "%%")


def _quoted(text: str) -> str:
    return '"' + _literal(text).replace("\\", "\\\\").replace('"', '\\"') + '"'


def render(
    arguments: Sequence[str], env: Mapping[str, str], time: str, system: bool
) -> dict[str, str]:
    if not (clock := re.fullmatch(r"([01]?\d|2[0-3]):([0-5]\d)", time.strip())):
        raise UsageError(f"{time!r} is not a time of day, like 23:00")
    kept = {name: env[name] for name in (*sorted(SWITCHES), *_SEARCH_PATHS) if name in env}
    # Through env, because systemd refuses quotes and backslashes in the executable's own path.
    words = [sys.executable, "-m", "fuzzer", "run", *arguments]
    if re.search(r"""["'\\$]""", sys.executable):
        words.insert(0, "/usr/bin/env")
    user = env.get("SUDO_USER") or getpass.getuser()
    values = {
        "account": f"User={_literal(user)}" if system else "",
        "folder": _literal(os.getcwd()).rstrip("/")
        + "/",  # A final space or backslash would be syntax.
        "environment": "\n".join(f"Environment={_quoted(f'{k}={v}')}" for k, v in kept.items()),
        "command": " ".join(_quoted(word).replace("$", "$$") for word in words),
        "system_hardening": _SYSTEM_HARDENING if system else "",
        "time": f"{int(clock[1]):02}:{clock[2]}:00",
    }
    templates = {name: (bundled("systemd") / name).read_text("utf-8") for name in NAMES}
    return {
        name: "# Written by `fuzzer service install`.\n"
        + string.Template(re.sub(r"\A# .*\n", "", text))
        .substitute(values)
        .replace("notify\n\n", "notify\n")
        .rstrip()
        + "\n"
        for name, text in templates.items()
    }
