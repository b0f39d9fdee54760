"""The nightly job for Windows' Task Scheduler and macOS's launchd. Both start one small script."""

import os
import plistlib
import shlex
import subprocess
import sys
from pathlib import Path
from xml.sax.saxutils import escape

from fuzzer.service.night import MARK, Night, Scheduler

_SCRIPT, _LOG, _TASK, _AGENT = "fuzzer-night.py", "fuzzer.log", "fuzzer.xml", "fuzzer.plist"
_SOURCE = """# {mark}. Pass --now to start it at any hour.
import os, sys
from datetime import datetime

os.chdir({folder!a})
os.environ.update({env!a})
sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
from fuzzer.service.due import is_due

# Each worker imports this file too.
if __name__ == "__main__" and ("--now" in sys.argv or is_due({time!a}, datetime.now())):
    log = os.open({log!a}, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    os.dup2(log, 1)
    os.dup2(log, 2)
    sys.stdout = sys.stderr = open(log, "w", 1, "utf-8")
    from fuzzer.cli import main

    sys.exit(main({arguments!a}))
"""
# A GPU needs the user's own session. A missed night is skipped, and the run keeps its own time.
_XML = """<!-- {mark}. -->
<Task version="1.2" xmlns="http://schemas.microsoft.com/windows/2004/02/mit/task">
  <Triggers><CalendarTrigger>
    <StartBoundary>2025-01-01T{time}:00</StartBoundary>
    <ScheduleByDay><DaysInterval>1</DaysInterval></ScheduleByDay>
  </CalendarTrigger></Triggers>
  <Principals><Principal id="Author"><LogonType>InteractiveToken</LogonType></Principal></Principals>
  <Settings>
    <MultipleInstancesPolicy>IgnoreNew</MultipleInstancesPolicy>
    <StartWhenAvailable>false</StartWhenAvailable>
    <ExecutionTimeLimit>PT0S</ExecutionTimeLimit>
  </Settings>
  <Actions Context="Author"><Exec>
    <Command>{command}</Command>
    <Arguments>{arguments}</Arguments>
  </Exec></Actions>
</Task>
"""


def task_scheduler(folder: Path | None) -> Scheduler:
    folder = (folder or Path.home() / "AppData/Local/fuzzer").absolute()
    create = "schtasks", "/create", "/f", "/tn", "fuzzer", "/xml", str(folder / _TASK)
    now = sys.executable, str(folder / _SCRIPT), "--now"
    starting = [subprocess.list2cmdline(command) for command in (create, now)]
    return Scheduler(
        folder,
        (_SCRIPT, _TASK),
        lambda night: (_script(night), _task(list(now[:2]), night)),
        starting,
        ["schtasks /delete /f /tn fuzzer"],
    )


def launchd(folder: Path | None) -> Scheduler:
    folder = (folder or Path.home() / "Library/LaunchAgents").absolute()
    command = [sys.executable, str(folder / _SCRIPT)]
    starting = [
        f"launchctl bootstrap gui/$(id -u) {shlex.quote(str(folder / _AGENT))}",
        shlex.join((*command, "--now")),
    ]
    return Scheduler(
        folder,
        (_SCRIPT, _AGENT),
        lambda night: (_script(night), _agent(command, night)),
        starting,
        ["launchctl bootout gui/$(id -u)/fuzzer"],
    )


def _script(night: Night) -> str:
    return _SOURCE.format(
        mark=MARK,
        folder=os.getcwd(),
        env=dict(night.env),
        time=night.time,
        log=_LOG,
        arguments=["run", *night.arguments],
    )


def _task(command: list[str], night: Night) -> str:
    first, rest = (escape(subprocess.list2cmdline(words)) for words in (command[:1], command[1:]))
    text = _XML.format(mark=MARK, time=night.time, command=first, arguments=rest)
    return text.encode("ascii", "xmlcharrefreplace").decode()  # So no code page can misread it.


def _agent(command: list[str], night: Night) -> str:
    hour, minute = map(int, night.time.split(":"))
    job = {
        "Comment": MARK,
        "Label": "fuzzer",
        "ProgramArguments": command,
        "StartCalendarInterval": {"Hour": hour, "Minute": minute},
        "Nice": 15,
    }
    return plistlib.dumps(job).decode()
