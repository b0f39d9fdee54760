"""`fuzzer show`"""

import argparse

import msgspec

from fuzzer.cli import printable
from fuzzer.cli.common import corpus_from, print_json
from fuzzer.cli.list_findings import summary
from fuzzer.corpus.reading import read_finding
from fuzzer.render import texts


def main(options: argparse.Namespace) -> int:
    folder = corpus_from(options).find(options.finding)
    finding = read_finding(folder)
    if options.json:
        stored = msgspec.to_builtins(finding.summary()) | {"fixed_on": finding.fixed_on}
        print_json(
            summary(finding) | {"path": str(folder), "finding": stored, "case": finding.case}
        )
    else:
        print(printable(texts.of(finding)["report.md"]), end="")
    return 0
