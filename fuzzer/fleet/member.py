"""One device of the fleet, as the head sees it."""

import time
from collections.abc import Sequence

import msgspec
import structlog
from msgspec.structs import replace

from fuzzer.corpus import store
from fuzzer.corpus.finding import Finding, Result
from fuzzer.corpus.status import Node, Status
from fuzzer.errors import UsageError
from fuzzer.fleet.cluster import Lost, Remote
from fuzzer.fleet.messages import Assignment, Files, News, Question, finding_in
from fuzzer.program.codec import pack, unpack
from fuzzer.program.stacks import Stack

log = structlog.get_logger()
SILENCE_SECONDS = 300
_MOST_FINDINGS = 5000


class Member:
    def __init__(self, node: str, device: str, remote: Remote, assignment: Assignment) -> None:
        self.node, self.device, self._remote = node, device, remote
        self.findings: dict[str, Finding] = {}  # By place. Their stacks name this node.
        self.given: set[str] = set()  # The ids of those that others found.
        self.status: Status | None = None
        self.ending, self.is_sound = "", True
        self._versions: dict[str, str] = {}
        self._outbox: dict[str, Files] = {}
        self._sent: list[str] = []
        self._running: list[str] = []
        self._heard = time.monotonic()
        remote.ask("start", pack(assignment))

    @property
    def stack(self) -> Stack | None:
        stacks = self.status.stacks if self.status else []
        return replace(stacks[0], node=self.node) if stacks else None

    def row(self) -> Node:
        doing = self.status.doing if self.status else "starting"
        checked = self.status.tally.checked if self.status else 0
        return Node(self.node, self.device, self.ending or doing, checked, self.is_sound)

    def give(self, finding: Finding) -> None:
        """It replays the case, and steers around the fault only if that fails there too."""
        own = (one for one in finding.results if self.stack and one.stack.is_same(self.stack))
        results = tuple(Result(replace(one.stack, node=""), one.state) for one in own)
        self.given.add(finding.id)
        self._outbox[store.place_of(finding)] = store.data_files(
            replace(finding, count=0, results=results)
        )

    def listen(self, stop: bool) -> bool:
        """Whether its findings have changed."""
        try:
            if not (answer := self._remote.answer()):
                if time.monotonic() - self._heard > SILENCE_SECONDS:
                    raise Lost("it stopped answering")
                if answer is None:
                    return False
            has_changed = bool(answer) and self._take(unpack(answer, News))
        except (Lost, ValueError) as error:
            running = f", while running {', '.join(self._running)}" * bool(self._running)
            doing = f" ({self.status.doing})" if self.status else ""
            self._end(f"lost: {error}{running}{doing}", is_sound=False)
            return False
        if not self.ending:
            self._sent = list(self._outbox)
            self._remote.ask("news", pack(Question(self._versions, self._outbox, stop)))
        return has_changed

    def _take(self, news: News) -> bool:
        if len(news.versions) > _MOST_FINDINGS:
            raise Lost(f"it sent over {_MOST_FINDINGS} findings")
        self._heard, self._running = time.monotonic(), [op[:60] for op in news.running[:12]]
        self._outbox = {k: files for k, files in self._outbox.items() if k not in self._sent}
        has_changed, self._versions = news.versions != self._versions, news.versions
        kept = {place: one for place, one in self.findings.items() if place in news.versions}
        for place, files in news.changed.items():
            try:
                kept[place] = self._stamped(finding_in(place, files))
            except UsageError as error:
                self.is_sound = False
                log.warning("refused what a node sent", node=self.node, error=str(error))
        self.findings = kept
        if news.status:
            before, self.status = self.status, msgspec.json.decode(news.status, type=Status)
            has_changed |= before is None or before.findings != self.status.findings
        if news.exit_status is not None:
            ended = self.status and self.status.ended
            why = ended or f"its supervisor exited with {news.exit_status}: {news.last_words}"
            self._end(why[:400], self.is_sound and bool(ended) and not news.exit_status)
        return has_changed

    def _stamped(self, finding: Finding) -> Finding:
        """A node speaks only for itself."""
        results = (Result(replace(one.stack, node=self.node), one.state) for one in finding.results)
        finding = replace(finding, results=tuple(results))
        if finding.id in self.given and finding.case.stack.node:
            return finding
        stack = replace(finding.case.stack, node=self.node)
        return replace(finding, case=replace(finding.case, stack=stack), device=str(stack))

    def _end(self, ending: str, is_sound: bool) -> None:
        self.ending, self.is_sound = ending, is_sound
        (log.info if is_sound else log.warning)(ending, node=self.node, device=self.device)
        self._remote.close()


def active(members: Sequence[Member]) -> list[Member]:
    return [member for member in members if not member.ending]
