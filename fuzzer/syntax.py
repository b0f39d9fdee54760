"""Parses Python from any thread."""

import ast
from typing import Any


def parse(text: str, mode: str = "exec") -> Any:
    try:
        return ast.parse(text, mode=mode)
    except SystemError:  # Python 3.11 loses count of its depth if another thread parses meanwhile.
        return ast.parse(text, mode=mode)
