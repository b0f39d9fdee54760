"""`fuzzer fix` and `fuzzer apply`, on scripts as users write them."""

import sys

from fuzzer.program.rules import Rule
from fuzzer.program.workarounds import Route, Workaround
from fuzzer.render import workarounds

SECRET = "1.2345678"
APPLICATION = f"""import torch, torch.nn.functional as F

@torch.inference_mode()
def run(device):
    torch.manual_seed(0)
    x = torch.rand(3, 2000).index_fill(1, torch.tensor(0), {SECRET}).to(device)
    for scale in 1, 400:  # Only the second round's values are large enough.
        y = F.log_softmax(x[:, :8] * scale, -1)
    return torch.cat([y.cpu(), x.softmax(-1).cpu()], 1)

torch.testing.assert_close(run("lemon"), run("cpu"), rtol=1e-4, atol=1e-4)
"""
TRAINING = """import torch
model = torch.nn.Sequential(
    torch.nn.Embedding(20, 16), torch.nn.Linear(16, 64), torch.nn.GELU(), torch.nn.LayerNorm(64)
).to("lemon")
optimizer = torch.optim.AdamW(model.parameters(), lr=1.0)
for step in range(10**9):
    tokens = torch.randint(20, (4, 9)).to("lemon")
    with torch.autocast("lemon", dtype=torch.bfloat16):
        loss = torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def command(shell, source):
    (shell.folder / "app.py").write_text(source)
    return "--", sys.executable, "app.py"


def test_it_heals_a_crash_and_a_fault_that_only_later_values_meet(lemon):
    lemon.plant("softmax_wide_abort", "log_softmax_underflows")
    app = command(lemon, APPLICATION)
    done = lemon.fuzzer("fix", "--triage-budget=4s", *app)

    assert done.returncode == 0, done.stderr
    assert "runs the script up to" in done.stderr.splitlines()[0]
    assert {(one["title"], one["source"]) for one in lemon.findings()} == {
        ("log_softmax: gives wrong values", "app.py:8"),
        ("softmax: crashes", "app.py:9"),
    }
    for path in lemon.corpus.rglob("*.*"):
        assert path.is_dir() or SECRET[:7].encode() not in path.read_bytes()
    assert lemon.fuzzer("apply", *app).returncode == 0


def test_check_names_a_wrong_call_and_changes_nothing(lemon):
    lemon.plant("log_softmax_underflows")
    done = lemon.python("-m", "fuzzer", "fix", "--check", *command(lemon, APPLICATION))

    assert done.returncode == 1
    assert "app.py:8: log_softmax: wrong" in done.stderr
    assert "AssertionError" in done.stderr  # The script got the wrong result.
    assert [path.name for path in lemon.folder.iterdir()] == ["app.py"]


def test_a_training_run_that_never_ends_is_right_on_a_healthy_device(lemon):
    lemon.env["LEMON_QUIRKS"] = "all"
    done = lemon.python("-m", "fuzzer", "fix", "--calls=600", *command(lemon, TRAINING))

    assert done.returncode == 0, done.stderr
    assert "checked calls on Lemon" in done.stderr
    assert not (lemon.folder / "workarounds.py").exists()


def test_a_script_that_computes_nothing_is_no_all_clear(shell):
    done = shell.fuzzer("fix", *command(shell, "print('hello')"))

    assert (done.returncode, done.stdout) == (3, "hello\n")


def test_the_module_warns_once_on_another_stack(shell):
    route = Route("id", "wrong", "cpu", Rule("neg", ()), Workaround("contiguous", whole=True))
    module = workarounds.render((route,), versions={"torch": "1.0"})
    (shell.folder / "workarounds.py").write_text(module)
    done = shell.fuzzer("apply", *command(shell, "import torch; -(-torch.ones(2)); exit(7)"))

    assert done.returncode == 7
    assert done.stderr.count("verified on another stack: torch is") == 1
