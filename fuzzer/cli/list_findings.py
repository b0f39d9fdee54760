"""`fuzzer list`"""

import argparse
from collections.abc import Sequence

from fuzzer.cli import complain, printable
from fuzzer.cli.common import corpus_from, print_json
from fuzzer.corpus.finding import Summary


def main(options: argparse.Namespace) -> int:
    corpus = corpus_from(options).require()
    findings = corpus.summaries(complain)
    if options.json:
        print_json(
            [summary(finding) | {"path": str(corpus.folder(finding))} for finding in findings]
        )
    else:
        print("\n".join(lines(findings)) or f"No findings in {corpus.root}.")
    return 0


def summary(finding: Summary) -> dict[str, object]:
    return {
        "id": finding.id,
        "status": finding.status,
        "title": finding.title,
        "imprecise": finding.imprecise,
        "upstream": finding.upstream,
        "reported": finding.reported or None,
        "rule": (finding.rule and finding.rule.text) or None,
        "workaround": str(finding.workaround) if finding.workaround else None,
        "count": finding.count,
        "device": finding.device,
        "first_seen": finding.first_seen,
        "last_seen": finding.last_seen,
        "fixed_on": finding.fixed_on,
        "returned": finding.returned,
        "stacks": [{"stack": str(one.stack), "state": one.state} for one in finding.results],
        "script": finding.script or None,
    }


def lines(findings: Sequence[Summary]) -> list[str]:
    width = max((len(finding.id) for finding in findings), default=0)
    found = []
    for finding in findings:
        marks: list[str] = [finding.status] * (finding.status != "confirmed")
        marks += ["fixed"] if finding.fixed_on else ["returned"] * finding.returned
        marks += ["torch's own"] * finding.upstream
        marks += ["known upstream"] * bool(finding.reported)
        marks += ["took the device down"] * bool(finding.takedowns)
        marks += [f"its script {finding.script}"] * (finding.script not in ("", "fails"))
        note = "".join(f"[{mark}] " for mark in marks)
        nodes = f" [{finding.nodes}]" * bool(finding.nodes)
        line = f"{finding.id:{width}}  {finding.count:>4}x  {note}{finding.headline}{nodes}"
        found.append(printable(line))
    return found
