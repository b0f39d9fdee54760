"""What a finding's folder holds. docs/findings.md describes the format."""

import hashlib
from datetime import datetime, timezone
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from fuzzer.ops.custom import import_lines
from fuzzer.program.cases import Case, Site
from fuzzer.program.codec import pack
from fuzzer.program.outcomes import REGIONS, Failure, SavedTensor
from fuzzer.program.rules import Point, Rule
from fuzzer.program.stacks import Stack
from fuzzer.program.steps import short_name
from fuzzer.program.troubles import Trouble
from fuzzer.program.workarounds import Workaround

FORMAT_VERSION = 2
Status = Literal["confirmed", "pending", "unconfirmed", "suspected freeze"]
# What came of running repro.py: "" until it has been.
ScriptResult = Literal["", "fails", "passes", "fails another way"]
_SYMPTOMS = {
    "crash": "crashes",
    "hang": "hangs",
    "error": "raises an error",
    "wrong": "gives wrong values",
    "wrong shape": "gives the wrong shape",
    "wrong dtype": "gives the wrong dtype",
    "wrong missing": "gives no gradient",
    "wrong random": "is not properly random",
    "overwrite": "overwrites another tensor",
    "freeze": "may have frozen the machine",
}


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


class Key(NamedTuple):
    """Confirmed findings are kept apart from the others, so an id may be in both places."""

    confirmed: bool
    id: str


class Result(Struct, frozen=True):
    """How its case last did on one stack. Only where it once failed can it be fixed."""

    stack: Stack
    state: Literal["fails", "fixed", "passes"]


class Summary(Struct, frozen=True, kw_only=True):
    """What finding.json holds. Listing a corpus reads only this."""

    version: int = FORMAT_VERSION
    id: str
    status: Status
    title: str
    device: str
    imprecise: bool = False
    upstream: bool = False  # The CPU fails in just the same way, so the bug is torch's own.
    reported: str = ""  # Where upstream tracks a bug that looks like it.
    count: int = 1
    first_seen: str
    last_seen: str
    reproduced: bool = False  # It has recurred in a fresh worker, though it may not be shrunk yet.
    rule: Rule | None = None
    retest: bool = False  # Its rule needs more fresh cases: time ran short, or a merge changed it.
    site: Site | None = None
    trouble: Trouble | None = None  # Set if it is about the whole device.
    plain: bool = False  # Its script was seen to fail with plain views in place of helpers.
    ops: tuple[str, ...] = ()  # Every public op that it has shown through.
    workaround: Workaround | None = None
    workarounds_tried: bool = False
    launched: tuple[str, ...] = ()  # The driver's names for the kernels.
    takedowns: int = 0
    stayed_down: bool = False  # The device was not seen to come back from the last of those.
    results: tuple[Result, ...] = ()
    returned: bool = False
    script: ScriptResult = ""
    imports: str = ""  # The lines of repro.py that import a user's own kernel.
    kernel_log: str = ""
    source: str = ""  # The line of the user's script at which it struck.

    @property
    def key(self) -> Key:
        return Key(self.status == "confirmed", self.id)

    @property
    def is_apart(self) -> bool:
        """It is no fault of this stack, so it fails no CI."""
        return self.imprecise or self.upstream

    @property
    def is_fault(self) -> bool:
        return (self.status == "confirmed" or self.reproduced) and not self.is_apart

    @property
    def headline(self) -> str:
        if self.rule and self.rule.text:
            return f"{self.title.partition(':')[0]}: {self.rule.text}"
        if self.rule and self.rule.nearly:
            return f"{self.title}, only seen when {self.rule.nearly}"
        return self.title + (self.trouble.detail() if self.trouble else "")

    @property
    def fixed_on(self) -> str | None:
        """Set once it has passed on every stack on which it ever failed."""
        once_failed = [result for result in self.results if result.state != "passes"]
        if not once_failed or any(result.state == "fails" for result in once_failed):
            return None
        return "; ".join(dict.fromkeys(str(result.stack) for result in once_failed))

    @property
    def nodes(self) -> str:
        """In a fleet: where it fails, and whether that singles out a card."""
        failing = [one.stack for one in self.results if one.stack.node and one.state == "fails"]
        twins = sum(
            one.state == "passes" and any(map(one.stack.is_twin, failing)) for one in self.results
        )
        places = ", ".join(stack.place for stack in failing)
        if failing and twins >= len(failing):
            return f"only {places}, while {twins} just like it pass{'es' * (twins == 1)}: suspect the card"
        return places

    def state_on(self, stack: Stack) -> str | None:
        return next((one.state for one in self.results if one.stack.is_same(stack)), None)


class Finding(Summary, frozen=True, kw_only=True):
    case: Case  # As small as it has been made.
    original: Case
    points: tuple[Point, ...] = ()
    tensors: dict[str, SavedTensor] = {}

    def summary(self) -> Summary:
        return Summary(**{name: getattr(self, name) for name in Summary.__struct_fields__})


def subject(failure: Failure) -> str:
    return short_name(failure.op) + " backward" * failure.backward


def title(failure: Failure) -> str:
    way = failure.symptom_in_full()
    symptom = _SYMPTOMS.get(way) or _SYMPTOMS.get(failure.symptom) or way
    where = f" {REGIONS[failure.region]}" if failure.region else ""
    return f"{subject(failure)}{where}: {failure.cause or symptom}"


def new_finding(status: Status, case: Case) -> Finding:
    failure = replace(case.failure, instead=None)
    case = replace(case, failure=failure, stack=replace(case.stack, free_memory=None))
    digest = hashlib.sha256(pack((case.program, failure.way()))).hexdigest()[:5]
    return Finding(
        id=f"{subject(failure).replace(' ', '_').strip('_')}-{failure.symptom}-{digest}",
        status=status,
        title=title(failure),
        device=str(case.stack),
        imprecise=failure.symptom == "imprecise",
        first_seen=now(),
        last_seen=now(),
        ops=(failure.op,),
        results=(Result(case.stack.brief(), "fails"),),
        imports=import_lines(call.op for call in case.program.calls()),
        case=case,
        original=case,
    )


def of_trouble(trouble: Trouble, case: Case) -> Finding:
    cause = trouble.cause(_SYMPTOMS.get(case.failure.symptom, _SYMPTOMS["wrong"]))
    found = new_finding("confirmed", replace(case, failure=replace(case.failure, cause=cause)))
    name = f"device-{trouble.kind}-{found.id.rpartition('-')[2]}"
    return replace(found, id=name, title=f"the device: {cause}", trouble=trouble, reproduced=True)
