"""Convolutions, pooling, resampling and padding: ops that slide over spatial axes."""

from collections.abc import Sequence
from typing import NamedTuple

from fuzzer import Builder, Dim, Size, Tensor, Values, larger, product, smaller, strategy

CHANNELS = (1, 3, 4, 16, 64, 128, 256, 320, 512, 1280)
SIDES = (7, 14, 28, 32, 56, 64, 128, 224, 512, 3000)


class Window(NamedTuple):
    """How a window moves along one axis."""

    side: Dim
    kernel: Dim
    stride: int
    padding: Dim
    dilation: int

    @property
    def span(self) -> Dim:
        return (self.kernel - 1) * self.dilation + 1 if self.dilation > 1 else self.kernel

    @property
    def steps(self) -> Dim:
        return (self.side + self.padding * 2 - self.span) // self.stride + 1

    @property
    def steps_rounded_up(self) -> Dim:
        """The last window may overhang, but must start before the far padding."""
        overhanging = self._replace(side=self.side + (self.stride - 1)).steps
        return smaller(overhanging, (self.side + self.padding - 1) // self.stride + 1)


def sides(b: Builder, rank: int) -> list[Size]:
    return [b.size(name, typical=SIDES) for name in ("depth", "height", "width")[-rank:]]


def images(b: Builder, spatial: Sequence[Dim]) -> Tensor:
    return b.tensor("x", (b.count("batch", 1), b.size("channels", typical=CHANNELS), *spatial))


def visits(x: Tensor, out: Sequence[Dim]) -> Dim:
    """Resizing reads every element along an axis that shrinks, for each along one that grows."""
    return product([*x.shape[:2], *map(larger, x.shape[2:], out)]) // 2


def windows(b: Builder, rank: int, dilates: bool = True) -> list[Window]:
    """Each axis has a kernel, stride, padding and dilation of its own."""
    found = []
    for side in sides(b, rank):
        kernel = b.size(f"kernel_{side}", typical=(1, 3, 3, 7), seldom_above=(31, 11, 5)[rank - 1])
        padding = b.pick(0, kernel // 2, smaller(1, kernel // 2))
        window = Window(
            side, kernel, b.pick(1, 2, 1, 3), padding, b.pick(1, 1, 2) if dilates else 1
        )
        found.append(window._replace(side=larger(side, window.span)))
    return found


def movement(axes: list[Window]) -> dict[str, list[Dim] | None]:
    """Arguments that differ from their defaults."""
    defaults = {"stride": 1, "padding": 0, "dilation": 1}
    given = {name: [getattr(axis, name) for axis in axes] for name in defaults}
    return {name: v if set(v) != {defaults[name]} else None for name, v in given.items()}


def convolution(b: Builder, op: str) -> Tensor:
    axes, batch = windows(b, int(op[-2])), b.count("batch")
    grouping = b.pick("none", "none", "groups", "depthwise")
    groups: Dim = 1 if grouping == "none" else b.size("groups", typical=(2, 32, 96, 512))
    ins = 1 if grouping == "depthwise" else b.size("in_channels", typical=CHANNELS)
    outs = b.size("out_channels", 1, 2 if grouping == "depthwise" else 2**40, typical=CHANNELS)
    kernel, options = [axis.kernel for axis in axes], movement(axes)
    x = b.tensor("x", (batch, groups * ins, *(axis.side for axis in axes)))
    if "transpose" in op:
        extra = [b.pick(0, axis.stride - 1) for axis in axes]
        spatial = [
            (axis.side - 1) * axis.stride - axis.padding * 2 + axis.span + more
            for axis, more in zip(axes, extra)
        ]
        options["output_padding"] = [*extra] if any(extra) else None
        weight, positions = b.tensor("weight", (groups * ins, outs, *kernel)), x.shape[2:]
    else:
        spatial = [axis.steps for axis in axes]
        weight, positions = b.tensor("weight", (groups * outs, ins, *kernel)), tuple(spatial)
    unfolded = batch * product(positions) * product(weight.shape[1:])  # The reference's buffer.
    return b.call(
        op,
        x,
        weight,
        bias=b.optional("bias", (groups * outs,)),
        groups=None if grouping == "none" else groups,
        result=(batch, groups * outs, *spatial),
        work=unfolded * weight.shape[0],
        # The float64 reference runs each group, and each image, as a call of its own.
        scratch=unfolded * groups // 8 + groups * batch * 64,
        **options,  # type: ignore[arg-type]
    )


conv2d = strategy("F.conv2d", family="conv", weight=10)(convolution)
others = strategy("F.conv1d F.conv3d F.conv_transpose2d", family="conv", weight=2.5)(convolution)
rare = strategy("F.conv_transpose1d F.conv_transpose3d", family="conv")(convolution)


def pool(b: Builder, op: str) -> None:
    axes = windows(b, int(op[-2]), dilates="max" in op)
    x, kernel = images(b, [axis.side for axis in axes]), [axis.kernel for axis in axes]
    options = movement(axes) | {"stride": [axis.stride for axis in axes]}
    ceil = b.pick(None, None, True)
    result = (*x.shape[:2], *(axis.steps_rounded_up if ceil else axis.steps for axis in axes))
    b.call(
        op,
        x,
        kernel,
        ceil_mode=ceil,
        count_include_pad=b.maybe(False) if "avg" in op else None,
        result=result,
        scratch=product(result) * product(kernel) // 8,
        **options,  # type: ignore[arg-type]
    )


image_pools = strategy("F.max_pool2d F.avg_pool2d", family="pooling", weight=4)(pool)
other_pools = strategy(
    "F.max_pool1d F.max_pool3d F.avg_pool1d F.avg_pool3d", family="pooling", weight=2
)(pool)


@strategy(
    """F.adaptive_avg_pool1d F.adaptive_avg_pool2d F.adaptive_avg_pool3d F.adaptive_max_pool1d
    F.adaptive_max_pool2d F.adaptive_max_pool3d""",
    family="pooling",
)
def adaptive_pool(b: Builder, op: str) -> Tensor:
    spatial = sides(b, int(op[-2]))
    x, whole = images(b, spatial), b.pick(False, False, True)
    out = [
        1 if whole else b.size(f"out_{side}", typical=(1, 7), seldom_above=64) for side in spatial
    ]
    return b.call(op, x, out, result=(*x.shape[:2], *out), scratch=visits(x, out))


@strategy("F.interpolate", family="resampling", weight=4)
def interpolate(b: Builder, op: str) -> Tensor:
    mode, rank = b.pick(
        ("nearest", 2), ("bilinear", 2), ("bicubic", 2), ("nearest", 1), ("nearest", 3),
        ("linear", 1), ("trilinear", 3), ("nearest-exact", 2), ("bilinear", 2), ("area", 2),
    )  # fmt: skip
    spatial = sides(b, rank)
    x = images(b, spatial)
    # At other ratios, nearest picks different pixels at different precisions.
    if "nearest" in mode or b.flag():
        factor = b.pick(2, 4)
        result = (*x.shape[:2], *(side * factor for side in spatial))
        return b.call(op, x, scale_factor=float(factor), mode=mode, result=result)
    out = [b.size(f"out_{side}", typical=SIDES) for side in spatial]
    return b.call(
        op,
        x,
        size=out,
        mode=mode,
        align_corners=None if mode == "area" else b.maybe(True),
        antialias=b.pick(None, None, True) if mode.startswith("bi") else None,
        result=(*x.shape[:2], *out),
        scratch=visits(x, out) + product(out) * 4,
    )


@strategy("F.max_unpool1d F.max_unpool2d F.max_unpool3d", family="pooling", weight=0.3)
def unpool(b: Builder, op: str) -> None:
    """Each window of 2 has its maximum in a place of its own."""
    rank, spatial = int(op[-2]), sides(b, int(op[-2]))
    x, count = images(b, spatial), product(spatial)
    flat = b.indices("places", (*x.shape[:2], count), count * 2**rank, distinct_along=-1)
    places = b.call("Tensor.reshape", flat, x.shape, result=x.shape)
    b.call(op, x, places, [2] * rank, result=(*x.shape[:2], *(side * 2 for side in spatial)))


@strategy(
    "F.fractional_max_pool2d F.fractional_max_pool3d",
    family="pooling",
    weight=0.3,
    dtypes=("float32", "float64"),
)
def fractional_pool(b: Builder, op: str) -> None:
    """With windows that start far from where rounding could move them."""
    rank, out = int(op[-2]), [side + 1 for side in sides(b, int(op[-2]))]
    x = images(b, [side * 2 + 1 for side in out])
    draws = b.tensor(
        "draws",
        (*x.shape[:2], rank),
        Values(low=0.125, high=0.375),
        differentiable=False,
        fixed_layout=True,
    )
    b.call(op, x, 3, out, None, False, draws, result=(*x.shape[:2], *out), scratch=product(x.shape))


@strategy("F.grid_sample", family="resampling", dtypes=("float32", "float64"))
def grid_sample(b: Builder, op: str) -> None:
    x, out = images(b, sides(b, 2)), (b.size("out_height"), b.size("out_width"))
    values = Values(low=-1.25, high=1.25)
    grid = b.tensor("grid", (x.shape[0], *out, 2), values, differentiable=False)
    b.call(
        op,
        x,
        grid,
        mode=b.pick("bilinear", "bicubic"),
        padding_mode=b.pick("zeros", "border", "reflection"),
        align_corners=b.flag(),
        result=(*x.shape[:2], *out),
    )


@strategy(
    "torch.grid_sampler_2d torch.grid_sampler_3d",
    family="resampling",
    dtypes=("float32", "float64"),
    weight=0.3,
)
def grid_sampler(b: Builder, op: str) -> None:
    rank = int(op[-2])
    x, out = images(b, sides(b, rank)), [b.size(f"out{axis}") for axis in range(rank)]
    grid = b.tensor(
        "grid", (x.shape[0], *out, rank), Values(low=-1.25, high=1.25), differentiable=False
    )
    b.call(op, x, grid, 0, b.pick(0, 1, 2), b.flag(), result=(*x.shape[:2], *out))


@strategy("F.lp_pool1d F.lp_pool2d", family="pooling", weight=0.3)
def norm_pool(b: Builder, op: str) -> None:
    out = sides(b, int(op[-2]))
    x = b.tensor(
        "x",
        (b.count("batch", 1), b.size("channels"), *(side * 2 for side in out)),
        Values(low=0.125, high=4.0),
    )
    b.call(op, x, 2, 2, result=(*x.shape[:2], *out))


@strategy("F.affine_grid", family="resampling", dtypes=("float32", "float64"), weight=0.3)
def affine_grid(b: Builder, op: str) -> None:
    batch, spatial = b.count("batch", 1), [side + 1 for side in sides(b, 2)]
    theta = b.tensor("theta", (batch, 2, 3), Values())
    b.call(op, theta, (batch, 1, *spatial), b.flag(), result=(batch, *spatial, 2))


@strategy("F.upsample_nearest", family="resampling", weight=0.2)
def doubled(b: Builder, op: str) -> None:
    x = images(b, sides(b, b.pick(2, 1, 3)))
    b.call(op, x, None, 2, result=(*x.shape[:2], *(side * 2 for side in x.shape[2:])))


@strategy("F.pad", family="resampling", weight=3, nonfinite=True)
def pad(b: Builder, op: str) -> Tensor:
    mode = b.pick("constant", "reflect", "replicate", "circular", "constant")
    spatial = sides(b, b.pick(2, 1, 3))
    x, margin = images(b, spatial), b.size("margin", 0, typical=(1, 3), seldom_above=64)
    pairs = [(smaller(margin, side - 1), smaller(b.pick(0, 1, 2), side - 1)) for side in spatial]
    result = (*x.shape[:2], *(side + low + high for side, (low, high) in zip(spatial, pairs)))
    amounts = [amount for pair in reversed(pairs) for amount in pair]
    value = b.maybe(1.5) if mode == "constant" else None
    return b.call(op, x, amounts, mode=mode, value=value, result=result)


@strategy("F.unfold F.fold", family="resampling")
def patches(b: Builder, op: str) -> Tensor:
    axes = windows(b, 2)
    batch, channels = b.count("batch", 1), b.size("channels", typical=CHANNELS)
    kernel, spatial = [axis.kernel for axis in axes], [axis.side for axis in axes]
    image = (batch, channels, *spatial)
    columns = (batch, channels * product(kernel), product(axis.steps for axis in axes))
    shape, result = (columns, image) if op == "F.fold" else (image, columns)
    args = (spatial, kernel) if op == "F.fold" else (kernel,)
    return b.call(op, b.tensor("x", shape), *args, result=result, **movement(axes))  # type: ignore[arg-type]


@strategy("F.pixel_shuffle F.pixel_unshuffle", family="resampling")
def pixel_shuffle(b: Builder, op: str) -> Tensor:
    factor, batch, channels = (
        b.pick(2, 3),
        b.count("batch", 1),
        b.size("channels", typical=CHANNELS),
    )
    spatial = sides(b, 2)
    deep = (batch, channels * factor**2, *spatial)
    wide = (batch, channels, *(side * factor for side in spatial))
    shape, result = (deep, wide) if op == "F.pixel_shuffle" else (wide, deep)
    return b.call(op, b.tensor("x", shape), factor, result=result)
