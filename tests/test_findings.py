"""Each kind of finding, from generation to replay, with real workers."""

import json
import socket
from pathlib import Path

import pytest
from conftest import wait_for

from fuzzer.corpus.reading import read_finding

KINDS = [
    ("softmax_wide_abort", "F.softmax", "crash", {"width": 1537}, "float32 and width > 1536"),
    ("attention_head_size_poison", "sdpa", "error", {"head_size": 129}, "head_size % 64 != 0"),
    ("relu_hangs", "relu", "hang", {"width": 41}, "> 40"),
    ("silu_overwrites_input", "silu", "overwrite", {"width": 4097}, "> 4096"),
    ("linear_gapped_weight", "mm", "wrong", None, "mat2 has gaps"),
    ("layer_norm_weight_grad", "F.layer_norm --dtype=fp16", "wrong", None, "wrong"),
    ("cat_after_empty_cache", "cat", "wrong", None, "after empty_cache"),
    ("cos_wrong_after_30_calls", "cos", "wrong", {"repeats": 30}, "calls in one process >= 30"),
    ("norm_wrong_for_infinite_order", "vector_norm", "wrong", None, "ord == 'inf'"),
    ("random_values_are_sorted", "torch.rand", "wrong", None, "not properly random"),
    ("download_loses_its_tail", "neg", "wrong", None, "> 100"),
]
QUICK_KINDS = 5  # One for each symptom.


@pytest.mark.parametrize(
    ("fault", "ops", "symptom", "sizes", "rule"),
    [
        pytest.param(*kind, id=kind[0], marks=[pytest.mark.slow] * (place >= QUICK_KINDS))
        for place, kind in enumerate(KINDS)
    ],
)
def test_a_fault_becomes_one_finding_that_replays(lemon, fault, ops, symptom, sizes, rule):
    lemon.plant(fault)

    def explained():
        """A first rule is made in a hurry. A hang's script takes half a minute."""
        found = (one for one in lemon.findings() if one["script"] or symptom == "hang")
        return [one for one in found if rule in (one["rule"] or {}).get("text", "")]

    process = lemon.fuzz("--only", *ops.split(), "--patience=8s", "--triage-budget=25s")
    (finding,) = wait_for(explained, 240)
    lemon.stop(process)

    folder = lemon.corpus / finding["id"]
    case = read_finding(folder).case
    assert case.failure.symptom == symptom
    assert len(case.program.calls()) <= 1
    assert symptom == "hang" or finding["script"] == "fails"
    if sizes:
        assert {name: size for name, size in case.program.sizes.items() if size > 1} == sizes
    if fault.startswith("download"):
        assert finding["site"]["kernel"]["name"] == case.failure.op == "download"
    assert lemon.fuzzer("replay", folder, "--patience=8s").returncode == 1
    script = folder / "repro.py"
    script.write_text(script.read_text().replace("later(30,", "later(3,"))
    assert symptom != "hang" or lemon.python(script).returncode != 0
    assert lemon.python(script, LEMON_FAULTS="", LEMON_QUIRKS="all").stdout == "ok\n"


def test_one_lost_term_in_thousands_is_wrong_even_in_bfloat16(lemon):
    lemon.plant("product_skips_a_term")
    lemon.fuzz_until(lemon.findings, "--only=mm", "--dtype=bf16")

    folder = lemon.corpus / lemon.findings()[0]["id"]
    case = read_finding(folder).case
    assert case.failure.symptom == "wrong"
    assert max(case.program.sizes.values()) > 4096
    assert lemon.fuzzer("replay", folder, LEMON_FAULTS="").returncode == 0


@pytest.mark.slow
def test_a_shortcut_is_kept_apart_and_fails_no_ci(lemon):
    lemon.plant("sum_keeps_half")
    flags = "--only=torch.sum", "--dtype=bf16", "--fail-on-finding", "--triage-budget=3s"
    lemon.fuzz_until(lambda: any(f["script"] for f in lemon.findings("imprecise/")), *flags)

    (finding,) = lemon.findings("imprecise/")
    assert finding["title"] == "sum: imprecise: its sums are kept in half precision"
    assert (finding["script"], lemon.findings()) == ("fails", [])
    assert "Imprecise, but not wrong (1)" in lemon.output
    assert lemon.fuzzer("replay").returncode == 0


def test_a_rare_fault_gets_a_rate_and_a_script_that_loops(lemon):
    lemon.plant("sin_wrong_rarely")
    lemon.fuzz_until(lemon.findings, "--only=sin")

    folder = lemon.corpus / lemon.findings()[0]["id"]
    rate = read_finding(folder).case.rate
    assert 0.001 < rate.failures / rate.tries < 0.02
    assert lemon.python(folder / "repro.py").returncode == 1
    assert lemon.fuzzer("replay", folder).returncode == 1


def test_what_never_recurs_is_kept_apart(lemon):
    lemon.plant("tanh_wrong_once", ONCE=str(lemon.folder / "once"))

    def settled():
        return [f["status"] for f in lemon.findings("unconfirmed/")] == ["unconfirmed"]

    lemon.fuzz_until(settled, "--only=tanh")

    assert not lemon.findings()
    assert "[unconfirmed] tanh" in lemon.fuzzer("list").stdout


