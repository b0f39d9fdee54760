"""The only variables that a finding records, or that a case may set."""

import re
from collections.abc import Mapping

from fuzzer.backends import every

MACHINE_SWITCHES = frozenset(n for one in every().values() for n in one.machine_switches.split())
SWITCHES = MACHINE_SWITCHES | {name for one in every().values() for name in one.switches.split()}
_PLAIN_VALUE = re.compile(r"[\w.,:;=*+\[\]> -]{0,200}", re.ASCII)


def recordable(env: Mapping[str, str]) -> dict[str, str]:
    return {
        name: env[name]
        for name in sorted(SWITCHES)
        if name in env and _PLAIN_VALUE.fullmatch(env[name])
    }


def portable(switches: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in switches.items() if name in SWITCHES - MACHINE_SWITCHES}
