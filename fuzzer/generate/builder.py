"""What a strategy writes to: it names sizes, tensors and calls, and leaves the numbers to us."""

import functools
import itertools
import keyword
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from hypothesis import strategies as st
from msgspec.structs import replace

from fuzzer.ops import forms
from fuzzer.ops.table import OPS, is_custom, may_run
from fuzzer.program import edits
from fuzzer.program.cost import Meter
from fuzzer.program.sizes import Dim, Shape, Size, names_in
from fuzzer.program.steps import (
    FLOAT_TYPES,
    Action,
    Attention,
    Call,
    Constant,
    DType,
    Input,
    Loop,
    Place,
    Program,
    Ref,
    Slice,
    Step,
    TypeName,
    Values,
)

_Choice = TypeVar("_Choice")
_OTHER_AXES = ("rows", "batch", "depth", "outer")
_UNLIMITED = 2**40
_WIDTHS = (64, 128, 256, 320, 512, 640, 768, 1024, 1280, 2048, 2560, 3072, 3840, 4096)
COUNTS = (1, 2, 4, 8, 24, 77, 197, 512, 1024, 4096)


@dataclass(frozen=True)
class Tensor:
    """A tensor that the program will have. Its shape is in named sizes."""

    ref: Ref
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    def shape_with(self, axis: int, *dims: Dim) -> Shape:
        """The shape with one axis replaced by none, one or several."""
        axis %= self.rank
        return (*self.shape[:axis], *dims, *self.shape[axis + 1 :])


class Habit(NamedTuple):
    """What a size is like in real programs. None of it limits what is valid."""

    typical: Sequence[int] = _WIDTHS
    seldom_above: int = _UNLIMITED
    multiple: int = 1


@dataclass
class Template:
    """A program with every size at its least, and what may be varied in it."""

    program: Program
    dtypes: Sequence[TypeName]
    habits: dict[str, Habit]
    differentiable: set[str]  # Names of calls.
    nonfinite: bool

    @functools.cached_property
    def meter(self) -> Meter:
        return self.program.meter()


