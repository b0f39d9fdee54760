"""Traces three real models, and checks their calls on lemon. It needs `pip install transformers`.

python benchmarks/models.py FOLDER
"""

import re
import subprocess
import sys
import time
from pathlib import Path

from lemon_run import lemon_env

MODELS = "distilbert/distilgpt2", "microsoft/resnet-50", "openai/whisper-tiny"
SCRIPT = """
import sys, time, torch, transformers as t
name = sys.argv[1]
torch.manual_seed(0)
if "gpt2" in name:
    model, tokens = t.AutoModelForCausalLM.from_pretrained(name), torch.tensor([[464, 2068, 7586, 21831]])
    options = dict(max_new_tokens=20, min_new_tokens=20, pad_token_id=0)
    work = lambda: model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)
elif "resnet" in name:
    model = t.AutoModelForImageClassification.from_pretrained(name)
    work = lambda: model(torch.rand(1, 3, 224, 224))
else:
    model = t.WhisperForConditionalGeneration.from_pretrained(name)
    work = lambda: model.generate(torch.rand(1, 80, 3000), max_new_tokens=5)
started = time.perf_counter()
with torch.no_grad():
    for _ in range(int(sys.argv[2])):
        work()
print(f"{time.perf_counter() - started:.3f}")
"""
FUZZER = sys.executable, "-m", "fuzzer"


def output_of(*command, env=None):
    return subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout


def main():
    folder = Path(sys.argv[1])
    folder.mkdir()
    (script := folder / "app.py").write_text(SCRIPT)
    sound = True
    for name in MODELS:
        trace, app = folder / f"{Path(name).name}.trace", (sys.executable, script, name)
        traced = float(output_of(*FUZZER, "trace", f"--output={trace}", "--", *app, "1"))
        run = *FUZZER, "run", "--device=lemon", f"--from={trace}"
        if "gpt2" in name:
            size, plain = trace.stat().st_size, float(output_of(*app, "1"))
            output_of(*FUZZER, "trace", f"--output={trace}", "--", *app, "3")
            print(
                f"{name}: {traced} s traced, {plain} s plain; {size} bytes, {trace.stat().st_size} after 3 runs"
            )
            corpus, started = folder / "faulty", time.monotonic()
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            with subprocess.Popen(
                [*run, f"--corpus={corpus}", "--duration=30s"],
                env=lemon_env("layer_norm_wave64"),
                **quiet,
            ) as process:
                while process.poll() is None and not list(corpus.glob("layer_norm-*")):
                    time.sleep(0.2)
                process.terminate()
                print(
                    f"{name}: {[p.name for p in corpus.glob('*-*')]} after {time.monotonic() - started:.0f} s"
                )
            sound &= traced <= 3 * plain and any(corpus.glob("layer_norm-*"))
        summary = output_of(
            *run, f"--corpus={trace.with_suffix('')}", "--duration=20s", env=lemon_env("")
        )
        print(f"{name}:\n{summary}", flush=True)
        sound &= "No findings" in summary and float(re.search(r"\(([\d.]+)%\)", summary)[1]) >= 95
    return int(not sound)


if __name__ == "__main__":
    sys.exit(main())
