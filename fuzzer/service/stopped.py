"""`python -m fuzzer.service.stopped CORPUS` clears the journal of a run that was killed.

systemd kills the janitor along with the supervisor, and the next reboot would then pass for a freeze.
"""

import contextlib
import sys
from pathlib import Path

from fuzzer.corpus.store import Corpus
from fuzzer.errors import UsageError
from fuzzer.supervisor import journal

if __name__ == "__main__":
    with contextlib.suppress(UsageError), (corpus := Corpus(Path(sys.argv[1])).require()).locked():
        journal.forget_this_boot(corpus)
