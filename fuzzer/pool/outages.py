"""Which of the cases that failed as a device went down took it down. The others only stood by."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

from fuzzer.backends import messages
from fuzzer.corpus.finding import Key
from fuzzer.pool.sharing import DeviceLock
from fuzzer.program.cases import Case
from fuzzer.program.outcomes import Failure
from fuzzer.program.stacks import Stack

_SETTLING_SECONDS = 3.0  # For the other workers to come to their own failures.
_TOGETHER_SECONDS = 0.01


@dataclass(eq=False)
class Suspect:
    """A fatal failure, until the device is known to have survived it."""

    case: Case
    span: tuple[float, float]  # Of the phase in which it failed.
    studied: Key | None = None  # The finding that triage was running it for.
    familiar: bool = False  # The device has survived this very failure before.


class Watcher:
    """Hears of outages, before anyone waits for their end."""

    def took_down(self, suspect: Suspect) -> None: ...

    def stood_by(self, suspect: Suspect) -> None: ...

    def came_back(self, stack: Stack) -> None: ...


def likeliest(suspects: Sequence[Suspect]) -> Suspect:
    """A bystander fails later than the culprit, or in a call that it began later."""
    news = [suspect for suspect in suspects if not suspect.familiar] or suspects
    first = min(suspect.span[1] for suspect in news)

    def innocence(suspect: Suspect) -> tuple[bool, bool, float]:
        began, ended = suspect.span
        return not is_own_doing(suspect.case.failure), ended > first + _TOGETHER_SECONDS, began

    return min(news, key=innocence)


def is_own_doing(failure: Failure) -> bool:
    """Another worker's fault gives errors, hangs and the driver's aborts, but no plain crash."""
    return failure.symptom == "crash" and messages.meaning(failure.message)[0] != "device fault"


class Outages:
    def __init__(self, sharing: DeviceLock) -> None:
        self.watcher = Watcher()
        self.suspects: list[Suspect] = []
        self._sharing, self._lock = sharing, threading.Lock()
        self._culprits: dict[int, Suspect] = {}

    def blames(self, suspect: Suspect, outage: int) -> bool:
        with self._lock:
            if outage not in self._culprits:
                self._sharing.wait_until_idle(_SETTLING_SECONDS)
                self._culprits = {outage: likeliest(self.suspects[:])}
                self.watcher.took_down(self._culprits[outage])
            guilty = self._culprits[outage] is suspect
        if not guilty and not is_own_doing(suspect.case.failure):
            self.watcher.stood_by(suspect)
        return guilty
