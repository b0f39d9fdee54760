"""Renders the morning report: one HTML page that needs no network."""

import base64
import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import jinja2

from fuzzer.corpus.finding import Finding
from fuzzer.corpus.status import Cell, Status
from fuzzer.program.steps import TypeName, short_name
from fuzzer.render import advice, markdown, repro, verdict

MARK = b"<title>fuzzer: "
_PLOT_WIDTH = 460


@dataclass(frozen=True)
class Plot:
    """Failing and passing cases along one named size."""

    size: str
    marks: list[tuple[float, bool, int]]  # Position, whether it failed, and the size.
    ticks: list[tuple[float, int]]


def render(findings: Sequence[Finding], status: Status | None, damaged: Sequence[str] = ()) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    code = Path(__file__).with_name("page.js").read_text("utf-8")
    findings = verdict.worst_first(findings)
    coverage = status.tally.coverage if status else {}
    used = {dtype for row in coverage.values() for dtype in row}
    failing = {
        op for op, row in coverage.items() if any("failed" in c.verdicts for c in row.values())
    }
    live = [finding for finding in findings if not finding.fixed_on]
    own = [finding for finding in live if not finding.is_apart]
    return environment.get_template("page.html").render(
        status=status,
        code=code,
        code_digest=base64.b64encode(hashlib.sha256(code.encode()).digest()).decode(),
        uses=verdict.USES,
        verdicts={
            dtype: [verdict.verdict(findings, status, use, dtype) for use in verdict.USES]
            for dtype in verdict.DTYPES
        },
        broken=[finding for finding in own if finding.is_fault],
        upstream=[finding for finding in live if finding.upstream],
        imprecise=[finding for finding in live if finding.imprecise and not finding.upstream],
        fixed=[finding for finding in findings if finding.fixed_on],
        unsure=[finding for finding in own if not finding.is_fault],
        damaged=damaged,
        dtypes=[dtype for dtype in get_args(TypeName) if dtype in used],
        ops=sorted(
            {*coverage, *(status.ops if status else ())},
            key=lambda op: (op not in failing, short_name(op)),
        ),
        cell=lambda op, dtype: _cell(coverage.get(op, {}).get(dtype)),
        facts=_or({}, lambda finding: markdown.facts(finding) | markdown.stack_facts(finding)),
        script=_or("The script could not be rendered.", repro.render),
        note=lambda finding: markdown.SCRIPT_NOTES.get(finding.script),
        plots=_or([], _plots),
        advice=advice.for_maintainers,
        short_name=short_name,
    )


def _or(fallback: object, part: Callable[[Finding], object]) -> Callable[[Finding], object]:
    """One odd finding must not cost the whole page."""

    def guarded(finding: Finding) -> object:
        try:
            return part(finding)
        except Exception:
            return fallback

    return guarded


def _short(number: float) -> str:
    for limit, unit in (1e9, "G"), (1e6, "M"), (1e3, "k"):
        if number >= limit:
            return f"{number / limit:.{number < 10 * limit:d}f}{unit}"
    return str(number)


def _cell(cell: Cell | None) -> tuple[str, str]:
    """Its style and its text."""
    verdicts = cell.verdicts if cell else {}
    passed, failed = verdicts.get("passed", 0), verdicts.get("failed", 0)
    if failed or verdicts.get("avoided"):
        counts = (
            f"{_short(verdicts[v])} {v}" for v in ("failed", "avoided", "passed") if v in verdicts
        )
        return "failed", f"wrong: {', '.join(counts)}"
    if imprecise := verdicts.get("imprecise"):
        return "skipped", f"imprecise: {_short(imprecise)}, and {_short(passed)} passed"
    if "cpu fallback" in verdicts:
        return "skipped", "falls back to the CPU"
    if cell and passed:
        return "passed", f"right: {_short(passed)} up to {_short(cell.largest)}"
    return ("skipped", "unsupported") if "unsupported" in verdicts else ("untried", "not tested")


def _plots(finding: Finding) -> list[Plot]:
    """One for each size that matters. It leaves out cases that pass for some other reason."""
    sizes, rule = finding.case.program.sizes, finding.rule
    names = [name for name, size in sizes.items() if size > 2] or list(sizes)[:1]
    categories = [c for c in rule.conditions if c.test == "in" and not c.modulus] if rule else []
    plots = []
    for name in names:
        points = [
            p
            for p in finding.points
            if p.sizes.get(name) and all(c.holds(p.features) for c in categories)
        ]
        marks = sorted({(point.sizes[name], point.failed) for point in points})
        if len(marks) > 2 and marks[0][0] < marks[-1][0]:
            low, high = math.log(marks[0][0]), math.log(marks[-1][0])
            at = {
                size: round((math.log(size) - low) / (high - low) * _PLOT_WIDTH, 1)
                for size, _ in marks
            }
            edge = [sizes[name]] if 40 < at.get(sizes[name], 0) < _PLOT_WIDTH - 40 else []
            ticks = [(at[size], size) for size in (marks[0][0], *edge, marks[-1][0])]
            plots.append(Plot(name, [(at[size], failed, size) for size, failed in marks], ticks))
    return plots
