"""Copies definitions out of our own source for scripts that stand alone, without importing torch."""

import ast
import functools
import re
from pathlib import Path

from fuzzer import syntax

_PACKAGE = Path(__file__).parent.parent
_HELPERS = tuple(
    f"runtime/{name}.py"
    for name in ("recipes", "formulas", "definitions", "composites", "regions", "patterns")
)
_REROUTING = (
    "program/rules.py",
    "runtime/features.py",
    "runtime/kernels.py",
    "runtime/rerouting.py",
    "runtime/versions.py",
)


@functools.cache
def _definitions(files: tuple[str, ...]) -> dict[str, str]:
    """Each top-level function, class and constant, as it is written."""
    found = {}
    for file in files:
        lines = (_PACKAGE / file).read_text("utf-8").splitlines()
        for node in syntax.parse("\n".join(lines)).body:
            match node:
                case ast.FunctionDef(name) | ast.ClassDef(name):
                    start = min([node.lineno, *(mark.lineno for mark in node.decorator_list)])
                case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)) if name.isupper():
                    start = node.lineno
                case _:
                    continue
            text = "\n".join(lines[start - 1 : node.end_lineno])
            found[name] = re.sub(r"  # (type: ignore|noqa|fmt:).*", "", text)
    return found


def _used_by(code: str, definitions: dict[str, str]) -> list[str]:
    needed: set[str] = set()
    unread = [code]
    while unread:
        names = [
            node for node in ast.walk(syntax.parse(unread.pop())) if isinstance(node, ast.Name)
        ]
        assigned = {node.id for node in names if isinstance(node.ctx, ast.Store)}
        used = {node.id for node in names} & definitions.keys() - needed - assigned
        needed |= used
        unread += [definitions[name] for name in used]
    return [source for name, source in definitions.items() if name in needed]


def _without_annotations(source: str) -> str:
    function = syntax.parse(source).body[0]
    assert isinstance(function, ast.FunctionDef)
    function.body = function.body[bool(ast.get_docstring(function)) :]
    for node in ast.walk(function):
        if isinstance(node, ast.FunctionDef):
            node.returns = None
        elif isinstance(node, ast.arg):
            node.annotation = None
    return ast.unparse(function)


def helper_names() -> set[str]:
    return set(_definitions(_HELPERS))


@functools.lru_cache(maxsize=64)
def helpers_for(code: str) -> list[str]:
    """The recipes and formulas that a reproducer needs, in as few lines as they can take."""
    return [_without_annotations(source) for source in _used_by(code, _definitions(_HELPERS))]


def definitions_for(code: str) -> list[str]:
    return _used_by(code, _definitions(_HELPERS + _REROUTING))
