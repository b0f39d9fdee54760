"""From settings to open devices."""

import math
import os
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from fuzzer import backends, platforms
from fuzzer.backends.switches import portable
from fuzzer.errors import UsageError
from fuzzer.ops.custom import files_at
from fuzzer.pool.launcher import Launcher
from fuzzer.pool.pool import Pool
from fuzzer.program.flags import changed_flags
from fuzzer.program.protocol import WorkerSettings
from fuzzer.program.stacks import Stack
from fuzzer.render.workarounds import switches_in
from fuzzer.settings import Settings, seconds

_BYTES_PER_WORKER = 2**31  # Its context, a share of triage's, and room for a case.


def check_setup(settings: Settings) -> None:
    if settings.setup is None:
        return
    try:
        compile(Path(settings.setup).read_bytes(), settings.setup, "exec")
    except OSError as error:
        raise UsageError(
            f"cannot read the set-up file {settings.setup}: {error.strerror}"
        ) from None
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"the set-up file {settings.setup} is not Python: {error}") from None


def usual_workers(stack: Stack, devices: int) -> int:
    backend = backends.backend_of(stack)
    fitting = (
        stack.free_memory // _BYTES_PER_WORKER
        if stack.own_memory and stack.free_memory
        else math.inf
    )
    return int(max(min(platforms.usable_cores() // devices, backend.most_workers, fitting), 1))


def _threads(workers: int, devices: int) -> int:
    return max(platforms.usable_cores() // (workers * devices), 1)


def open_and_fit(pool: Pool, settings: Settings, devices: int) -> None:
    """Only an open device tells which backend it has, and how much memory."""
    pool.open().close()
    if not settings.workers:
        pool.workers = usual_workers(pool.stack, devices)
        pool.settings = replace(pool.settings, threads=_threads(pool.workers, devices))


def make_pool(
    launcher: Launcher,
    settings: Settings,
    device: str | None,
    devices: int = 1,
    switches: dict[str, str] | None = None,
    flags: dict[str, bool] | None = None,
) -> Pool:
    """`switches` and `flags` were recorded elsewhere. The caller's own variables win."""
    workers = settings.workers or usual_workers(Stack(device or ""), devices)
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
        threads=_threads(workers, devices),
    )
    return Pool(
        launcher,
        worker_settings,
        workers,
        seconds(settings.patience),
        seconds(settings.give_up),
        devices,
    )


def pool_like(launcher: Launcher, settings: Settings, stack: Stack) -> Pool:
    """With the device, switches and flags that a case was found with."""
    device = settings.devices[0] if settings.devices else stack.device
    flags = changed_flags(stack.flags)
    return make_pool(launcher, settings, device, switches=portable(stack.switches), flags=flags)


def device_names(
    launcher: Launcher, settings: Settings, on_opening: Callable[[Pool], object] = lambda _: None
) -> list[str | None]:
    if "all" not in settings.devices:
        return [*settings.devices] or [None]
    on_opening(pool := make_pool(launcher, settings, None))
    pool.open().close()
    kind, count = pool.stack.device, pool.stack.device_count
    every = [f"{kind}:{index}" for index in range(count)] if count > 1 else [kind]
    return list(dict.fromkeys([*every, *(name for name in settings.devices if name != "all")]))
