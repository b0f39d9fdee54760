"""Renders workarounds.py: one module that needs only torch."""

import ast
import re
import textwrap
import tokenize
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from fuzzer import syntax
from fuzzer.corpus.finding import Finding
from fuzzer.errors import UsageError
from fuzzer.program.rules import CALLS, Condition, Rule
from fuzzer.program.workarounds import Route, Workaround, formula_for, switches_of
from fuzzer.render.source import definitions_for

_FUNCTIONS = {"formula": "written_out", "contiguous": "contiguous", "cpu": "on_cpu"}
MARK = b"Written by `fuzzer workarounds`"
# Kernels may pad head sizes, and under autocast have other dtypes.
_SHARED = re.compile(
    r"is_causal|(query|key|value|input)\.(shape\[-2\]|rows|batches)|input\.shape\[-1\]"
)
_VALUE_MARGIN = 0.25  # Thresholds on float values are approximate.
_HEADER = '''"""Workarounds for this GPU stack's faults. Import this module first, before torch.

Written by `fuzzer workarounds`. It reroutes only the calls that match a rule: see ROUTES, at the end.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import os
import platform
import sys
import threading
import warnings

SWITCHES = {switches}

for _name, _value in SWITCHES.items():
    if os.environ.get(_name) != _value and "torch" in sys.modules:
        warnings.warn(
            f"torch is already imported, so it may be too late for {{_name}}={{_value}}. "
            "Import workarounds first, or set the variable before Python starts.",
            stacklevel=2,
        )
    os.environ[_name] = _value

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten'''


def routes_of(findings: Iterable[Finding]) -> tuple[Route, ...]:
    return tuple(
        route_of(one, one.workaround)
        for one in findings
        if one.workaround and (one.rule or one.site)
    )


def route_of(finding: Finding, workaround: Workaround) -> Route:
    rule = finding.rule
    if rule is None or workaround.whole:
        rule = Rule(finding.site.kernel.name if finding.site else rule.kernel if rule else "", ())
    return Route(finding.id, finding.headline, finding.case.stack.type, rule, workaround)


def render(
    routes: tuple[Route, ...], unavoided: Sequence[str] = (), versions: Mapping[str, str] = {}
) -> str:
    """`versions`: of the stack on which they were verified."""
    check = [f"warn_if_changed({dict(versions)!r})"] * bool(versions)
    code = "\n\n".join([*check, *map(_route, routes)])
    notes = ["# NOT AVOIDED", *(_comment(line) for line in unavoided)] if unavoided else []
    header = _HEADER.format(switches=switches_of(routes))
    parts = [header, *definitions_for(code), f"# ROUTES\n\n{code}", "\n".join(notes)]
    return "\n\n\n".join(filter(None, parts)).rstrip() + "\n"


def avoided_in(source: str) -> set[str]:
    """The ids of the findings that a module has routes for."""
    routes = source.partition("\n# ROUTES\n")[2].partition("\n# NOT AVOIDED\n")[0]
    return set(re.findall(r"^# (?!Workaround:)(\S[^:\n]*):", routes, re.MULTILINE))


def switches_in(path: Path) -> dict[str, str]:
    """Read, not run: a worker needs them before it imports torch."""
    try:
        with tokenize.open(path) as file:
            statements = syntax.parse(file.read()).body
        for statement in statements:
            match statement:
                case ast.Assign([ast.Name("SWITCHES")], value):
                    return {str(name): str(v) for name, v in ast.literal_eval(value).items()}
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (SyntaxError, ValueError, AttributeError) as error:
        raise UsageError(f"{path} is not a workarounds module: {error}") from None
    return {}


def _comment(text: str) -> str:
    plain = "".join(c if c.isprintable() else " " for c in text)
    return textwrap.fill(plain, 100, initial_indent="# ", subsequent_indent="#   ")


def _route(route: Route) -> str:
    workaround, rule = route.workaround, route.rule
    comments = [
        _comment(f"{route.finding}: {route.headline}"),
        _comment(f"Workaround: {workaround}."),
    ]
    if workaround.kind in ("switch", "flag"):
        return "\n".join([*comments, *workaround.flag_statements()])
    function = _FUNCTIONS.get(workaround.kind, "sum_in_halves")
    if workaround.kind == "dtype":
        function = f"functools.partial(in_dtype, dtype=torch.{workaround.detail})"
    elif workaround.kind == "halves" and workaround.detail != "dim":
        function = f"functools.partial(in_halves, axis={workaround.detail!r})"
    hooked = (workaround.kind == "formula" and formula_for(rule.kernel)) or rule.kernel
    clauses = [[c for c in clause if _is_checked(c, route, hooked)] for clause in rule.clauses]
    tests = [" and ".join(map(_test, clause)) for clause in clauses]
    arguments = [
        repr(hooked),
        repr(route.device),
        f"[{', '.join(f'lambda f: {test}' for test in tests)}]" if all(tests) else "None",
        function,
    ]
    arguments += ["reads_values=True"] * any(c.needs_values() for clause in clauses for c in clause)
    return "\n".join([*comments, "reroute(", *(f"    {argument}," for argument in arguments), ")"])


def _is_checked(condition: Condition, route: Route, hooked: str) -> bool:
    """Leaving a condition out reroutes more calls, which is safe."""
    if hooked != route.rule.kernel:  # The public call has only some of its kernel's arguments.
        parts = re.split(" [*/-] ", condition.feature)
        return not condition.needs_values() and all(_SHARED.fullmatch(part) for part in parts)
    if "." in route.rule.kernel:  # Callers may pass any other argument by position or by name.
        return (
            all(part.startswith("arg0.") for part in re.split(" [*/-] ", condition.feature))
            and "requires_grad" not in condition.feature
            and not condition.needs_values()
            and not isinstance(
                condition.values[0], bool
            )  # A layout, which the device may not know.
        )
    # Reading values waits for the device, which costs more than any workaround that stays on it.
    return condition.feature != CALLS and (
        not condition.needs_values() or route.workaround.kind == "cpu"
    )


def _test(condition: Condition) -> str:
    term = f"f({condition.feature!r})" + f" % {condition.modulus}" * bool(condition.modulus)
    value = condition.values[0]
    if condition.test in ("in", "not in"):
        if len(condition.values) > 1:
            return f"{term} {condition.test} {condition.values!r}"
        return f"{term} {'==' if condition.test == 'in' else '!='} {value!r}"
    if condition.needs_values() and isinstance(value, float):
        value += abs(value) * (-_VALUE_MARGIN if ">" in condition.test else _VALUE_MARGIN)
    test = f"{term} {condition.test} {value!r}"
    return f"({term} is None or {test})" if condition.needs_values() else test