class Builder:
    """Collects one program. Every method draws only what is valid, so nothing is filtered."""

    def __init__(self, draw: st.DrawFn) -> None:
        self._draw = draw
        self._steps: list[Step] = []
        self._limits: dict[str, tuple[int, int]] = {}
        self._habits: dict[str, Habit] = {}
        self._differentiable: set[str] = set()
        self._local_sizes: dict[str, str] = {}
        self._names: dict[str, int] = {}  # Those taken, with how often each was asked for.
        self._previous: Tensor | None = None
        self._picks: list[int] = []
        self._repeated_picks: list[int | None] = []
        self._backward = True

    # Choices

    def draw(self, strategy: st.SearchStrategy[_Choice]) -> _Choice:
        """A value from any Hypothesis strategy."""
        return self._draw(strategy)

    def pick(self, *options: object) -> Any:
        """One of the options. Repeat one to favour it."""
        repeated = self._repeated_picks.pop(0) if self._repeated_picks else None
        place = self._draw(st.integers(0, len(options) - 1)) if repeated is None else repeated
        self._picks.append(place)
        return options[place % len(options)]

    def flag(self) -> bool:
        return bool(self.pick(False, True))

    def maybe(self, value: _Choice) -> _Choice | None:
        """The value or None. A keyword argument of None is left out of the call."""
        return value if self.flag() else None

    def axis(self, x: Tensor) -> int:
        return int(self.pick(-1, *range(x.rank)))

    # Sizes

    def size(
        self,
        name: str,
        low: int = 1,
        high: int = _UNLIMITED,
        typical: Sequence[int] = _WIDTHS,
        *,
        seldom_above: int = _UNLIMITED,
        multiple: int = 1,
    ) -> Size:
        """A named size.

        typical: the values that it has in real models.
        seldom_above: it is larger only in cases whose other sizes are all tiny.
        multiple: it is usually a multiple of this.
        """
        _check_name(name)
        if name not in self._local_sizes:
            self._local_sizes[name] = self._fresh(name)
        unique = self._local_sizes[name]
        old_low, old_high = self._limits.get(unique, (low, high))
        self._limits[unique] = max(low, old_low), max(low, old_low, min(high, old_high))
        self._habits[unique] = Habit(typical, seldom_above, multiple)
        return Size(unique)

    def count(self, name: str, low: int = 0) -> Size:
        """A size that counts items, such as tokens or images, and may be zero."""
        return self.size(name, low, typical=COUNTS)

    def shape(self, low: int = 1, high: int = 4, axis: int = -1, least: int = 0) -> Shape:
        """Between `low` and `high` axes. The one at `axis` is named `width`."""
        # An op's first cases take the first choice, and a 0-d tensor has no size to vary.
        rank = self.pick(*sorted(range(low, high + 1), key=lambda rank: not rank))
        if not rank:
            return ()
        dims = [self.count(name, least) for name in reversed(_OTHER_AXES[: rank - 1])]
        dims.insert(axis % rank, self.size("width", least))
        return tuple(dims)

    # Tensors

    def tensor(
        self,
        name: str,
        shape: Sequence[Dim],
        values: Values | None = None,
        dtype: TypeName | None = None,
        **options: bool,
    ) -> Tensor:
        """A new input. Give `values` only if the op has a domain; otherwise they vary.

        The options are `written`, `differentiable`, `on_host`, `pinned`, `non_blocking` and
        `fixed_layout`.
        """
        _check_name(name)
        if not all(isinstance(dim, int | Size) for dim in shape):
            raise TypeError(f"the shape of {name} must hold integers and sizes")
        step = Input(self._fresh(name), tuple(shape), dtype, values or Values(), **options)  # type: ignore[arg-type]
        self._steps.append(replace(step, fixed_values=values is not None))
        return Tensor(Ref(step.name), step.shape)

    def optional(self, name: str, shape: Sequence[Dim], **options: Any) -> Tensor | None:
        return self.tensor(name, shape, **options) if self.pick(True, True, False) else None

    def continued(self, low: int, high: int, least: int = 0) -> Tensor | None:
        """The previous op's result, if there is one and its rank fits."""
        x, self._previous = self._previous, None
        if x is None or not low <= x.rank <= high:
            return None
        for name in (n for dim in x.shape if isinstance(dim, Size) for n in names_in(dim)):
            self._limits[name] = max(least, self._limits[name][0]), self._limits[name][1]
        return x

    def subject(self, low: int = 1, high: int = 4, least: int = 0) -> Tensor:
        """The previous step's result if its rank fits, or else a new input.

        With `least=1`, none of its axes is empty.
        """
        return self.continued(low, high, least) or self.tensor(
            "x", self.shape(low, high, least=least)
        )

    def along(self, low: int = 1, high: int = 4, least: int = 0) -> tuple[Tensor, int]:
        """A subject, and an axis of it to work along."""
        if x := self.continued(low, high, least):
            return x, self.axis(x)
        rank = self.pick(*range(low, high + 1))
        axis = self.pick(*[-1] * rank, *range(rank))
        return self.tensor("x", self.shape(rank, rank, axis, least)), axis

    def indices(
        self,
        name: str,
        shape: Sequence[Dim],
        below: Dim,
        dtype: TypeName = "int64",
        distinct_along: int | None = None,
    ) -> Tensor:
        if distinct_along is None:
            return self.tensor(name, shape, Values("integers", 0, below), dtype)
        values = Values("distinct", 0, below, axis=distinct_along)
        return self.tensor(name, shape, values, dtype, written=True)  # Expanding would repeat them.

    def mask(self, name: str, shape: Sequence[Dim], additive: bool = False) -> Tensor:
        """Booleans, or 0 and either -inf or the lowest number. The first of each row is kept."""
        kind = self.pick(*("keep_mask", "lowest_mask")[: 1 + additive])
        values = Values(kind, -1.0, self.pick(1.0, 3.0, 0.25))
        return self.tensor(name, shape, values, None if additive else "bool", differentiable=False)

    def broadcast(self, x: Tensor) -> Shape:
        """A shape that broadcasts to that of x."""
        if self.flag():
            return x.shape
        kept = x.shape[self.pick(*range(x.rank or 1)) :]
        return tuple(self.pick(dim, 1) for dim in kept)

    # Steps

    def call(
        self,
        op: str,
        /,
        *args: object,
        result: Sequence[Dim] | None = None,
        work: Dim = 0,
        scratch: Dim = 0,
        tiles: Dim = 0,
        backend: Attention | None = None,
        in_place: bool = False,
        **kwargs: object,
    ) -> Tensor:
        """Run an op.

        `result` is the shape of its first result, which later steps need. Budgets count that,
        `work` (multiply-adds) and `scratch` (the elements of other results and intermediates).
        """
        if not may_run(op):
            raise ValueError(f"unknown op {op!r}")
        named = {key: _argument(value) for key, value in kwargs.items() if value is not None}
        step = Call(self._fresh("y"), op, tuple(map(_argument, args)), named, in_place=in_place)
        step = replace(step, shape=None if result is None else tuple(result))
        self._steps.append(
            replace(step, work=work, scratch=scratch, tiles=tiles, attention=backend)
        )
        written = forms.written(step)
        self._steps = [
            replace(one, written=True)
            if isinstance(one, Input) and Ref(one.name) in written
            else one
            for one in self._steps
        ]
        if self._backward and not OPS[op].random and (0 not in OPS[op].writes or is_custom(op)):
            self._differentiable.add(step.name)
        return Tensor(Ref(step.name), step.shape or ())

    def synchronize(self) -> None:
        self._steps.append(Action(self._fresh("wait"), "synchronize"))

    def empty_cache(self) -> None:
        self._steps.append(Action(self._fresh("release"), "empty_cache"))

    def free(self, x: Tensor) -> None:
        self._steps.append(Action(self._fresh("drop"), "free", x.ref))

    def repeat(self, count: Dim) -> None:
        """Repeat the steps that follow."""
        self._steps.append(Loop(self._fresh("loop"), count))

    # For the code that runs strategies

    def _start(self, previous: Tensor | None, backward: bool) -> None:
        self._previous, self._backward = previous, backward
        self._local_sizes, self._picks = {}, []

    def _start_again(self) -> None:
        """Keep the sizes, and repeat every choice but one."""
        repeated: list[int | None] = [*self._picks]
        if repeated:
            repeated[self._draw(st.integers(0, len(repeated) - 1))] = None
        self._repeated_picks = repeated

    def _template(self, nonfinite: bool, dtypes: Sequence[TypeName]) -> Template:
        sizes = {name: max(low, 1) for name, (low, _) in self._limits.items()}
        limits = {name: pair for name, pair in self._limits.items() if pair != (1, _UNLIMITED)}
        program = edits.with_steps(
            Program(
                (), sizes, limits, dtypes=() if set(FLOAT_TYPES) <= set(dtypes) else tuple(dtypes)
            ),
            self._steps,
        )
        return Template(
            program,
            dtypes,
            {name: self._habits[name] for name in program.sizes},
            self._differentiable,
            nonfinite,
        )

    def _fresh(self, name: str) -> str:
        numbered = (
            f"{name}{number}" for number in itertools.count(max(self._names.get(name, 0), 2))
        )
        fresh = (
            name if name not in self._names else next(n for n in numbered if n not in self._names)
        )
        self._names |= {fresh: 0, name: self._names.get(name, 0) + 1}
        return fresh


def _check_name(name: str) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,23}", name) or keyword.iskeyword(name):
        raise ValueError(f"{name!r} is not a short lower-case name, like head_size")


def _argument(value: object) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_argument, value))
    if isinstance(value, slice):
        return Slice(value.start, value.stop, value.step)
    if value is ...:
        return Constant("Ellipsis")
    if not isinstance(
        value, Tensor | Size | DType | Place | Slice | Constant | bool | int | float | str | None
    ):
        raise TypeError(f"a call can't take {value!r}; use b.tensor(), DType() or DEVICE")
    return value.ref if isinstance(value, Tensor) else value
