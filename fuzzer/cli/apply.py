"""`fuzzer apply`"""

import argparse

from fuzzer.app import launching


def main(options: argparse.Namespace) -> int:
    command = launching.command_in(options.command, "apply")
    with (
        launching.boot_folder() as folder,
        launching.launch(command, folder, {}, options.workarounds) as script,
    ):
        return launching.exit_status(launching.wait_for(script))
