"""Fills in the systemd units."""

import getpass
import os
import re
import string
import sys
from collections.abc import Iterator
from pathlib import Path

from fuzzer.errors import UsageError
from fuzzer.resources import bundled
from fuzzer.service.night import MARK, Night, Scheduler

_NAMES = "fuzzer.service", "fuzzer-due.service", "fuzzer.timer"
# A user's manager can't set these up without a user namespace, which loses the render group.
_SYSTEM_HARDENING = "ProtectSystem=full\nProtectControlGroups=yes"


def scheduler(folder: Path | None, system: bool) -> Scheduler:
    control = "sudo systemctl" if system else "systemctl --user"
    own = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "systemd/user")
    linger = ["loginctl enable-linger  # So that it runs while you are logged out."] * (not system)
    verbs = "daemon-reload", "enable --now fuzzer.timer", "start fuzzer.service"
    return Scheduler(
        folder or (Path("/etc/systemd/system") if system else own),
        _NAMES,
        lambda night: list(_texts(night, system)),
        [*(f"{control} {verb}" for verb in verbs), *linger],
        [f"{control} stop fuzzer.timer fuzzer.service", f"{control} daemon-reload"],
        ["timers.target.wants/fuzzer.timer"],
    )


def _literal(text: str) -> str:
    if not text.isprintable():
        raise UsageError(f"a unit can't hold {text!r}, which has a control character")
    return text.replace("%", "%%")


def _quoted(text: str) -> str:
    return '"' + _literal(text).replace("\\", "\\\\").replace('"', '\\"') + '"'


def _python(*arguments: str) -> str:
    words = [sys.executable, "-m", *arguments]
    # Through env, because systemd refuses quotes and backslashes in the executable's own path.
    if re.search(r"""["'\\$]""", sys.executable):
        words.insert(0, "/usr/bin/env")
    return " ".join(_quoted(word).replace("$", "$$") for word in words)


def _texts(night: Night, system: bool) -> Iterator[str]:
    user = os.environ.get("SUDO_USER") or getpass.getuser()
    values = {
        "account": f"User={_literal(user)}" if system else "",
        # A final space or backslash would be syntax.
        "folder": _literal(os.getcwd()).rstrip("/") + "/",
        "environment": "\n".join(
            f"Environment={_quoted(f'{name}={value}')}" for name, value in night.env.items()
        ),
        "command": _python("fuzzer", "run", *night.arguments),
        "stopped": _python("fuzzer.service.stopped", str(night.corpus)),
        "is_due": _python("fuzzer.service.due", night.time),
        "control": "+systemctl" if system else "systemctl --user",  # With +, as root.
        "system_hardening": _SYSTEM_HARDENING if system else "",
        "time": night.time,
    }
    empty = "|".join(name for name, value in values.items() if not value)
    for name in _NAMES:
        template = (bundled("systemd") / name).read_text("utf-8")
        template = re.sub(rf"\A# .*\n|\$\{{({empty})\}}\n", "", template)
        yield f"# {MARK}.\n{string.Template(template).substitute(values)}"
