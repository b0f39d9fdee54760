"""What real models' largest calls cost the host, and whether a small fault in them is still caught.

    python benchmarks/large.py

Each call runs in a process of its own, on the CPU, and the device's time is taken off. The comparison is
with the same oracle on a whole float64 copy. It exits 1 if a target is missed.
"""

import contextlib
import dataclasses
import math
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
from targets import Targets

from fuzzer.backends import generic
from fuzzer.generate.room import Room
from fuzzer.ops import calls
from fuzzer.oracle import checksum
from fuzzer.oracle.reference import Reference
from fuzzer.program.progress import Progress
from fuzzer.program.protocol import Request
from fuzzer.program.steps import Call, Input, Program, Ref, Values
from fuzzer.worker.device import Device
from fuzzer.worker.execute import Execution
from fuzzer.worker.watch import Watch

GB = 10**9


def program(op, shapes, result, *args, dtype="bfloat16", tiles=0, work=0, scratch=0, **kwargs):
    values = Values("integers", -9, 9) if dtype == "int8" else Values()
    inputs = [
        Input(f"x{n}", shape, values=Values(values.kind, values.low, values.high, n))
        for n, shape in enumerate(shapes)
    ]
    args = (*(Ref(one.name) for one in inputs), *args)
    call = Call("y", op, args, kwargs, result, work, scratch, tiles=tiles)
    return Program((*inputs, call), dtype=dtype)


def attention(heads, tokens, dtype, **kwargs):
    shape, scores = (1, heads, tokens, 128), heads * tokens**2
    sized = {"work": scores * 256, "scratch": scores, "dtype": dtype}
    return program("F.scaled_dot_product_attention", [shape] * 3, shape, **sized, **kwargs)


def linear(tokens, inner, out):
    shapes = (tokens, inner), (out, inner), (out,)
    return program("F.linear", shapes, (tokens, out), work=tokens * inner * out)


ROWS, SCORES = (8192, 3840), (1, 24, 512, 2048)
BY_WORK = {"linear": linear(1024, 3840, 11520), "attention": attention(12, 2048, "bfloat16")}
BY_BYTES = {
    "softmax": program("torch.softmax", [SCORES], SCORES, dim=-1, dtype="float32"),
    "layer_norm": program("F.layer_norm", [ROWS], ROWS, ROWS[1:]),
    "silu": program("F.silu", [ROWS], ROWS, dtype="float16"),
    "add": program("torch.add", [ROWS, ROWS], ROWS, dtype="float16"),
}
GIANT = program("torch.add", [(33, 1024)], (33, 1024), 3, dtype="int8", tiles=2**31 // 33792 + 2)


def spoil_a_tile(result):
    result[0, 17, 3000:3016, 32:48] *= 1.25


def wrap_past_2_31(result):
    assert result.numel() > 2**31
    result.view(-1)[2**31 :] = result.view(-1)[: result.numel() - 2**31].clone()


def run(one, whole=False, fault=None):
    """The verdict, the host's seconds, and the process's peak bytes."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as patches:
        if whole:
            patches.enter_context(mock.patch.object(Reference, "cutting", lambda *_: None))
            patches.enter_context(mock.patch.object(checksum, "applies", lambda _: False))
        device, progress = Device("cpu"), Progress.create(Path(folder, "progress"))
        device.is_host = False  # So it is judged as a GPU is.
        device.numerics = dataclasses.replace(device.numerics, is_host=False)
        usual = calls.Binding.run

        def faulty(binding, function):
            return usual(binding, spoiling(function) if progress.phase == "kernel" else function)

        def spoiling(function):
            return lambda *args, **kwargs: (fault(y := function(*args, **kwargs)), y)[1]

        if fault:
            tiled = calls.Binding.run_tiled
            patches.enter_context(mock.patch.object(calls.Binding, "run", faulty))
            patches.enter_context(
                mock.patch.object(
                    calls.Binding, "run_tiled", lambda b, f, n: tiled(b, spoiling(f), n)
                )
            )
        started = time.perf_counter()
        outcome = Execution(Request(one), device, Watch(device, progress, print), progress).run()
        seconds = time.perf_counter() - started - progress.device_seconds
    return outcome.verdict, seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def apart(*args):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(run, args)


def gigabytes(one):
    elements = sum(math.prod(step.shape) for step in one.steps)
    return elements * getattr(torch, one.dtype).itemsize / GB


def main():
    os.environ |= generic.BACKEND.worker_defaults
    targets = Targets()
    for unit, programs, amount in (
        ("GFLOP", BY_WORK, lambda one: 2 * one.calls()[0].work / GB),
        ("GB", BY_BYTES, gigabytes),
    ):
        for name, one in programs.items():
            (verdict, ours, _), (_, whole, _) = apart(one), apart(one, True)
            assert verdict == "passed"
            each = f"{1000 * ours / amount(one):.3g} ms for each {unit}"
            targets.at_most(f"{name}, {each}, against a whole copy", ours / whole, 1 / 3)
    for dtype in "float32", "bfloat16":
        one = attention(24, 4096, dtype)
        verdict, seconds, peak = apart(one)
        targets.holds(f"{dtype} attention is let run in 4 GB", Room(4 * GB, 8 * GB).holds(one))
        targets.holds("  and passes", verdict == "passed")
        targets.at_most("  seconds of judging", seconds, 5)
        targets.at_most("  GB in the process", peak / GB, 4)
        targets.holds(
            "  fails with one tile of 16 x 16 a quarter off",
            apart(one, False, spoil_a_tile)[0] == "failed",
        )
    targets.holds("over 2^31 elements pass", apart(GIANT)[0] == "passed")
    targets.holds("  and fail if offsets wrap", apart(GIANT, False, wrap_past_2_31)[0] == "failed")
    return targets.exit_status


if __name__ == "__main__":
    sys.exit(main())
