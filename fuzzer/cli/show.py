"""`fuzzer show`"""

import argparse

from fuzzer.cli import printable
from fuzzer.cli.common import corpus_from, print_json
from fuzzer.cli.list_findings import summary
from fuzzer.corpus.store import read_entry
from fuzzer.render import markdown, repro


def main(options: argparse.Namespace) -> int:
    folder = corpus_from(options).find(options.finding)
    entry = read_entry(folder)
    if options.json:
        details = {"path": str(folder), "finding": entry.finding, "case": entry.case}
        print_json(summary(entry.finding) | details)
    else:
        print(printable(markdown.render(entry, repro.render(entry.case, entry.finding))), end="")
    return 0
