"""`fuzzer service install` and `fuzzer service uninstall`"""

import argparse
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from fuzzer.cli.common import settings_from, write_output
from fuzzer.corpus.store import Corpus
from fuzzer.errors import UsageError
from fuzzer.generate import catalogue
from fuzzer.pool import devices
from fuzzer.service import tasks, units
from fuzzer.service.night import MARK, Night, Scheduler, of_the_stack, time_of_day
from fuzzer.settings import PATH_SETTINGS, Settings

_FLAGS = {"devices": "device", "dtypes": "dtype", "trace": "from"}


def main(options: argparse.Namespace) -> int:
    scheduler = _scheduler(options)
    if options.action == "uninstall":
        return _uninstall(scheduler)
    settings, folder = settings_from(options), scheduler.folder
    catalogue.chosen(settings.strategies, settings.only, settings.skip)
    devices.check_setup(settings)
    Corpus(corpus := Path(settings.corpus).absolute()).check_writable()
    arguments = list(_arguments(options, settings))
    night = Night(arguments, of_the_stack(os.environ), time_of_day(options.at), corpus)
    texts = dict(zip(scheduler.names, scheduler.render(night)))
    if not options.print:
        _refuse_strangers(scheduler)
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot write to {folder}: {error.strerror}") from None
    for name, text in texts.items():
        if not options.print:
            write_output(folder / name, text)
        print(f"# {'Would write' if options.print else 'Wrote'} {folder / name}\n{text}")
    print("# To start it every night, and now:", *scheduler.starting, sep="\n")
    return 0


def _scheduler(options: argparse.Namespace) -> Scheduler:
    other = {"win32": tasks.task_scheduler, "darwin": tasks.launchd}.get(sys.platform)
    if other and options.system:
        raise UsageError("--system is for systemd. Here the GPU needs your own session")
    return other(options.folder) if other else units.scheduler(options.folder, options.system)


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


def _refuse_strangers(scheduler: Scheduler) -> None:
    for path in (scheduler.folder / name for name in scheduler.names):
        if path.exists() and MARK not in path.read_text("utf-8", "replace")[:400]:
            raise UsageError(f"{path} was not written by this command; move it away first")


def _uninstall(scheduler: Scheduler) -> int:
    _refuse_strangers(scheduler)
    paths = [scheduler.folder / name for name in (*scheduler.links, *scheduler.names)]
    present = [path for path in paths if os.path.lexists(path)]
    for path in present:
        try:
            path.unlink()
        except OSError as error:
            raise UsageError(f"cannot remove {path}: {error.strerror}") from None
        print(f"Removed {path}")
    if present:
        print("The corpus is kept. To finish:", *scheduler.stopping, sep="\n")
    else:
        print(f"Nothing is installed in {scheduler.folder}.")
    return 0
