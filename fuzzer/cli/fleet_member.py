"""What a fleet's agent starts, in a folder that holds its assignment: a run, or a list of devices."""

import contextlib
import sys
from pathlib import Path

from fuzzer import platforms
from fuzzer.cli import collect_seldom, complain, run
from fuzzer.errors import UsageError
from fuzzer.fleet.agent import ASSIGNMENT
from fuzzer.fleet.messages import Assignment
from fuzzer.pool import devices
from fuzzer.pool.launcher import Launcher
from fuzzer.program.codec import unpack


def main() -> int:
    platforms.die_with_parent()
    collect_seldom()
    assignment = unpack(Path(ASSIGNMENT).read_bytes(), Assignment)
    try:
        if sys.argv[1:] != ["devices"]:
            return run.run_with(assignment.settings, supervisors=assignment.supervisors)
        with contextlib.closing(Launcher(assignment.settings.spawn)) as launcher:
            print(*devices.device_names(launcher, assignment.settings), sep="\n")
        return 0
    except UsageError as error:
        complain(error)
        return 2


if __name__ == "__main__":
    sys.exit(main())
