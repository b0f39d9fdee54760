"""Compares each finding's rule with lemon's planted condition, on fresh cases near the planted edge.

    python benchmarks/rules.py CORPUS

The cases come from the strategies, not from the triage that fitted the rule. No fault takes effect:
lemon only notes whether it would have struck. It exits 1 if fewer than 18 rules agree on 95%.
"""

import os
import random
import sys
import tempfile
import warnings
from pathlib import Path

from lemon_run import LEMON

sys.path.insert(0, str(LEMON))
os.environ |= {"LEMON_FAULTS": "", "LEMON_QUIRKS": ""}
warnings.simplefilter("ignore")

import torch  # noqa: F401  (it loads lemon)
from lemon import faults, planted
from msgspec.structs import replace

from fuzzer.corpus.store import Corpus
from fuzzer.generate import catalogue, variants
from fuzzer.generate.strategy import draw_templates, sequences
from fuzzer.program import edits
from fuzzer.program.layouts import SIMPLE_LAYOUTS
from fuzzer.program.progress import Progress
from fuzzer.program.protocol import Avoid, Request
from fuzzer.program.steps import Action, Backward, Ref, Values
from fuzzer.worker.device import Device
from fuzzer.worker.execute import Execution
from fuzzer.worker.watch import Watch

CASES = 200
# For each fault: a strategy, the likeliest dtype, and the sizes or the magnitude at its edge.
EDGES = {
    "linear_wide_segfault": ("linear", "float16", {"in_features": 2048, "out_features": 8192}),
    "softmax_wide_abort": ("softmax", "float32", {"width": 1536}),
    "attention_head_size_poison": ("scaled_dot_product_attention", "float16", {"head_size": 160}),
    "many_uploads_hang": ("upload", "float32", {"width": 2**18, "repeats": 80}),
    "layer_norm_wave64": ("layer_norm", "float32", {"width": 128}),
    "softmax_band": ("softmax", "bfloat16", {"width": 320}),
    "sum_drops_tail": ("sum", "float32", {"width": 513}),
    "bmm_low_precision": ("bmm", "float32", {"inner": 96}),
    "linear_rows_lose_bias": ("linear", "float32", {"rows": 65536}),
    "lookup_index_wraps": ("embedding", "float32", {"entries": 32768}),
    "linear_gapped_weight": ("linear", "float32", {}),
    "download_gapped": ("download", "float32", {}),
    "cast_ignores_offset": ("to", "float32", {}),
    "grouped_conv_channels_last": ("conv2d", "float32", {}),
    "log_softmax_underflows": ("log_softmax", "float32", {"magnitude": 70}),
    "gelu_tanh_nan": ("gelu", "bfloat16", {"magnitude": 11}),
    "rms_norm_squares_in_half": ("rms_norm", "float16", {"magnitude": 270}),
    "attention_mask_ends_early": ("scaled_dot_product_attention", "float32", {"keys": 128}),
    "layer_norm_weight_grad": ("layer_norm", "float16", {"rows": 256}),
    "attention_flaky_tile": ("scaled_dot_product_attention", "float32", {"queries": 64}),
    "cat_after_empty_cache": ("cat", "float32", {}),
    "silu_overwrites_input": ("silu", "float32", {"width": 2048}),
}
STRATEGIES = {one.name: one for one in catalogue.built_in() if not one.giant}


def near(edge, rng):
    steps = (
        rng.randint(-4, 8),
        rng.randint(-2, 6) * 4,
        rng.randint(-2, 4) * 32,
        rng.randint(0, 4) * 64,
    )
    return max(rng.choice([edge + step for step in steps] + [int(edge * rng.uniform(0.7, 1.4))]), 1)


def cases(fault, rng):
    name, dtype, edges = EDGES[fault]
    drawn = (t.program for t in draw_templates(sequences(STRATEGIES[name], ()), 150, 1))
    templates = [
        p
        for p in drawn
        if len(p.calls()) == 1 and edges.keys() - {"magnitude", "repeats"} <= p.sizes.keys()
    ]
    huge = max(edges.values(), default=0) > 8000
    for _ in range(CASES):
        program = variants.plain(
            rng.choice(templates), rng.choice([dtype] * 4 + ["float32", "float16", "bfloat16"])
        )
        sizes = {
            n: near(edges[n], rng)
            if n in edges
            else rng.choice((1, 1, 2) if huge else (1, 2, 2, 3, 5))
            for n in program.sizes
        }
        program = edits.reseeded(edits.with_sizes(program, sizes), rng.randrange(1000))
        for step in program.inputs():
            if "magnitude" in edges and step.name == "x":
                top = edges["magnitude"] * rng.uniform(0.6, 1.6)
                step = replace(step, values=Values(low=-top, high=top, seed=step.values.seed))
            if rng.random() < (0.2 if edges else 0.8) and not step.on_host:
                step = replace(step, layout=rng.choice(SIMPLE_LAYOUTS))
            program = edits.with_step(program, step)
        call = program.calls()[0]
        if "grad" in fault:
            operands = tuple(ref for ref in call.operands() if rng.random() < 0.8) or (Ref("x"),)
            program = edits.with_step(program, replace(call, backward=Backward(operands)))
        if "cache" in fault and rng.random() < 0.5:
            program = replace(program, steps=(Action("release", "empty_cache"), *program.steps))
        yield edits.looped(program, near(80, rng)) if "repeats" in edges else program


class Lemon:
    def __init__(self, folder):
        self.device, self.progress = Device("lemon"), Progress.create(folder / "progress")
        # The flaky fault's condition, without its dice.
        faults.os = type("Always", (), {"urandom": bytes})

    def _run(self, program, avoid=()):
        request, watch = (
            Request(program, judge=False, avoid=avoid),
            Watch(self.device, self.progress, print),
        )
        watch.prepare(request)
        return Execution(request, self.device, watch, self.progress).run()

    def would_strike(self, fault, program):
        (ops, condition), verdicts = planted.FAULTS[fault], []
        faults._state.update(uploads=0, cache_emptied=False)
        planted._active = {op: [lambda call: verdicts.append(condition(call))] for op in ops}
        self._run(program)
        planted._active = {}
        return any(verdicts)

    def predicted(self, rule, program):
        return self._run(program, (Avoid("", rule, True, None),)).verdict == "avoided"


def main():
    good, rng = 0, random.Random(0)
    entries = Corpus(Path(sys.argv[1])).findings(print)
    with tempfile.TemporaryDirectory() as folder:
        lemon = Lemon(Path(folder))
        for fault in EDGES:
            own = (e for e in entries if e.rule and lemon.would_strike(fault, e.case.program))
            rule = next((e.rule for e in own if e.rule.text), None)
            if rule is None:
                print(f"{fault:28} no rule")
                continue
            pairs = [
                (lemon.would_strike(fault, p), lemon.predicted(rule, p)) for p in cases(fault, rng)
            ]
            share, inside = sum(a == b for a, b in pairs) / CASES, sum(a for a, _ in pairs)
            good += share >= 0.95
            print(
                f"{fault:28} {share:6.1%}  ({inside:3} of {CASES} inside)  {rule.text}", flush=True
            )
    print(f"{good} of {len(EDGES)} rules agree on at least 95%")
    return int(good < 18)


if __name__ == "__main__":
    sys.exit(main())
