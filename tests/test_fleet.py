import importlib.util
import ipaddress
import json
import subprocess
import sys

import psutil
import pytest
from conftest import TESTS, running, wait_for
from msgspec.structs import replace
from programs import case, unary

from fuzzer.corpus.finding import Result, new_finding
from fuzzer.corpus.store import data_files
from fuzzer.errors import UsageError
from fuzzer.fleet.combining import Combiner, Sighting
from fuzzer.fleet.messages import finding_in
from fuzzer.program.stacks import Stack
from fuzzer.program.steps import Call, Program
from fuzzer.supervisor.findings import Findings

needs_ray = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray")
SMALL = "--workers=1", "--dtype=float32", "--triage-budget=16s", "--seed=1"


def seen_on(node, state="fails", op="torch.exp", name="Card"):
    stack = Stack("cuda", name, node=node)
    finding = new_finding("confirmed", case(unary(op), stack=stack))
    count = int(state == "fails")
    return Sighting(replace(finding, results=(Result(stack, state),), count=count), bool(count))


def combined(*sightings, stored=()):
    return list(Combiner(Findings.at_start(stored, None)).combined(sightings).by_key.values())


def test_one_fault_on_many_nodes_is_one_finding_and_two_faults_stay_two():
    exp, neg = combined(seen_on("a"), seen_on("b"), seen_on("b", op="torch.neg"))[::-1]

    assert (exp.count, exp.nodes) == (2, "cuda on a, cuda on b")
    assert (neg.count, neg.nodes) == (1, "cuda on b")


def test_a_card_is_singled_out_only_by_its_twins():
    [odd] = combined(seen_on("a", "passes"), seen_on("b"), seen_on("c", "passes"))
    [other] = combined(seen_on("a", "passes", name="Another card"), seen_on("b"))

    assert odd.nodes == "only cuda on b, while 2 just like it pass: suspect the card"
    assert other.nodes == "cuda on b"


def test_a_stored_fault_is_fixed_only_by_the_node_that_had_it():
    stored = [seen_on("a").finding]

    assert not combined(seen_on("b", "passes"), stored=stored)[0].fixed_on
    assert combined(seen_on("a", "fixed"), stored=stored)[0].fixed_on
    assert combined(stored=stored) == stored


def test_what_a_node_sends_is_a_strangers():
    finding = seen_on("a").finding
    files = data_files(replace(finding, imports="import os; os.abort()"))
    assert finding_in(finding.id, files).imports == ""

    loads = replace(finding.case, program=Program((Call("y", "torch.load", ("x",)),)))
    for place, sent in (
        ("../outside", files),
        ("unconfirmed", files),
        (finding.id, files | {"../repro.py": b""}),
        (finding.id, data_files(replace(finding, case=loads))),
    ):
        with pytest.raises(UsageError):
            finding_in(place, sent)


def test_without_ray_it_says_what_to_install(shell):
    (shell.folder / "ray.py").write_text("raise ImportError")
    done = shell.fuzzer("fleet", "--only=neg")

    assert (done.returncode, "torch-gpu-fuzzer[fleet]" in done.stderr) == (2, True)
    assert not shell.corpus.exists()


@pytest.mark.parametrize("address", ["127.0.0.1:1", "head", "127.0.0.1:port"])
def test_a_wrong_address_is_refused_at_once(shell, address):
    done = shell.fuzzer("fleet", "--only=neg", f"--address={address}")

    assert (done.returncode, f"no Ray cluster at {address}" in done.stderr) == (2, True)


@needs_ray
def test_a_local_cluster_keeps_to_loopback_and_leaves_nothing_behind(lemon):
    lemon.plant("layer_norm_wave64")
    process = lemon.start("fleet", "--only=F.layer_norm", *SMALL)
    wait_for(lambda: lemon.having("rule")() or process.poll() is not None)
    family = [head := psutil.Process(process.pid), *head.children(recursive=True)]
    sockets = [one for one in psutil.net_connections() if one.pid in {p.pid for p in family}]
    hosts = {
        ipaddress.ip_address(end.ip) for one in sockets for end in (one.laddr, one.raddr) if end
    }
    lemon.stop(process)

    assert hosts
    assert all((getattr(host, "ipv4_mapped", None) or host).is_loopback for host in hosts)
    assert lemon.findings()[0]["id"].startswith("layer_norm-wrong")
    wait_for(lambda: not running(family), 20)


@needs_ray
@pytest.mark.slow
def test_three_nodes_share_one_corpus_and_survive_a_death(lemon):
    common, own = "layer_norm_wave64", "sum_drops_tail"
    nodes = f"ash={common}", f"beech={common}", f"cedar={common},{own}"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, TESTS / "rack.py", *nodes], env=lemon.env, **pipes
    ) as rack:
        told = json.loads(rack.stdout.readline())
        flags = "fleet", f"--address={told['address']}", "--device=lemon", *SMALL
        stranger = lemon.fuzzer(*flags, **told["env"] | {"RAY_AUTH_TOKEN": "guess"})
        assert (stranger.returncode, "token" in stranger.stderr) == (2, True)

        lemon.env |= told["env"]
        process = lemon.start(*flags, "--only=F.layer_norm,torch.sum")

        def states():
            assert process.poll() is None, lemon.output
            found = lemon.findings()
            return [{r["stack"]["node"]: r["state"] for r in one["results"]} for one in found]

        everywhere = dict.fromkeys(("ash", "beech", "cedar"), "fails")
        wanted = [everywhere, {"ash": "passes", "beech": "passes", "cedar": "fails"}]
        wait_for(lambda: states() == wanted, 240)
        print("cedar", file=rack.stdin, flush=True)
        wait_for(lambda: "lost" in lemon.status()["nodes"][2]["state"])
        assert states() == wanted
        lemon.stop(process, status=4)

    assert "cedar (lemon)" in lemon.output
    assert "lost: the node died, while running" in lemon.output
    page = (lemon.corpus / "report.html").read_text()
    assert "only lemon on cedar, while 2 just like it pass: suspect the card" in page
