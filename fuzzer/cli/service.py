"""`fuzzer service install` and `fuzzer service uninstall`"""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path

from fuzzer.cli.common import settings_from, write_output
from fuzzer.corpus.store import Corpus
from fuzzer.errors import UsageError
from fuzzer.generate import catalogue
from fuzzer.pool import devices
from fuzzer.service import units
from fuzzer.settings import PATH_SETTINGS, Settings

_FLAGS = {"devices": "device", "dtypes": "dtype", "trace": "from"}
_MARK = "# Written by `fuzzer service install`"


def main(options: argparse.Namespace) -> int:
    folder = options.folder or units.folder(options.system)
    control = "sudo systemctl" if options.system else "systemctl --user"
    if options.action == "uninstall":
        return _uninstall(folder, control)
    settings = settings_from(options)
    catalogue.chosen(settings.strategies, settings.only, settings.skip)
    devices.check_setup(settings)
    Corpus(Path(settings.corpus)).check_writable()
    texts = units.render(
        list(_arguments(options, settings)), os.environ, options.at, options.system
    )
    if not options.print:
        _refuse_strangers(folder)
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot write to {folder}: {error.strerror}") from None
    for name, text in texts.items():
        if not options.print:
            write_output(folder / name, text)
        print(f"# {'Would write' if options.print else 'Wrote'} {folder / name}\n{text}")
    print(f"# To start it every night, and now:\n{control} daemon-reload")
    print(f"{control} enable --now fuzzer.timer\n{control} start fuzzer.service")
    if not options.system:
        print("loginctl enable-linger  # So that it runs while you are logged out.")
    return 0


def _arguments(options: argparse.Namespace, settings: Settings) -> Iterator[str]:
    """The flags that were given. The settings file is read afresh each night."""
    if options.config:
        yield f"--config={options.config.absolute()}"
    for name in Settings.__struct_fields__:
        given, flag = getattr(options, name, None), "--" + _FLAGS.get(name, name).replace("_", "-")
        if name == "corpus":
            given = settings.corpus
        if given is True:
            yield flag
        elif given is not None:
            for value in given if isinstance(given, list) else [given]:
                is_path = name in PATH_SETTINGS or name == "strategies"
                text = "=".join(value) if name == "env" else value
                yield f"{flag}={Path(text).absolute() if is_path else text}"


def _refuse_strangers(folder: Path) -> None:
    for path in (folder / name for name in units.NAMES):
        if path.exists() and not path.read_text("utf-8", "replace").startswith(_MARK):
            raise UsageError(f"{path} was not written by this command; move it away first")


def _uninstall(folder: Path, control: str) -> int:
    _refuse_strangers(folder)
    paths = [folder / "timers.target.wants/fuzzer.timer", *(folder / name for name in units.NAMES)]
    present = [path for path in paths if os.path.lexists(path)]
    for path in present:
        try:
            path.unlink()
        except OSError as error:
            raise UsageError(f"cannot remove {path}: {error.strerror}") from None
        print(f"Removed {path}")
    if present:
        print(f"The corpus is kept. To finish:\n{control} stop fuzzer.timer fuzzer.service")
        print(f"{control} daemon-reload")
    else:
        print(f"No units are installed in {folder}.")
    return 0
