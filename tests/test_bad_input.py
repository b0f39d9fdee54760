"""Bad input gets one clear line and exit 2, and changes nothing."""

import json

import msgpack
import pytest
from programs import case, store, unary

from fuzzer import settings
from fuzzer.backends import messages
from fuzzer.cli import main
from fuzzer.corpus.store import pack_case
from fuzzer.errors import UsageError
from fuzzer.platforms import exit_name
from fuzzer.pool import kernel_log


@pytest.fixture
def refused(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def refusal(*arguments):
        before = sorted(tmp_path.rglob("*"))
        assert main(list(map(str, arguments))) == 2
        assert sorted(tmp_path.rglob("*")) == before
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return refusal


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("run --duration=8", "write it with a unit"),
        ("run --duration=0s", "not a duration"),
        ("run --only=sofmax", "Did you mean softmax"),
        ("run --only=sum --skip=sum", "no op"),
        ("run --dtype=float8", "float8"),
        ("run --only=F.gelu --dtype=int8", "takes int8"),
        ("run --env=X", "NAME=VALUE"),
        ("run --workers=0", "workers"),
        ("run --setup=absent.py", "absent.py"),
        ("run --corpus=/dev/null/corpus", "cannot write"),
        ("run --from=absent.trace", "absent.trace"),
        ("run --strategies=absent", "absent"),
        ("run --workarounds=absent.py", "absent.py"),
        ("list", "no corpus"),
        ("show nothing", "no finding"),
        ("service install --at=25:00 --print", "time of day"),
    ],
)
def test_bad_flags(refused, arguments, words):
    assert words in refused(*arguments.split())


@pytest.mark.parametrize(
    ("device", "advice"),
    [
        ("cuda", "--device cpu"),
        ("hip", "--device cuda"),
        ("rocm:1", "--device cuda:1"),
        ("gpu", "leave --device out"),
    ],
)
def test_a_missing_device_is_never_replaced_by_the_cpu(shell, device, advice):
    done = shell.fuzzer("run", f"--device={device}", CUDA_VISIBLE_DEVICES="")

    (line,) = done.stderr.splitlines()
    assert done.returncode == 2
    assert f"cannot open {device}" in line
    assert advice in line
    assert not shell.corpus.exists()


def edited(change):
    data = msgpack.unpackb(pack_case(case()))
    change(data)
    return msgpack.packb(data)


def with_call(**fields):
    return edited(lambda data: data["program"]["steps"][1].update(fields))


def with_size(text):
    return with_call(args=[{"type": "size", "text": text}])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "not a fuzzer case"),
        (b"import os\n", "not a fuzzer case"),
        (msgpack.packb({"version": 1}), "not a fuzzer case"),
        (edited(lambda data: None)[:-20], "truncated"),
        (b"\x91" * 100_000, "not a fuzzer case"),
        (bytes(9 * 2**20), "larger than"),
        (edited(lambda data: data.update(version=3)), "newer"),
        (with_call(op="torch.from_file"), "unknown op"),
        (with_call(op="torch.load"), "unknown op"),
        (with_call(name="y = open('x'); y"), "invalid"),
        (with_call(args=[{"type": "ref", "name": "later"}]), "no earlier step"),
        (with_call(args=["/etc/passwd"]), "odd argument"),
        (with_size("__import__('os').getpid()"), "not a size"),
        (with_size("9 ** 9 ** 9"), "not a size"),
        (with_call(scratch=-(2**50)), "negative"),
        (with_size("width // 0"), "no value"),
        (with_size("1 # \nimport os"), "no value"),
        (edited(lambda data: data["program"]["sizes"].update(width=2**50)), "2^40"),
        (
            edited(lambda data: data["stack"].update(switches={"HSA_TOOLS_LIB": "x"})),
            "HSA_TOOLS_LIB",
        ),
        (edited(lambda data: data["stack"].update(flags={"os.system": True})), "os.system"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_cases(refused, tmp_path, content, words):
    (tmp_path / "case.msgpack").write_bytes(content)

    assert words in refused("replay", "case.msgpack")


def test_one_damaged_finding_does_not_stop_the_others(shell):
    damaged, sound = (store(shell.corpus, case(unary(op))) for op in ("torch.exp", "torch.neg"))
    for name in "finding.json", "case.msgpack":
        (damaged / name).write_text("{")

    listed, replayed = shell.fuzzer("list", "--json"), shell.fuzzer("replay", "corpus")
    assert [finding["id"] for finding in json.loads(listed.stdout)] == [sound.name]
    assert damaged.name in listed.stderr
    assert f"{sound.name}: does not reproduce" in replayed.stdout
    assert replayed.returncode == 2
    assert shell.fuzzer("replay", "corpus/neg").returncode == 0


def test_replay_cannot_tell_when_the_op_is_skipped(lemon):
    store(lemon.corpus, case(unary("torch.exp", dtype="float64"), device="lemon"))
    done = lemon.fuzzer("replay", LEMON_QUIRKS="no_float64")

    assert (done.returncode, "could not tell: unsupported" in done.stdout) == (2, True)


@pytest.mark.parametrize("arguments", ["--help", "list", "show softmax", "status", "report"])
def test_reading_a_corpus_does_not_import_torch(shell, arguments):
    store(shell.corpus)
    done = shell.python("-X", "importtime", "-m", "fuzzer", *arguments.split())

    assert done.returncode == 0
    assert " torch\n" not in done.stderr


def test_settings_read_as_people_save_them_and_flags_win(tmp_path):
    text = 'Duration = "1H 30min"\n\ngive-up = "5m"\nworkers = 3\n[env]\nHSA_ENABLE_SDMA = 0\n'
    (file := tmp_path / "fuzzer.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    loaded = settings.load(file, {"workers": 1, "env": {"A": "b"}})

    assert (settings.seconds(loaded.duration), loaded.give_up, loaded.workers) == (5400, "5m", 1)
    assert loaded.env == {"HSA_ENABLE_SDMA": "0", "A": "b"}


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('durration = "1h"', "line 2: unknown setting 'durration'; the nearest is 'duration'"),
        ('workers = "two"', "line 2: workers"),
        ('duration = "soon"', "line 2: duration"),
        ("workers = ", "line 2"),
        ('[env]\nA = "1"\nduration = "1h"', r"line 4: duration comes after \[env\]"),
        ('[env]\ndevice = "xpu"', "line 3: device comes after"),
    ],
)
def test_a_mistyped_setting_is_named(tmp_path, line, words):
    (file := tmp_path / "fuzzer.toml").write_text(f"seed = 1\n{line}\n")

    with pytest.raises(UsageError, match=words):
        settings.load(file, {})


