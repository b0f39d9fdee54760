"""What a run is told: by the settings file, and by the flags that override it."""

import difflib
import math
import os
import re
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from fuzzer.errors import UsageError
from fuzzer.files import read_limited
from fuzzer.program.steps import TypeName

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_PART = (
    r"(\d+(?:\.\d+)?|\.\d+) *(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?) *"
)
_DURATIONS = ("duration", "patience", "give_up", "triage_budget")
PATH_SETTINGS = ("corpus", "setup", "baseline", "workarounds", "trace")
_DTYPE_NAMES = {
    "fp32": "float32",
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "fp64": "float64",
}


class Settings(Struct, forbid_unknown_fields=True):
    devices: list[str] = []  # Empty: the machine's accelerator.
    duration: str = "8h"
    corpus: str = "corpus"
    seed: int | None = None
    workers: Annotated[int, Meta(ge=1, le=256)] | None = None
    only: list[str] = []
    skip: list[str] = []
    dtypes: list[TypeName] = []
    strategies: list[str] = []
    env: dict[str, str] = {}
    setup: str | None = None
    baseline: str | None = None
    workarounds: str | None = None
    trace: str | None = None
    fail_on_finding: bool = False
    patience: str = "3m"
    give_up: str = "30m"
    triage_budget: str = "1m"
    provoke: bool = False
    spawn: bool = False


def seconds(text: str) -> float:
    cleaned = text.strip().lower()
    parts = re.findall(_PART, cleaned) if re.fullmatch(f"(?:{_PART})+", cleaned) else []
    total = sum(float(number) * _UNITS[unit[0]] for number, unit in parts)
    if not 0 < total < math.inf:
        raise UsageError(f"{text!r} is not a duration; write it with a unit, like 90s, 10m or 8h")
    return total


def load(file: Path | None, flags: dict[str, Any]) -> Settings:
    stored = _read(file) if file else {}
    merged = stored | flags | {"env": stored.get("env", {}) | flags.get("env", {})}
    try:
        return _checked(merged)
    except msgspec.ValidationError as error:
        raise UsageError(_plain(error)) from None


def _checked(values: dict[str, Any]) -> Settings:
    if isinstance(dtypes := values.get("dtypes"), list):
        names = (str(name).lower().removeprefix("torch.") for name in dtypes)
        values = values | {"dtypes": [_DTYPE_NAMES.get(name, name) for name in names]}
    settings = msgspec.convert(values, Settings)
    for key in _DURATIONS:
        try:
            seconds(getattr(settings, key))
        except UsageError as error:
            raise msgspec.ValidationError(f"{error} - at `$.{key}`") from None
    for name, value in settings.env.items():
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or "\0" in value:
            raise msgspec.ValidationError(f"{name!r} is not a variable's name - at `$.env`")
    settings.devices = list(dict.fromkeys(name.strip().lower() for name in settings.devices))
    return settings


def _plain(error: msgspec.ValidationError) -> str:
    problem, _, place = str(error).partition(" - at `$.")
    problem = problem.replace("`", "").replace("Invalid enum value", "unknown value")
    return f"{place.rstrip('`').partition('[')[0]}: {problem}" if place else problem


def _read(file: Path) -> dict[str, Any]:
    try:
        text = read_limited(file).decode("utf-8-sig")
        written = msgspec.toml.decode(text)
    except UnicodeDecodeError:
        raise UsageError(f"{file}: it is not UTF-8 text; save it as UTF-8") from None
    except msgspec.DecodeError as error:
        raise UsageError(f"{file}: {error}") from None

    def at(key: str) -> str:
        pattern = rf"""\s*\[?["']?{re.escape(key).replace("_", "[-_]")}["']?\s*[=\].]"""
        lines = (n for n, line in enumerate(text.splitlines(), 1) if re.match(pattern, line, re.I))
        return f"{file}, line {next(lines, 1)}"

    values: dict[str, Any] = {}
    for key, value in written.items():
        name = key.lower().replace("-", "_")
        if name not in Settings.__struct_fields__:
            nearest = difflib.get_close_matches(name, Settings.__struct_fields__, 1, 0)[0]
            raise UsageError(f"{at(key)}: unknown setting {key!r}; the nearest is {nearest!r}")
        if name in values:
            raise UsageError(f"{at(key)}: {name} is set twice")
        values[name] = value
    if isinstance(env := values.get("env"), dict):
        for key in env:
            name = key.lower().replace("-", "_")
            is_like_one = difflib.get_close_matches(name, Settings.__struct_fields__, 1, 0.9)
            if is_like_one and not key.isupper():
                raise UsageError(
                    f"{at(key)}: {key} comes after [env], which makes it a variable; move it above"
                )
        # People write HSA_ENABLE_SDMA = 0.
        values["env"] = {k: str(v) if type(v) is int else v for k, v in env.items()}
    try:
        _checked(values)
    except msgspec.ValidationError as error:
        raise UsageError(f"{at(_plain(error).partition(':')[0])}: {_plain(error)}") from None

    def beside_file(path: str) -> str:
        return str(file.parent / os.path.expanduser(path))

    values |= {key: beside_file(values[key]) for key in PATH_SETTINGS if key in values}
    return values | {"strategies": [beside_file(path) for path in values.get("strategies", ())]}
