"""Sets up structlog for wherever stderr goes."""

import os
import sys

import structlog


def configure() -> None:
    processors: list[structlog.typing.Processor] = [structlog.processors.add_log_level]
    if sys.stderr.isatty():
        processors.append(structlog.processors.TimeStamper("%H:%M:%S", utc=False))
        processors.append(
            structlog.dev.ConsoleRenderer(colors=False, sort_keys=False, pad_level=False)
        )
    else:
        if "JOURNAL_STREAM" not in os.environ:  # The journal adds the time itself.
            processors.append(structlog.processors.TimeStamper("iso"))
        processors.append(structlog.processors.JSONRenderer())
    # Looked up for each line, because the live display replaces stderr.
    structlog.configure(processors, logger_factory=lambda *_: structlog.WriteLogger(sys.stderr))
