"""Inputs, and the moves between host and device. Reproducers carry copies of these functions.

Values come from float32 `rand` and exact arithmetic, which agree across torch versions and CPUs.
"""

import math
from collections.abc import Callable

import torch

Shape = tuple[int, ...]


def uniform(seed: int, shape: Shape, low: float, high: float, dtype: torch.dtype) -> torch.Tensor:
    count = math.prod(shape)
    pool = torch.rand(min(count, 65521), generator=torch.Generator().manual_seed(seed))
    pool = pool.double().mul_(high - low).add_(low).float()
    pool = (pool + 1j * pool.flip(0).roll(1) if dtype.is_complex else pool).to(dtype)
    return (pool.repeat(count // 65521 + 1)[:count] if count > 65521 else pool).view(shape)


def sparse(seed: int, shape: Shape, low: float, high: float, dtype: torch.dtype) -> torch.Tensor:
    """Mostly 0, and else 1 or -1, so that sums are exact. Both ends count."""
    x = uniform(seed, shape, low, high, torch.float32).trunc().to(dtype)
    x.view(-1)[:1], x.view(-1)[-1:] = 1, 1
    return x


def constant_rows(
    seed: int, shape: Shape, low: float, high: float, dtype: torch.dtype
) -> torch.Tensor:
    return (
        uniform(seed, shape[:-1], low, high, dtype)[..., None]
        .expand(shape or (1,))
        .reshape(shape)
        .contiguous()
    )


def nonfinite(seed: int, shape: Shape, low: float, high: float, dtype: torch.dtype) -> torch.Tensor:
    x, dice = uniform(seed, shape, low, high, dtype), uniform(seed + 1, shape, 0, 1, torch.float32)
    x[dice < 0.15], x[dice < 0.1], x[dice < 0.05] = math.inf, -math.inf, math.nan
    return x


def integers(seed: int, shape: Shape, low: int, high: int, dtype: torch.dtype) -> torch.Tensor:
    """From low to high - 1, which comes last."""
    x = uniform(seed, shape, low, high, torch.float64).floor().clamp(low, high - 1)
    x.view(-1)[-1:] = high - 1
    return x.to(dtype)


def distinct(seed: int, shape: Shape, axis: int, high: int, dtype: torch.dtype) -> torch.Tensor:
    """Indices below `high`, with no repeat along the axis."""
    line = (-1 - torch.arange(shape[axis]).roll(seed)) % high
    return (
        (torch.zeros(shape, dtype=dtype).movedim(axis, -1) + line.to(dtype))
        .movedim(-1, axis)
        .contiguous()
    )


def keep_mask(seed: int, shape: Shape, low: float, high: float, dtype: torch.dtype) -> torch.Tensor:
    """True or 0 to keep, False or -inf to hide. No row is wholly hidden."""
    keep = uniform(seed, shape, low, high, torch.float32) > 0
    keep[..., :1] = True
    return keep if dtype == torch.bool else torch.where(keep, 0.0, -math.inf).to(dtype)


def lowest_mask(
    seed: int, shape: Shape, low: float, high: float, dtype: torch.dtype
) -> torch.Tensor:
    """As most models write it: the dtype's lowest number hides."""
    return keep_mask(seed, shape, low, high, dtype).clamp(min=torch.finfo(dtype).min)


def masked(seed: int, shape: Shape, low: float, high: float, dtype: torch.dtype) -> torch.Tensor:
    """Scores, with such a mask added."""
    return uniform(seed, shape, low, high, dtype) + lowest_mask(
        seed + 1, shape or (1,), -1, 2, dtype
    ).view(shape)


def wide(seed: int, shape: Shape, low: float, high: float, dtype: torch.dtype) -> torch.Tensor:
    """Of every magnitude between the ends that the dtype holds, with all its digits in use."""
    a, b, c = (uniform(seed + n, shape, 0, 1, torch.float64) for n in range(3))
    if dtype == torch.bool:
        return a < 0.5
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    low, high = max(low, info.min), min(high, info.max, 2**63 - 1 if info.min >= 0 else math.inf)
    if dtype.is_floating_point:
        top = math.floor(math.log2(high)) + 1
        x = (2 * a - 1) * 2 ** (top - (b * b * (top + 20)).floor())
    else:
        x = ((a * 2**24).long() << 40) ^ ((c * 2**24).long() << 20) ^ (b * 2**24).long()
        x = x >> (64 - int(high).bit_length() - 1 + (b * b * int(high).bit_length()).long())
        low, high = int(low), int(high)
    x = (x if low < 0 else x.abs()).clamp(low, high)
    x.view(-1)[:1], x.view(-1)[-1:] = low, high
    return x.to(dtype)


def ascending(seed: int, shape: Shape, low: float, high: float, dtype: torch.dtype) -> torch.Tensor:
    return uniform(seed, shape, low, high, dtype).sort().values


def positive_definite(
    seed: int, shape: Shape, low: float, high: float, dtype: torch.dtype
) -> torch.Tensor:
    """Near the identity, so that its triangles are well conditioned too."""
    x: torch.Tensor = uniform(seed, shape, low, high, dtype) / (16 * max(*shape[-2:], 1) ** 0.5)
    return (
        x + (x.mH if shape[-1] == shape[-2] else x) + torch.eye(*shape[-2:]).to(dtype)
    ).contiguous()


def invertible(
    seed: int, shape: Shape, low: float, high: float, dtype: torch.dtype
) -> torch.Tensor:
    """Well conditioned, with its pivots off the diagonal."""
    x: torch.Tensor = uniform(seed, shape, low, high, dtype) / (8 * max(*shape[-2:], 1) ** 0.5)
    return x + torch.eye(*shape[-2:]).roll(seed, 0).to(dtype)


def strided(x: torch.Tensor, strides: Shape, offset: int) -> torch.Tensor:
    """The values of x in another layout. An axis of stride 0 repeats its first slice."""
    span = offset + 1 + sum(max(n - 1, 0) * step for n, step in zip(x.shape, strides))
    source = x[tuple(slice(None if step else 1) for step in strides)]
    base = x.new_full((span,), 7 if x.is_floating_point() else 0)
    base.as_strided(source.shape, strides, offset).copy_(source)
    return base.as_strided(x.shape, strides, offset)


def storage(x: torch.Tensor) -> torch.Tensor:
    return x.detach().as_strided((x.untyped_storage().nbytes() // x.element_size(),), (1,), 0)


def viewed_like(flat: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def move(x: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    """Unlike `.to()`, this keeps gaps and offsets."""
    return storage(x).to(device, copy=True).as_strided(x.shape, x.stride(), x.storage_offset())


def sliced(x: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    """Like `move`, by view ops, for a device whose strides are not real."""
    sizes, steps = (
        [n if s else 1 for n, s in zip(x.shape, x.stride())],
        [s or 1 for s in x.stride()],
    )
    axes = sorted(range(x.dim()), key=lambda a: (-steps[a], -sizes[a]))
    spans = [sizes[a] * steps[a] for a in axes[:1]] + [steps[a] for a in axes] + [1]
    flat = torch.cat([storage(x), x.new_zeros(spans[0])])[: x.storage_offset() + spans[0]].to(
        device
    )
    box = flat[x.storage_offset() :].view(
        [spans[n] // spans[n + 1] for n in range(len(spans) - 1)] or [1]
    )
    y = box[tuple(slice(sizes[a]) for a in axes)][..., 0].permute(
        [axes.index(a) for a in range(x.dim())]
    )
    return y if y.shape == x.shape else y.expand(x.shape)


def has_strides(device: torch.device) -> bool:
    """Whether its tensors have real strides, and storages with an address."""
    try:
        x = torch.zeros(2, 3).to(device).t()[1:]
        is_real = (x.stride(), x.storage_offset()) == ((1, 3), 1)
        return is_real and x.untyped_storage().data_ptr() != 0  # Elsewhere, asking may crash.
    except RuntimeError:
        return False


def exact(x: torch.Tensor) -> torch.Tensor:
    """A plain float64 copy for the reference."""
    dtype = (
        torch.float64 if x.is_floating_point() else torch.complex128 if x.is_complex() else x.dtype
    )
    return x.to(dtype, memory_format=torch.contiguous_format, copy=True)


def picked(x: torch.Tensor, indices: torch.Tensor, dim: int) -> torch.Tensor:
    """The values that indices point at, and NaN for one that is out of range or repeated."""
    indices = indices if indices.dim() == x.dim() else indices.unsqueeze(dim)
    valid = indices.clamp(0, x.shape[dim] - 1)
    uses = torch.zeros_like(x, dtype=torch.int64).scatter_add_(dim, valid, torch.ones_like(valid))
    return (
        x.gather(dim, valid)
        .double()
        .where((valid == indices) & (uses.gather(dim, valid) == 1), math.nan)
    )


def oddities(
    draw: Callable[[], torch.Tensor],
    reference: Callable[[], torch.Tensor],
    low: float,
    high: float,
    device: torch.device,
) -> list[str]:
    """How a random op's results, on the host, differ from those of a healthy one."""
    # `torch.manual_seed` reaches only these. XLA, for one, has a function of its own.
    names = dir(getattr(torch, device.type, None))
    seeded = device.type == "cpu" or "manual_seed" in names or "manual_seed_all" in names

    def measures(sample: Callable[[], torch.Tensor]) -> dict[str, tuple[float, float]]:
        seeds = 2**31, 0, 2**31  # An operand made from the same seed would steer the draws.
        draws = [(n and torch.manual_seed(n), sample())[1].flatten().to(dtype) for n in seeds]
        strays = sum(
            int((~((t >= low) & (t <= high))).sum())
            for t in map(torch.Tensor.double, draws[0].split(2**20))
        )
        ends = (torch.cat([t[: 2**20], t[-(2**20) :]]) if len(t) > 2**21 else t for t in draws)
        x, y, again = (t.double() for t in ends)
        # Two calls' difference has no pattern, whatever pattern the operands have.
        lags = torch.fft.irfft(
            torch.fft.rfft((x - y).sign().nan_to_num(0), 2 * len(x)).abs().square()
        )[1 : len(x)]
        # A distribution with no bounds may have no moments either.
        u, v = (t.clamp(-1e4, 1e4).asinh() if math.isinf(high) else t for t in (x, y))
        means = {"mean": u, "spread": (u - v).square(), "share of equal pairs": (x == y).double()}
        slack = {
            "mean": u.abs().mean(),
            "spread": u.square().mean(),
            "share of equal pairs": x.new_ones(()),
        }
        return {
            "count of values out of range": (strays, 0),
            "count of values that one seed does not repeat": (
                float((again != x).sum() * seeded),
                0,
            ),
            "correlation between places": (float(lags.abs().max() / len(x)), 4 / len(x) ** 0.5),
        } | {
            n: (float(t.mean()), float(6 * t.std() / len(x) ** 0.5 + eps * slack[n]))
            for n, t in means.items()
        }

    dtype = draw().dtype
    eps = torch.finfo(dtype).eps if dtype.is_floating_point else 0
    got, expected = measures(draw), measures(reference)
    if expected["count of values out of range"][0]:  # Its arguments give it another range.
        del got["count of values out of range"]
    return [
        f"its {name} is {value:.4g}, not about {expected[name][0]:.4g}"
        for name, (value, error) in got.items()
        if not abs(value - expected[name][0]) <= error + expected[name][1]
    ]
