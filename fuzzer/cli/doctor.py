"""`fuzzer doctor`"""

import argparse
import contextlib
import random
import time

from fuzzer.cli import logs, printable
from fuzzer.cli.common import settings_from
from fuzzer.generate import catalogue, variants
from fuzzer.generate.spending import spend
from fuzzer.generate.strategy import draw_templates, sequences
from fuzzer.pool import devices
from fuzzer.pool.launcher import Launcher
from fuzzer.pool.pool import CannotOpen, DeviceGone, Pool
from fuzzer.pool.process import Stopped
from fuzzer.pool.runner import Runner
from fuzzer.program.flags import changed_flags
from fuzzer.program.protocol import Request
from fuzzer.program.steps import FLOAT_TYPES

_OPS = """F.linear torch.bmm torch.softmax F.layer_norm F.rms_norm F.group_norm F.batch_norm
    F.scaled_dot_product_attention F.gelu F.silu torch.add torch.sum torch.cat F.embedding
    torch.sort F.interpolate F.max_pool2d F.conv2d""".split()
_SECONDS = 50


def main(options: argparse.Namespace) -> int:
    settings = settings_from(options)
    settings.give_up = "1s"
    devices.check_setup(settings)
    logs.configure()
    with contextlib.closing(Launcher(spawn=settings.spawn)) as launcher:
        try:
            names = devices.device_names(launcher, settings)
            return max(_examine(devices.make_pool(launcher, settings, name)) for name in names)
        except (CannotOpen, DeviceGone) as error:
            print(printable(f"The device does not open: {error}"))
            return 1


def _examine(pool: Pool) -> int:
    started, rng, healthy, checked = time.monotonic(), random.Random(0), True, False
    with contextlib.closing(Runner(pool)) as runner:
        runner.ready()
        _describe(pool, time.monotonic() - started)
        print(f"\n{'':30}" + "".join(f"{dtype:14}" for dtype in FLOAT_TYPES).rstrip())
        strategies = {one.op: one for one in catalogue.built_in() if not one.giant}
        with pool.launcher.stopping_after(max(_SECONDS - (time.monotonic() - started), 10)):
            for strategy in map(strategies.__getitem__, _OPS):
                template, cells = draw_templates(sequences(strategy, ()), 1, 0)[0], []
                for dtype in FLOAT_TYPES:
                    program = variants.plain(spend(template, 2**13, 2**14, rng), dtype)
                    try:
                        outcome = runner.run(Request(program), wait="long")
                    except Stopped:
                        cells.append("no time")
                        continue
                    healthy &= outcome.failure is None or outcome.failure.symptom == "imprecise"
                    checked |= outcome.verdict == "passed"
                    cells.append(
                        outcome.failure.symptom.upper() if outcome.failure else outcome.verdict
                    )
                print(
                    f"{strategy.name:30}" + "".join(f"{cell:14}" for cell in cells).rstrip(),
                    flush=True,
                )
    print("\nThat was one small case for each cell. For the rest: fuzzer run --duration 10m")
    return int(not (healthy and checked))


def _describe(pool: Pool, seconds: float) -> None:
    stack = pool.stack
    rows = {
        "device": f"{stack.name} ({stack.device}), opened in {seconds:.1f} s",
        "architecture": stack.architecture or "not reported",
        **stack.versions,
        "free memory": f"{stack.free_memory / 2**30:.1f} GiB"
        if stack.free_memory
        else "the host's",
        "GPU variables": " ".join(f"{k}={v}" for k, v in stack.switches.items()) or "none",
        "flags": " ".join(f"{k}={v}" for k, v in changed_flags(stack.flags).items()) or "defaults",
        "workers": "spawned" if pool.launcher.spawn else "forked",
    }
    print(printable("\n".join(f"{name:15}{value}" for name, value in rows.items())))
    if stack.automatic_cpu:
        print("This torch is built for the CPU only.")
