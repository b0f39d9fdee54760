"""Programs and strategies from recorded calls."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from fuzzer.generate.lessons import Lesson, Rebuild
from fuzzer.generate.schedule import TRACED
from fuzzer.generate.strategy import FLOATS, Strategy
from fuzzer.ops import forms
from fuzzer.ops.table import OPS
from fuzzer.program import edits
from fuzzer.program.layouts import Layout, Order
from fuzzer.program.recorded import Operand, RecordedCall
from fuzzer.program.sizes import Dim, Shape, Size, product, smaller
from fuzzer.program.steps import Arg, Backward, Call, Input, Program, Ref, TypeName, Values

_NAMES = ("width", "rows", "batch", "depth")
_ORDERS: tuple[Order, ...] = ("plain", "transposed", "channels_last", "permuted")
_SMALLEST_TIED = 8  # A smaller integer argument is an axis or a stride, whatever size it equals.
_MOST_STRATEGIES_PER_OP = 3
_DISTINCT = (
    "scatter",
    "scatter_",
    "index_put",
    "index_put_",
    "index_copy",
    "index_copy_",
    "put",
    "__setitem__",
)


def program_of(call: RecordedCall, result: tuple[int, ...] | None, backward: bool) -> Program:
    """At its real sizes. Axes of equal length share a name, since they may have to agree."""
    called = Call("y", call.op, call.args, call.kwargs, in_place=call.in_place)
    written = forms.written(called)
    lengths = dict.fromkeys(n for one in call.operands for n in reversed(one.shape) if n > 1)
    lengths |= dict.fromkeys(n for n in result or () if n >= _SMALLEST_TIED and n in call.args)
    spare = (f"size{number}" for number in itertools.count(len(_NAMES) + 1))
    names = dict(zip(lengths, itertools.chain(_NAMES, spare)))
    floats = [one.dtype for one in call.operands if one.dtype in FLOATS]
    dtype: TypeName = next(iter(floats or [one.dtype for one in call.operands]), "float32")

    counts = [n for n in call.args if type(n) is int and (n < _SMALLEST_TIED or n not in names)]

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
            replace(_values(_unrepeated(call, one), names, counts), seed=place),
            _layout(one),
            fixed_values=one.values.kind not in ("uniform", "masked")
            or one.values.low >= 0
            or bool(OPS[call.op].domains),
            written=Ref(f"t{place}") in written or _unrepeated(call, one).kind == "distinct",
            differentiable=one.requires_grad,
            on_host=one.on_host and (call.op == "Tensor.to" or len(one.shape) > 0),
        )
        for place, one in enumerate(call.operands)
    ]
    leaves = tuple(Ref(f"t{place}") for place, one in enumerate(call.operands) if one.requires_grad)
    differentiates = (
        backward
        and leaves
        and not (
            0 in OPS[call.op].writes
            or forms.targets(called)
            or OPS[call.op].random
            or call.op == "Tensor.to"
        )
    )
    shape = None if result is None else tuple(map(named, result))
    kwargs = {name: tie(arg) for name, arg in call.kwargs.items()}
    step = replace(called, args=tuple(map(tie, call.args)), kwargs=kwargs, shape=shape)
    modes = {"backward": Backward(leaves) if differentiates else None, "autocast": call.autocast}
    if not (OPS[call.op].product or OPS[call.op].widens):
        modes["autocast"] = None
    shapes = [one.shape or () for one in steps]
    demand = {"work": _work(call, shapes, shape), "scratch": _scratch(call, shapes, shape)}
    steps.append(replace(step, **demand, **modes))
    return Program(tuple(steps), {name: size for size, name in names.items()}, dtype=dtype)


def _unrepeated(call: RecordedCall, operand: Operand) -> Values:
    """Among repeated indices the winner is undefined, so these ops get none."""
    values = operand.values
    is_index = values.kind == "integers" and operand.shape and operand is not call.operands[0]
    if (
        call.op.rpartition(".")[2] not in _DISTINCT
        or not is_index
        or operand.dtype not in ("int64", "int32")
    ):
        return values
    dims = (arg for arg in (*call.args[1:2], call.kwargs.get("dim")) if type(arg) is int)
    axis = next(dims, -1) if "scatter" in call.op else -1
    assert isinstance(values.high, int)
    if operand.shape[axis] > values.high or (
        "scatter" not in call.op and math.prod(operand.shape[:-1]) > 1
    ):
        raise ValueError("its answer is undefined for the repeated indices that we would make")
    return Values("distinct", 0, values.high, axis=axis)


def _values(values: Values, names: dict[int, str], counts: Sequence[int]) -> Values:
    """An index must stay valid when the sizes change. `counts`: arguments that stay as they are."""
    if values.kind == "integers" and isinstance(values.high, int) and values.high in names:
        bound: Dim = Size(names[values.high])
        for size in (size for size in names if size > values.high):
            bound = smaller(bound, Size(names[size]))
        if most := min((count for count in counts if count >= values.high), default=0):
            bound = smaller(bound, most)
        return replace(values, low=min(values.low, 0), high=bound)
    return values


def _scratch(call: RecordedCall, shapes: Sequence[Shape], shape: Shape | None) -> Dim:
    """The reference's intermediates, which can dwarf the operands and the result."""
    if len(shapes) < 2 or len(shapes[1]) < 2 or OPS[call.op].several:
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
    if not OPS[call.op].product or len(shapes) < 2 or not shapes[1] or OPS[call.op].several:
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
        has_distinct = any(step.values.kind == "distinct" for step in program.inputs())
        if (
            program.sizes
            and not OPS[op].view
            and not has_distinct
            and made[op] < _MOST_STRATEGIES_PER_OP
        ):
            made[op] += 1
            dtypes = FLOATS[:3] if program.dtype in FLOATS else (program.dtype,)
            backward = program.calls()[0].backward is not None
            build = Rebuild([_lesson(program, backward)], program.sizes).build
            found.append(Strategy(op, build, TRACED, dtypes, 1, backward, False, False, False))
    return found


def _lesson(program: Program, backward: bool) -> Lesson:
    """A size stays as large as it was where that may be needed: by an index, or by a fixed argument."""
    indexed = any(
        step.values.kind == "integers" and not isinstance(step.values.high, Size)
        for step in program.inputs()
    )
    limits = {
        name: (size, 2**40)
        for name, size in program.sizes.items()
        if indexed or size < _SMALLEST_TIED
    }
    call = program.calls()[0]
    # Its result's shape was named by equal lengths alone, which is good enough only for a budget.
    unsized = replace(call, shape=None, scratch=product(call.shape or ()) + call.scratch)
    return Lesson(replace(edits.with_step(program, unsized), limits=limits), backward)
