"""`fuzzer report`"""

import argparse
import gc
from collections.abc import Sequence
from pathlib import Path

from fuzzer.cli.common import corpus_from, write_output
from fuzzer.corpus import status as status_file
from fuzzer.corpus.finding import Finding
from fuzzer.corpus.store import Corpus
from fuzzer.files import check_replaceable
from fuzzer.render import page


def main(options: argparse.Namespace) -> int:
    corpus = corpus_from(options).require()
    print(f"Wrote {write(corpus, options.output)}")
    gc.freeze()  # Or Python frees a large corpus piece by piece before it exits.
    return 0


def write(
    corpus: Corpus, output: Path | None = None, findings: Sequence[Finding] | None = None
) -> Path:
    """`findings`: those of a run that is changing the corpus now."""
    damaged: list[str] = []
    if findings is None:
        findings = corpus.findings(
            lambda error: damaged.append(str(error).replace(str(corpus.root), "", 1)), to_show=True
        )
    output = output or corpus.root / "report.html"
    check_replaceable(output, page.MARK, "a report of the fuzzer's")
    write_output(output, page.render(findings, status_file.read(corpus), damaged))
    return output
