"""`python -m fuzzer.service.due 23:00` exits 1 if that was over an hour ago.

A scheduler starts a job that was missed in sleep on waking, when the owner wants the machine.
"""

import sys
from datetime import datetime


def is_due(time: str, now: datetime) -> bool:
    hour, minute = map(int, time.split(":"))
    late = ((now.hour - hour) * 60 + now.minute - minute) % (24 * 60)
    return late <= 60


if __name__ == "__main__":
    sys.exit(not is_due(sys.argv[1], datetime.now()))
