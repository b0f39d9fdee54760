"""A run as JUnit XML: a test for each op, and a failure for each finding that fails the run."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, tostring

from fuzzer.corpus.finding import Finding
from fuzzer.corpus.status import Status

MARK = b'<testsuite name="fuzzer"'


def render(status: Status, failing: Sequence[Finding], problem: str) -> str:
    """`problem`: why the run as a whole says nothing, if that is so."""
    suite = Element("testsuite", name="fuzzer", time=f"{status.elapsed:.0f}")
    for finding in failing:
        test = SubElement(suite, "testcase", classname="findings", name=finding.id)
        SubElement(test, "failure", message=_text(finding.headline)).text = _text(
            finding.case.failure.message
        )
    blamed = {op for finding in failing for op in finding.ops}
    for op in (one for one in status.ops if one not in blamed):
        test = SubElement(suite, "testcase", classname="ops", name=op)
        verdicts = {
            name for cell in status.tally.coverage.get(op, {}).values() for name in cell.verdicts
        }
        if "passed" not in verdicts:
            SubElement(test, "skipped", message=", ".join(sorted(verdicts)) or "not reached")
    if problem:
        SubElement(
            SubElement(suite, "testcase", classname="run", name="run"),
            "error",
            message=_text(problem),
        )
    counts = {
        "tests": "testcase",
        "failures": "*/failure",
        "errors": "*/error",
        "skipped": "*/skipped",
    }
    suite.attrib |= {name: str(len(suite.findall(path))) for name, path in counts.items()}
    return tostring(suite, encoding="unicode") + "\n"


def _text(text: str) -> str:
    """XML has no way to write a control character."""
    return "".join(c if c.isprintable() or c == "\n" else "?" for c in text)
