"""The two documents in a finding's folder."""

import structlog

from fuzzer.corpus.finding import Finding
from fuzzer.render import markdown, repro

log = structlog.get_logger()


def of(finding: Finding) -> dict[str, str]:
    """A mistake in rendering must not cost the finding, whose data can be saved without them."""
    try:
        script = repro.render(finding)
        return {"repro.py": script, "report.md": markdown.render(finding, script)}
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
        log.error("cannot render a finding", finding=finding.id, error=problem)
        return {"report.md": markdown.apology(finding, problem)}
