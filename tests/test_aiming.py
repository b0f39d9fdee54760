"""The walks of docs/aiming.md: a new op, a custom kernel, and the user's own model."""

import re
import signal
import sys
from pathlib import Path

import pytest
import torch
from conftest import wait_for
from programs import store

from fuzzer.app import trace as file
from fuzzer.corpus.reading import read_finding
from fuzzer.generate import examples, learn, write
from fuzzer.generate.recorded import program_of
from fuzzer.program.recorded import Operand, RecordedCall
from fuzzer.program.steps import Ref, Values

GUIDE = (Path(__file__).parent.parent / "docs/aiming.md").read_text()
EXAMPLES = {
    "asinh": "torch.asinh(torch.randn(3, 5))",
    "shuffle": "F.channel_shuffle(torch.randn(1, 8, 4, 4), 2)",
    "cdist": "torch.cdist(torch.randn(3, 5), torch.randn(4, 5), p=1)",
    "logit": "torch.logit(torch.rand(3, 5) / 2 + 0.25)",
    "kron": "torch.kron(torch.randn(2, 3), torch.randn(4, 5))",
    "bilinear": "F.bilinear(torch.randn(7, 3), torch.randn(7, 4), torch.randn(5, 3, 4))",
    "response": "F.local_response_norm(torch.randn(2, 6, 5, 5), 3)",
    "take": "torch.take(torch.randn(4, 5), torch.tensor([0, 7, 3]))",
    "cross": "torch.linalg.cross(torch.randn(6, 3), torch.randn(6, 3))",
    "addbmm": "torch.addbmm(torch.randn(3, 5), torch.randn(2, 3, 4), torch.randn(2, 4, 5))",
}


def guide_file(name):
    return re.search(rf"```python\n(# {name}\n.*?)```", GUIDE, re.DOTALL)[1]


def write_strategy(folder, name):
    lesson = learn.learn(examples.from_expression(EXAMPLES[name]))
    (folder / f"{name}.py").write_text(write.source(name, lesson))


@pytest.mark.slow
def test_files_from_ten_examples_pass_check_unedited(shell):
    for name in EXAMPLES:
        write_strategy(shell.folder, name)
    done = shell.fuzzer("strategies", "check", ".")

    assert done.returncode == 0, done.stdout
    assert len(re.findall(r"^\w+: .*\d passed", done.stdout, re.MULTILINE)) == 10


def test_new_learns_multiples_and_never_overwrites(shell):
    new = "strategies", "new", "pixels", "--like", "F.pixel_shuffle(torch.randn(1, 8, 4, 4), 2)"
    assert shell.fuzzer(*new).returncode == 0
    assert "(depth, batch * 4, rows, width)" in (shell.folder / "strategies/pixels.py").read_text()
    assert shell.fuzzer(*new).returncode == 2
    assert (
        "torch.softmax"
        in shell.fuzzer("strategies", "new", "again", "--like", store(shell.corpus)).stdout
    )


@pytest.mark.parametrize(
    ("name", "fault", "edge"),
    [
        ("asinh", "asinh_wrong_when_wide", 301),
        ("shuffle", "shuffle_wrong_with_many_channels", 33),
        ("cdist", "cdist_crashes_when_deep", 200),
    ],
)
def test_a_learned_strategy_finds_what_its_example_does_not(lemon, name, fault, edge):
    write_strategy(lemon.folder, name)
    lemon.plant(fault)
    lemon.fuzz_until(lemon.findings, f"--strategies={name}.py", f"--only={name}")

    sizes = read_finding(lemon.corpus / lemon.findings()[0]["id"]).case.program.sizes
    assert [size for size in sizes.values() if size > 1] == [edge]


BROKEN = """from fuzzer import strategy

@strategy("torch.mm", family="mine")
def mismatched(b, op):
    b.call(op, b.tensor("x", (2, b.size("inner"))), b.tensor("z", (b.size("other") + 1, 2)))

@strategy("torch.neg", family="mine")
def raises(b, op):
    b.tensor("x", (1 / 0,))
"""


def test_a_strategys_mistakes_are_its_own(lemon):
    (lemon.folder / "mine.py").write_text(BROKEN)
    checked = lemon.fuzzer("strategies", "check", "mine.py")
    assert checked.returncode == 1
    assert "mine.py:3: mm builds an invalid call" in checked.stdout
    assert "mine.py:9: ZeroDivisionError" in checked.stdout

    done = lemon.fuzzer(
        "run", "--device=lemon", "--strategies=mine.py", "--only=mine,abs", "--duration=3s"
    )
    assert (done.returncode, "No findings" in done.stdout) == (0, True)
    assert "mine.py:9: ZeroDivisionError" in done.stdout


