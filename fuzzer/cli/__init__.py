"""The `fuzzer` command. Each subcommand's module loads only when it runs."""

import gc
import importlib
import sys
from collections.abc import Sequence

from fuzzer.cli import streams
from fuzzer.cli.arguments import make_parser
from fuzzer.errors import UsageError


def main(argv: Sequence[str] | None = None) -> int:
    collect_seldom()
    with streams.forgiving() as output:
        try:
            options = make_parser().parse_args(argv)
            status: int = importlib.import_module(f"fuzzer.cli.{options.module}").main(options)
            output.flush()
            is_lost = output.error and not isinstance(output.error, BrokenPipeError)
            if is_lost and not status and options.module != "run":  # A run's result is its corpus.
                raise UsageError(f"cannot write the output: {output.error}")
            return status
        except UsageError as error:
            complain(error)
            return 2
        except KeyboardInterrupt:
            return 130


def collect_seldom() -> None:
    """Looking for cycles among programs and findings, which have none, would take a fifth of the time."""
    gc.set_threshold(50_000)


def printable(text: str) -> str:
    """Strangers' text must not drive the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else "?" for c in text)


def complain(error: UsageError) -> None:
    print(f"fuzzer: {printable(' '.join(str(error).split()))}", file=sys.stderr)
