"""The morning report: its verdict, and how it behaves in a real browser."""

import shutil

import pytest
from conftest import wait_for
from msgspec.structs import replace
from programs import case, unary

from fuzzer.corpus.finding import new_finding
from fuzzer.corpus.status import Cell, Status, Tally
from fuzzer.program.cases import Site
from fuzzer.program.protocol import Focus
from fuzzer.program.rules import Condition, Kernel, Rule
from fuzzer.render import page
from fuzzer.render.verdict import DTYPES, USES, verdict, worst_first

HALF = Rule("softmax", (Condition("input.dtype", "in", ("float16",)),), text="wrong", sure=True)


def run_that_passed(steps=100):
    ops = [f"torch.op{n}{suffix}" for n in range(200) for suffix in ("", " backward")]
    coverage = {op: {dtype: Cell({"passed": steps}, 9) for dtype in DTYPES} for op in ops}
    coverage["torch.conv"] = {"float16": Cell({"failed": 1}), "float32": Cell({"cpu fallback": 1})}
    tally = Tally(1, {"passed": 1}, coverage)
    return Status(1, 0, "2027-01-01T00:00", 1, 60, ops=[*coverage, "torch.unreached"], tally=tally)


def fault(kernel="softmax", rule=HALF, status="confirmed", **facts):
    site = Site(Kernel(kernel, {}), Focus("y"))
    return replace(new_finding(status, case()), site=site, rule=rule, **facts)


def states(findings, status):
    found = (
        (use, dtype, verdict(findings, status, use, dtype)) for use in USES for dtype in DTYPES
    )
    return {(use, dtype): one.state for use, dtype, one in found if one.state != "no fault found"}


def test_a_verdict_blames_only_what_a_fault_can_reach():
    night = run_that_passed()
    both = {("inference", "float16"): "not safe", ("training", "float16"): "not safe"}

    assert states([], night) == {}
    assert states([fault()], night) == both
    assert states([fault("softmax_backward_data")], night) == {("training", "float16"): "not safe"}
    assert states([fault(upstream=True)], night) == {}


def test_a_verdict_is_not_green_without_evidence():
    unsure = fault(rule=replace(HALF, sure=False))
    assert list(states([unsure], run_that_passed()).values()) == ["not safe"] * 6
    suspect = fault(rule=None, status="unconfirmed")
    assert list(states([suspect], run_that_passed()).values()) == ["not settled"] * 6
    assert list(states([], run_that_passed(1)).values()) == ["too little tested"] * 6
    assert list(states([], None).values()) == ["too little tested"] * 6


def test_a_silent_fault_comes_before_a_crash():
    found = [new_finding("confirmed", case(symptom=one)) for one in ("error", "crash", "wrong")]
    assert worst_first(found) == found[::-1]


def test_it_is_written_while_the_run_goes_on(shell):
    process = shell.start("run", "--device=cpu", "--only=neg", "--workers=1")
    wait_for((shell.corpus / "report.html").exists)
    assert "still running" in (shell.corpus / "report.html").read_text()
    shell.stop(process)


@pytest.mark.skipif(not shutil.which("chromium"), reason="it needs chromium on the path")
def test_a_thousand_findings_on_a_phone(tmp_path):
    from playwright.sync_api import expect, sync_playwright

    cases = [case(unary(width=2 + n, dim=-1)) for n in range(1000)]
    cases[0] = replace(cases[0], failure=replace(cases[0].failure, message="<img src=x>" * 40))
    findings = [replace(new_finding("confirmed", one), id=f"f{n}") for n, one in enumerate(cases)]
    (file := tmp_path / "report.html").write_text(page.render(findings, run_that_passed()), "utf-8")
    requests, problems = [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        context = browser.new_context(viewport={"width": 360, "height": 740}, offline=True)
        context.grant_permissions(["clipboard-read", "clipboard-write"])
        tab = context.new_page()
        tab.set_default_timeout(120_000)
        expect.set_options(timeout=60_000)
        tab.on("request", lambda request: requests.append(request.url))
        tab.on("console", lambda message: problems.append(message.text))
        tab.goto(file.as_uri())

        assert tab.inner_text("h1") == "1000 faults found"
        assert tab.locator("img").count() == 0
        tab.click("#f0 summary:has-text('repro.py')")
        tab.click("#f0 button")
        expect(tab.locator("#f0 button")).to_have_text("Copied")
        copied = tab.evaluate("navigator.clipboard.readText()")
        assert "softmax" in copied and compile(copied, "repro.py", "exec")
        assert tab.evaluate("document.documentElement.scrollWidth") <= 360
        for words, op in ("WRONG", "conv"), ("co falls", "conv"), ("unreached not", "unreached"):
            tab.fill("#search", words)
            expect(tab.locator(".map tbody tr:not([hidden]) th")).to_have_text([op])
    assert (requests, problems) == ([file.as_uri()], [])
