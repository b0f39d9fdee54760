"""The actor on a node. It starts the ordinary supervisor, and carries findings to and from it."""

import contextlib
import os
import subprocess
import sys

from fuzzer.corpus import arrivals
from fuzzer.corpus.reading import DATA
from fuzzer.corpus.store import Corpus
from fuzzer.fleet.messages import Assignment, Files, News, Question
from fuzzer.pool import janitor
from fuzzer.program.codec import pack, unpack
from fuzzer.program.steps import short_name
from fuzzer.supervisor import journal

ASSIGNMENT = "assignment"
_MEMBER = sys.executable, "-m", "fuzzer.cli.fleet_member"


class Agent:
    def __init__(self) -> None:
        self._folder = janitor.scratch_folder()
        self._corpus, self._log = Corpus(self._folder / "corpus"), self._folder / "log"
        self._env = {name: value for name, value in os.environ.items() if name != "RAY_AUTH_TOKEN"}
        self._was_stopped = False

    def devices(self, assignment: bytes) -> bytes:
        """A name on each line. Ray knows only the cards that their vendors support."""
        self._unpack(assignment)
        command = [*_MEMBER, "devices"]
        done = subprocess.run(command, cwd=self._folder, env=self._env, capture_output=True)
        if done.returncode:
            raise RuntimeError(_last_line(done.stderr))
        return done.stdout

    def start(self, assignment: bytes) -> bytes:
        self._unpack(assignment)
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                _MEMBER, cwd=self._folder, env=self._env, stdout=subprocess.DEVNULL, stderr=log
            )
        return b""

    def news(self, packed: bytes) -> bytes:
        question = unpack(packed, Question)
        for place, files in question.shared.items():
            arrivals.leave(self._corpus, place, files)
        if question.stop and not self._was_stopped:  # A second signal could kill it as it exits.
            self._was_stopped = True
            self._process.terminate()
        exit_status = self._process.poll()  # First, so that its last news is complete.
        versions, changed = self._findings(question.versions)
        status = self._corpus.state / "status.json"
        running = {short_name(c.op) for one in journal.running(self._corpus) for c in one.calls()}
        return pack(
            News(
                versions,
                changed,
                status.read_bytes() if status.exists() else b"",
                sorted(running),
                exit_status,
                _last_line(self._log.read_bytes()) if exit_status else "",
            )
        )

    def _unpack(self, packed: bytes) -> None:
        (self._folder / ASSIGNMENT).write_bytes(packed)
        for name, content in unpack(packed, Assignment).files.items():
            (self._folder / name).parent.mkdir(exist_ok=True)
            (self._folder / name).write_bytes(content)

    def _findings(self, known: dict[str, str]) -> tuple[dict[str, str], dict[str, Files]]:
        """If one moves as we look, it might be in neither place, so we look again."""
        while True:
            with contextlib.suppress(FileNotFoundError):
                folders, versions, changed = self._corpus.folders(), {}, {}
                for folder in folders:
                    place = folder.relative_to(self._corpus.root).as_posix()
                    paths = [path for path in sorted(folder.iterdir()) if path.name in DATA]
                    versions[place] = str([path.stat().st_mtime_ns for path in paths])
                    if versions[place] != known.get(place):
                        changed[place] = {path.name: path.read_bytes() for path in paths}
                if self._corpus.folders() == folders:
                    return versions, changed


def _last_line(output: bytes) -> str:
    return output.decode(errors="replace").strip().rpartition("\n")[2][:300]
