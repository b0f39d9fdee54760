"""The limit: runs and judges the programs that a real run kept. It prints checked steps a second."""

import importlib
import sys
import time
from pathlib import Path

import torch

from fuzzer.corpus.status import Tally
from fuzzer.program.codec import unpack
from fuzzer.program.progress import Progress
from fuzzer.program.protocol import Request
from fuzzer.worker.device import Device
from fuzzer.worker.execute import Execution
from fuzzer.worker.watch import Watch

torch.set_num_threads(1)
kept = Path(sys.argv[1])
requests = [unpack(bytes.fromhex(line), Request) for line in kept.read_text().split()[:-1]]
device = Device("cpu")
progress = Progress.create(kept.with_suffix(".progress"))
watch = Watch(device, progress, print)
importlib.import_module("fuzzer.worker.forkserver")  # The head start that a worker gets.
print("ready", flush=True)
sys.stdin.readline()  # All loops start together.
started = time.monotonic()
outcomes = [Execution(request, device, watch, progress).run() for request in requests]
seconds, tally = time.monotonic() - started, Tally()
for outcome in outcomes:
    tally.add(outcome)
print(tally.checked / seconds)
