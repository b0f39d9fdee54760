"""The `fuzzer` command. Each subcommand's module loads only when it runs."""

import importlib
import os
import sys
from collections.abc import Sequence

from fuzzer.cli.arguments import make_parser
from fuzzer.errors import UsageError


def main(argv: Sequence[str] | None = None) -> int:
    try:
        options = make_parser().parse_args(argv)
        status: int = importlib.import_module(f"fuzzer.cli.{options.module}").main(options)
        sys.stdout.flush()
        return status
    except UsageError as error:
        complain(error)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As in `fuzzer list | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0


def printable(text: str) -> str:
    """Strangers' text must not drive the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else "?" for c in text)


def complain(error: UsageError) -> None:
    print(f"fuzzer: {printable(' '.join(str(error).split()))}", file=sys.stderr)