SAYINGS = {
    "device fault": """CUDA error: an illegal memory access was encountered|misaligned address
        |unspecified launch failure|device-side assert triggered|Memory access fault by GPU node-1
        |HIP error: an illegal memory access
        |HW Exception by GPU node-1 (Agent handle: 0x1) reason :GPU Hang|UR_RESULT_ERROR_DEVICE_LOST
        |HSA_STATUS_ERROR_MEMORY_APERTURE_VIOLATION|UR_RESULT_ERROR_OUT_OF_RESOURCES
        |UR_RESULT_ERROR_UNKNOWN|AssertHandler::printMessage|failed assertion `x'
        |LLVM ERROR: Failed to infer result type(s)|Ignored (for causing prior/excessive GPU errors)
        |The GPU device instance has been suspended|Error: command buffer exited with error status""",
    "out of memory": """CUDA out of memory|CUDA error: out of memory|CUBLAS_STATUS_ALLOC_FAILED
        |HIP out of memory|hipErrorOutOfMemory|XPU out of memory|UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY
        |can NOT allocate memory block with size larger than 4GB|MPS backend out of memory
        |not enough GPU video memory available|DML allocator out of memory!""",
    "unsupported": """"x" not implemented for 'Half'|Could not run 'aten::x'|No available kernel
        |CUBLAS_STATUS_NOT_SUPPORTED|is not currently implemented for the XPU device
        |Required aspect fp64 is not supported on the device|Cannot convert a MPS Tensor to float64
        |is not currently implemented for the MPS device|Output channels > 65536 not supported""",
    "missing binary": """no kernel image is available|HIP error: invalid device function
        |rocBLAS error: Cannot read /opt/TensileLibrary.dat|named symbol not found""",
    # Findings, if the CPU accepts the call.
    None: "invalid configuration argument|miopenStatusUnknownError|CUDNN_STATUS_INTERNAL_ERROR|",
}


@pytest.mark.parametrize(("meaning", "sayings"), SAYINGS.items(), ids=map(str, SAYINGS))
def test_drivers_words_are_understood(meaning, sayings):
    for saying in sayings.split("|"):
        assert messages.meaning(f"RuntimeError: {saying.strip()}")[0] == meaning, saying


def test_notices_are_not_faults():
    assert not messages.telling_line("Attempting to use hipBLASLt on an unsupported architecture!")
    assert not messages.telling_line("MIOpen(HIP): Warning [IsEnoughWorkspace]")
    assert messages.fell_back("The operator 'aten::x' will fall back to run on the CPU.")
    assert messages.fell_back("Aten Op fallback from XPU to CPU happends")


def test_deaths_have_names():
    assert [exit_name(-number) for number in (6, 8, 11)] == ["SIGABRT", "SIGFPE", "SIGSEGV"]
    assert exit_name(0xC0000005) == exit_name(-1073741819) == "STATUS_ACCESS_VIOLATION (0xC0000005)"


def test_only_gpu_lines_of_the_kernel_log_are_kept():
    lines = """[gfxhub] page fault|GCVM_L2_PROTECTION_FAULT_STATUS|ring gfx_0.0.0 timeout
        |MES failed to respond|MES failed to response|GPU reset begin!|GPU reset succeeded
        |VRAM is lost due to GPU reset!|NVRM: Xid (PCI:0000:01:00): 13, Graphics Exception
        |NVRM: Xid (PCI:0000:01:00): 31, MMU Fault|NVRM: Xid (PCI:0000:01:00): 43
        |NVRM: Xid (PCI:0000:01:00): 79, GPU has fallen off the bus|Engine reset: engine_class=ccs
        |Timedout job: seqno=1|VM worker error: -12""".replace("\n        ", "").split("|")

    assert kernel_log.gpu_lines("\n".join(["usb 1-1: new device", *lines])).splitlines() == lines
