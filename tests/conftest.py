import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from fuzzer.program.progress import Progress
from fuzzer.program.protocol import Request
from fuzzer.worker.device import Device
from fuzzer.worker.execute import Execution
from fuzzer.worker.watch import Watch

torch.set_num_threads(1)  # Tests run side by side, and waiting threads spin.
TESTS = Path(__file__).parent
HAS_LEMON = torch.__version__ >= "2.13" and sys.platform == "linux"


def wait_for(condition, seconds=150):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return result


def running(processes):
    def runs(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if runs(process)]


class Shell:
    """A user's shell in an empty folder."""

    def __init__(self, folder):
        self.folder, self.corpus, self.started = folder, folder / "corpus", []
        self.env = {k: v for k, v in os.environ.items() if not k.startswith("LEMON_")}
        self.env.pop("PYTHONPATH", None)
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)  # The tests start Python hundreds of times.
        self.env["OMP_NUM_THREADS"] = "1"

    def plant(self, *faults, **env):
        self.env |= {"LEMON_FAULTS": ",".join(faults), **env}

    def python(self, *arguments, **env):
        command = [sys.executable, *map(str, arguments)]
        options = {"capture_output": True, "text": True, "timeout": 240}
        return subprocess.run(command, cwd=self.folder, env=self.env | env, **options)

    def fuzzer(self, *arguments, **env):
        done = self.python("-m", "fuzzer", *arguments, **env)
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def start(self, *arguments):
        command = [sys.executable, "-m", "fuzzer", *map(str, arguments)]
        with (self.folder / "output").open("w") as output:
            streams = {"stdout": output, "stderr": output, "start_new_session": True}
            self.started.append(subprocess.Popen(command, cwd=self.folder, env=self.env, **streams))
        return self.started[-1]

    def fuzz(self, *arguments):
        usual = "--device=lemon", "--workers=1", "--seed=1", "--triage-budget=16s"
        return self.start("run", *usual, *arguments)

    def fuzz_until(self, condition, *arguments):
        process = self.fuzz(*arguments)
        wait_for(lambda: condition() or process.poll() is not None)
        assert process.poll() is None, self.output
        self.stop(process)

    def stop(self, process, status=0):
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGINT)  # As a terminal does.
        code = process.wait(30)
        stopped_at_once = "Nothing could be checked (stopped early)" in self.output
        assert code == (3 if stopped_at_once else status), self.output
        assert "Traceback" not in self.output

    @property
    def output(self):
        return (self.folder / "output").read_text()

    def findings(self, where=""):
        found = []
        for path in sorted(self.corpus.glob(f"{where}[!.]*/finding.json")):
            try:
                found.append(json.loads(path.read_text()))
            except FileNotFoundError:  # A run has just merged it into another.
                continue
        return found

    def having(self, key, count=1):
        """A condition: that many confirmed findings have reached this stage."""
        return lambda: sum(bool(finding[key]) for finding in self.findings()) >= count

    def status(self):
        path = self.corpus / ".state/status.json"
        return (
            json.loads(path.read_text()) if path.exists() else {"tally": {"cases": 0}, "doing": ""}
        )

    def cases(self):
        return self.status()["tally"]["cases"]


@pytest.fixture
def shell(tmp_path):
    yield (made := Shell(tmp_path))
    for process in made.started:
        process.kill()
        process.wait()


@pytest.fixture
def lemon(shell):
    if not HAS_LEMON:
        pytest.skip("lemon needs torch 2.13 on Linux")
    shell.env |= {"PYTHONPATH": str(TESTS / "lemon"), "LEMON_CATALOGUE": str(TESTS / "planted.py")}
    shell.env["LEMON_MEMORY"] = str(64 * 2**20)  # Small cases keep the tests quick.
    return shell


@pytest.fixture
def execute(tmp_path):
    device, progress = Device("cpu"), Progress.create(tmp_path / "progress")
    watch = Watch(device, progress, print)
    return lambda program, **how: Execution(Request(program, **how), device, watch, progress).run()
