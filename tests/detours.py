"""Run on lemon: with all of its kernels rerouted, every op must still give right answers."""

import functools
import random
import sys
import tempfile
import warnings
from pathlib import Path

import torch

from fuzzer.generate import catalogue, variants
from fuzzer.generate.spending import spend
from fuzzer.generate.strategy import draw_templates, sequences
from fuzzer.ops.table import OPS
from fuzzer.program.progress import Progress
from fuzzer.program.protocol import Focus, Request
from fuzzer.program.workarounds import formula_for
from fuzzer.runtime import rerouting
from fuzzer.worker.device import Device
from fuzzer.worker.serve import answer
from fuzzer.worker.watch import Watch

warnings.simplefilter("ignore")
DETOURS = {
    "cpu": rerouting.on_cpu,
    "contiguous": rerouting.contiguous,
    "dtype": functools.partial(rerouting.in_dtype, dtype=torch.float32),
    "formula": rerouting.written_out,
}
device, progress = Device("lemon"), Progress.create(Path(tempfile.mkdtemp(dir="."), "progress"))
launched, problems, tried, rng = [], [], 0, random.Random(0)
watch = Watch(device, progress, launched.append)

for strategy in catalogue.built_in():
    if strategy.giant or strategy.region or "." not in strategy.op:
        continue
    [template] = draw_templates(sequences(strategy, ()), 1, 0)
    dtype = "float16" if "float16" in template.dtypes else template.dtypes[0]
    program = variants.with_gradients(
        variants.plain(spend(template, 2**8, 2**12, rng), dtype), template
    )
    launched.clear()
    focus = Focus(program.calls()[-1].name)
    if answer(Request(program, focus=focus), device, watch, progress).verdict != "passed":
        continue
    kernels = {one.name for one in launched if "." not in one.name} - {"upload", "download", "copy"}
    for kind, detour in DETOURS.items():
        if kind == "dtype" and OPS[strategy.op].own_dtype:
            continue
        hooked = set(filter(None, map(formula_for, kernels))) if kind == "formula" else kernels
        for kernel in hooked:
            rerouting.reroute(kernel, "lemon", None, detour)
        outcome = answer(Request(program), device, watch, progress) if hooked else None
        tried += bool(hooked)
        if outcome and outcome.verdict != "passed":
            why = outcome.failure.message if outcome.failure else outcome.reason
            problems.append(f"{strategy.op}, {kind}: {outcome.verdict}: {why[:130]}")
        for routes in rerouting._ROUTES.values():
            routes.clear()
sys.stdout.write("\n".join(problems) or ("ok" if tried > 1500 else f"only {tried} were tried"))
