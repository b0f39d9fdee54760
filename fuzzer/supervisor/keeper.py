"""Holds the findings, and keeps the corpus in step with them. Only one thread may use it."""

import contextlib
from collections.abc import Callable
from typing import Concatenate, ParamSpec, Protocol

import structlog
from msgspec.structs import replace

from fuzzer.corpus.finding import Finding
from fuzzer.corpus.store import Corpus
from fuzzer.errors import UsageError
from fuzzer.render import texts
from fuzzer.supervisor.findings import Findings

log = structlog.get_logger()
_Event = ParamSpec("_Event")
Transition = Callable[Concatenate[Findings, _Event], Findings]


class Owner(Protocol):
    """How any thread reaches the findings."""

    @property
    def findings(self) -> Findings: ...

    def apply(
        self, transition: Transition[_Event], *args: _Event.args, **kwargs: _Event.kwargs
    ) -> Findings:
        """Returns once the change is on disk, if the disk will take it."""


def _warn_of_damage(error: UsageError) -> None:
    log.warning("skipping a damaged finding", error=str(error))


class Keeper:
    def __init__(self, corpus: Corpus, baseline: Corpus | None = None) -> None:
        inherited = baseline.findings(_warn_of_damage) if baseline else None
        self.corpus = corpus
        self.findings = Findings.at_start(corpus.findings(_warn_of_damage), inherited)
        self.unsaved = 0
        self._on_disk = dict(self.findings.by_key)

    def apply(
        self, transition: Transition[_Event], *args: _Event.args, **kwargs: _Event.kwargs
    ) -> Findings:
        self.findings = transition(self.findings, *args, **kwargs)
        self.flush(counts=False)
        return self.findings

    def flush(self, counts: bool = True) -> None:
        """What takes a finding's place is on disk before that finding leaves it."""
        current, errors = self.findings.by_key, []
        gone = self._on_disk.keys() - current.keys()
        for key, finding in current.items():
            saved = self._on_disk.get(key)
            if saved is finding or (
                saved and not counts and not gone and _recounted(saved, finding)
            ):
                continue
            try:
                self.corpus.save(finding, texts.of(finding))
                self._on_disk[key] = finding
            except OSError as error:
                errors.append(error.strerror)
        if errors and not self.unsaved:
            log.error("cannot save findings; they wait in memory", error=errors[0])
        self.unsaved = len(errors)
        for key in () if errors else gone:
            with contextlib.suppress(OSError):
                self.corpus.remove(self._on_disk[key])
                del self._on_disk[key]


def _recounted(saved: Finding, finding: Finding) -> bool:
    """Only its count has changed, as it may many times a second."""
    return replace(saved, count=finding.count, last_seen=finding.last_seen) == finding
