"""The nightly job, under each scheduler."""

import os
import plistlib
import re
import shutil
import signal
import socket
from datetime import datetime, timedelta
from xml.etree import ElementTree

import pytest

from fuzzer.service import tasks
from fuzzer.service.due import is_due
from fuzzer.service.night import Night

STACK = {"HSA_ENABLE_SDMA": "0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID", "ROCBLAS_TENSILE_LIBPATH": "/x"}


def test_systemd_hears_ready_status_watchdog_and_stopping(shell):
    address = f"fuzzer-test-{os.getpid()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind("\0" + address)
        manager.settimeout(60)
        shell.env["NOTIFY_SOCKET"] = "@" + address
        process = shell.start("run", "--device=cpu", "--only=neg")
        assert manager.recv(999).startswith(b"READY=1\n")
        while b"fuzzing" not in (message := manager.recv(999)):
            assert message.startswith(b"WATCHDOG=1\nSTATUS=")
        while not shell.cases():  # A run that has checked nothing does not exit 0.
            manager.recv(999)
        process.send_signal(signal.SIGTERM)
        while manager.recv(999) != b"STOPPING=1":
            pass

    assert process.wait(30) == 0


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
@pytest.mark.parametrize("scope", ["--user", "--system"])
def test_installed_units_pass_systemd_analyze(shell, scope):
    shell.folder = shell.folder / """a "b" 100% $x 'c'"""
    shell.folder.mkdir()
    units = shell.folder.parent / "units"
    where = [f"--folder={units}", *[scope] * (scope == "--system")]
    install = "service", "install", "--device=cuda", "--at=1:30", *where
    assert "OnCalendar=*-*-* 01:30:00" in shell.fuzzer(*install, "--print").stdout
    assert not units.exists()
    assert shell.fuzzer(*install, **STACK, CUDA_API_KEY="x", EDITOR="x").returncode == 0

    text = (units / "fuzzer.service").read_text()
    assert all(f'Environment="{name}={value}"' in text for name, value in STACK.items())
    assert not re.search(r"^(.*KEY|.*EDITOR|NoNew|Restrict|SystemCall|Lock|Capab)", text, re.M)
    assert r"""a \"b\" 100%% $$x 'c'/corpus""" in text
    command = [
        "systemd-analyze",
        scope,
        "verify",
        "--recursive-errors=no",
        *map(str, units.iterdir()),
    ]
    runner = f"import subprocess; raise SystemExit(subprocess.call({command}))"
    verified = shell.python("-c", runner, XDG_RUNTIME_DIR=str(units.parent))
    assert (verified.returncode, verified.stderr) == (0, "")
    assert shell.fuzzer("service", "uninstall", *where).returncode == 0
    assert not list(units.iterdir())


@pytest.mark.parametrize(
    ("now", "due"), [("23:30", True), ("00:20", True), ("07:45", False), ("23:29", False)]
)
def test_a_night_that_was_slept_through_is_skipped(now, due):
    assert is_due("23:30", datetime.strptime(now, "%H:%M")) == due


def test_task_scheduler_and_launchd_get_the_same_script(tmp_path):
    folder, night = tmp_path / "夜 & <night>", Night([], {}, "01:30", tmp_path)
    for_windows, task = tasks.task_scheduler(folder).render(night)
    for_macos, agent = tasks.launchd(folder).render(night)
    task, script = ElementTree.fromstring(task), folder / "fuzzer-night.py"

    assert for_windows == for_macos
    assert task.findtext(".//{*}Arguments") == f'"{script}"'
    assert task.findtext(".//{*}StartBoundary").endswith("T01:30:00")
    assert plistlib.loads(agent.encode())["ProgramArguments"][1] == str(script)


def test_that_script_runs_only_at_its_time_or_when_told(shell, monkeypatch):
    monkeypatch.chdir(shell.folder)
    flags = "--device=cpu", "--only=neg", "--duration=1s", "--workers=1"
    night = Night(flags, STACK, f"{datetime.now() - timedelta(hours=5):%H:%M}", shell.corpus)
    script = shell.folder / "fuzzer-night.py"
    script.write_text(tasks.launchd(shell.folder).render(night)[0])

    assert (shell.python(script).returncode, shell.corpus.exists()) == (0, False)
    assert shell.python(script, "--now").returncode == 0
    assert "No findings" in (shell.folder / "fuzzer.log").read_text()
    assert shell.status()["stacks"][0]["switches"] == {"HSA_ENABLE_SDMA": "0"}
