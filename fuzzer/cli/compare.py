"""`fuzzer compare`"""

import argparse
from pathlib import Path

from fuzzer.cli import complain, list_findings, printable
from fuzzer.cli.common import print_json
from fuzzer.corpus import status as status_file
from fuzzer.corpus.store import Corpus
from fuzzer.errors import UsageError
from fuzzer.rules.comparing import Side, changes


def main(options: argparse.Namespace) -> int:
    damaged: list[UsageError] = []
    groups = vars(found := changes(*(_side(path, damaged) for path in (options.old, options.new))))
    for error in damaged:
        complain(error)
    if options.json:
        print_json(
            {
                name: [list_findings.summary(one) | {"note": note} for one, note in group]
                for name, group in groups.items()
            }
        )
    else:
        lines = []
        for name, group in groups.items():
            lines += [f"{name.replace('_', ' ').capitalize()} ({len(group)}):"] * bool(group)
            lines += [
                f"  {one.id}  {one.headline}" + f" ({note})" * bool(note) for one, note in group
            ]
        print(printable("\n".join(lines) or "Neither corpus has a fault."))
    return 1 if found.new or found.not_tested_in_old else 2 * bool(damaged)


def _side(path: Path, damaged: list[UsageError]) -> Side:
    corpus = Corpus(path).require()
    side = Side(corpus.findings(damaged.append, to_show=True), status_file.read(corpus))
    if not side.findings and side.status is None:
        raise UsageError(f"{path} holds neither findings nor the record of a run")
    return side
