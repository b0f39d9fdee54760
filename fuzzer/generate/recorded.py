"""Programs and strategies from recorded calls."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from fuzzer.generate.builder import Builder, Tensor
from fuzzer.generate.schedule import TRACED
from fuzzer.generate.strategy import FLOATS, Strategy
from fuzzer.ops.table import OPS
from fuzzer.program import edits
from fuzzer.program.layouts import Layout, Order
from fuzzer.program.recorded import Operand, RecordedCall
from fuzzer.program.sizes import Dim, Shape, Size, product, smaller
from fuzzer.program.steps import Arg, Backward, Call, DType, Input, Program, Ref, TypeName, Values

_NAMES = ("width", "rows", "batch", "depth")
_ORDERS: tuple[Order, ...] = ("plain", "transposed", "channels_last", "permuted")
_SMALLEST_TIED = 8  # A smaller integer argument is an axis or a stride, whatever size it equals.
_MOST_STRATEGIES_PER_OP = 3
_DISTINCT = ("scatter", "scatter_", "index_put", "index_put_", "index_copy", "index_copy_", "put_")


def program_of(call: RecordedCall, result: tuple[int, ...] | None, backward: bool) -> Program:
    """At its real sizes. Axes of equal length share a name, since they may have to agree."""
    if call.op.rpartition(".")[2] in _DISTINCT:
        raise ValueError("its answer is undefined for the repeated indices that we would make")
    lengths = dict.fromkeys(n for one in call.operands for n in reversed(one.shape) if n > 1)
    spare = (f"size{number}" for number in itertools.count(len(_NAMES) + 1))
    names = dict(zip(lengths, itertools.chain(_NAMES, spare)))
    floats = [one.dtype for one in call.operands if one.dtype in FLOATS]
    dtype: TypeName = next(iter(floats or [one.dtype for one in call.operands]), "float32")

    def named(size: int) -> Dim:
        return Size(names[size]) if size in names else size

    def tie(arg: Arg) -> Arg:
        if isinstance(arg, tuple):
            return tuple(map(tie, arg))  # type: ignore[arg-type]
        return named(arg) if type(arg) is int and arg >= _SMALLEST_TIED else arg

    steps: list[Input | Call] = [
        Input(
            f"t{place}",
            tuple(map(named, one.shape)),
            None if one.dtype == dtype and floats else one.dtype,
            replace(_values(one.values, names), seed=place),
            _layout(one),
            fixed_values=one.values.kind != "uniform" or one.values.low >= 0,
            written=place in OPS[call.op].writes,
            differentiable=one.requires_grad,
            on_host=one.on_host and (call.op == "Tensor.to" or len(one.shape) > 0),
        )
        for place, one in enumerate(call.operands)
    ]
    leaves = tuple(Ref(f"t{place}") for place, one in enumerate(call.operands) if one.requires_grad)
    differentiates = backward and leaves and 0 not in OPS[call.op].writes and call.op != "Tensor.to"
    shape = None if result is None else tuple(map(named, result))
    step = Call(
        "y", call.op, tuple(map(tie, call.args)), {k: tie(v) for k, v in call.kwargs.items()}, shape
    )
    modes = {"backward": Backward(leaves) if differentiates else None, "autocast": call.autocast}
    if not (OPS[call.op].product or OPS[call.op].widens):
        modes["autocast"] = None
    shapes = [one.shape or () for one in steps]
    demand = {"work": _work(call, shapes, shape), "scratch": _scratch(call, shapes, shape)}
    steps.append(replace(step, **demand, **modes))
    return Program(tuple(steps), {name: size for size, name in names.items()}, dtype=dtype)


def _values(values: Values, names: dict[int, str]) -> Values:
    """An index must stay valid when what it indexes shrinks."""
    if values.kind == "integers" and isinstance(values.high, int) and values.high in names:
        bound: Dim = Size(names[values.high])
        for size in (size for size in names if size > values.high):
            bound = smaller(bound, Size(names[size]))
        return replace(values, low=min(values.low, 0), high=bound)
    return values


def _scratch(call: RecordedCall, shapes: Sequence[Shape], shape: Shape | None) -> Dim:
    """The reference's intermediates, which can dwarf the operands and the result."""
    if len(shapes) < 2 or len(shapes[1]) < 2:
        return 0
    if OPS[call.op].unfused:
        return product(shapes[0][:-1]) * shapes[1][-2]  # Attention's scores.
    if OPS[call.op].product == "conv":  # Its unfolded windows.
        wide, narrow = shapes[0], shape or shapes[0]
        if "transpose" in call.op:
            wide, narrow = narrow, wide
        axes = len(shapes[1]) - 2
        return product((*wide[:-axes], *narrow[-axes:], *shapes[1][2:])) // 8
    if call.op.endswith("matmul") and shape and len(shapes[1]) > 2:  # It may be broadcast.
        return product((*shape[:-2], *shapes[1][-2:]))
    return 0


