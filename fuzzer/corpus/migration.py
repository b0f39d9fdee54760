"""Brings the files of format 1 up to date as they are read."""

from typing import Any

from msgspec.structs import replace

from fuzzer.corpus.finding import FORMAT_VERSION, Result, Summary
from fuzzer.program.cases import Case
from fuzzer.program.rules import Point, finite
from fuzzer.program.stacks import UNRECORDED, Stack

Fields = dict[str, Any]


def upgraded_case(fields: Fields, case: Case) -> Case:
    """`case` holds those of the `fields` that have not changed."""
    failure, mismatch = case.failure, case.failure.mismatch
    if mismatch and mismatch.got.startswith("shape"):
        failure = replace(failure, mismatch=replace(mismatch, kind="shape"))
    stack = replace(case.stack, setup=UNRECORDED) if fields.get("had_setup") else case.stack
    return replace(case, failure=failure, stack=stack)


def upgraded_summary(fields: Fields, summary: Summary, stack: Stack) -> Summary:
    """Its copy of the set-up file is dropped, and its one status becomes that of its own stack."""
    result = Result(stack.brief(), "fixed" if fields.get("fixed_on") else "fails")
    confirmed = summary.status == "confirmed"
    return replace(summary, version=FORMAT_VERSION, results=(result,), reproduced=confirmed)


def upgraded_point(point: Point) -> Point:
    return replace(point, features={name: finite(v) for name, v in point.features.items()})
