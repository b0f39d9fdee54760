"""Findings that are handed to a run from outside, while it holds the corpus."""

import shutil
import uuid
from collections.abc import Mapping

from fuzzer.corpus.finding import Finding
from fuzzer.corpus.store import Corpus


def leave(corpus: Corpus, place: str, files: Mapping[str, bytes]) -> None:
    """Each comes as a corpus of its own, which appears whole."""
    draft = corpus.state / f"arriving-{uuid.uuid4().hex}"
    (draft / place).mkdir(parents=True)
    for name, content in files.items():
        (draft / place / name).write_bytes(content)
    draft.rename(draft.with_name(draft.name.replace("arriving", "arrived")))


def take(corpus: Corpus) -> list[Finding]:
    found = []
    for root in sorted(corpus.state.glob("arrived-*")):
        found += Corpus(root).findings(lambda _: None)
        shutil.rmtree(root, ignore_errors=True)
    return found
