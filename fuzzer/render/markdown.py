"""Renders a finding as report.md, ready for a bug tracker."""

import re

from fuzzer.corpus.finding import Entry, subject
from fuzzer.program.outcomes import Mismatch
from fuzzer.program.steps import short_name
from fuzzer.program.switches import changed_flags
from fuzzer.render.advice import for_maintainers

_NOTES = {
    "pending": "It has not been tried in a fresh process yet.",
    "unconfirmed": "It has not recurred in a fresh process, so it may not be real.",
    "suspected freeze": "The machine went down while this was running. Running it may do so again.",
}


def render(entry: Entry, script: str) -> str:
    finding, case = entry.finding, entry.case
    parts = [f"# {_text(finding.headline)}"]
    if finding.status in _NOTES:
        parts.append(f"**{finding.status.capitalize()}.** {_NOTES[finding.status]}")
    if finding.rule:
        no_rule = "" if finding.rule.text else "No simple rule fits the cases tried. "
        parts.append(_text(no_rule + finding.rule.evidence))
        if not finding.rule.text:
            parts.append(_block("\n".join(point_lines(entry))))
    parts += ["## What happens", _table(facts(entry)), _block(case.failure.message)]
    if mismatch := case.failure.mismatch:
        parts.append(_text(tolerance(mismatch)))
    if found := finding.workaround:
        parts += [
            "## Workaround",
            _text(f"To avoid it, {found}. With that, {found.verified}. Cost: {found.cost}."),
        ]
    elif finding.workarounds_tried:
        parts += [
            "## Workaround",
            "None of the substitutes and switches that were tried avoids it.",
        ]
    if finding.launched:
        parts += ["## Kernels launched", _block("\n".join(finding.launched))]
    parts += ["## To reproduce", _block(script, "python")]
    if case.failure.stderr.strip():
        parts += ["## The end of stderr", _block(case.failure.stderr)]
    if finding.kernel_log:
        parts += ["## Kernel log", _block(finding.kernel_log)]
    parts += ["## Stack", _table(stack_facts(entry))]
    parts += ["## Before you file it", "\n".join(f"- {line}" for line in for_maintainers(entry))]
    return "\n\n".join(parts) + "\n"


def facts(entry: Entry) -> dict[str, str]:
    finding, case, failure = entry.finding, entry.case, entry.case.failure
    names = [step.name for step in case.program.steps]
    place = (
        f"step {names.index(failure.step) + 1} of {len(names)}, " if failure.step in names else ""
    )
    sizes = ", ".join(f"{name} = {size}" for name, size in case.program.sizes.items())
    others = sorted({short_name(op) for op in finding.ops} - {short_name(failure.op)})
    found = {
        "Where": f"{place}{subject(failure)}, in the {failure.phase} phase",
        "Kernel": finding.site.kernel.name if finding.site else "",
        "Case": ", ".join(filter(None, (case.program.dtype, sizes))) if names else "",
        "Wrong elements": where_wrong(failure.mismatch) if failure.mismatch else "",
        "Recurs": f"in {case.rate}" if finding.status == "confirmed" else "",
        "Seen": f"{finding.count:,} time{'s' * (finding.count != 1)}, last on {finding.last_seen[:10]}",
        "Also through": ", ".join(others),
        "Took the device down": f"{finding.takedowns} times" if finding.takedowns else "",
        "Fixed on": finding.fixed_on or "",
        "Returned": "yes, after it had been fixed" if finding.returned else "",
    }
    return {name: value for name, value in found.items() if value}


def stack_facts(entry: Entry) -> dict[str, str]:
    stack = entry.case.stack
    found = {
        "Device": f"{stack.name} ({stack.device})",
        "Architecture": stack.architecture or "not reported",
        **stack.versions,
        "GPU variables": " ".join(f"{k}={v}" for k, v in stack.switches.items()) or "none",
        "torch.backends": ", ".join(f"{k}={v}" for k, v in changed_flags(stack.flags).items()),
    }
    return {name: value or "defaults" for name, value in found.items()}


def where_wrong(mismatch: Mismatch) -> str:
    spans = []
    for first, last, size in zip(mismatch.first, mismatch.last, mismatch.shape):
        start, stop = str(first or ""), "" if last == size - 1 else str(last + 1)
        spans.append(str(first) if first == last and size > 1 else f"{start}:{stop}")
    box = f", all within [{', '.join(spans)}]" if set(spans) - {":"} else ""
    owner = f"the storage of {mismatch.victim.name}" if mismatch.victim else "a result"
    return f"{mismatch.wrong:,} in {owner} of shape {list(mismatch.shape)}{box}"


def tolerance(mismatch: Mismatch) -> str:
    if not mismatch.rtol and not mismatch.atol:
        return "No rounding is involved, so the values must be equal."
    reference = "the textbook formula" if mismatch.by_formula else "the same op"
    return (
        f"The expected value is {reference} on the CPU in float64, on the same inputs. Rounding "
        f"every input and intermediate accounts for less than {mismatch.atol} + {mismatch.rtol} "
        "times the expected magnitude."
    )


def point_lines(entry: Entry, most: int = 40) -> list[str]:
    points = sorted(entry.points, key=lambda point: sorted(point.sizes.values(), reverse=True))
    lines = (
        f"{'fails ' if point.failed else 'passes'}  "
        + " ".join(f"{name}={size}" for name, size in point.sizes.items())
        + next((f" {v}" for name, v in point.features.items() if name.endswith(".dtype")), "")
        for point in points
    )
    distinct = list(dict.fromkeys(lines))
    return distinct[:: max(len(distinct) // most, 1)]


def _text(text: str) -> str:
    """Escapes what Markdown would act on, and leaves `width > 128` and `layer_norm` readable."""
    return re.sub(
        r"[\\`|]|<(?=[^\s=])|\](?=[(\[])|\*(?=\S)|&(?=[\w#])|@", r"\\\g<0>", " ".join(text.split())
    )


def _table(rows: dict[str, str]) -> str:
    return "\n".join(
        ["| | |", "| --- | --- |", *(f"| {_text(k)} | {_text(v)} |" for k, v in rows.items())]
    )


def _block(text: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"
