"""Strategies from programs that were learned or traced."""

import json
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from fuzzer.generate.builder import Builder, Tensor
from fuzzer.generate.strategy import Strategy
from fuzzer.ops.table import OPS
from fuzzer.program import edits
from fuzzer.program.sizes import Size
from fuzzer.program.steps import DType, Program, Ref

_WEIGHT = 0.35  # Real models seldom call them.
_TYPICAL = (1, 2, 3, 8, 32, 64, 128, 512, 1024)


class Lesson(Struct, frozen=True, omit_defaults=True):
    """One call and its inputs, with each size at its least."""

    program: Program
    backward: bool = False


class Lessons(Struct, frozen=True):
    """Of one op."""

    family: str
    lessons: tuple[Lesson, ...]


def load(file: Path) -> list[Strategy]:
    stored = json.loads(file.read_bytes())  # The standard library keeps infinity.
    return [
        Strategy(
            op,
            Rebuild(one.lessons).build,
            one.family,
            OPS[op].dtypes,
            _WEIGHT,
            True,
            False,
            False,
            False,
            learned=True,
        )
        for op, one in msgspec.convert(stored, dict[str, Lessons]).items()
    ]


class Rebuild:
    def __init__(self, lessons: Sequence[Lesson], typical: dict[str, int] | None = None) -> None:
        self._lessons, self._typical = lessons, typical or {}

    def build(self, b: Builder, op: str) -> Tensor | None:
        lesson: Lesson = b.pick(*self._lessons)
        program, call = lesson.program, lesson.program.calls()[0]
        for name in program.sizes:
            typical = (self._typical[name],) if name in self._typical else _TYPICAL
            b.size(name, *program.limits_of(name), typical=typical)
        tensors = {
            step.name: b.tensor(
                step.name,
                step.shape,
                step.values if step.fixed_values else None,
                step.dtype,
                written=step.written,
                differentiable=step.differentiable and lesson.backward,
                on_host=step.on_host,
                fixed_layout=step.fixed_layout,
            )
            for step in program.inputs()
        }

        def bind(leaf: Size | Ref | DType) -> object:
            return tensors[leaf.name] if isinstance(leaf, Ref) else leaf

        args, kwargs = edits.rewrite((call.args, call.kwargs), bind)
        sized = {"result": call.shape, "work": call.work, "scratch": call.scratch}
        result = b.call(op, *args, **sized, **kwargs)  # type: ignore[arg-type]
        keeps_dtype = OPS[op].pointwise and OPS[op].outs == (None,) and not OPS[op].several
        return (
            result
            if keeps_dtype and call.shape and not any(one.dtype for one in program.inputs())
            else None
        )
