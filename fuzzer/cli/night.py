"""What `run` and `fleet` both do around their work: show progress, keep the report fresh, and conclude."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import structlog

from fuzzer.cli import complain, printable, report
from fuzzer.cli.common import write_output
from fuzzer.corpus.finding import Finding
from fuzzer.corpus.status import Status
from fuzzer.corpus.store import Corpus
from fuzzer.errors import UsageError
from fuzzer.files import check_replaceable
from fuzzer.render import junit
from fuzzer.settings import Settings
from fuzzer.supervisor.findings import Findings
from fuzzer.supervisor.keeper import Keeper
from fuzzer.supervisor.loop import Ending

log = structlog.get_logger()
_LOG_SECONDS = 300
_FIRST_REPORT_SECONDS, _REPORT_SECONDS = 8.0, 60


def check_junit(path: Path | None) -> None:
    if path:
        check_replaceable(path, junit.MARK, "a result of the fuzzer's")


def conclude(
    keeper: Keeper | None,
    status: Status,
    ending: Ending,
    lines: Iterable[str],
    settings: Settings,
    junit_path: Path | None,
) -> int:
    """The exit status."""
    if keeper:
        try:
            report.write(keeper.corpus)
        except UsageError as error:
            complain(error)
    print(printable("\n".join(lines)))
    failing = _failing(keeper.findings, settings) if keeper else []
    if junit_path:
        problem = ending.text * bool(ending.exit_status)
        write_output(junit_path, junit.render(status, failing, problem))
    return ending.exit_status or int(
        bool(failing and (settings.baseline or settings.fail_on_finding))
    )


@contextlib.contextmanager
def progress() -> Iterator[Callable[[Status], object]]:
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.live import Live
        from rich.text import Text

        with Live(console=Console(stderr=True), transient=True, auto_refresh=False) as live:
            yield lambda status: live.update(Text(status.line()), refresh=True)
        return
    logged = 0.0

    def show(status: Status) -> None:
        nonlocal logged
        if status.elapsed - logged >= min(_LOG_SECONDS, max(status.duration / 10, 10)):
            logged = status.elapsed
            log.info(
                "progress",
                status=status.line(),
                cases=status.tally.cases,
                checked=status.tally.checked,
            )

    yield show


@contextlib.contextmanager
def refreshing_the_report(corpus: Corpus, keeper: Callable[[], Keeper | None]) -> Iterator[None]:
    """In a thread, as the loop must keep time. A large report is written less often."""
    done = threading.Event()

    def refresh() -> None:
        pause = _FIRST_REPORT_SECONDS
        while not done.wait(pause):
            started = time.monotonic()
            if kept := keeper():
                with contextlib.suppress(UsageError, OSError):  # The last write will say why.
                    report.write(corpus, findings=list(kept.findings.by_key.values()))
                pause = max(min(2 * pause, _REPORT_SECONDS), 50 * (time.monotonic() - started))

    (thread := threading.Thread(target=refresh)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _failing(findings: Findings, settings: Settings) -> list[Finding]:
    faults = (finding for finding in findings.seen() if not finding.is_apart)
    return [
        *(one for one in faults if not settings.baseline or findings.is_news(one)),
        *findings.unfinished(),
    ]
