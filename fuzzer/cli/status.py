"""`fuzzer status`"""

import argparse

import msgspec
import psutil

from fuzzer.cli import printable
from fuzzer.cli.common import corpus_from, print_json
from fuzzer.corpus import status as status_file
from fuzzer.corpus.status import Status


def main(options: argparse.Namespace) -> int:
    corpus = corpus_from(options).require()
    status = status_file.read(corpus)
    alive = status is not None and status.ended is None and _is_running(status)
    if options.json:
        print_json({"alive": alive} | (msgspec.to_builtins(status) if status else {}))
    elif status is None:
        print(f"No run has used {corpus.root} yet.")
    else:
        state = f"running (pid {status.pid}): {status.doing}" if alive else status.ended
        rate = status.cases_per_second if alive else status.tally.cases / max(status.elapsed, 1)
        rows = {
            "State": state or "ended without a word: it was killed, or the machine went down",
            "Started": f"{status.started}, {status.elapsed / 60:.0f} of {status.duration / 60:.0f} minutes done",
            "Devices": f"\n{'':10}".join([status.where(), *map(str, status.nodes)]),
            "Cases": f"{status.tally.cases:,}, {rate:.0f} a second",
            "Steps": status.tally.summary(),
            "Findings": ", ".join(status.findings) or "none",
        }
        print(printable("\n".join(f"{name + ':':10}{value}" for name, value in rows.items())))
    return 0


def _is_running(status: Status) -> bool:
    try:
        process = psutil.Process(status.pid)
        same = abs(process.create_time() - status.process_started) < 5
        return same and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
