"""`fuzzer replay`"""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

from fuzzer.cli import complain, logs, printable
from fuzzer.cli.common import settings_from
from fuzzer.corpus.finding import Case
from fuzzer.corpus.reading import read_case
from fuzzer.corpus.store import CASE, FINDING, Corpus
from fuzzer.errors import UsageError
from fuzzer.pool.launcher import Launcher
from fuzzer.pool.pool import DeviceGone
from fuzzer.settings import Settings
from fuzzer.supervisor import devices, journal
from fuzzer.supervisor.replay import Replayed, pool_for, replay


def main(options: argparse.Namespace) -> int:
    settings = settings_from(options)
    if len(settings.devices) > 1 or "all" in settings.devices:
        raise UsageError("replay takes one device; name it with --device")
    devices.setup_source(settings)
    corpus = Corpus(Path(settings.corpus))
    names = options.findings or [str(corpus.require().root)]
    cases = [found for name in names for found in _case_files(corpus, name)]
    logs.configure()
    results = []
    with contextlib.closing(Launcher(spawn=settings.spawn)) as launcher:
        for path, named in cases:
            try:
                results.append(_replay_file(launcher, settings, path, named))
            except (UsageError, DeviceGone) as error:
                complain(UsageError(str(error)))
                results.append("could not tell")
    if not cases:
        print(f"No findings in {', '.join(names)}.")
    elif len(cases) > 1:
        print(", ".join(f"{results.count(r)} {r}" for r in dict.fromkeys(results)))
    return 1 if any("fails" in result for result in results) else 2 * ("could not tell" in results)


def _case_files(corpus: Corpus, name: str) -> Iterator[tuple[Path, bool]]:
    """Each with whether the user named it."""
    path = Path(name)
    if path.is_file():
        yield path, True
    elif path.is_dir() and not (path / CASE).exists() and not (path / FINDING).exists():
        yield from ((folder / CASE, False) for folder in Corpus(path).folders())
    else:
        yield corpus.find(name) / CASE, True


def _replay_file(launcher: Launcher, settings: Settings, path: Path, named: bool) -> str:
    case, name = read_case(path), path.absolute().parent.name if path.name == CASE else str(path)
    if case.failure.symptom == "freeze" and not named:
        print(printable(f"{name}: skipped, as it may freeze the machine; replay it by name"))
        return "skipped"
    if case.had_setup and not settings.setup:
        print(
            printable(f"{name}: it was found with --setup, which a case never runs by itself"),
            file=sys.stderr,
        )
    if case.failure.symptom == "freeze":
        replayed = _replay_freeze(launcher, settings, case, path.parent)
    else:
        replayed = replay(pool_for(launcher, settings, case), case)
    if case.had_setup and not settings.setup and replayed.result == "does not reproduce":
        replayed = Replayed("could not tell", "it passes without its set-up; pass --setup FILE")
    print(printable(f"{name}: {replayed.result}: {replayed.detail}"), flush=True)
    return replayed.result


def _replay_freeze(launcher: Launcher, settings: Settings, case: Case, folder: Path) -> Replayed:
    corpus, pool = Corpus.holding(folder), pool_for(launcher, settings, case)
    with corpus.locked(), journal.keeping(corpus) as kept:
        if kept.freeze:
            return Replayed(
                "still fails",
                f"the last attempt froze the machine: see `fuzzer show {kept.freeze}`",
            )
        print("Warning: this may freeze the machine. Save your work. If it does freeze, replay this "
              "again after the restart, and the culprit will be named.", file=sys.stderr)  # fmt: skip
        name = folder.absolute().name
        return replay(
            pool, case, lambda program: kept.record("replay", pool.stack, [program], name)
        )
