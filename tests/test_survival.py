"""Nothing that a worker, the device or the machine does may cost a finding, or invent one."""

import errno
import json
import time

import psutil
import pytest
from conftest import running, wait_for
from msgspec.structs import replace
from programs import case, unary

from fuzzer import files
from fuzzer.corpus.finding import new_finding
from fuzzer.corpus.store import Corpus
from fuzzer.pool import stalls
from fuzzer.program.codec import pack
from fuzzer.program.progress import Position
from fuzzer.program.stacks import Stack
from fuzzer.supervisor import transitions
from fuzzer.supervisor.journal import Journal, Record
from fuzzer.supervisor.keeper import Keeper


def family(process):
    return psutil.Process(process.pid).children(recursive=True)


def everything(shell):
    return shell.findings() + shell.findings("unconfirmed/")


def wait_for_more_cases(shell):
    before = shell.cases()
    wait_for(lambda: shell.cases() > before + 20)


@pytest.mark.parametrize("flags", [(), ("--spawn",)])
def test_the_cpu_can_be_fuzzed_and_ctrl_c_leaves_no_process(shell, flags):
    process = shell.start("run", "--only=neg", "--workers=1", *flags)
    wait_for(shell.cases)
    children = family(process)
    assert json.loads(shell.fuzzer("status", "--json").stdout)["alive"]
    second = shell.fuzzer("run", "--only=neg", "--device=cpu")
    assert (second.returncode, "another fuzzer" in second.stderr) == (2, True)
    shell.stop(process)

    wait_for(lambda: not running(children), 10)
    assert "No GPU was tested" in shell.output
    assert "stopped early" in shell.fuzzer("status").stdout


def test_a_killed_supervisor_leaves_nothing_and_triage_resumes_later(lemon, tmp_path_factory):
    lemon.plant("relu_spins", TMPDIR=str(scratch := tmp_path_factory.mktemp("t")))
    process = lemon.fuzz("--only=relu", "--patience=4s")
    wait_for(lambda: lemon.findings("unconfirmed/"))
    time.sleep(1)  # Into the confirmation, which hangs too.
    children = family(process)
    assert list(scratch.iterdir())
    process.kill()

    wait_for(lambda: not running(children), 10)
    assert not list(lemon.corpus.glob(".state/journal/*/*"))
    assert {*scratch.iterdir()} <= {*scratch.glob("torchinductor_*")}  # Torch's own cache.
    lemon.fuzz_until(lemon.findings, "--only=neg,relu", "--patience=3s", "--triage-budget=2s")
    assert [finding["title"] for finding in lemon.findings()] == ["relu: hangs"]


def test_killed_workers_and_forkservers_are_no_finding(lemon):
    process = lemon.fuzz("--only=neg")
    wait_for(lemon.cases)
    for depth in 2, 1:
        servers = [p for p in psutil.Process(process.pid).children() if p.children()]
        for victim in servers if depth == 1 else servers[0].children():
            victim.kill()
        wait_for(lambda: lemon.status()["tally"]["steps"].get("lost", 0) >= 3 - depth)  # noqa: B023
        wait_for_more_cases(lemon)
    lemon.stop(process)

    assert not everything(lemon)


@pytest.mark.parametrize(
    "fault",
    ["relu_floods", "relu_prints_notices", pytest.param("relu_compiles", marks=pytest.mark.slow)],
)
def test_noise_and_slow_first_calls_are_no_finding(lemon, fault):
    lemon.plant(fault, LEMON_INIT_SECONDS="1")

    def settled():
        return lemon.cases() > 30 and lemon.status()["doing"] == "fuzzing" and not everything(lemon)

    lemon.fuzz_until(settled, "--only=relu")


def test_an_error_that_is_only_printed_is_a_finding(lemon):
    lemon.plant("relu_prints_an_error")
    lemon.fuzz_until(lemon.findings, "--only=relu")

    assert "command buffer exited" in lemon.fuzzer("show", "relu").stdout


def test_two_devices_share_a_corpus_and_each_is_blamed_for_its_own(lemon):
    lemon.plant("layer_norm_wave64")
    devices = "--device=all", "--device=cpu"
    lemon.fuzz_until(lemon.having("rule"), *devices, "--only=F.layer_norm", "--dtype=float32")

    assert [stack["device"] for stack in lemon.status()["stacks"]] == ["lemon", "cpu"]
    assert ["(lemon)" in finding["device"] for finding in lemon.findings()] == [True]


@pytest.mark.parametrize("fault", ["relu_falls_back", "relu_warns_of_its_fallback"])
def test_a_run_that_checks_nothing_fails(lemon, fault):
    lemon.plant(fault)
    done = lemon.fuzzer("run", "--device=lemon", "--only=relu", "--duration=2s")

    assert (done.returncode, done.stdout[:24]) == (3, "Nothing could be checked")
    assert "cpu fallback" in done.stdout


