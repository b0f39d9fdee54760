"""A Ray cluster on loopback, with a node for each NAME=FAULTS. It prints what a client needs.

Each line of its input names a node to kill.
"""

import importlib
import json
import os
import sys

import psutil

from fuzzer.fleet.cluster import NO_TPUS, loopback_only

with loopback_only():
    rack, nodes = importlib.import_module("ray.cluster_utils").Cluster(), {}
    for name, faults in (word.split("=") for word in sys.argv[1:]):
        os.environ["LEMON_FAULTS"] = faults
        nodes[name] = rack.add_node(node_name=name, resources=NO_TPUS, include_dashboard=False)
try:
    env = {name: value for name, value in os.environ.items() if name.startswith("RAY_")}
    print(json.dumps({"address": rack.address, "env": env}), flush=True)
    for name in sys.stdin:
        raylet = psutil.Process(nodes[name.strip()].all_processes["raylet"][0].process.pid)
        for process in raylet, *raylet.children(recursive=True):
            process.kill()
finally:
    rack.shutdown()
