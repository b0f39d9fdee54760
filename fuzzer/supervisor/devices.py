"""From settings to open devices."""

import os
import tokenize
from pathlib import Path

from fuzzer import platforms
from fuzzer.corpus.privacy import scrub_source
from fuzzer.errors import UsageError
from fuzzer.ops.custom import files_at
from fuzzer.pool.launcher import Launcher
from fuzzer.pool.pool import Pool
from fuzzer.program.outcomes import WorkerSettings
from fuzzer.render.workarounds import switches_in
from fuzzer.settings import Settings, seconds

_MOST_DEFAULT_WORKERS = 8  # Each holds a context, which takes hundreds of megabytes on a GPU.


def setup_source(settings: Settings) -> str:
    """The set-up file's text, fit to publish."""
    if settings.setup is None:
        return ""
    try:
        with tokenize.open(settings.setup) as file:
            source = file.read()
        compile(source, settings.setup, "exec")
    except OSError as error:
        raise UsageError(
            f"cannot read the set-up file {settings.setup}: {error.strerror}"
        ) from None
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"the set-up file {settings.setup} is not Python: {error}") from None
    lines = scrub_source(source).splitlines()
    return "\n".join(line for line in lines if not line.startswith("from __future__"))


def make_pool(
    launcher: Launcher,
    settings: Settings,
    device: str | None,
    devices: int = 1,
    switches: dict[str, str] | None = None,
    flags: dict[str, bool] | None = None,
) -> Pool:
    """`switches` and `flags` were recorded elsewhere. The caller's own variables win."""
    cores = platforms.usable_cores()
    workers = settings.workers or max(min(cores // devices, _MOST_DEFAULT_WORKERS), 1)
    module = Path(settings.workarounds).absolute() if settings.workarounds else None
    worker_settings = WorkerSettings(
        device=device,
        env={name: value for name, value in (switches or {}).items() if name not in os.environ}
        | settings.env
        | (switches_in(module) if module else {}),
        workarounds=str(module) if module else None,
        flags=flags or {},
        strategies=tuple(str(file.absolute()) for file in files_at(settings.strategies)),
        setup=settings.setup and str(Path(settings.setup).absolute()),
        threads=max(cores // (workers * devices), 1),
    )
    return Pool(
        launcher,
        worker_settings,
        workers,
        seconds(settings.patience),
        seconds(settings.give_up),
        devices,
    )


def device_names(launcher: Launcher, settings: Settings) -> list[str | None]:
    if "all" not in settings.devices:
        return [*settings.devices] or [None]
    pool = make_pool(launcher, settings, None)
    pool.open().close()
    kind, count = pool.stack.device, pool.stack.device_count
    every = [f"{kind}:{index}" for index in range(count)] if count > 1 else [kind]
    return list(dict.fromkeys([*every, *(name for name in settings.devices if name != "all")]))