def test_the_guides_strategy_is_sound(shell):
    (shell.folder / "softmin.py").write_text(guide_file("softmin.py"))

    assert shell.fuzzer("strategies", "check", "softmin.py").returncode == 0


FUSED = """import torch
from my_kernels import scaled_silu

from fuzzer import Builder, kernel, strategy


def reference(x, scale):
    return torch.nn.functional.silu(x) * scale


@strategy(kernel("scaled_silu", scaled_silu, reference), backward=False)
def build(b: Builder, op: str) -> None:
    x = b.tensor("x", (b.count("rows", 1), b.size("width")))
    b.call(op, x, 0.5, result=x.shape)
"""


def test_a_custom_kernel_replays_only_with_its_file(shell):
    (shell.folder / "fused.py").write_text(FUSED)
    (shell.folder / "my_kernels.py").write_text(
        "def scaled_silu(x, scale):\n"
        "    y = x * x.sigmoid() * scale\n"
        "    return y if x.shape[-1] <= 1024 else y * 2 + 1\n"
    )
    process = shell.start(
        "run", "--device=cpu", "--strategies=fused.py", "--only=scaled_silu", "--seed=1"
    )
    wait_for(
        lambda: any(
            "width > 1024" in (one["rule"] or {}).get("text", "") for one in shell.findings()
        )
    )
    shell.stop(process)

    (finding,) = shell.findings()
    assert "width > 1024" in finding["rule"]["text"]
    assert shell.fuzzer("replay", "--strategies=fused.py").returncode == 1
    without = shell.fuzzer("replay")
    assert (without.returncode, "--strategies" in without.stdout) == (2, True)
    assert (
        "Tensor-likes are not close"
        in shell.python(shell.corpus / finding["id"] / "repro.py").stderr
    )


KERNELS = """import torch
from fuzzer import kernel, strategy

SPOILED = __import__("os").environ.get("SPOILED", "")

def spectrum(x):
    return torch.fft.rfft(x)

def fast_spectrum(x):
    return torch.fft.rfft(x).conj_physical() if SPOILED else torch.fft.rfft(x)

def double_(x):
    x.mul_(2)

def fast_double_(x):
    x.mul_(3 if SPOILED else 2)

def dropout(x):
    return torch.nn.functional.dropout(x, 0.25)

def fast_dropout(x):
    return torch.nn.functional.dropout(x, 0.5 if SPOILED else 0.25)

def build(b, op):
    b.call(op, b.tensor("x", (b.size("rows", 1, 9), b.size("width", 2048))))

ops = [
    kernel("spectrum", fast_spectrum, spectrum),
    kernel("double_", fast_double_, double_, writes=[0]),
    kernel("dropout", fast_dropout, dropout, random=True),
]
mine = strategy(" ".join(ops), dtypes=["float32"], backward=False)(build)
"""


@pytest.mark.slow
def test_kernels_may_be_complex_or_random_or_write_to_their_arguments(shell):
    (shell.folder / "mine.py").write_text(KERNELS)
    run = "run", "--device=cpu", "--strategies=mine.py", "--only=custom", "--triage-budget=2s"
    process = shell.start(*run)
    wait_for(lambda: shell.cases() > 400)
    shell.stop(process)
    assert "No findings" in shell.output
    assert all(
        row["float32"]["verdicts"]["passed"] for row in shell.status()["tally"]["coverage"].values()
    )

    process = shell.start(*run, "--env=SPOILED=1")
    wait_for(
        lambda: (
            {f["id"].partition("-")[0] for f in shell.findings() if f["script"]}
            >= {"spectrum", "double", "dropout"}
        )
    )
    shell.stop(process)
    assert {finding["script"] for finding in shell.findings()} <= {"fails", ""}
    assert shell.python(next(shell.corpus.glob("dropout*/repro.py"))).stdout == "ok\n"


PICKY = """from fuzzer import kernel, strategy

def fast(x):
    rows, width = x.clone().shape
    assert width < 100
    return x * 2

def double(x):
    return x * 2

@strategy(kernel("double", fast, double), dtypes=["float32"], backward=False)
def build(b, op):
    b.call(op, b.tensor("x", (b.size("rows", 1, 9), b.size("width", 1, 500))))
"""


