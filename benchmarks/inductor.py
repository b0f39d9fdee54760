"""Plants a wrong lowering in Inductor, and checks that it is found and shrunk. It needs a C++ compiler.

python benchmarks/inductor.py FOLDER
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

SETUP = """
from torch._inductor.codegen.cpp import CppOverrides, CppVecOverrides

for overrides in CppOverrides, CppVecOverrides:
    overrides.exp = staticmethod(lambda x, exp=overrides.exp: exp(f"({x} + {x})"))
"""


def main():
    folder = Path(sys.argv[1]).absolute()
    folder.mkdir()
    (folder / "setup.py").write_text(SETUP)
    env = os.environ | {
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "cache")
    }  # Or it would keep the bug.
    command = [
        sys.executable,
        "-m",
        "fuzzer",
        "run",
        "--device=cpu",
        "--only=compile",
        "--workers=1",
    ]
    started, found = time.monotonic(), []
    with subprocess.Popen(
        [*command, "--setup=setup.py", "--duration=10m"], cwd=folder, env=env
    ) as run:
        while run.poll() is None and not (found := list(folder.glob("corpus/*/finding.json"))):
            time.sleep(1)
        run.terminate()
    for path in found:
        print(f"After {time.monotonic() - started:.0f} s: {json.loads(path.read_text())['title']}")
        print(path.with_name("repro.py").read_text())
    return int(not any("torch.compile" in path.read_text() for path in found))


if __name__ == "__main__":
    sys.exit(main())
