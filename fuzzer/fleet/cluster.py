"""Joins a Ray cluster, or starts a private one. Only this file knows of Ray."""

import contextlib
import importlib
import logging
import os
import re
import secrets
import socket
from collections.abc import Iterator
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

from fuzzer.errors import UsageError
from fuzzer.fleet.agent import Agent

# Ray hides GPUs from an actor that has reserved none, and it can't reserve a card that it doesn't know.
_SHOW_GPUS = {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
# Ray takes a VFIO device for a TPU, and then asks Google's metadata server about it.
NO_TPUS = {"TPU": 0}


class Lost(Exception):
    """The actor is gone, or its call raised."""


def _ray() -> Any:
    try:
        return importlib.import_module("ray")
    except ImportError:
        raise UsageError("a fleet needs Ray: pip install 'torch-gpu-fuzzer[fleet]'") from None


@contextlib.contextmanager
def loopback_only() -> Iterator[None]:
    """A cluster that starts inside this talks to no other machine. Ray must not be imported yet."""
    os.environ |= {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        # Despite its name it holds on Linux too. Or Ray finds its address by a route to 8.8.8.8.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    # Even with no dashboard and no usage reports, that server probes three clouds' metadata.
    with mock.patch.object(_ray()._private.node.Node, "start_api_server"):
        yield


def _check_reachable(address: str) -> None:
    """Ray would keep trying for minutes."""
    try:
        place = urlsplit(address if "://" in address else f"//{address}")
        if not (place.hostname and place.port):
            raise ValueError("write it as HOST:PORT, or auto")
        socket.create_connection((place.hostname, place.port), 5).close()
    except (OSError, ValueError) as error:
        raise UsageError(f"no Ray cluster at {address}: {error}") from None


@contextlib.contextmanager
def joined(address: str | None) -> Iterator["Cluster"]:
    quiet = {"log_to_driver": False, "logging_level": logging.ERROR}
    if address not in (None, "auto"):
        _check_reachable(str(address))
    os.environ.setdefault("RAY_AUTH_MODE", "token")
    with contextlib.nullcontext() if address else loopback_only():
        ray = _ray()
        own = {"num_cpus": 1, "object_store_memory": 2**27, "resources": NO_TPUS}
        try:
            ray.init(address or "local", **quiet, **({} if address else own))
        except Exception as error:
            raise UsageError(f"cannot use the Ray cluster: {error}") from None
    try:
        yield Cluster(ray)
    finally:
        ray.shutdown()


class Cluster:
    def __init__(self, ray: Any) -> None:
        self._ray, self._actor = ray, ray.remote(Agent)
        self.nodes: dict[str, str] = {}  # Ray's id, by our name.
        alive = (node for node in ray.nodes() if node["Alive"])
        for name, node in sorted((_name_of(node), node["NodeID"]) for node in alive):
            names = (name, *(f"{name}-{n}" for n in range(2, len(self.nodes) + 2)))
            self.nodes[next(one for one in names if one not in self.nodes)] = node

    def agent_on(self, node: str) -> "Remote":
        strategies = self._ray.util.scheduling_strategies
        actor = self._actor.options(
            num_cpus=0,
            scheduling_strategy=strategies.NodeAffinitySchedulingStrategy(self.nodes[node], False),
            runtime_env={"env_vars": _SHOW_GPUS},
        )
        return Remote(self._ray, actor.remote())


def _name_of(node: dict[str, Any]) -> str:
    is_named = node["NodeName"] != node["NodeManagerAddress"]
    return re.sub(r"[^\w.-]", "_", node["NodeName" if is_named else "NodeManagerHostname"])[:64]


class Remote:
    """An agent on its node. It has one question open at a time, and never makes us wait."""

    def __init__(self, ray: Any, actor: Any) -> None:
        self._ray, self._actor, self._asked = ray, actor, None

    def ask(self, method: str, *arguments: bytes) -> None:
        self._asked = getattr(self._actor, method).remote(*arguments)

    def answer(self) -> bytes | None:
        """None while there is none yet. It is empty if the node is out of reach for now."""
        errors = self._ray.exceptions
        if not self._ray.wait([self._asked], timeout=0)[0]:
            return None
        try:
            return bytes(self._ray.get(self._asked))
        except errors.ActorUnavailableError:
            return b""
        except errors.RayError as error:
            has_raised = isinstance(error, errors.RayTaskError) or "Traceback" in str(error)
            last_line = str(error).strip().rpartition("\n")[2][:200]
            raise Lost(last_line if has_raised else "the node died") from None

    def close(self) -> None:
        self._ray.kill(self._actor)
