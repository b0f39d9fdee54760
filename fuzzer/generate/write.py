"""Writes a strategy file from what was learned."""

import math
from typing import Any

from fuzzer.generate.lessons import Lesson
from fuzzer.ops.table import OPS
from fuzzer.program.sizes import Size
from fuzzer.program.steps import FLOAT_TYPES, Constant, DType, Input, Place, Ref, Slice


def source(name: str, lesson: Lesson) -> str:
    program, call = lesson.program, lesson.program.calls()[0]
    dtypes = tuple(one for one in FLOAT_TYPES if one in OPS[call.op].dtypes) or FLOAT_TYPES
    dtypes = dtypes if program.dtype in FLOAT_TYPES else (program.dtype,)
    options = [f"dtypes={_argument(dtypes)}"] * (dtypes != FLOAT_TYPES)
    options += ["backward=False"] * (not lesson.backward)
    body = [_size(size, program.limits_of(size)[0]) for size in program.sizes]
    body += map(_tensor, program.inputs())
    sized = {"result": call.shape, "work": call.work or None, "scratch": call.scratch}
    named = call.kwargs | {key: value for key, value in sized.items() if value is not None}
    arguments = [
        "op",
        *map(_argument, call.args),
        *(f"{k}={_argument(v)}" for k, v in named.items()),
    ]
    body.append("# The last keywords say how large the call is, so that cases fit in memory.")
    body.append(f"b.call({', '.join(arguments)})")
    text = "\n".join(f"    {line}" for line in body).replace("min(", "smaller(")
    words = ("Constant", "DEVICE", "DType", "Values", "smaller")
    imports = ["Builder", *(word for word in words if word in text), "strategy"]
    function = name if name not in ("strategy", "b", "op") else "build"
    return (
        f'"""A strategy for {call.op}. Layouts, values, dtypes and backward passes vary by themselves."""\n\n'
        f"from fuzzer import {', '.join(imports)}\n\n\n"
        f"@strategy({', '.join([_argument(call.op), f'family={_argument(name)}', *options])})\n"
        f"def {function}(b: Builder, op: str) -> None:\n{text}\n"
    )


def _size(name: str, least: int) -> str:
    return f'{name} = b.size("{name}"{f", low={least}" * (least != 1)})'


def _tensor(step: Input) -> str:
    options, values = [f'"{step.name}"', _argument(step.shape)], step.values
    if step.fixed_values:
        options.append(f'Values("{values.kind}", {values.low}, {values.high})')
    options += [f'dtype="{step.dtype}"'] * bool(step.dtype) + ["written=True"] * step.written
    return f"{step.name} = b.tensor({', '.join(options)})"


def _argument(arg: Any) -> str:
    if isinstance(arg, Ref):
        return arg.name
    if isinstance(arg, tuple):
        return f"({', '.join(map(_argument, arg))}{',' * (len(arg) == 1)})"
    if isinstance(arg, DType | Constant):
        return f"{type(arg).__name__}({_argument(arg.name) if arg.name else ''})"
    if isinstance(arg, Slice):
        return f"slice{_argument((arg.start, arg.stop, arg.step))}"
    if isinstance(arg, float) and not math.isfinite(arg):
        return f'float("{arg}")'
    if isinstance(arg, str) and '"' not in arg:
        return f'"{repr(arg)[1:-1]}"'
    return "DEVICE" if isinstance(arg, Place) else str(arg) if isinstance(arg, Size) else repr(arg)
