"""What the forkserver loads. Imports only: an op or a device query would poison every fork."""

import contextlib
import gc
import importlib
import os
import warnings

from fuzzer import platforms

platforms.die_with_parent()
warnings.filterwarnings("ignore", "Failed to initialize NumPy")
# The last two are what torch imports lazily in a first backward pass or attention call.
for _name in "fuzzer.worker.serve", "torch.fx.experimental.symbolic_shapes", "torch.nn.attention":
    importlib.import_module(_name)
_torch = importlib.import_module("torch")
_has_gpus = any(getattr(_torch.version, name, None) for name in ("cuda", "hip", "xpu"))
# Meta kernels and decompositions load the compiler, which may look for a GPU as it does.
for _name in os.environ.get("FUZZER_PRELOAD", "").split() + ["torch._dynamo"] * (not _has_gpus):
    with contextlib.suppress(Exception):  # A worker will say why.
        importlib.import_module(_name)
gc.freeze()  # Or each worker's first collection copies every page.
