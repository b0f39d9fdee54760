"""Renders a finding as report.md, ready for a bug tracker."""

import re

from fuzzer.corpus.finding import Finding, subject
from fuzzer.program.flags import changed_flags
from fuzzer.program.outcomes import Mismatch
from fuzzer.program.stacks import Stack
from fuzzer.program.steps import short_name
from fuzzer.render import repro
from fuzzer.render.advice import for_maintainers

_NOTES = {
    "pending": "It has not been tried in a fresh process yet.",
    "unconfirmed": "It has not recurred in a fresh process, so it may not be real.",
    "suspected freeze": "The machine went down while this was running. Running it may do so again.",
}
_STATES = {"fails": "Fails on", "fixed": "Fixed on", "passes": "Passes on"}
_STAYED_DOWN = (
    "**The device went down as this failed, and did not come back.** Running it may do so again, so "
    "later runs leave it and its op alone, unless you pass `--provoke`. `fuzzer replay` runs it."
)
SCRIPT_NOTES = {
    "passes": "This script did not fail when it was run on this stack. Use `fuzzer replay` instead.",
    "fails another way": "When this script was run on this stack, it failed in another way. Use `fuzzer replay` instead.",
}


def apology(finding: Finding, problem: str) -> str:
    text = (
        f"The fuzzer could not write this report ({problem}). `fuzzer replay` still runs the case."
    )
    return f"# {_text(finding.headline)}\n\n{_text(text)}\n"


def render(finding: Finding, script: str) -> str:
    case = finding.case
    parts = [f"# {_text(finding.headline)}"]
    if finding.status in _NOTES:
        note = (
            "It has recurred, but is not shrunk yet."
            if finding.reproduced
            else _NOTES[finding.status]
        )
        parts.append(f"**{finding.status.capitalize()}.** {note}")
    if finding.trouble:
        parts.append(f"**It is the whole device, and not this op.** {finding.trouble.advice}")
    if finding.upstream:
        parts.append(
            "**This is torch's own bug.** The CPU fails in just the same way, so this stack is not to blame."
        )
    if finding.stayed_down:
        parts.append(_STAYED_DOWN)
    if finding.rule:
        no_rule = "" if finding.rule.text else "No simple rule fits the cases tried. "
        parts.append(_text(no_rule + finding.rule.evidence))
        if not finding.rule.text:
            parts.append(_block("\n".join(point_lines(finding))))
    parts += ["## What happens", _table(facts(finding)), _block(case.failure.message)]
    if (mismatch := case.failure.mismatch) and mismatch.kind == "values":
        parts.append(_text(tolerance(mismatch)))
    if found := finding.workaround:
        parts += [
            "## Workaround",
            _text(f"To avoid it, {found}. With that, {found.verified}. Cost: {found.cost}."),
        ]
    elif finding.workarounds_tried:
        parts += [
            "## Workaround",
            "None of the workarounds that were tried avoids it.",
        ]
    if finding.launched:
        parts += ["## Kernels launched", _block("\n".join(finding.launched))]
    parts += ["## To reproduce", *filter(None, [SCRIPT_NOTES.get(finding.script)])]
    parts.append(f"Run `{repro.usage(finding)}`. It prints ok on a healthy device.")
    parts.append(_block(script, "python"))
    if case.failure.stderr.strip():
        parts += ["## The end of stderr", _block(case.failure.stderr)]
    if finding.kernel_log:
        parts += ["## Kernel log", _block(finding.kernel_log)]
    parts += ["## Stack", _table(stack_facts(finding))]
    parts += ["## Before you file it", "\n".join(f"- {line}" for line in for_maintainers(finding))]
    return "\n\n".join(parts) + "\n"


def facts(finding: Finding) -> dict[str, str]:
    case, failure = finding.case, finding.case.failure
    mismatch, names = failure.mismatch, [step.name for step in case.program.steps]
    place = (
        f"step {names.index(failure.step) + 1} of {len(names)}, " if failure.step in names else ""
    )
    sizes = ", ".join(f"{name} = {size}" for name, size in case.program.sizes.items())
    others = sorted({short_name(op) for op in finding.ops} - {short_name(failure.op)})
    found = {
        "Where": f"{place}{subject(failure)}, in the {failure.phase} phase",
        "In your script": finding.source,
        "In the fleet": finding.nodes,
        "Looks like": finding.reported,
        "Kernel": finding.site.kernel.name if finding.site else "",
        "Case": ", ".join(filter(None, (case.program.dtype, sizes))) if names else "",
        "Wrong elements": where_wrong(mismatch) if mismatch and mismatch.kind == "values" else "",
        "Recurs": f"in {case.rate}" if finding.status == "confirmed" else "",
        "Seen": f"{_times(finding.count)}, last on {finding.last_seen[:10]}",
        "Also through": ", ".join(others),
        "Took the device down": _times(finding.takedowns) if finding.takedowns else "",
        "Other suspects": f"{len(case.also_running)} programs that were running too"
        * bool(case.also_running),
        **{
            heading: "; ".join(_stack(one.stack) for one in finding.results if one.state == state)
            for state, heading in _STATES.items()
            if len(finding.results) > 1 or state != "fails"
        },
        "Returned": "yes, after it had been fixed" if finding.returned else "",
    }
    return {name: value for name, value in found.items() if value}


def _times(count: int) -> str:
    return f"{count:,} time{'s' * (count != 1)}"


def _settings(stack: Stack) -> list[str]:
    given = {
        "--setup": stack.setup,
        "--env": stack.variables,
        "--workarounds": stack.with_workarounds,
    }
    return [flag for flag, value in given.items() if value]


def _stack(stack: Stack) -> str:
    settings = [*(f"{name}={value}" for name, value in stack.switches.items()), *_settings(stack)]
    return f"{stack}" + f" with {' '.join(settings)}" * bool(settings)


def stack_facts(finding: Finding) -> dict[str, str]:
    stack = finding.case.stack
    found = {
        "Device": f"{stack.name} ({stack.device})",
        "Architecture": stack.architecture or "not reported",
        **stack.versions,
        "GPU variables": " ".join(f"{k}={v}" for k, v in stack.switches.items()) or "none",
        "torch.backends": ", ".join(f"{k}={v}" for k, v in changed_flags(stack.flags).items()),
    }
    found |= {"Found with": " ".join(_settings(stack))} if _settings(stack) else {}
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
    bound = f"less than {mismatch.atol} + {mismatch.rtol} times the expected magnitude"
    return (
        f"The expected value is {reference} on the CPU in float64, on the same inputs. Rounding "
        f"accounts for {f'a bias of less than {mismatch.rtol:.2%}' if mismatch.bias else bound}."
        + f" The rest is what would happen if {mismatch.excuse}."
        * bool(mismatch.excuse)
    )


def point_lines(finding: Finding, most: int = 40) -> list[str]:
    points = sorted(finding.points, key=lambda point: sorted(point.sizes.values(), reverse=True))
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
