"""Reads a finding's files, which may be damaged or hostile."""

import json
import os
from pathlib import Path

import msgspec
from msgspec.structs import asdict, replace

from fuzzer import backends
from fuzzer.backends import switches
from fuzzer.corpus import migration
from fuzzer.corpus.finding import FORMAT_VERSION, Finding, Summary
from fuzzer.errors import UsageError
from fuzzer.files import read_limited
from fuzzer.ops.validate import validate
from fuzzer.program.cases import Case
from fuzzer.program.codec import unpack
from fuzzer.program.flags import FLAGS
from fuzzer.program.outcomes import SavedTensor
from fuzzer.program.rules import Point

CASE, FINDING, ORIGINAL = "case.msgpack", "finding.json", "original.msgpack"
POINTS, TENSORS = "points.msgpack", "tensors.json"
UNCONFIRMED, IMPRECISE, UPSTREAM = "unconfirmed", "imprecise", "upstream"  # Folders in a corpus.
DATA = frozenset((CASE, FINDING, ORIGINAL, POINTS, TENSORS))
SUBFOLDERS = UPSTREAM, IMPRECISE, UNCONFIRMED
CASE_FORMAT = "fuzzer case"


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
        if header.version == 1:
            case = migration.upgraded_case(unpack(packed, migration.Fields), case)
        for program in case.program, *case.also_running:
            validate(program)
        _validate_context(case)
    except ValueError as error:
        raise UsageError(f"{path}: invalid case: {error}") from None
    return case


def _validate_context(case: Case) -> None:
    allowed = switches.recordable(case.stack.switches).keys() | FLAGS.keys()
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


def _text_of(path: Path) -> str:
    return read_limited(path).decode("utf-8-sig", "replace")


def read_summary(folder: Path) -> Summary:
    path = folder / FINDING
    text = _text_of(path)
    try:
        _check_version(path, msgspec.json.decode(text, type=_Header).version)
        summary = msgspec.json.decode(text, type=Summary)
    except msgspec.DecodeError as error:
        raise UsageError(f"{path}: damaged ({error})") from None
    if summary.version == 1:
        stack = read_case(folder / CASE).stack
        summary = migration.upgraded_summary(msgspec.json.decode(text), summary, stack)
    if summary.workaround and not backends.is_known(summary.workaround):
        raise UsageError(f"{path}: damaged (unknown workaround {summary.workaround.detail[:60]!r})")
    if any(result.stack.flags.keys() - FLAGS.keys() for result in summary.results):
        raise UsageError(f"{path}: damaged (it names an unknown flag)")
    # People rename and move folders, and the folder is what they see.
    status, folder = summary.status, Path(os.path.abspath(folder))
    if folder.parent.name == UNCONFIRMED:
        status = "unconfirmed" if status == "confirmed" else status
    elif status != "suspected freeze":
        status, home = "confirmed", folder.parent.name
        summary = replace(summary, imprecise=home == IMPRECISE, upstream=home == UPSTREAM)
    return replace(summary, id=folder.name, status=status)


def read_finding(folder: Path, to_show: bool = False) -> Finding:
    """`to_show`: it will never be saved, so its first case is left out."""
    summary, case = read_summary(folder), read_case(folder / CASE)
    has_original = not to_show and (folder / ORIGINAL).exists()
    original = read_case(folder / ORIGINAL) if has_original else case
    finding = Finding(**asdict(summary), case=case, original=original)
    try:
        if (path := folder / POINTS).exists():
            points = unpack(read_limited(path), list[Point])
            if msgspec.json.decode(_text_of(folder / FINDING), type=_Header).version == 1:
                points = list(map(migration.upgraded_point, points))
            finding = replace(finding, points=tuple(points))
        if (path := folder / TENSORS).exists():
            tensors = msgspec.convert(json.loads(read_limited(path)), dict[str, SavedTensor])
            finding = replace(finding, tensors=tensors)
    except (ValueError, msgspec.ValidationError) as error:
        raise UsageError(f"{path}: damaged ({error})") from None
    return finding
