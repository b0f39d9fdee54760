"""A set-up file that changes what workers do, as SPEED_HOOK says. Its notes go in SPEED_NOTES."""

import os
import time

from fuzzer.program.codec import pack
from fuzzer.program.outcomes import Checked, Outcome
from fuzzer.worker.execute import Execution

run = Execution.run
notes = os.open(os.environ["SPEED_NOTES"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
is_first = True


def keep(self):
    """Keeps every program, for the bare loop."""
    os.write(notes, pack(self._request).hex().encode() + b"\n")
    return run(self)


def idle(self):
    """Passes every step without running it."""
    program = self._request.program
    steps = [call.op for call in program.calls() for _ in range(2 if call.backward else 1)]
    return Outcome("passed", checked=tuple(Checked(op, program.dtype, "passed") for op in steps))


def crash(self):
    """Aborts in the kernel of every float16 call. Notes the times of fuzzing, and not of triage."""
    global is_first
    request = self._request
    fuzzing = request.judge and not request.careful and not request.focus
    if fuzzing and is_first:
        os.write(notes, f"start {time.time()}\n".encode())
    is_first = False
    forward = self._forward

    def aborting(call, operands):
        result = forward(call, operands)  # Steering may stop it here.
        if request.program.dtype == "float16":
            os.write(notes, f"crash {time.time()}\n".encode() * fuzzing)
            os.abort()
        return result

    self._forward = aborting
    return run(self)


Execution.run = globals()[os.environ["SPEED_HOOK"]]
