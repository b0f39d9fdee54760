"""What `fuzzer fix` and its workarounds cost. It needs `pip install transformers`.

    python benchmarks/fix_cost.py FOLDER

It exits 1 if a target is missed.
"""

import statistics
import subprocess
import sys
import time
from pathlib import Path

from lemon_run import lemon_env

GENERATE = """
import sys, time, torch, transformers
device, count = sys.argv[1], int(sys.argv[2])
model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(device)
tokens = torch.tensor([[464, 3139, 286, 4881, 318, 257, 1748, 326]]).to(device)
options = dict(max_new_tokens=count, min_new_tokens=count, pad_token_id=0)
started = time.perf_counter()
model.generate(tokens, attention_mask=torch.ones_like(tokens), **options).cpu()
print(time.perf_counter() - started)
"""
FAULTS = """
import torch
from lemon import device
from lemon.planted import fault

@fault("addmm")
def deep_product(call):
    return call.out.neg_ if call.args[1].shape[1] > 2048 else None

@fault("mm")
def wide_product(call):
    return device.segfault if call.args[1].shape[1] > 32768 else None

@fault("tanh")
def large_tanh(call):
    return (lambda: call.out.masked_fill_(call.args[0] > 44.4, torch.nan)) if (call.args[0] > 44.4).any() else None
"""
HOOKED = """
import timeit, torch
from fuzzer.runtime.rerouting import on_cpu, reroute
a = torch.ones(2, 2)
def microseconds():
    return min(timeit.repeat(lambda: torch.mm(a, a), number=5000, repeat=9)) * 200
plain = microseconds()
reroute("mm", "cpu", [lambda feature: feature("mat1.numel") > 99], on_cpu)
print(microseconds() - plain)
"""
FUZZER = sys.executable, "-m", "fuzzer"


def timed(*command, env=None):
    """The whole command's seconds, and the number that it printed."""
    started = time.perf_counter()
    done = subprocess.run(command, cwd=sys.argv[1], env=env, stdout=subprocess.PIPE, check=True)
    return time.perf_counter() - started, float(done.stdout.split()[-1])


def main():
    (folder := Path(sys.argv[1]).absolute()).mkdir()
    (folder / "app.py").write_text(GENERATE)
    (folder / "faults.py").write_text(FAULTS)
    app = sys.executable, "app.py"
    hook = timed(sys.executable, "-c", HOOKED)[1]
    print(f"A hooked call that is not rerouted: {hook:.1f} µs more")
    plain, checked = (
        timed(*way, *app, "cpu", "100") for way in ((), (*FUZZER, "fix", "--check", "--"))
    )
    print(f"100 tokens: {plain[0]:.1f} s, and {checked[0]:.1f} s with --check")
    print(f"Of that, generating: {plain[1]:.1f} s, and {checked[1]:.1f} s")
    healthy = lemon_env("", LEMON_QUIRKS="")
    faulty = lemon_env("all", LEMON_QUIRKS="", LEMON_CATALOGUE=str(folder / "faults.py"))
    timed(*FUZZER, "fix", "--", *app, "lemon", "12", env=faulty)
    well, healed = (
        statistics.median(timed(*way, *app, "lemon", "30", env=env)[1] for _ in range(3))
        for way, env in (((), healthy), ((*FUZZER, "apply", "--"), faulty))
    )
    print(f"Generating 30 tokens on lemon: {well:.2f} s when healthy, {healed:.2f} s when healed")
    return int(hook >= 10 or checked[0] > 3 * plain[0] or healed > 2 * well)


if __name__ == "__main__":
    sys.exit(main())
