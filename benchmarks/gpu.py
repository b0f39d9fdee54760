"""Tries the fuzzer on a healthy GPU, in under 8 minutes. It provokes no hang.

    python benchmarks/gpu.py FOLDER [--device cuda]

It exits 1 if a planted fault is missed, or if the healthy GPU gives a finding: take that for a false
alarm until its repro.py proves otherwise. Imprecise results, bugs that the CPU shares or that upstream
knows, and all findings on the CPU itself are only listed.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

from fuzzer.corpus import status
from fuzzer.corpus.store import Corpus

HERE = Path(__file__).resolve().parent
FUZZER = sys.executable, "-m", "fuzzer"
TF32 = (
    "import torch\ntorch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = {}\n"
)


def fuzz(title, corpus, device, seconds, *flags):
    """Prints how the run went, and returns its findings and its count of passed steps."""
    print(f"\n## {title}", flush=True)
    flags = f"--device={device}", f"--corpus={corpus}", f"--duration={seconds}s", "--seed=1", *flags
    with corpus.with_suffix(".log").open("w") as log:
        env = os.environ | {"PLANTED_DEVICE": device}
        subprocess.run([*FUZZER, "run", *flags], env=env, stderr=log, check=True)
    ended = status.read(Corpus(corpus))
    tally = ended.tally
    doubtful = tally.steps.get("inconclusive", 0) / max(tally.checked, 1)
    print(
        f"{tally.checked / ended.elapsed:.0f} checked steps a second, {doubtful:.2%} inconclusive"
    )
    return Corpus(corpus).findings(print), tally.steps.get("passed", 0)


def healthy(folder, device):
    findings = []
    for allowed in True, False:
        (setup := folder / f"tf32_{allowed}.py").write_text(TF32.format(allowed))
        corpus = setup.with_suffix("")
        findings += fuzz(f"TF32 allowed: {allowed}", corpus, device, 50, f"--setup={setup}")[0]
    regions = "--only=streams,graphs,compile"
    return findings + fuzz("Regions", folder / "regions", device, 30, regions)[0]


def workloads(folder, device):
    trace = folder / "workloads.trace"
    script = sys.executable, HERE / "workloads.py", device, *"12345", "--full"
    subprocess.run([*FUZZER, "trace", f"--output={trace}", "--", *script], check=True)
    flags = f"--from={trace}", "--workers=2"
    return fuzz("The five workloads at full size", folder / "workloads", device, 70, *flags)[0]


def planted(folder, device):
    """Whether both faults are found at their edges, and fuzzing goes on."""
    flags = f"--setup={HERE / 'gpu_faults.py'}", "--only=neg,relu", "--dtype=float32"
    findings, passed = fuzz("Planted faults", folder / "planted", device, 45, *flags)
    rules = {f.rule.kernel: f for f in findings if f.rule}
    names = rules["neg"].launched if "neg" in rules else ()
    print(f"Kernel names: {', '.join(names) or 'none; the profiler does not see this device'}")
    edges = {"neg": "> 1000", "relu": "> 2000"}
    found = all(op in rules and edge in rules[op].rule.text for op, edge in edges.items())
    return found and passed > 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="cuda")
    options, started = parser.parse_args(), time.monotonic()
    folder, device = options.folder, options.device
    folder.mkdir(parents=True)
    findings = healthy(folder, device) + workloads(folder, device)
    findings = [one for one in findings if not one.is_apart and not one.reported]
    detected = planted(folder, device)
    print(f"\nFindings without planted faults: {len(findings)}", *(one.id for one in findings))
    print(f"Planted faults found, and recovered from: {'yes' if detected else 'NO'}")
    print(f"It took {time.monotonic() - started:.0f} s.")
    return int(not detected or (bool(findings) and device != "cpu"))


if __name__ == "__main__":
    sys.exit(main())
