"""A program: named sizes and a list of steps. It is valid for any sizes within their limits."""

import functools
from typing import Annotated, Literal

from msgspec import Meta, Struct

from fuzzer.program.cost import Demand, Load, Meter
from fuzzer.program.layouts import PLAIN, Layout
from fuzzer.program.sizes import Dim, Shape, Size

TypeName = Literal[
    "float32", "float16", "bfloat16", "float64", "int64", "int32", "int16", "int8", "uint8", "bool",
    "complex64", "complex128", "uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e5m2",
]  # fmt: skip
FLOAT_TYPES: tuple[TypeName, ...] = ("float32", "float16", "bfloat16", "float64")
INTEGER_TYPES: tuple[TypeName, ...] = ("int64", "int32", "int16", "int8", "uint8")
COMPLEX_TYPES: tuple[TypeName, ...] = ("complex64", "complex128")
INEXACT_TYPES = (*FLOAT_TYPES, *COMPLEX_TYPES)
# Torch stores, moves and casts these, but hardly computes in them.
STORAGE_TYPES: tuple[TypeName, ...] = ("uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e5m2")
Attention = Literal["MATH", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"]
Region = Literal["stream", "compile", "graph"]
PAUSE_SECONDS = 1
_SMALL_ELEMENTS = 2**18
Name = Annotated[str, Meta(pattern=r"\A[a-z][a-z0-9_]{0,47}\Z")]
Keyword = Annotated[str, Meta(pattern=r"\A[A-Za-z_][A-Za-z0-9_]{0,47}\Z")]


class Ref(Struct, frozen=True, tag="ref", omit_defaults=True):
    """A tensor that an earlier step made."""

    name: Name
    index: Annotated[int, Meta(ge=0)] = 0


class DType(Struct, frozen=True, tag="dtype"):
    """A dtype argument. `DType()` is the program's dtype."""

    name: TypeName | None = None


class Place(Struct, frozen=True, tag="place"):
    """A device argument."""

    host: bool


class Slice(Struct, frozen=True, tag="slice", omit_defaults=True):
    start: Dim | None = None
    stop: Dim | None = None
    step: int | None = None


class Constant(Struct, frozen=True, tag="constant"):
    """`...`, or a memory format."""

    name: Literal[
        "Ellipsis", "contiguous_format", "preserve_format", "channels_last", "channels_last_3d"
    ]


DEVICE, HOST = Place(host=False), Place(host=True)
Atom = None | bool | int | float | str | Size | Ref | DType | Place | Slice | Constant
Arg = Atom | tuple[Atom, ...]


class Values(Struct, frozen=True, omit_defaults=True):
    """A recipe for a tensor's contents. Each kind is a function in `fuzzer.runtime.recipes`."""

    kind: Literal[
        "uniform", "sparse", "constant_rows", "nonfinite", "integers", "distinct", "keep_mask",
        "lowest_mask", "masked", "wide", "ascending", "invertible", "positive_definite",
    ] = "uniform"  # fmt: skip
    low: float | int = -2.0
    high: float | int | Size = 2.0
    seed: Annotated[int, Meta(ge=0, lt=2**31)] = 0
    axis: int = 0  # For `distinct`.


class Input(Struct, frozen=True, tag="input", omit_defaults=True):
    """Make a tensor on the host and upload it."""

    name: Name
    shape: Shape
    dtype: TypeName | None = None  # None: the program's.
    values: Values = Values()
    layout: Layout = PLAIN
    fixed_values: bool = False  # The op has a domain, so other values may be invalid.
    written: bool = False  # An op writes to it, so its elements must not overlap.
    differentiable: bool = True
    on_host: bool = False
    pinned: bool = False
    non_blocking: bool = False
    fixed_layout: bool = False  # The op takes no other.

    @property
    def may_repeat(self) -> bool:
        """Whether an axis of stride 0 leaves it valid."""
        structured = self.values.kind in ("invertible", "positive_definite")
        return not (self.written or self.fixed_layout or structured)

    def allows(self, layout: Layout) -> bool:
        if self.fixed_layout:
            return layout == self.layout
        return layout.expanded is None or self.may_repeat


class Backward(Struct, frozen=True, omit_defaults=True):
    """Differentiate a call's first result."""

    operands: tuple[Ref, ...]
    values: Values = Values(seed=99)  # Of the result's gradient.
    layout: Layout = PLAIN


class Call(Struct, frozen=True, tag="call", omit_defaults=True):
    """Run one torch op."""

    name: Name
    op: str
    args: tuple[Arg, ...] = ()
    kwargs: dict[Keyword, Arg] = {}
    shape: Shape | None = None  # Of the first result, where the strategy knows it.
    work: Dim = 0  # Multiply-adds.
    scratch: Dim = 0  # Elements of intermediates and of results that `shape` leaves out.
    backward: Backward | None = None
    autocast: Literal["float16", "bfloat16"] | None = None
    attention: Attention | None = None
    tiles: Dim = 0  # Repeat the first operand's rows on the device, to sizes the host can't check.
    in_place: bool = False  # Use the form that writes the result into the first argument.
    region: Region | None = None  # After running as usual, it runs again there with its neighbours.

    def atoms(self) -> list[Atom]:
        args = (*self.args, *self.kwargs.values())
        return [atom for arg in args for atom in (arg if isinstance(arg, tuple) else (arg,))]

    def operands(self) -> list[Ref]:
        return list({atom: None for atom in self.atoms() if isinstance(atom, Ref)})


class Action(Struct, frozen=True, tag="action", omit_defaults=True):
    """Something without a result.

    `dirty` fills `elements` with NaN and frees them. `pause` gives a driver's threads time to die.
    `sweep` tests `count` blocks of memory with patterns, each of `elements` 32-bit words.
    """

    name: Name
    op: Literal["synchronize", "empty_cache", "free", "dirty", "pause", "sweep"]
    target: Ref | None = None
    elements: Dim = 0
    count: Annotated[int, Meta(ge=0, le=4096)] = 0


class Loop(Struct, frozen=True, tag="loop"):
    """Repeat the steps from here to the next loop, or to the end."""

    name: Name
    count: Dim


Step = Input | Call | Action | Loop


class Program(Struct, frozen=True, omit_defaults=True):
    steps: tuple[Step, ...] = ()
    sizes: dict[Name, int] = {}
    limits: dict[Name, tuple[int, int]] = {}  # For sizes that are not simply "1 or more".
    dtype: TypeName = "float32"
    deferred: bool = False  # Run every step before reading anything back.
    dtypes: tuple[TypeName, ...] = ()  # The floats that it is valid in, unless that is all of them.
    steady: bool = False  # Each round of its loop must give the very same bits.

    def takes(self, dtype: TypeName) -> bool:
        return not self.dtypes or dtype not in FLOAT_TYPES or dtype in self.dtypes

    def step(self, name: str) -> Step:
        return next(step for step in self.steps if step.name == name)

    def inputs(self) -> list[Input]:
        return [step for step in self.steps if isinstance(step, Input)]

    def calls(self) -> list[Call]:
        return [step for step in self.steps if isinstance(step, Call)]

    def odd_layouts(self) -> list[Ref]:
        """The inputs that are not simply contiguous."""
        return [Ref(step.name) for step in self.inputs() if step.layout != PLAIN]

    def compiles(self) -> bool:
        return any(call.region == "compile" for call in self.calls())

    def has_loop(self) -> bool:
        return any(isinstance(step, Loop) for step in self.steps)

    def limits_of(self, name: str) -> tuple[int, int]:
        return self.limits.get(name, (1, 2**40))

    def segments(self) -> list[tuple[Dim, list[Step]]]:
        """The steps, cut at each loop, with the number of times each part runs."""
        parts: list[tuple[Dim, list[Step]]] = [(1, [])]
        for step in self.steps:
            if isinstance(step, Loop):
                parts.append((step.count, []))
            else:
                parts[-1][1].append(step)
        return [part for part in parts if part[1]]

    def meter(self) -> Meter:
        segments = [(count, list(map(_demand, steps))) for count, steps in self.segments()]
        tiled = [
            (call.tiles, _demand(self.step(ref.name)).shape)
            for call in self.calls()
            if call.tiles
            for ref in call.operands()[:1]
        ]
        return Meter(segments, tiled)

    def load(self) -> Load:
        return self.meter().load(self.sizes)

    def elements(self) -> int:
        return self.load().elements

    def is_small(self) -> bool:
        """So small that no working device runs out of memory for it."""
        load = self.load()
        return load.elements + load.tiled <= _SMALL_ELEMENTS

    def cost(self) -> int:
        return self.load().cost


def _demand(step: Step) -> Demand:
    if isinstance(step, Call):
        return Demand(step.shape or (), step.scratch, step.work)
    if isinstance(step, Input):
        return Demand(step.shape)
    is_sweep = (
        isinstance(step, Action) and step.op == "sweep"
    )  # It takes what there is, and no more.
    return Demand((step.elements,) if isinstance(step, Action) and not is_sweep else ())


def op_of(step: Step) -> str:
    if isinstance(step, Input):
        return "upload"
    return "loop" if isinstance(step, Loop) else step.op


def label(step: Step) -> str:
    """What a person calls the step: `softmax`, `upload`, `empty_cache`."""
    return short_name(op_of(step))


@functools.lru_cache(maxsize=4096)
def short_name(op: str) -> str:
    *_, space, name = "", *op.split(".")
    name = {"__getitem__": "index", "__setitem__": "assign"}.get(name, name.replace("__", ""))
    return f"{space}_{name.lstrip('_')}" if space in ("masked", "windows") else name.lstrip("_")


def plain_values(dtype: TypeName) -> Values:
    if "float" in dtype or dtype in COMPLEX_TYPES:
        return Values()
    return Values("integers", -9 * dtype.startswith("int"), 2 if dtype == "bool" else 10)
