"""Good news needs evidence: "No findings", "unsupported", "out of memory" and "fixed" are all tested."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
from conftest import wait_for
from programs import case, store, unary


def everything(shell):
    return shell.findings() + shell.findings("unconfirmed/")


def test_a_fault_that_leaves_the_device_down_is_saved_and_replays_after_a_reboot(lemon):
    wedge = lemon.folder / "wedged"
    lemon.plant("softmax_leaves_the_device_down", LEMON_WEDGED_WHILE=str(wedge))
    run = "run", "--device=lemon", "--only=F.softmax,neg,abs", "--workers=2", "--fail-on-finding"
    done = lemon.fuzzer(*run, "--give-up=2s", "--duration=2m")

    (finding,) = everything(lemon)
    assert (done.returncode, finding["ops"], finding["stayed_down"]) == (4, ["torch.softmax"], True)
    assert "No findings" not in done.stdout

    wedge.unlink()
    spared = lemon.fuzzer(*run, "--duration=2s")
    assert (spared.returncode, wedge.exists()) == (0, False)
    assert "took the device down: torch.softmax" in spared.stdout
    replayed = lemon.fuzzer("replay", "softmax")
    assert (replayed.returncode, "took the device down" in replayed.stdout) == (1, True)


@pytest.mark.parametrize(
    ("fault", "title"),
    [
        ("tanh_refusal_kills_the_context", "tanh: raises an error"),
        ("tanh_calls_exit", "tanh: crashes"),
        ("tanh_kills_its_process", "tanh: crashes"),
        ("tanh_aborts_for_memory", "tanh: crashes"),
        ("tanh_dies_a_moment_later", "tanh: crashes"),
    ],
)
def test_no_excuse_hides_a_fault(lemon, fault, title):
    lemon.plant(fault)
    process = lemon.fuzz("--only=tanh,neg", "--fail-on-finding", "--triage-budget=4s")
    wait_for(lemon.findings)
    lemon.stop(process, status=1)

    (finding,) = lemon.findings()
    assert finding["title"] == title
    assert lemon.python(lemon.corpus / finding["id"] / "repro.py").returncode != 0


@pytest.mark.parametrize(("memory", "titles"), [(2**32, 1), (2**26, 0)])
def test_out_of_memory_is_believed_only_of_a_device_that_is_short_of_it(lemon, memory, titles):
    lemon.plant("library_claims_no_memory", LEMON_MEMORY=str(memory))
    done = lemon.fuzzer(
        "run", "--device=lemon", "--only=mm,bmm", "--duration=2s", "--fail-on-finding"
    )

    assert done.returncode == (1 if titles else 3)
    assert [("memory to spare" in finding["title"]) for finding in lemon.findings()] == [
        True
    ] * titles


OUR_OWN = {
    "raises": "from fuzzer.worker import transfers\ndel transfers.HOST",
    "crashes": (
        "import ctypes\nfrom fuzzer.oracle.reference import Reference\n"
        "Reference.compute = lambda self: ctypes.string_at(0)"
    ),
}


@pytest.mark.parametrize("mistake", OUR_OWN)
def test_our_own_mistake_is_neither_a_finding_nor_a_pass(lemon, mistake):
    (lemon.folder / "sabotage.py").write_text(OUR_OWN[mistake])
    process = lemon.fuzz("--only=zeros", "--setup=sabotage.py")
    wait_for(lambda: "fuzzer error" in str(lemon.status()) or "reference crashed" in lemon.output)
    lemon.stop(process, status=3)

    assert not lemon.findings()
    assert not any("zeros" in finding["title"] for finding in everything(lemon))


def test_a_fault_is_fixed_only_where_it_was_found(lemon):
    fault, run = "--env=LEMON_FAULTS=layer_norm_wave64", ("--only=F.layer_norm", "--dtype=fp16")
    lemon.fuzz_until(lemon.having("workaround"), *run, fault)
    assert "avoids 1 of 1" in lemon.fuzzer("workarounds", fault).stdout
    module = (lemon.folder / "workarounds.py").read_text()

    def passes_on(count):
        return lambda: len(lemon.findings()[0]["results"]) == count

    lemon.fuzz_until(passes_on(2), *run)
    assert "Passing here, but not where they were found" in lemon.output
    assert "No findings" not in lemon.output
    assert [result["state"] for result in lemon.findings()[0]["results"]] == ["fails", "passes"]
    assert not lemon.findings()[0]["fixed_on"]
    assert lemon.fuzzer("replay").returncode == 2
    for flags, words in ([], "--env"), (["--device=cpu", fault], "does not show on CPU"):
        refused = lemon.fuzzer("workarounds", *flags)
        assert (refused.returncode, words in refused.stderr) == (2, True)
        assert (lemon.folder / "workarounds.py").read_text() == module


def test_stored_crashes_of_ops_that_are_left_out_are_not_run(lemon):
    store(lemon.corpus, case(unary("torch.tanh"), "crash", "lemon"))
    lemon.plant("tanh_calls_exit", LEMON_LOG=str(log := lemon.folder / "struck"))
    for choice in ["--only=neg"], ["--only=neg,tanh", "--skip=torch.tanh"]:
        done = lemon.fuzzer("run", "--device=lemon", "--duration=1s", *choice)
        assert (done.returncode, log.exists()) == (0, False)
        assert "Not checked in this run (1)" in done.stdout


def test_waiting_for_memory_counts_against_the_duration(lemon):
    (lemon.folder / "full.py").write_text(
        "import torch\ndef full():\n    raise RuntimeError('HIP out of memory')\ntorch.lemon.touch = full"
    )
    done = lemon.fuzzer("run", "--device=lemon", "--setup=full.py", "--duration=1s")

    assert (done.returncode, "waiting for memory" in done.stdout) == (3, True)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("sink", ["full", "closed"])
def test_output_that_fails_costs_neither_the_run_nor_its_status(lemon, sink):
    lemon.plant("tanh_calls_exit")
    reader, writer = os.pipe()
    os.close(reader)
    with open("/dev/full" if sink == "full" else writer, "w") as output:
        flags = "--device=lemon", "--only=tanh", "--duration=1s", "--fail-on-finding"
        options = {"cwd": lemon.folder, "env": lemon.env, "stdout": output, "stderr": output}
        for command in ("run", *flags), ("replay",):
            assert subprocess.call([sys.executable, "-m", "fuzzer", *command], **options) == 1

    assert lemon.status()["ended"] == "finished"
    assert (lemon.corpus / "report.html").exists()


def test_a_shutdown_is_no_freeze_and_its_leavings_are_swept(shell, tmp_path_factory):
    shell.env["TMPDIR"] = str(scratch := tmp_path_factory.mktemp("t"))
    process = shell.start("run", "--device=cpu", "--only=neg")
    wait_for(shell.cases)
    everyone = [supervisor := psutil.Process(process.pid), *supervisor.children(recursive=True)]
    assert list(shell.corpus.glob(".state/journal/*/*"))
    for victim in everyone:
        if "-S" in victim.cmdline():  # The janitors, before they can clean up.
            victim.kill()
    for number in signal.SIGTERM, signal.SIGHUP:
        os.killpg(process.pid, number)

    assert process.wait(30) == 0
    assert not list(shell.corpus.glob(".state/journal/*/*"))
    assert list(scratch.iterdir())
    assert shell.fuzzer("run", "--device=cpu", "--only=neg", "--duration=1s").returncode == 0
    wait_for(
        lambda: {*scratch.iterdir()} <= {*scratch.glob("torchinductor_*")}, 10
    )  # Torch's cache.
    assert json.loads(shell.fuzzer("list", "--json").stdout) == []


def test_a_script_that_does_not_fail_is_owned_up_to(lemon):
    (lemon.folder / "only_in_workers.py").write_text(
        "import os, sys\nfrom lemon import planted\n"
        "if 'fuzzer.worker.serve' not in sys.modules:\n    planted._active.clear()"
    )
    lemon.plant("tanh_calls_exit")
    lemon.fuzz_until(lemon.having("script"), "--only=tanh", "--setup=only_in_workers.py")

    assert "[its script passes]" in lemon.fuzzer("list").stdout
    assert "did not fail when it was run" in lemon.fuzzer("show", "tanh").stdout
