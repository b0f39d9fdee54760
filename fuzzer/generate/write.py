"""Writes a strategy file from what was learned."""

import math
from typing import Any

from fuzzer.generate.learn import Group, Lesson, filled
from fuzzer.ops.table import OPS
from fuzzer.program.recorded import Operand
from fuzzer.program.sizes import Size
from fuzzer.program.steps import FLOAT_TYPES, DType, Place, Ref


def source(name: str, lesson: Lesson) -> str:
    call = filled(
        lesson.call, {slot: Size(g.name) * g.multiple for g in lesson.groups for slot in g.slots}
    )
    main = next(
        (one.dtype for one in call.operands if one.dtype in FLOAT_TYPES), call.operands[0].dtype
    )
    options = [] if main in FLOAT_TYPES else [f"dtypes=({main!r},)"]
    options += ["backward=False"] * (not lesson.backward)
    body = [_size(group) for group in lesson.groups]
    for place, operand in enumerate(call.operands):
        written = place in OPS[call.op].writes
        body.append(_tensor(place, operand, place in lesson.own_values, main, written))
    arguments = [
        "op",
        *map(_argument, call.args),
        *(f"{k}={_argument(v)}" for k, v in call.kwargs.items()),
    ]
    factor, sizes = lesson.result
    if sizes:
        terms = [str(math.ceil(factor))] * (factor > 1) + [group.name for group in sizes]
        body.append("# `scratch` is roughly the result's size, so that cases fit in memory.")
        arguments.append(f"scratch={' * '.join(terms)}")
    body.append(f"b.call({', '.join(arguments)})")
    text = "\n".join(f"    {line}" for line in body)
    imports = [
        "Builder",
        *(word for word in ("DEVICE", "DType", "Values") if word in text),
        "strategy",
    ]
    function = name if name not in ("strategy", "b", "op") else "build"
    return (
        f'"""A strategy for {call.op}. Layouts, values, dtypes and backward passes vary by themselves."""\n\n'
        f"from fuzzer import {', '.join(imports)}\n\n\n"
        f"@strategy({', '.join([_argument(call.op), f'family={_argument(name)}', *options])})\n"
        f"def {function}(b: Builder, op: str) -> None:\n{text}\n"
    )


def _size(group: Group) -> str:
    return f'{group.name} = b.size("{group.name}"{f", low={group.least}" * (group.least > 1)})'


def _tensor(place: int, operand: Operand, own_values: bool, main: str, written: bool) -> str:
    name, values = _argument(Ref(f"t{place}")), operand.values
    options = [f'"{name}"', _argument(operand.shape)]
    if own_values:
        options.append(f'Values("{values.kind}", {values.low}, {values.high})')
    if operand.dtype != main and (operand.dtype not in FLOAT_TYPES or main not in FLOAT_TYPES):
        options.append(f'dtype="{operand.dtype}"')
    return f"{name} = b.tensor({', '.join(options + ['written=True'] * written)})"


def _argument(arg: Any) -> str:
    if isinstance(arg, Ref):
        return "x" if arg.name == "t0" else f"x{int(arg.name[1:]) + 1}"
    if isinstance(arg, tuple):
        return f"({', '.join(map(_argument, arg))}{',' * (len(arg) == 1)})"
    if isinstance(arg, DType):
        return f'DType("{arg.name}")'
    if isinstance(arg, float) and not math.isfinite(arg):
        return f'float("{arg}")'
    if isinstance(arg, str) and '"' not in arg:
        return f'"{repr(arg)[1:-1]}"'
    return "DEVICE" if isinstance(arg, Place) else str(arg) if isinstance(arg, Size) else repr(arg)
