"""Keeps the reporter's identity out of findings, which end up in public bug trackers."""

import contextlib
import getpass
import os
import re
import socket
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from fuzzer.program.outcomes import Failure
from fuzzer.program.switches import SWITCHES

_FOLDERS = re.compile(r"""(?<![\w.:/])(?:[A-Za-z]:\\|/)(?:[^\s"'/\\:]+[/\\])+""")
_QUOTED_FOLDERS = re.compile(r'(?<=File ")[^"\n]*[/\\]')  # In tracebacks these may hold spaces.
_CONTROLS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SECRET_LENGTH = 8
_ENVIRONMENT = dict(os.environ)  # A copy, because other threads change it to start workers.


def _without_names(text: str) -> str:
    names = {socket.gethostname(): "<host>", socket.gethostname().partition(".")[0]: "<host>"}
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        names[getpass.getuser()] = "<user>"
    if len(home := str(Path.home())) > 1:
        text = text.replace(home, "~")
    for name, stand_in in names.items():
        text = re.sub(rf"(?<![\w.]){re.escape(name)}(?![\w(])", stand_in, text) if name else text
    return text


def scrub(text: str, env: Mapping[str, str] = {}) -> str:
    """For what drivers and tracebacks print."""
    text = _CONTROLS.sub("", text)
    text = _FOLDERS.sub(
        ".../", _QUOTED_FOLDERS.sub(".../", text.replace(str(Path.home()) + os.sep, "/home/"))
    )
    for name, value in {**_ENVIRONMENT, **env}.items():
        if name not in SWITCHES and value:
            text = text.replace(f"{name}={value}", "<variable>")
            if len(value) >= _SECRET_LENGTH:
                text = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", "<value>", text)
    return _without_names(text)


def scrubbed(failure: Failure, env: Mapping[str, str]) -> Failure:
    texts = {name: scrub(getattr(failure, name), env) for name in ("message", "stderr", "cause")}
    return replace(failure, **texts)


def scrub_source(source: str) -> str:
    """For the set-up file, which should still run for its author."""
    home = re.escape(str(Path.home()))
    literal = rf"""[rR]?(["']){home}((?:[/\\][^"'\n]*)?)\1"""
    return _without_names(re.sub(literal, r"os.path.expanduser(r\1~\2\1)", source))
