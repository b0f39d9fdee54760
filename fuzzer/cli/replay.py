"""`fuzzer replay`"""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

from fuzzer.cli import complain, logs, printable
from fuzzer.cli.common import settings_from
from fuzzer.corpus.reading import CASE, FINDING, read_case, read_summary
from fuzzer.corpus.store import Corpus
from fuzzer.errors import UsageError
from fuzzer.pool import devices
from fuzzer.pool.launcher import Launcher
from fuzzer.pool.pool import CannotOpen, DeviceGone, Pool
from fuzzer.pool.runner import Runner
from fuzzer.program.cases import Case
from fuzzer.settings import Settings, seconds
from fuzzer.supervisor import journal
from fuzzer.supervisor.keeper import Keeper
from fuzzer.triage.replay import TIME_LIMIT, Replayed, describe, replay


def main(options: argparse.Namespace) -> int:
    settings = settings_from(options)
    if len(settings.devices) > 1 or "all" in settings.devices:
        raise UsageError("replay takes one device; name it with --device")
    devices.check_setup(settings)
    limit = seconds(options.time_limit) if options.time_limit else TIME_LIMIT
    corpus = Corpus(Path(settings.corpus))
    names = options.findings or [str(corpus.require().root)]
    cases = [found for name in names for found in _case_files(corpus, name)]
    cases.sort(
        key=lambda pair: _takes_device_down(pair[0].parent)
    )  # It would spoil those after it.
    logs.configure()
    results = []
    with contextlib.closing(Launcher(spawn=settings.spawn)) as launcher:
        for path, named in cases:
            try:
                results.append(_replay_file(launcher, settings, path, named, limit))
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


def _takes_device_down(folder: Path) -> bool:
    with contextlib.suppress(UsageError):
        return read_summary(folder).takedowns > 0
    return False


def _replay_file(
    launcher: Launcher, settings: Settings, path: Path, named: bool, limit: float
) -> str:
    case, name = read_case(path), path.absolute().parent.name if path.name == CASE else str(path)
    if case.failure.symptom == "freeze" and not named:
        print(printable(f"{name}: skipped, as it may freeze the machine; replay it by name"))
        return "skipped"
    pool = devices.pool_like(launcher, settings, case.stack)
    if case.stack.setup and not settings.setup:
        note = f"{name}: it was found with --setup, which a case never runs by itself"
        print(printable(note), file=sys.stderr)
    if case.failure.symptom == "freeze":
        replayed = _replay_freeze(pool, case, limit, path.parent)
    else:
        replayed = _replay(Runner(pool), case, limit)
    result: str = replayed.result
    detail = replayed.detail
    if replayed.failure and replayed.failure.symptom == "imprecise":
        result, detail = "imprecise", f"{detail}; {replayed.failure.way().partition(': ')[2]}"
    if result == "does not reproduce":
        detail += f" on {pool.stack}"
        if flag := pool.stack.lacks(case.stack):
            result, detail = (
                "could not tell",
                f"it passes without the {flag} that it was found with",
            )
    print(
        printable(f"{name}: {result}: {detail}{', and took the device down' * pool.is_down}"),
        flush=True,
    )
    return result


def _replay(runner: Runner, case: Case, limit: float) -> Replayed:
    runner.waits_for_recovery = False
    with contextlib.closing(runner):
        try:
            runner.ready()
            return replay(runner, case, limit)
        except CannotOpen as error:
            failure = error.case.failure
            same = not case.program.steps and failure.symptom == case.failure.symptom
            return Replayed("still fails" if same else "fails another way", describe(failure))


def _replay_freeze(pool: Pool, case: Case, limit: float, folder: Path) -> Replayed:
    corpus = Corpus.holding(folder)
    with corpus.locked(), journal.keeping(Keeper(corpus)) as kept:
        if kept.freeze:
            return Replayed(
                "still fails",
                f"the last attempt froze the machine: see `fuzzer show {kept.freeze}`",
            )
        print("Warning: this may freeze the machine. Save your work. If it does freeze, replay this "
              "again after the restart, and the culprit will be named.", file=sys.stderr)  # fmt: skip
        name = folder.absolute().name
        runner = Runner(pool, lambda program: kept.record("replay", pool.stack, [program], name))
        return _replay(runner, case, limit)
