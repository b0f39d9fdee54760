"""A fleet's night: assign the devices, gather their findings, and pass them on."""

import contextlib
import os
import random
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
import structlog
from msgspec.structs import replace

from fuzzer.corpus import status as status_file
from fuzzer.corpus.finding import now
from fuzzer.corpus.status import Node, Status, Tally
from fuzzer.errors import UsageError
from fuzzer.files import read_limited
from fuzzer.fleet.cluster import Cluster, Lost
from fuzzer.fleet.combining import Combiner, Sighting
from fuzzer.fleet.member import SILENCE_SECONDS, Member, active
from fuzzer.fleet.messages import Assignment
from fuzzer.ops.custom import files_at
from fuzzer.program.codec import pack
from fuzzer.settings import Settings, seconds
from fuzzer.supervisor.keeper import Keeper

log = structlog.get_logger()
_TICK = 0.5
_SEEDS_APART = 1000
_DEVICE = re.compile(r"[a-z_]\w{0,30}(:\d{1,3})?", re.ASCII)


def assignment_from(settings: Settings) -> Assignment:
    """The files that the settings name travel with them."""
    files: dict[str, bytes] = {}

    def shipped(path: str | Path) -> str:
        files[name := f"{len(files)}/{Path(path).name}"] = read_limited(Path(path))
        return name

    paths = {
        k: shipped(v) for k in ("setup", "workarounds", "trace") if (v := getattr(settings, k))
    }
    strategies = list(map(shipped, files_at(settings.strategies)))
    own = {"corpus": "corpus", "baseline": None, "fail_on_finding": False}
    return Assignment(replace(settings, strategies=strategies, **paths, **own), files)


class Fleet:
    def __init__(self, settings: Settings, keeper: Keeper) -> None:
        self._assignment, self.keeper = assignment_from(settings), keeper
        seed = random.randrange(10**9) if settings.seed is None else settings.seed
        started = psutil.Process().create_time()
        self.status = Status(os.getpid(), started, now(), seed, seconds(settings.duration))
        self.interrupted = False  # Signal handlers set this, and nothing else.
        self._combiner = Combiner(keeper.findings)
        self._members: list[Member] = []
        self._absent: list[Node] = []

    def run(self, cluster: Cluster, on_tick: Callable[[], object]) -> None:
        for node, devices in self._devices(cluster).items():
            for device in devices:
                seed = self.status.seed + _SEEDS_APART * len(self._members)
                settings = replace(self._assignment.settings, devices=[device], seed=seed)
                own = replace(self._assignment, settings=settings, supervisors=len(devices))
                self._members.append(Member(node, device, cluster.agent_on(node), own))
        log.info("fuzzing", devices=len(self._members), seed=self.status.seed)
        while members := active(self._members):
            time.sleep(_TICK)
            changes = [member.listen(self.interrupted) for member in members]
            if any(changes):
                combined = self._combiner.combined(self._sightings())
                self.keeper.apply(lambda _, new: new, combined)
                self._share()
            self._publish()
            on_tick()
        self.status.ended = "stopped early" if self.interrupted else "finished"
        self._publish()

    def _devices(self, cluster: Cluster) -> dict[str, list[str]]:
        """`NODE=DEVICE` is for one node. If only such are given, the other nodes are left alone."""
        given = [name.rpartition("=")[::2] for name in self._assignment.settings.devices]
        if unknown := {node for node, _ in given if node} - set(map(str.lower, cluster.nodes)):
            raise UsageError(f"no node {min(unknown)!r}; there are {', '.join(cluster.nodes)}")
        devices = {}
        for node in cluster.nodes:
            own = [device for where, device in given if where == node.lower()]
            devices[node] = own or [device for where, device in given or [("", "all")] if not where]
        return devices | dict(
            self._discovered(cluster, {n: d for n, d in devices.items() if "all" in d})
        )

    def _discovered(
        self, cluster: Cluster, wanted: dict[str, list[str]]
    ) -> Iterator[tuple[str, list[str]]]:
        remotes = {node: cluster.agent_on(node) for node in wanted}
        for node, remote in remotes.items():
            settings = replace(self._assignment.settings, devices=wanted[node])
            remote.ask("devices", pack(replace(self._assignment, settings=settings)))
        deadline = time.monotonic() + SILENCE_SECONDS
        for node, remote in remotes.items():
            with contextlib.closing(remote):
                try:
                    while (answer := remote.answer()) is None:
                        if self.interrupted or time.monotonic() > deadline:
                            break
                        time.sleep(_TICK / 5)
                    names = (answer or b"").decode(errors="replace").split()[:64]
                    if not names or not all(map(_DEVICE.fullmatch, names)):
                        raise Lost("it named no device")
                except Lost as error:
                    names = []
                    self._absent.append(Node(node, "all", f"not tested: {error}", 0, False))
            yield node, names

    def _sightings(self) -> Iterator[Sighting]:
        for member in self._members:
            for finding in member.findings.values():
                yield Sighting(finding, struck=finding.count > 0)

    def _share(self) -> None:
        findings = self.keeper.findings
        for finding in (one for one in findings.all("confirmed") if one.case.program.steps):
            is_stored = finding.key in findings.stored
            has_rule = finding.rule or finding.site is None  # Or there is nothing to steer by.
            for member in active(self._members):
                stack = member.stack
                if (
                    stack
                    and stack.type == finding.case.stack.type
                    and finding.id not in member.given
                ):
                    if is_stored or (has_rule and not finding.state_on(stack)):
                        member.give(finding)

    def _publish(self) -> None:
        status, tally = self.status, Tally()
        theirs = [member.status for member in self._members if member.status]
        for one in theirs:
            tally.include(one.tally)
        status.tally, status.ops = tally, sorted({op for one in theirs for op in one.ops})
        status.elapsed = max((one.elapsed for one in theirs), default=0)
        status.cases_per_second = sum(one.cases_per_second for one in theirs if not one.ended)
        status.stacks = [member.stack for member in self._members if member.stack]
        status.nodes = [*(member.row() for member in self._members), *self._absent]
        status.doing = f"fuzzing on {len(active(self._members))} of {len(status.nodes)} devices"
        status.findings = [finding.id for finding in self.keeper.findings.seen()]
        self.keeper.flush()
        status_file.write(self.keeper.corpus, status)
