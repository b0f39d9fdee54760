"""What several commands need."""

import argparse
import json
from pathlib import Path
from typing import Any

import msgspec

from fuzzer import settings as settings_file
from fuzzer.corpus.store import Corpus
from fuzzer.errors import UsageError
from fuzzer.files import replace_file
from fuzzer.settings import Settings

DEFAULT_SETTINGS = Path("fuzzer.toml")


def settings_from(options: argparse.Namespace) -> Settings:
    given = {name: getattr(options, name, None) for name in Settings.__struct_fields__}
    flags: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    flags["env"] = dict(flags.get("env", ()))
    file = options.config or (DEFAULT_SETTINGS if DEFAULT_SETTINGS.exists() else None)
    return settings_file.load(file, flags)


def corpus_from(options: argparse.Namespace) -> Corpus:
    return Corpus(Path(settings_from(options).corpus))


def write_output(path: Path, text: str) -> None:
    try:
        replace_file(path, text.encode())
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot write {path}: {getattr(error, 'strerror', error)}") from None


def print_json(data: object) -> None:
    print(json.dumps(msgspec.json.decode(msgspec.json.encode(data)), indent=2))
