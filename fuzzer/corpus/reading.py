"""Reads a finding's files, which may be damaged or hostile."""

from pathlib import Path

import msgspec

from fuzzer.corpus.finding import CASE_FORMAT, FORMAT_VERSION, Case, Finding
from fuzzer.errors import UsageError
from fuzzer.files import read_limited
from fuzzer.ops.validate import validate
from fuzzer.program import switches
from fuzzer.program.codec import unpack


class _Header(msgspec.Struct):
    version: int
    format: str = ""


def _check_version(path: Path, version: int) -> None:
    if version > FORMAT_VERSION:
        raise UsageError(
            f"{path}: format version {version} is newer than this fuzzer's {FORMAT_VERSION}; upgrade it"
        )


def read_case(path: Path) -> Case:
    packed = read_limited(path)
    try:
        header = unpack(packed, _Header)
    except ValueError as error:
        cause = (
            "it is truncated" if CASE_FORMAT.encode() in packed[:40] else "it is not a fuzzer case"
        )
        raise UsageError(f"{path}: {cause} ({error})") from None
    if header.format != CASE_FORMAT:
        raise UsageError(f"{path}: it is not a fuzzer case")
    _check_version(path, header.version)
    try:
        case = unpack(packed, Case)
        for program in case.program, *case.also_running:
            validate(program)
        _validate_context(case)
    except ValueError as error:
        raise UsageError(f"{path}: invalid case: {error}") from None
    return case


def _validate_context(case: Case) -> None:
    allowed = switches.recordable(case.stack.switches).keys() | switches.FLAGS.keys()
    if odd := (case.stack.switches.keys() | case.stack.flags.keys()) - allowed:
        raise ValueError(f"it sets {min(odd)[:60]!r}, which is not a known GPU switch or value")
    names = {step.name for step in case.program.steps}
    victim = case.failure.mismatch and case.failure.mismatch.victim
    if (case.failure.step and case.failure.step not in names) or (
        victim and victim.name not in names
    ):
        raise ValueError("its failure names a step that it doesn't have")
    if not 0 < case.rate.failures <= case.rate.tries:
        raise ValueError("its rate of failure is impossible")


def read_finding(path: Path) -> Finding:
    text = read_limited(path).decode("utf-8-sig", "replace")
    try:
        _check_version(path, msgspec.json.decode(text, type=_Header).version)
        return msgspec.json.decode(text, type=Finding)
    except msgspec.DecodeError as error:
        raise UsageError(f"{path}: damaged ({error})") from None
