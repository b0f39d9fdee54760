"""`fuzzer report`"""

import argparse
from pathlib import Path

from fuzzer.cli.common import corpus_from, write_output
from fuzzer.corpus import status as status_file
from fuzzer.corpus.store import Corpus
from fuzzer.render import page


def main(options: argparse.Namespace) -> int:
    corpus = corpus_from(options).require()
    print(f"Wrote {write(corpus, options.output)}")
    return 0


def write(corpus: Corpus, output: Path | None = None) -> Path:
    damaged: list[str] = []
    entries = corpus.entries(
        lambda error: damaged.append(str(error).replace(str(corpus.root), "", 1))
    )
    output = output or corpus.root / "report.html"
    write_output(output, page.render(entries, status_file.read(corpus), damaged))
    return output
