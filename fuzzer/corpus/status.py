"""How a run is going, or how it ended. Other shells and the morning report read it from disk."""

import contextlib
from collections import Counter

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from fuzzer import files
from fuzzer.corpus.store import Corpus
from fuzzer.errors import UsageError
from fuzzer.program.outcomes import Outcome
from fuzzer.program.stacks import Stack

_MOST_REASONS = 100
_CHECKED = ("passed", "failed", "imprecise", "inconclusive")


class Cell(Struct):
    """One op in one dtype."""

    verdicts: dict[str, int] = {}
    largest: int = 0  # Elements, among the cases that passed.


class Tally(Struct):
    cases: int = 0
    steps: dict[str, int] = {}  # By verdict.
    coverage: dict[str, dict[str, Cell]] = {}  # By op, then by dtype.
    skips: dict[str, int] = {}  # By reason.

    def add(self, outcome: Outcome) -> None:
        self.cases += 1
        for one in outcome.checked:
            self.steps[one.verdict] = self.steps.get(one.verdict, 0) + 1
            cell = self.coverage.setdefault(one.op, {}).setdefault(one.dtype, Cell())
            cell.verdicts[one.verdict] = cell.verdicts.get(one.verdict, 0) + 1
            if one.verdict == "passed":
                cell.largest = max(cell.largest, one.elements)
        if outcome.verdict in ("lost", "fuzzer error", "avoided") and not outcome.checked:
            self.steps[outcome.verdict] = self.steps.get(outcome.verdict, 0) + 1
        if outcome.reason and outcome.verdict != "avoided":
            reason = f"{outcome.verdict}: {outcome.reason}"[:160]
            most = _MOST_REASONS * (
                2 if outcome.verdict == "fuzzer error" else 1
            )  # These must show.
            if reason in self.skips or len(self.skips) < most:
                self.skips[reason] = self.skips.get(reason, 0) + 1

    def include(self, other: "Tally") -> None:
        self.cases += other.cases
        self.steps = dict(Counter(self.steps) + Counter(other.steps))
        self.skips = dict(Counter(self.skips) + Counter(other.skips))
        for op, row in other.coverage.items():
            for dtype, theirs in row.items():
                cell = self.coverage.setdefault(op, {}).setdefault(dtype, Cell())
                cell.largest = max(cell.largest, theirs.largest)
                for verdict, count in theirs.verdicts.items():
                    cell.verdicts[verdict] = cell.verdicts.get(verdict, 0) + count

    @property
    def checked(self) -> int:
        return sum(self.steps.get(verdict, 0) for verdict in _CHECKED)

    def summary(self) -> str:
        counts = Counter(self.steps).most_common()
        return ", ".join(f"{count:,} {verdict}" for verdict, count in counts) or "none"


class Node(Struct):
    """One device of a fleet."""

    name: str
    device: str
    state: str  # What it is doing, or how it ended.
    checked: int
    is_sound: bool  # So far, nothing has kept it from doing its share.

    def __str__(self) -> str:
        return f"{self.name} ({self.device}): {self.checked:,} steps checked; {self.state}"


class Status(Struct):
    pid: int
    process_started: float  # With the pid, this names the process.
    started: str
    seed: int
    duration: float
    elapsed: float = 0
    doing: str = "starting"
    ended: str | None = None
    stacks: list[Stack] = []
    ops: list[str] = []  # Those that it set out to test.
    cases_per_second: float = 0
    findings: list[str] = []  # Confirmed in this run.
    tally: Tally = msgspec.field(default_factory=Tally)
    nodes: list[Node] = []

    def where(self) -> str:
        """In a fleet, each kind of card once."""
        stacks = (replace(s, device=s.type, node="") if s.node else s for s in self.stacks)
        return "; ".join(dict.fromkeys(map(str, stacks)))

    def line(self) -> str:
        left = round(max(self.duration - self.elapsed, 0))
        clock = f"{left // 3600}:{left // 60 % 60:02}:{left % 60:02}"
        return f"{clock} left, {self.cases_per_second:.0f} cases/s, {len(self.findings)} found; {self.doing}"


def write(corpus: Corpus, status: Status) -> None:
    with contextlib.suppress(OSError):  # A full disk must not stop the run.
        files.replace_file(corpus.state / "status.json", msgspec.json.encode(status))


def read(corpus: Corpus) -> Status | None:
    try:
        return msgspec.json.decode(files.read_limited(corpus.state / "status.json"), type=Status)
    except (UsageError, msgspec.DecodeError):
        return None
