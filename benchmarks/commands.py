"""Times the commands that read a corpus, as a user calls them, on 100 and 1,000 findings.

    python benchmarks/commands.py [CORPUS]

The findings are copies of those in CORPUS, or in this checkout's. It exits 1 if a target is missed.
"""

import itertools
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from targets import Targets

from fuzzer.corpus.store import Corpus

FUZZER = Path(sys.executable).with_name("fuzzer")


def seconds(*arguments):
    def once():
        started = time.perf_counter()
        done = subprocess.run([FUZZER, *arguments], capture_output=True)
        assert done.returncode in (0, 1) and not done.stderr, done.stderr
        return time.perf_counter() - started

    return statistics.median(once() for _ in range(3))


def filled(root, source, count):
    for number, folder in zip(range(count), itertools.cycle(Corpus(source).folders())):
        shutil.copytree(folder, root / f"{folder.name}-{number}")
    if (source / ".state").exists():
        shutil.copytree(source / ".state", root / ".state")
    return root


def main():
    source = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent.parent / "corpus"
    targets = Targets()
    targets.at_most("--help", seconds("--help"), 0.3)
    print(f"strategies list: {seconds('strategies', 'list'):.2f}")
    for count in 100, 1000:
        with tempfile.TemporaryDirectory() as folder:
            corpus = filled(Path(folder), source, count)
            where, name = f"--corpus={corpus}", Corpus(corpus).folders()[-1].name
            for command in ["list"], ["list", "--json"], ["status"], ["show", name]:
                title = f"{count} findings, {' '.join(command).removesuffix(name)}"
                targets.at_most(title.strip(), seconds(*command, where), 0.3)
            targets.at_most(f"{count} findings, report", seconds("report", where), 2)
            print(f"{count} findings, compare: {seconds('compare', corpus, corpus):.2f}")
    return targets.exit_status


if __name__ == "__main__":
    sys.exit(main())