def test_two_faults_in_one_op_are_two_and_later_runs_track_them(lemon):
    lemon.plant("softmax_wide_abort", "softmax_band")
    only = "--only=F.softmax", "--dtype=fp32,bf16"

    def has_the_band():
        rules = [one["rule"] for one in lemon.findings() if one["rule"]]
        limits = [[c["values"] for c in rule.get("conditions", ())] for rule in rules]
        return len(rules) == 2 and [["bfloat16"], [256], [384]] in limits

    lemon.fuzz_until(has_the_band, *only, "--triage-budget=40s")
    band, abort = sorted(lemon.findings(), key=lambda finding: "crash" in finding["id"])

    lemon.plant("softmax_wide_abort")
    lemon.fuzz_until(lambda: lemon.having("fixed_on")() and "still there" in lemon.output, *only)
    now = {finding["id"]: finding for finding in lemon.findings()}
    assert now.keys() == {band["id"], abort["id"]}
    assert now[abort["id"]]["count"] > abort["count"]
    assert now[band["id"]]["fixed_on"]

    files = {path: path.read_bytes() for path in lemon.corpus.rglob("*") if path.is_file()}
    ci = "run", "--device=lemon", "--duration=2s", *only, "--baseline=corpus"
    assert lemon.fuzzer(*ci, "--corpus=a").returncode == 0
    assert lemon.fuzzer(*ci[:-1], "--corpus=a", "--fail-on-finding").returncode == 1
    returned = lemon.fuzzer(*ci, "--corpus=b", LEMON_FAULTS="softmax_band")
    assert returned.returncode == 1
    assert "[returned]" in returned.stdout
    assert files == {path: path.read_bytes() for path in lemon.corpus.rglob("*") if path.is_file()}


def test_a_missing_binary_is_one_finding_for_every_op(lemon):
    lemon.plant("no_kernel_image")
    lemon.fuzz_until(
        lambda: any(f["count"] > 6 for f in lemon.findings()), "--only=relu,tanh,sigmoid"
    )

    (finding,) = lemon.findings()
    assert "no kernel image is available" in finding["title"]


def test_only_a_basic_op_must_be_supported(lemon):
    lemon.plant("refuses")
    lemon.fuzz_until(lemon.findings, "--only=relu,sin")

    assert [finding["ops"] for finding in lemon.findings()] == [["F.relu"]]
    assert "unsupported" in lemon.output


def test_a_crash_while_opening_is_a_finding_and_fails_the_run(lemon):
    (lemon.folder / "dies.py").write_text(
        "import torch\ntorch.lemon.touch = torch.lemon.segfault\n"
    )
    for _ in range(2):
        assert lemon.fuzzer("run", "--device=lemon", "--setup=dies.py").returncode == 3

    (finding,) = lemon.findings()
    assert (finding["title"], finding["count"]) == ("open: crash while opening the device", 2)
    assert lemon.fuzzer("replay", "--setup=dies.py").returncode == 1
    assert lemon.python(lemon.corpus / finding["id"] / "repro.py", "dies.py").returncode != 0


def test_a_finding_records_the_stack_and_not_the_person(lemon):
    (lemon.folder / "setup.py").write_text(
        f"import torch\nTOKEN = 'hunter2'\nHOME = {str(Path.home() / 'x')!r}\ntorch.backends.cudnn.enabled = False\n"
    )
    lemon.plant("relu_gossips", HSA_OVERRIDE_GFX_VERSION="10.1.0")
    variables = "--env=SECRET=hunter2hunter2", "--env=HSA_ENABLE_SDMA=0"
    lemon.fuzz_until(lemon.findings, "--only=relu", "--setup=setup.py", *variables)

    folder = lemon.corpus / lemon.findings()[0]["id"]
    for path in *folder.iterdir(), lemon.corpus / "report.html":
        for private in "hunter2", "SECRET", f"{Path.home()}/", f" {socket.gethostname()}\n":
            assert private.encode() not in path.read_bytes(), path
    script = (folder / "repro.py").read_text()
    assert "os.environ.setdefault('HSA_ENABLE_SDMA', '0')" in script
    assert "# Found with HSA_OVERRIDE_GFX_VERSION=10.1.0" in script
    assert "torch.backends.cudnn.enabled = False" in script
    assert (lemon.corpus / "report.html").read_text().count("<script>") == 1  # Its own.
    assert "````text" in (folder / "report.md").read_text()
    shown = json.loads(lemon.fuzzer("show", "relu", "--json").stdout)
    assert shown["case"]["stack"]["flags"]["cudnn.enabled"] is False


def test_a_healthy_device_with_quirks_gives_nothing(lemon):
    lemon.env["LEMON_QUIRKS"] = "all"
    process = lemon.fuzz()
    wait_for(lambda: lemon.cases() > 1500)
    lemon.stop(process)

    # Lemon has torch's own bugs, and one may not have been tried on the CPU yet.
    assert {one["status"] for one in lemon.findings() + lemon.findings("unconfirmed/")} <= {
        "pending"
    }
    assert "No fault confirmed" in (lemon.corpus / "report.html").read_text()
