"""Whether a stack is safe for inference and for training, in each dtype, and on how much evidence."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from fuzzer.corpus.finding import Finding
from fuzzer.corpus.status import Status

DTYPES = ("float32", "float16", "bfloat16")
USES = ("inference", "training")
_LEAST_STEPS, _LEAST_OPS = 5000, 100
_OF_TRAINING = re.compile(r" backward$|\._(fused|foreach|amp)_")
_SEVERITY = ("freeze", "overwrite", "wrong", "hang", "crash", "error", "imprecise")


@dataclass(frozen=True)
class Verdict:
    state: Literal["not safe", "not settled", "too little tested", "no fault found"]
    faults: list[Finding]  # Those that make it so.
    steps: int  # That passed.
    ops: int


def verdict(findings: Sequence[Finding], status: Status | None, use: str, dtype: str) -> Verdict:
    """Training takes all that inference does. Its evidence is only what it adds."""
    own = [
        one
        for one in findings
        if not (one.is_apart or one.fixed_on)
        and dtype in _dtypes_hit(one)
        and (use == "training" or not _spares_inference(one))
    ]
    passes = [
        count
        for op, row in (status.tally.coverage if status else {}).items()
        if dtype in row and bool(_OF_TRAINING.search(op)) == (use == "training")
        if (count := row[dtype].verdicts.get("passed"))
    ]
    evidence = sum(passes), len(passes)
    if faults := [one for one in own if one.is_fault]:
        return Verdict("not safe", faults, *evidence)
    if own:
        return Verdict("not settled", own, *evidence)
    is_enough = evidence[0] >= _LEAST_STEPS and evidence[1] >= _LEAST_OPS
    return Verdict("no fault found" if is_enough else "too little tested", [], *evidence)


def worst_first(findings: Sequence[Finding]) -> list[Finding]:
    """A silent fault is worse than a crash, which at least shows."""

    def order(one: Finding) -> tuple[object, ...]:
        symptom = _SEVERITY.index(one.case.failure.symptom)
        return not one.trouble, not one.takedowns, symptom, bool(one.workaround), -one.count

    return sorted(findings, key=order)


def _spares_inference(finding: Finding) -> bool:
    """A forward kernel may also have been reached through a backward pass."""
    if finding.trouble or finding.site is None:
        return False
    name = finding.site.kernel.name
    return "backward" in name or name.startswith(("fused_adam", "fused_sgd", "foreach", "amp_"))


def _dtypes_hit(finding: Finding) -> set[object]:
    """All of them, unless a well-tested rule says otherwise."""
    if finding.trouble and finding.trouble.dtype:
        return {finding.trouble.dtype}
    if not (finding.rule and finding.rule.sure):
        return {*DTYPES}
    hit: set[object] = set()
    for clause in finding.rule.clauses:
        named = (one.values for one in clause if one.feature.endswith(".dtype"))
        hit |= {*DTYPES} & {value for values in named for value in values} or {*DTYPES}
    return hit
