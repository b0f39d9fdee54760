"""An installed copy works away from the checkout."""

import site
import subprocess
import sys
from pathlib import Path

from programs import store

ROOT = Path(__file__).parent.parent


def test_a_wheel_runs_replays_and_writes_units(shell):
    target = shell.folder / "site"
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation"]
    subprocess.run([*install, "--target", target, ROOT], check=True, capture_output=True)
    assert {path.name for path in target.iterdir() if "-info" not in path.name} == {"fuzzer", "bin"}
    # With -S no .pth file is read, so an editable install can't stand in.
    shell.env["PYTHONPATH"] = ":".join([str(target), *site.getsitepackages()])
    fuzzer = "-S", "-m", "fuzzer"
    store(shell.corpus)

    assert (
        shell.python(*fuzzer, "run", "--device=cpu", "--only=neg", "--duration=1s").returncode == 0
    )
    assert "does not reproduce" in shell.python(*fuzzer, "replay").stdout
    assert "Type=notify" in shell.python(*fuzzer, "service", "install", "--print").stdout
