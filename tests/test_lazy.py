"""A backend that others wrote, whose tensors have no address: torch's own `lazy`."""

import sys

import pytest
import torch
from conftest import wait_for

pytestmark = pytest.mark.skipif(
    not torch.__version__.startswith("2.13"), reason="its bugs are 2.13's"
)
BUGS = {
    "pixel_shuffle: gives wrong values",
    "std backward: gives no gradient",
    "batch_norm: gives wrong values",
    "rand: a random result is drawn again when it is used",
}


def test_its_real_bugs_are_found_and_their_scripts_run(shell):
    ops = "--only=F.pixel_shuffle,torch.std,F.batch_norm,torch.rand", "--dtype=float32"
    process = shell.start("run", "--device=lazy", *ops, "--seed=1", "--triage-budget=3s")

    def proved():
        return {finding["title"] for finding in shell.findings() if finding["script"] == "fails"}

    wait_for(lambda: proved() >= BUGS)
    shell.stop(process)

    script = next(shell.corpus.glob("pixel_shuffle-*/repro.py"))
    assert shell.python(script, "cpu").stdout == "ok\n"
    assert "fuzzer error" not in shell.status()["tally"]["steps"]


def test_its_sound_ops_pass_in_every_layout_after_a_set_up_file_has_started_it(shell):
    (shell.folder / "start.py").write_text("import torch._lazy.ts_backend as b\nb.init()")
    ops = "--only=neg,add_,transpose,cat,relu"
    process = shell.start(
        "run", "--device=lazy", ops, "--setup=start.py", "--seed=1", "--workers=1"
    )
    wait_for(lambda: shell.cases() > 400)
    shell.stop(process)

    assert "No findings" in shell.output
    assert shell.status()["tally"]["steps"]["passed"] > 300


def test_a_script_on_it_can_be_traced(shell):
    script = (
        "import torch._lazy.ts_backend as b, torch; b.init(); torch.ones(3).to('lazy').exp().cpu()"
    )
    done = shell.fuzzer("trace", "--", sys.executable, "-c", script)

    assert done.returncode == 0, done.stderr
    assert "torch.exp(float32[3])" in shell.fuzzer("trace", "--show=model.trace").stdout