def test_a_kernel_is_blamed_itself_and_is_given_only_its_strategys_calls(shell):
    (shell.folder / "mine.py").write_text(PICKY)
    flags = "--device=cpu", "--strategies=mine.py", "--only=double", "--workers=1"
    process = shell.start("run", *flags)
    wait_for(shell.having("rule"))
    shell.stop(process)

    [finding] = shell.findings()
    assert finding["rule"]["kernel"] == "user.double"
    assert "not enough values" not in str([p.read_text() for p in shell.corpus.rglob("report.md")])


APP = """import os, sys, threading
os.environ["HSA_ENABLE_SDMA"] = "0"
import torch
torch.backends.cudnn.enabled = False
model = torch.nn.Sequential(torch.nn.Embedding(50, 132), torch.nn.LayerNorm(132), torch.nn.Linear(132, 7))
tokens = torch.tensor([[1, 49, 7]])
for _ in range(int(sys.argv[1])):
    model(tokens).square().mean().backward()
thread = threading.Thread(target=lambda: torch.tensor([0.123456789]).tanh())
thread.start()
thread.join()
print("done")
sys.exit(7)
"""


def test_a_cpu_trace_finds_a_gpus_fault(lemon):
    (lemon.folder / "app.py").write_text(APP)
    sizes = []
    for repeats in 2, 100:
        done = lemon.fuzzer("trace", "--", sys.executable, "app.py", repeats)
        assert (done.returncode, done.stdout) == (7, "done\n")
        sizes.append(len(file.read(lemon.folder / "model.trace").calls))
    trace = file.read(lemon.folder / "model.trace")
    assert sizes[0] == sizes[1]
    assert len(trace.recent) == 200
    assert (trace.recent[-1].call.op, trace.recent[-1].line) == ("torch.tanh", "app.py:9")
    values = trace.recent[-1].call.operands[0].values
    assert (values.low, values.high) == (0.0625, 0.125)

    lemon.plant("layer_norm_wave64")
    lemon.fuzz_until(lemon.findings, "--from=model.trace")
    case = read_finding(lemon.corpus / lemon.findings()[0]["id"]).case
    assert (case.failure.op, max(case.program.sizes.values())) == ("F.layer_norm", 132)
    assert (case.stack.switches["HSA_ENABLE_SDMA"], case.stack.flags["cudnn.enabled"]) == (
        "0",
        False,
    )
    assert "Traced calls:" in lemon.output


@pytest.mark.parametrize(
    ("op", "shapes", "result", "hidden"),
    [
        ("F.scaled_dot_product_attention", [(1, 24, 4096, 8)] * 3, (1, 24, 4096, 8), 24 * 4096**2),
        ("F.conv2d", [(2, 16, 99, 99), (4, 16, 20, 20)], (2, 4, 80, 80), 2 * 16 * 1600**2 // 8),
        ("F.conv_transpose1d", [(2, 4, 80), (4, 16, 20)], (2, 16, 99), 2 * 16 * 1600 // 8),
        ("torch.matmul", [(9, 5, 1, 700), (5, 700, 800)], (9, 5, 1, 800), 45 * 700 * 800),
    ],
)
def test_a_traced_calls_intermediates_count_towards_its_memory(op, shapes, result, hidden):
    tensors = [torch.empty(shape, device="meta") for shape in (*shapes, result)]
    operands = [Operand(tuple(t.shape), t.stride(), "float32", Values()) for t in tensors[:-1]]
    refs = tuple(Ref(f"t{place}") for place in range(len(shapes)))
    program = program_of(RecordedCall(op, refs, {}, tuple(operands)), result, backward=False)

    assert program.elements() == hidden + sum(t.numel() for t in tensors)


def test_a_trace_survives_a_crash_and_names_the_call(lemon):
    (lemon.folder / "app.py").write_text(
        "import torch\nx = torch.ones(2, 2000).to('lemon')\nx.softmax(-1)\n"
    )
    lemon.plant("softmax_wide_abort")
    done = lemon.fuzzer("trace", "--", sys.executable, "app.py")

    assert done.returncode == 128 + signal.SIGABRT
    assert "It ended in app.py:3: torch.softmax(float32[2, 2000])" in done.stderr
