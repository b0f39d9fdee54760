"""Sizes as small integer expressions over a program's named sizes."""

from __future__ import annotations

import ast
import functools
import operator
from collections.abc import Callable, Iterable, Mapping

from msgspec import Struct

from fuzzer import syntax

Sizes = Mapping[str, int]
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}
_FUNCTIONS: dict[str, Callable[[int, int], int]] = {"min": min, "max": max}
MAX_EXPRESSION_LENGTH = 4000


class Size(Struct, frozen=True, tag="size"):
    """An expression such as `heads * head_size`. It supports `+`, `-`, `*` and `//`."""

    text: str

    def __str__(self) -> str:
        return self.text

    def __add__(self, other: Dim) -> Size:
        return self if other == 0 else Size(f"{self} + {other}")

    def __sub__(self, other: Dim) -> Size:
        return self if other == 0 else Size(f"{self} - {_grouped(other)}")

    def __rsub__(self, other: int) -> Size:
        return Size(f"{other} - {_grouped(self)}")

    def __mul__(self, other: Dim) -> Size:
        return self if other == 1 else Size(f"{_grouped(self)} * {_grouped(other)}")

    def __floordiv__(self, other: Dim) -> Size:
        divisor = other if str(other).isalnum() else f"({other})"
        return self if other == 1 else Size(f"{_grouped(self)} // {divisor}")

    __radd__ = __add__
    __rmul__ = __mul__


Dim = int | Size
Shape = tuple[Dim, ...]


def _grouped(dim: Dim) -> str:
    text = str(dim)
    return f"({text})" if any(sign in text for sign in "+-/") else text


def product(dims: Iterable[Dim]) -> Dim:
    return functools.reduce(operator.mul, dims, 1)


def larger(first: Dim, second: Dim) -> Size:
    return Size(f"max({first}, {second})")


def smaller(first: Dim, second: Dim) -> Size:
    return Size(f"min({first}, {second})")


def value_of(dim: Dim, sizes: Sizes) -> int:
    return _evaluator(dim.text)(sizes) if isinstance(dim, Size) else dim


def evaluator(dim: Dim) -> Callable[[Sizes], int]:
    return _evaluator(dim.text) if isinstance(dim, Size) else lambda _: dim


def shape_of(shape: Shape, sizes: Sizes) -> tuple[int, ...]:
    return tuple(value_of(dim, sizes) for dim in shape)


@functools.lru_cache(maxsize=8192)
def names_in(size: Size) -> frozenset[str]:
    nodes = ast.walk(syntax.parse(size.text, mode="eval"))
    return frozenset(node.id for node in nodes if isinstance(node, ast.Name)) - set(_FUNCTIONS)


def substitute(size: Size, known: Sizes) -> Dim:
    """Replace the known names by numbers, and fold what becomes constant."""

    def fold(node: ast.expr) -> Dim:
        match node:
            case ast.Name(name):
                return known.get(name, Size(name))
            case ast.BinOp(left, sign, right):
                return _OPERATORS[type(sign)](fold(left), fold(right))  # type: ignore[arg-type]
            case ast.Call(ast.Name(function), [left, right]):
                call = Size(f"{function}({fold(left)}, {fold(right)})")
                return call if names_in(call) else value_of(call, {})
        return _compile(node)({})

    return fold(syntax.parse(size.text, mode="eval").body)


@functools.lru_cache(maxsize=8192)
def _evaluator(text: str) -> Callable[[Sizes], int]:
    if len(text) > MAX_EXPRESSION_LENGTH:
        raise ValueError("a size expression is too long")
    return _compile(syntax.parse(text, mode="eval").body)


def _compile(node: ast.expr) -> Callable[[Sizes], int]:
    """Closures rather than `eval`, because cases come from strangers."""
    match node:
        case ast.Constant(int(number)):
            return lambda _: number
        case ast.UnaryOp(ast.USub(), ast.Constant(int(number))):
            return lambda _: -number
        case ast.Name(name):
            return operator.itemgetter(name)
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            combine = _OPERATORS[type(sign)]
        case ast.Call(ast.Name(function), [left, right], []) if function in _FUNCTIONS:
            combine = _FUNCTIONS[function]
        case _:
            raise ValueError(f"{ast.unparse(node)!r} is not a size expression")
    first, second = _compile(left), _compile(right)
    return lambda sizes: combine(first(sizes), second(sizes))
