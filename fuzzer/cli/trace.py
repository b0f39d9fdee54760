"""`fuzzer trace`"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import fuzzer.app
from fuzzer import platforms
from fuzzer.app import trace as file
from fuzzer.cli import printable
from fuzzer.errors import UsageError
from fuzzer.files import check_replaceable

_STATES = {file.RUNNING: "did not return", file.RAISED: "raised", file.RETURNED: "not waited for"}


def main(options: argparse.Namespace) -> int:
    if options.show:
        trace = file.read(options.show)
        print(printable("\n".join([*map(_describe, trace.recent), *_suspect(trace)])))
        return 0
    command, output = options.command[options.command[:1] == ["--"] :], options.output
    if not command:
        raise UsageError("give the command to trace, as in `fuzzer trace -- python app.py`")
    if not shutil.which(command[0]):
        raise UsageError(f"cannot run {command[0]!r}; start the command with python")
    if output.is_dir():
        raise UsageError(f"{output} is a folder; choose another --output")
    # An earlier trace stays until there is another.
    draft = output.with_name(f"{output.name}.new") if output.exists() else output
    earlier = output.with_name(f"{output.name}.old")
    for path in output, draft, earlier:
        check_replaceable(path, file.MAGIC, "a trace")
    try:
        draft.write_bytes(b"")
    except OSError as error:
        raise UsageError(f"cannot write {draft}: {error.strerror}") from None
    code = _run(command, draft, options.sync_all)
    if not draft.stat().st_size:
        draft.unlink()
        lines = ["The script made no torch call that we saw, so no trace was written."]
    else:
        trace = file.read(draft)
        lines = [f"{len(trace.computing())} distinct calls are in {output}."]
        if code:
            lines += [f"The script ended with {platforms.exit_name(code)}.", *_suspect(trace)]
        if code and draft != output:  # A mistyped argument may have ended it.
            lines.append(f"The earlier trace is now {output.replace(earlier)}.")
        draft.replace(output)
        lines.append(f"Next: fuzzer run --from {output}")
    print(printable("\n".join(f"fuzzer: {line}" for line in lines)), file=sys.stderr)
    return 128 - code if code < 0 else code


def _run(command: list[str], output: Path, sync_all: bool) -> int:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(
            Path(fuzzer.app.__file__).with_name("boot.py"), Path(folder, "sitecustomize.py")
        )
        path = os.pathsep.join(filter(None, (folder, os.environ.get("PYTHONPATH"))))
        ours = {
            "PYTHONPATH": path,
            "FUZZER_TRACE": str(output.absolute()),
            "FUZZER_TRACE_SYNC": "1" * sync_all,
        }
        with subprocess.Popen(command, env=os.environ | ours) as script:
            # The terminal sends Ctrl-C to the script too. A second one ends a script that hangs.
            signal.signal(
                signal.SIGINT, lambda *_: signal.signal(signal.SIGINT, lambda *_: script.kill())
            )
            signal.signal(signal.SIGTERM, lambda *_: script.terminate())
            return script.wait()


def _describe(recent: file.Recent) -> str:
    state = f"  [{_STATES[recent.state]}]" if recent.state in _STATES else ""
    return f"{recent.line}: {recent.call}{state}"


def _suspect(trace: file.Trace) -> list[str]:
    unfinished = [recent for recent in trace.recent if recent.state == file.RUNNING]
    last = (unfinished or trace.recent)[-1:]
    if not last or last[0].state == file.SYNCHRONIZED:
        return ["Its last torch call had finished."] if last else []
    before = trace.recent[: trace.recent.index(last[0])][-1:]
    if last[0].state == file.RETURNED or any(recent.state == file.RETURNED for recent in before):
        return [
            f"A suspect, since errors surface late (--sync-all makes sure): {_describe(last[0])}"
        ]
    return [f"It ended in {_describe(last[0])}"]
