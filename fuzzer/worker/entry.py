"""A worker's first moments, before torch may be imported."""

import os
import sys
from pathlib import Path
from typing import Any

from fuzzer import platforms
from fuzzer.program.codec import unpack
from fuzzer.program.progress import Progress
from fuzzer.program.protocol import WorkerSettings


def main(connection: Any, packed_settings: bytes, progress_path: str, output_path: str) -> None:
    try:
        output = os.open(output_path, os.O_WRONLY | os.O_APPEND)
    except FileNotFoundError:  # The run ended while this worker was starting.
        os._exit(0)
    os.dup2(output, 1)
    os.dup2(output, 2)
    platforms.become_disposable()
    settings = unpack(packed_settings, WorkerSettings)
    os.environ.update(settings.env)

    from fuzzer.worker.serve import serve

    serve(connection, settings, Progress(Path(progress_path)))
    sys.stderr.flush()
    os._exit(0)  # Drivers hang and crash in their exit handlers.
