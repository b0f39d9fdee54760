"""What a finding's folder holds. docs/findings.md describes the format."""

import hashlib
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Annotated, Literal

from msgspec import Meta, Struct

from fuzzer.corpus.privacy import scrub_source
from fuzzer.ops.custom import import_lines
from fuzzer.program.codec import pack
from fuzzer.program.outcomes import Failure, Rate, SavedTensor, Site, Stack
from fuzzer.program.rules import Point, Rule
from fuzzer.program.steps import Program, short_name
from fuzzer.program.workarounds import Workaround

FORMAT_VERSION = 1
CASE_FORMAT = "fuzzer case"
Status = Literal["confirmed", "pending", "unconfirmed", "suspected freeze"]
_SYMPTOMS = {
    "crash": "crashes",
    "hang": "hangs",
    "error": "raises an error",
    "wrong": "gives wrong values",
    "overwrite": "overwrites another tensor",
    "freeze": "may have frozen the machine",
}


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


class Case(Struct, kw_only=True):
    """All that a replay needs."""

    format: str = CASE_FORMAT
    version: int = FORMAT_VERSION
    program: Program
    failure: Failure
    stack: Stack
    rate: Rate = Rate(1, 1)
    ways: tuple[str, ...] = ()  # Other ways in which it has failed.
    first_call: bool = False  # It fails only once in each process.
    had_setup: bool = False
    also_running: tuple[Program, ...] = ()  # For a freeze: the other suspects.


class Finding(Struct, kw_only=True):
    """What we know of a fault. Listing a corpus reads only this."""

    version: int = FORMAT_VERSION
    id: Annotated[str, Meta(pattern=r"\A[\w.-]+\Z")]
    status: Status
    title: str
    device: str
    count: int = 1
    first_seen: str
    last_seen: str
    rule: Rule | None = None
    site: Site | None = None
    ops: tuple[str, ...] = ()  # Every public op that it has shown through.
    workaround: Workaround | None = None
    workarounds_tried: bool = False
    launched: tuple[str, ...] = ()  # The driver's names for the kernels.
    takedowns: int = 0
    fixed_on: str | None = None  # The stack on which it last did not reproduce.
    returned: bool = False
    setup: str = ""  # The text of the set-up file, for repro.py. Nothing of ours runs it.
    imports: str = ""  # Likewise, the lines that import a user's own kernel.
    kernel_log: str = ""

    @property
    def headline(self) -> str:
        if self.rule and self.rule.text:
            return f"{self.title.partition(':')[0]}: {self.rule.text}"
        if self.rule and self.rule.nearly:
            return f"{self.title}, only seen when {self.rule.nearly}"
        return self.title


@dataclass(eq=False)
class Entry:
    finding: Finding
    case: Case
    original: Case
    points: list[Point] = field(default_factory=list)
    tensors: dict[str, SavedTensor] = field(default_factory=dict)


def subject(failure: Failure) -> str:
    return short_name(failure.op) + " backward" * failure.backward


def title(failure: Failure) -> str:
    return f"{subject(failure)}: {failure.cause or _SYMPTOMS[failure.symptom]}"


def make_id(failure: Failure, program: Program) -> str:
    digest = hashlib.sha256(pack((program, failure.way()))).hexdigest()[:5]
    return f"{subject(failure).replace(' ', '_').strip('_')}-{failure.symptom}-{digest}"


def new_entry(status: Status, case: Case, original: Case | None = None, setup: str = "") -> Entry:
    finding = Finding(
        id=make_id(case.failure, case.program),
        status=status,
        title=title(case.failure),
        device=str(case.stack),
        first_seen=now(),
        last_seen=now(),
        ops=(case.failure.op,),
        setup=setup,
        imports=scrub_source(import_lines(call.op for call in case.program.calls())),
    )
    return Entry(finding, case, original or case)
