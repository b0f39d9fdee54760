"""From a fault to a module that mends an application."""

import json

from conftest import TESTS, wait_for

from fuzzer.program.rules import Condition, Rule
from fuzzer.program.workarounds import Route, Workaround
from fuzzer.render import workarounds

APPLICATION = """
import threading, torch, torch.nn.functional as F
host = torch.rand(3, 2000)
x = host.to("lemon").requires_grad_()
results = [torch.softmax(x, -1), F.softmax(x, dim=-1), x.softmax(-1), torch.nn.Softmax(-1)(x)]
results.append(F.softmin(-x, dim=-1))  # It reaches the kernel from inside.
thread = threading.Thread(target=lambda: results.append(x.softmax(-1)))
thread.start()
thread.join()
assert len(results) == 6 and all(torch.allclose(y.cpu(), host.softmax(-1)) for y in results)
results[0].square().sum().backward()
host.requires_grad_().softmax(-1).square().sum().backward()
assert torch.allclose(x.grad.cpu(), host.grad, atol=1e-9)
norm = torch.nn.LayerNorm(256)
expected = norm(host[:, :256])
assert torch.allclose(norm.to("lemon")(x[:, :256]).cpu(), expected, atol=1e-5)
"""


def test_the_module_mends_every_spelling_in_every_thread(lemon):
    lemon.plant("softmax_wide_abort", "layer_norm_wave64")
    only = "--only=F.softmax,layer_norm"
    lemon.fuzz_until(lemon.having("script", 2), only, "--dtype=fp32")
    (tensors,) = [json.loads(path.read_text()) for path in lemon.corpus.glob("*/tensors.json")]
    assert tensors["got"]["values"] != tensors["expected"]["values"]
    assert "2 faults found" in (lemon.corpus / "report.html").read_text()

    assert "avoids 2 of 2" in lemon.fuzzer("workarounds").stdout
    assert {finding["workaround"]["kind"] for finding in lemon.findings()} == {"formula"}
    assert "from fuzzer" not in (lemon.folder / "workarounds.py").read_text()
    assert lemon.python("-c", APPLICATION).returncode != 0
    mended = lemon.python("-c", "import workarounds" + APPLICATION)
    assert mended.returncode == 0, mended.stderr
    assert lemon.fuzzer("replay", "--workarounds=workarounds.py").returncode == 0
    explained = lemon.fuzzer("explain", "layer_norm", "--triage-budget=20s").stdout
    assert "width > 128 and width % 4 == 0" in explained
    assert "Workaround: write the op out" in explained

    log = lemon.folder / "struck"
    lemon.env["LEMON_LOG"] = str(log)
    (lemon.corpus / ".state/status.json").unlink()
    process = lemon.fuzz(only, "--workarounds=workarounds.py")
    wait_for(lambda: lemon.cases() > 100)
    lemon.stop(process)
    assert not log.exists()
    assert not any(finding["fixed_on"] for finding in lemon.findings())


def module(shell, kernel, workaround, *conditions):
    route = Route("id", 'a """ headline\nimport os', "lemon", Rule(kernel, conditions), workaround)
    (shell.folder / "workarounds.py").write_text(workarounds.render((route,), ["other: wrong"]))


def test_a_switch_is_set_or_said_to_be_late(lemon):
    lemon.plant("many_uploads_hang")
    module(lemon, "upload", Workaround("switch", "HSA_ENABLE_SDMA=0"))
    uploads = "for _ in range(100): torch.zeros(2**18).to('lemon')"

    early = lemon.python("-c", f"import workarounds, torch\n{uploads}")
    assert (early.returncode, "too late" in early.stderr) == (0, False)
    assert (
        "too late for HSA_ENABLE_SDMA=0" in lemon.python("-c", "import torch, workarounds").stderr
    )
    assert "# NOT AVOIDED\n# other: wrong" in (lemon.folder / "workarounds.py").read_text()


def test_hooks_on_copies_and_arithmetic_leave_scalars_as_they_were(lemon):
    lemon.plant("cast_ignores_offset")
    offset = Condition("source.offset", "in", (True,))
    script = """import workarounds, torch
x = torch.arange(5.0).to("lemon")
assert x[1:].half().tolist() == [1, 2, 3, 4]
assert (x.int() * 0.5).dtype == (x[1] * 0.1).dtype == (x * 3).dtype == torch.float32
assert torch.equal(x.half() * 0.1, (x * 0.1).half())"""
    module(lemon, "copy", Workaround("contiguous"), offset)
    with (lemon.folder / "workarounds.py").open("a") as file:
        file.write("reroute('mul', 'lemon', [lambda f: False], contiguous)\n")

    done = lemon.python("-c", script)
    assert done.returncode == 0, done.stderr


def test_chunks_are_halved_until_they_are_outside_the_rule(lemon):
    lemon.plant("linear_rows_lose_bias")
    module(lemon, "mm", Workaround("halves", "rows"), Condition("mat1.shape[-2]", ">", (65536,)))
    script = """import workarounds, torch
layer, x = torch.nn.Linear(2, 3), torch.rand(300_000, 2)
expected = layer(x)
assert torch.allclose(layer.to("lemon")(x.to("lemon")).cpu(), expected, atol=1e-6)"""

    assert lemon.python("-c", script).returncode == 0
    assert lemon.python("-c", script.replace("workarounds, ", "")).returncode == 1


def test_a_rerouted_call_has_every_effect_of_the_original(lemon):
    done = lemon.python(TESTS / "rerouted.py")

    assert done.stdout == "ok", done.stderr