def _work(call: RecordedCall, shapes: Sequence[Shape], shape: Shape | None) -> Dim:
    if not OPS[call.op].product or len(shapes) < 2 or not shapes[1]:
        return 0
    if OPS[call.op].unfused:
        return product(shapes[0]) * shapes[1][-2] * 2
    if OPS[call.op].product == "conv":
        return product(shape or shapes[0]) * product(shapes[1][1:])
    left = shapes[1 if "add" in call.op else 0]
    return product(shape) * left[-1] if shape and left and OPS[call.op].reach == "axis" else 0


def _layout(operand: Operand) -> Layout:
    """The layout whose strides are nearest."""
    axes = [axis for axis, size in enumerate(operand.shape) if size > 1]
    expanded = next((axis for axis in axes if operand.strides[axis] == 0), None)
    offset = min(operand.offset, 1024 + operand.offset % 16)
    gaps = [{}, *({kind: axis} for kind in ("stepped", "padded") for axis in reversed(axes))]
    layouts = (
        Layout(order, expanded=expanded, offset=offset, **gap) for gap in gaps for order in _ORDERS
    )

    def distance(layout: Layout) -> float:
        strides = layout.strides(operand.shape)
        return sum(abs(math.log((strides[a] + 1) / (operand.strides[a] + 1))) for a in axes)

    return min(layouts, key=distance)


def strategies_around(programs: Sequence[Program]) -> list[Strategy]:
    """Each varies the named sizes of one recorded call."""
    found, made = [], Counter[str]()
    for program in sorted(programs, key=lambda program: -len(program.sizes)):
        op = program.calls()[0].op
        # A reshape's arguments are products of sizes, which naming by equality can't follow.
        if program.sizes and not OPS[op].view and made[op] < _MOST_STRATEGIES_PER_OP:
            made[op] += 1
            dtypes = FLOATS[:3] if program.dtype in FLOATS else (program.dtype,)
            backward = program.calls()[0].backward is not None
            found.append(
                Strategy(
                    op, _Rebuild(program).build, TRACED, dtypes, 1, backward, False, False, False
                )
            )
    return found


class _Rebuild:
    def __init__(self, program: Program) -> None:
        self._program = program

    def build(self, b: Builder, op: str) -> None:
        program, call = self._program, self._program.calls()[0]
        bounded = {
            name
            for step in program.inputs()
            if step.values.kind == "integers" and not isinstance(step.values.high, Size)
            for name in program.sizes
        }
        for name, size in program.sizes.items():
            b.size(name, size if name in bounded or size < _SMALLEST_TIED else 1, typical=(size,))
        tensors: dict[str, Tensor] = {}
        for step in program.inputs():
            options = {
                "written": step.written,
                "differentiable": step.differentiable,
                "on_host": step.on_host,
            }
            values = step.values if step.fixed_values else None
            tensors[step.name] = b.tensor(step.name, step.shape, values, step.dtype, **options)

        def bind(leaf: Size | Ref | DType) -> object:
            return tensors[leaf.name] if isinstance(leaf, Ref) else leaf

        args, kwargs = edits.rewrite((call.args, call.kwargs), bind)
        scratch = product(call.shape or ()) + call.scratch
        b.call(op, *args, scratch=scratch, work=call.work, **kwargs)  # type: ignore[arg-type]
