"""Keeps the reporter's identity out of findings, which end up in public bug trackers."""

import contextlib
import getpass
import os
import re
import socket
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from fuzzer.backends.switches import SWITCHES
from fuzzer.program.outcomes import Failure

# A folder's name may have a few spaces in it. In quotes it may have any number.
_WORD = r"""[^\s"'/\\:]+"""
_FOLDERS = re.compile(rf"(?<![\w.:/])(?:[A-Za-z]:[/\\]|/)(?:{_WORD}(?: {_WORD}){{0,3}}[/\\]+)+")
_QUOTED_FOLDERS = re.compile(
    r"""(?<=["'])(?:[A-Za-z]:[/\\]|/)[^"'\n]*[/\\]|(?<=File ")[^"\n]*[/\\]"""
)
# These name nobody, and are words that drivers use.
_ANONYMOUS = frozenset("root user admin test runner ubuntu localhost host gpu cuda dev".split())
_CONTROLS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SECRET_LENGTH = 8
_ENVIRONMENT = dict(os.environ)  # A copy, because other threads change it to start workers.


def _without_names(text: str) -> str:
    names = {socket.gethostname(): "<host>", socket.gethostname().partition(".")[0]: "<host>"}
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        names[getpass.getuser()] = "<user>"
    if len(home := str(Path.home())) > 1:
        text = re.sub(rf"(?<!\w){re.escape(home)}(?!\w)", "~", text)
    for name, stand_in in names.items():
        if name and name.lower() not in _ANONYMOUS:
            text = re.sub(rf"(?<![\w.]){re.escape(name)}(?![\w(])", stand_in, text)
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
