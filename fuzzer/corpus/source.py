"""Copies functions out of `fuzzer.ops` for scripts that stand alone, without importing torch."""

import ast
import functools
import re
from pathlib import Path

import fuzzer.ops


@functools.cache
def _functions() -> dict[str, str]:
    found = {}
    for file in "recipes.py", "formulas.py":
        module = ast.parse(Path(fuzzer.ops.__file__).with_name(file).read_text("utf-8"))
        for function in module.body:
            if isinstance(function, ast.FunctionDef):
                function.returns = None
                for argument in (*function.args.args, *function.args.kwonlyargs):
                    argument.annotation = None
                found[function.name] = ast.unparse(function)
    return found


def helper_names() -> set[str]:
    return set(_functions())


def helpers_for(code: str) -> list[str]:
    """The definitions that the code calls, and those that they call."""
    needed: set[str] = set()
    unread = [code]
    while unread:
        called = set(re.findall(r"(?<![\w.])(\w+)\(", unread.pop())) & helper_names() - needed
        needed |= called
        unread += [_functions()[name] for name in called]
    return [source for name, source in _functions().items() if name in needed]
