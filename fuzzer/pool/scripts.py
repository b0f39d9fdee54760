"""Runs a finding's repro.py as a stranger would: in a Python of its own."""

import os
import re
import subprocess
import sys
import tempfile
import time

from msgspec.structs import replace

from fuzzer import platforms
from fuzzer.corpus.finding import ScriptResult
from fuzzer.corpus.privacy import scrub
from fuzzer.pool import janitor
from fuzzer.pool.pool import Pool
from fuzzer.pool.process import Stopped
from fuzzer.program.outcomes import SILENT, Failure
from fuzzer.render.repro import WRONG

_SECONDS = 120
_DIFFERS = re.compile("AssertionError: (Tensor-likes|Scalars) are not")
# It must not outlive us, nor dump core.
_START = """import runpy, sys
from fuzzer.platforms import become_disposable
become_disposable()
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")"""


def run_script(pool: Pool, source: str, failure: Failure) -> ScriptResult:
    """Whether it fails as the finding did. "" if it is still running when its time is up."""
    arguments = [pool.stack.device, *filter(None, [pool.settings.setup])]
    deadline = time.monotonic() + _SECONDS
    with (
        pool.launcher.scratch_file(source) as script,
        tempfile.TemporaryFile(dir=script.parent) as output,
        subprocess.Popen(
            [sys.executable, "-c", _START, script, *arguments],
            env=os.environ | pool.settings.env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        ) as process,
        janitor.killing(process.pid),
    ):
        try:
            while process.poll() is None and time.monotonic() < deadline:
                if pool.launcher.stop.wait(0.05):
                    raise Stopped
            code = process.poll()
        finally:
            process.kill()
        output.seek(max(output.seek(0, os.SEEK_END) - 2**16, 0))
        text = output.read().decode(errors="replace")
    if code is None or (platforms.killed_from_outside(code) and failure.symptom != "crash"):
        return ""
    return _result(code, text, failure)


def _result(code: int, output: str, failure: Failure) -> ScriptResult:
    if code == 0:
        return "passes"
    raised = "Traceback (most recent call last)" in output
    if failure.symptom in SILENT:
        same = (WRONG in output and not raised) or _DIFFERS.search(output) is not None
    elif failure.symptom == "hang":
        same = "Timeout (" in output
    elif failure.symptom == "error":
        lines = (replace(failure, message=scrub(line), cause="") for line in output.splitlines())
        way = replace(failure, cause="").way().partition(": ")[2][:50]
        same = any(way[:30] in line.way() for line in lines)
    else:
        same = not raised and WRONG not in output
    return "fails" if same else "fails another way"
