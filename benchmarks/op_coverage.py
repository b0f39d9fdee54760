"""The share of torch's OpInfo names that a default run really checks, on the CPU.

    python benchmarks/op_coverage.py [SECONDS]

A name counts once the oracle has given a verdict on a call of it. It lists the others with their
reasons, and exits 1 under 95%, or if the first pass over all ops took over a minute. It also says how
many of the generated attention calls CUDA's fused kernels would accept.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tools"))

import opinfo

from fuzzer.generate import catalogue
from fuzzer.generate.room import Room
from fuzzer.generate.schedule import Schedule
from fuzzer.program.sizes import shape_of

JUDGED = {"passed", "failed", "imprecise"}
ATTENTION = "F.scaled_dot_product_attention"


def run(seconds):
    """The ops that were judged, and how soon every op had been tried."""
    with tempfile.TemporaryDirectory() as corpus:
        command = [sys.executable, "-m", "fuzzer", "run", "--device=cpu", f"--corpus={corpus}"]
        status, first_pass, started = Path(corpus, ".state/status.json"), None, time.monotonic()
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen([*command, f"--duration={seconds}s"], **quiet) as process:
            while process.poll() is None and first_pass is None:
                time.sleep(0.5)
                seen = json.loads(status.read_text()) if status.exists() else None
                if seen and seen["ops"] and set(seen["ops"]) <= seen["tally"]["coverage"].keys():
                    first_pass = time.monotonic() - started
        coverage = json.loads(status.read_text())["tally"]["coverage"]
    verdicts = {
        op: {v for cell in cells.values() for v in cell["verdicts"]}
        for op, cells in coverage.items()
    }
    return verdicts, first_pass


def kernel_for(program):
    """By the conditions in torch's sdp_utils.cpp, for an A100."""
    call = program.calls()[0]
    inputs = [program.step(ref.name) for ref in call.operands()]
    shapes = [shape_of(step.shape, program.sizes) for step in inputs]
    query, key, value = shapes[:3]
    dtype = call.autocast or program.dtype
    dense = all(step.layout.strides(shape)[-1] == 1 for step, shape in zip(inputs, shapes))
    if call.attention == "MATH" or len(query) != 4 or not dense or dtype == "float64":
        return "none"
    causal = call.kwargs.get("is_causal")
    if (
        dtype != "float32"
        and len(inputs) == 3
        and query[-1] == value[-1] <= 256
        and (not causal or query[2] == key[2])
    ):
        return "causal flash over more than 64 tokens" if causal and query[2] > 64 else "flash"
    alignment = 4 if dtype == "float32" else 8
    is_aligned = query[-1] % alignment == value[-1] % alignment == 0
    return "memory-efficient" if is_aligned and query[1] == key[1] else "none"


def attention_kernels():
    schedule, kernels = Schedule(catalogue.select(catalogue.built_in(), [ATTENTION]), 0), Counter()
    while kernels.total() < 5000:
        batch = schedule.next_batch(Room(2**34, 2**34))
        schedule.charge(
            batch, batch.tier.longest / 10 * len(batch.programs) + 0.01, len(batch.programs) + 1
        )
        kernels.update(map(kernel_for, batch.programs * (batch.tier.kind == "usual")))
    return ", ".join(
        f"{count / kernels.total():.1%} {name}" for name, count in kernels.most_common()
    )


def main():
    verdicts, first_pass = run(int(sys.argv[1]) if sys.argv[1:] else 60)
    names = [name for name in opinfo.names() if not opinfo.reason_for(name, opinfo.OUTSIDE)]
    checked = [name for name in names if JUDGED & verdicts.get(opinfo.op_for(name), set())]
    for name in opinfo.names():
        if name not in checked:
            seen = verdicts.get(opinfo.op_for(name))
            why = opinfo.reason_for(name, opinfo.OUTSIDE | opinfo.LEFT_OUT)
            print(
                f"{name}: {why or (f'it was only {sorted(seen)}' if seen else 'the run did not reach it')}"
            )
    share = len(checked) / len(names)
    backward = sum(
        bool(JUDGED & verdicts.get(f"{opinfo.op_for(name)} backward", set())) for name in names
    )
    print(
        f"Checked {len(checked)} of the {len(names)} names that compute on dense tensors ({share:.1%}),"
    )
    print(f"and the backward passes of {backward}. OpInfo has {len(opinfo.names())} names in all.")
    print(
        f"Every op had been tried after {first_pass:.0f} s."
        if first_pass
        else "Some ops were never tried."
    )
    print(f"Attention's fused kernels: {attention_kernels()}.")
    return int(share < 0.95 or not first_pass or first_pass > 60)


if __name__ == "__main__":
    sys.exit(main())
