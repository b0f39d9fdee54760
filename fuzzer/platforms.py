"""All that differs between Linux, macOS and Windows."""

import contextlib
import ctypes
import faulthandler
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE = 1, 4
_NO_ERROR_DIALOGS = 0x8003  # SEM_FAILCRITICALERRORS, SEM_NOGPFAULTERRORBOX, SEM_NOOPENFILEERRORBOX
OWN_GROUP = 0x200 if sys.platform == "win32" else 0  # A child with it gets no Ctrl-C.
_WINDOWS_EXITS = {
    0xC0000005: "STATUS_ACCESS_VIOLATION",
    0xC000001D: "STATUS_ILLEGAL_INSTRUCTION",
    0xC0000094: "STATUS_INTEGER_DIVIDE_BY_ZERO",
    0xC00000FD: "STATUS_STACK_OVERFLOW",
    0xC0000135: "STATUS_DLL_NOT_FOUND",
    0xC0000374: "STATUS_HEAP_CORRUPTION",
    0xC0000409: "STATUS_STACK_BUFFER_OVERRUN",
    0xE06D7363: "unhandled C++ exception",
}


def can_fork() -> bool:
    """Windows has no fork, and MPS refuses to work after one."""
    return sys.platform == "linux"


def exit_name(code: int) -> str:
    if code % 2**32 in _WINDOWS_EXITS:
        return f"{_WINDOWS_EXITS[code % 2**32]} (0x{code % 2**32:08X})"
    with contextlib.suppress(ValueError):
        return signal.Signals(-code).name
    return f"exit code {code}"


def killed_from_outside(code: int) -> bool:
    """By the OOM killer or a person, most likely."""
    return exit_name(code) in ("SIGKILL", "SIGTERM", "SIGHUP", "SIGINT")


def stop_signals() -> list[signal.Signals]:
    found = [signal.SIGINT, signal.SIGTERM]
    if sys.platform == "win32":
        found.append(signal.SIGBREAK)
    elif signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
        found.append(signal.SIGHUP)
    return found


def die_with_parent() -> None:
    """On Linux this works even while a driver holds the GIL."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the supervisor.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def become_disposable() -> None:
    """No core dumps, first in line for the OOM killer, and a Python stack on request."""
    die_with_parent()
    faulthandler.enable(2)
    if sys.platform == "win32":
        ctypes.windll.kernel32.SetErrorMode(_NO_ERROR_DIALOGS)  # One would make a crash a hang.
    else:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.register(signal.SIGUSR1, 2)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
        # The kernel ignores the limit above when cores go to a pipe.
        ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0)


def ask_for_stack(process: psutil.Process) -> None:
    if sys.platform != "win32":
        process.send_signal(signal.SIGUSR1)


def has_display() -> bool:
    if sys.platform != "linux":
        return True
    with contextlib.suppress(OSError):
        connectors = Path("/sys/class/drm").glob("*/enabled")
        if any(path.read_text().strip() == "enabled" for path in connectors):
            return True
    return any(Path("/tmp/.X11-unix").glob("X*"))  # NVIDIA's driver may list no connectors.


def is_on_a_core(status: str) -> bool:
    """Elsewhere psutil calls every live process "running"."""
    return sys.platform == "linux" and status == psutil.STATUS_RUNNING


def usable_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def free_host_memory() -> int:
    """What is free now, within the limits of this process's cgroup and those above it."""
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError):
        own = Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
        for group in (Path(own), *Path(own).parents):
            free = min(free, _cgroup_room("/sys/fs/cgroup" / group) or free)
    return int(free)


def _cgroup_room(folder: Path) -> int | None:
    with contextlib.suppress(OSError, ValueError):  # No limit reads "max".
        used = int((folder / "memory.stat").read_text().split()[1])  # Anonymous memory is first.
        return max(int((folder / "memory.max").read_text()) - used, 1)
    return None


def memory_limit(size: int) -> contextlib.AbstractContextManager[None]:
    """Inside it, taking this much more fails at once. 0 is no limit, and so is all but Linux."""
    return _data_limit(size) if size else contextlib.nullcontext()


@contextlib.contextmanager
def _data_limit(size: int) -> Iterator[None]:
    if sys.platform != "linux":
        yield
        return
    import resource

    limits = resource.getrlimit(resource.RLIMIT_DATA)
    wanted = psutil.Process().memory_info().data + size
    resource.setrlimit(
        resource.RLIMIT_DATA, (min([wanted, *(n for n in limits if n >= 0)]), limits[1])
    )
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def flush_folder(folder: Path) -> None:
    """Make a rename in it survive a power cut."""
    if sys.platform != "win32":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def boot_id() -> str:
    if sys.platform == "linux":
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return str(round(psutil.boot_time(), -2))  # It wanders by a second or two.
