"""How a tensor's elements lie in memory."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Order = Literal["plain", "transposed", "permuted", "channels_last"]
_PADDING = 3


class Layout(Struct, frozen=True, omit_defaults=True):
    """Fits any shape: axes wrap around, and an order that needs more axes has no effect."""

    order: Order = "plain"
    stepped: int | None = None  # Every other element of this axis, as in `x[:, ::2]`.
    padded: int | None = None  # The start of a longer axis, as in `x[:, :-3]`.
    expanded: int | None = None  # This axis has stride 0.
    offset: Annotated[int, Meta(ge=0, le=4096)] = 0

    def strides(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        rank = len(shape)
        stepped, padded, expanded = (
            None if axis is None or not rank else axis % rank
            for axis in (self.stepped, self.padded, self.expanded)
        )
        strides, span = [0] * rank, 1
        for axis in reversed(self._outermost_first(rank)):
            if axis != expanded:
                strides[axis] = span * 2 if axis == stepped else span
                span = strides[axis] * (max(shape[axis], 1) + _PADDING * (axis == padded))
        return tuple(strides)

    def _outermost_first(self, rank: int) -> list[int]:
        axes = list(range(rank))
        if rank < 2 or self.order == "plain":
            return axes
        if self.order == "transposed":
            return [*axes[:-2], rank - 1, rank - 2]
        if self.order == "channels_last":
            return [0, *axes[2:], 1]
        return [1, 0, *axes[2:]] if rank == 4 else axes[::-1]  # Rank 4: attention's head split.


PLAIN = Layout()
# One of each kind, simplest first.
SIMPLE_LAYOUTS = (
    PLAIN,
    Layout(order="transposed"),
    Layout(order="channels_last"),
    Layout(order="permuted"),
    Layout(offset=1),
    Layout(offset=16),
    Layout(stepped=-1),
    Layout(stepped=0),
    Layout(padded=-1),
    Layout(expanded=0),
    Layout(expanded=-1),
)