def test_a_wedged_device_is_waited_for_and_blamed_once(lemon):
    wedge = lemon.folder / "wedged"
    lemon.env["LEMON_WEDGED_WHILE"] = str(wedge)
    process = lemon.fuzz("--only=neg,abs", "--workers=2")
    wait_for(lemon.cases)
    wedge.touch()
    wait_for(lambda: "waiting for the device" in lemon.status()["doing"])
    wedge.unlink()
    wait_for_more_cases(lemon)
    lemon.stop(process)
    assert len(everything(lemon)) <= 1
    assert not lemon.findings()

    wedge.touch()
    assert lemon.fuzzer("run", "--device=lemon", "--give-up=1s").returncode == 4


def test_a_fault_that_takes_the_device_down_is_provoked_three_times(lemon):
    wedge, log = lemon.folder / "wedged", lemon.folder / "struck"
    lemon.plant("relu_wedges_the_device", LEMON_WEDGED_WHILE=str(wedge), LEMON_LOG=str(log))
    process, quiet_since = lemon.fuzz("--only=relu,neg"), time.monotonic()

    def recovered_for_good():
        nonlocal quiet_since
        if wedge.exists():
            time.sleep(1)
            wedge.unlink()
            quiet_since = time.monotonic()
        return lemon.findings() and time.monotonic() - quiet_since > 5

    wait_for(recovered_for_good)
    lemon.stop(process)

    assert len(log.read_text().split()) == lemon.findings()[0]["takedowns"] == 3


def test_a_worker_is_stopped_before_it_fills_the_host(lemon):
    lemon.plant("relu_eats_memory")
    scarce = "import fuzzer.platforms as p; p.free_host_memory = lambda: 75 * 2**20; import fuzzer.__main__"
    done = lemon.python("-c", scarce, "run", "--device=lemon", "--only=relu", "--duration=5s")

    assert "Traceback" not in done.stderr
    assert "out of memory: it nearly filled the host" in lemon.status()["tally"]["skips"]
    assert not everything(lemon)


def test_a_suspend_is_not_a_hang(monkeypatch):
    watch = stalls.StallWatch(psutil.Process(), stalls.Patience(idle=5, busy=5))
    position, clock = Position(1, 0, 0, "kernel", False, "y"), time.monotonic()
    verdicts = []
    for seconds in 0, 8 * 3600, 1, 1, 1, 1, 1, 1, 1, 1:
        clock += seconds
        monkeypatch.setattr(stalls.time, "monotonic", lambda clock=clock: clock)
        verdicts.append(watch.is_stuck(position))

    assert not any(verdicts[:5])
    assert verdicts[-1]


def leave_journal(shell, programs, finding=""):
    """What a power cut leaves."""
    folder = shell.corpus / ".state/journal/1"
    folder.mkdir(parents=True)
    packed = pack(Record("another boot", Stack("cpu"), programs, finding))
    (folder / "0-0").write_bytes(len(packed).to_bytes(4, "little") + packed + b"stale")


def test_after_systemd_kills_a_run_only_an_earlier_boots_journal_is_left(shell):
    leave_journal(shell, [unary("torch.neg")])
    (own := shell.corpus / ".state/journal/2").mkdir()
    Journal(own, None).record("0-0", Stack("cpu"), [unary("torch.exp")])

    assert shell.python("-m", "fuzzer.service.stopped", shell.corpus).returncode == 0
    assert [folder.name for folder in own.parent.iterdir()] == ["1"]


def test_a_freeze_becomes_a_suspect_that_runs_only_by_name(shell):
    programs = [unary("torch.neg"), unary("torch.exp")]
    leave_journal(shell, programs)
    assert shell.fuzzer("run", "--device=cpu", "--only=abs", "--duration=1s").returncode == 0
    (finding,) = everything(shell)
    assert finding["status"] == "suspected freeze"
    assert "skipped" in shell.fuzzer("replay", "corpus").stdout
    by_name = shell.fuzzer("replay", finding["id"])
    assert (by_name.returncode, "may freeze" in by_name.stderr) == (0, True)

    leave_journal(shell, programs[1:], finding["id"])
    assert shell.fuzzer("replay", finding["id"]).returncode == 1
    assert [finding["title"] for finding in everything(shell)] == [
        "exp: may have frozen the machine"
    ]


def test_a_full_disk_damages_nothing_and_loses_nothing(tmp_path, monkeypatch):
    def half_written(path, content):
        path.write_bytes(content[:10])
        raise OSError(errno.ENOSPC, "No space left on device")

    corpus = Corpus(tmp_path)
    keeper = Keeper(corpus)
    old, new = (new_finding("pending", case(unary(op))) for op in ("torch.exp", "torch.neg"))
    keeper.apply(transitions.failed, old)
    with monkeypatch.context() as full:
        full.setattr(files, "write_durably", half_written)
        keeper.apply(transitions.failed, new)
        keeper.apply(transitions.confirmed, old.key, replace(old, status="confirmed"))
        assert keeper.unsaved == 2
    assert [finding.key for finding in corpus.findings(pytest.fail)] == [old.key]

    keeper.flush()
    assert [finding.status for finding in corpus.findings(pytest.fail)] == ["confirmed", "pending"]


def test_doctor_shows_each_op_and_dtype(lemon):
    done = lemon.fuzzer("doctor", "--device=lemon", LEMON_QUIRKS="no_float64")

    assert done.returncode == 0
    assert "softmax passed passed passed unsupported" in " ".join(done.stdout.split())
