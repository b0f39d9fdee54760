"""`fuzzer trace`"""

import argparse
import sys
from pathlib import Path

from fuzzer import platforms
from fuzzer.app import launching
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
    command, output = launching.command_in(options.command, "trace"), options.output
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
    return launching.exit_status(code)


def _run(command: list[str], output: Path, sync_all: bool) -> int:
    ours = {
        "FUZZER_INSIDE": "recorder",
        "FUZZER_TRACE": str(output.absolute()),
        "FUZZER_TRACE_SYNC": "1" * sync_all,
    }
    with launching.boot_folder() as folder, launching.launch(command, folder, ours) as script:
        return launching.wait_for(script)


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
