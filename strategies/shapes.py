"""Views, and the copies that join or rearrange tensors."""

from fuzzer import ALL_TYPES, Builder, Dim, Tensor, larger, product, smaller, strategy


@strategy("torch.cat", family="joining", dtypes=ALL_TYPES, weight=3, nonfinite=True, follows=True)
def cat(b: Builder, op: str) -> Tensor:
    x, dim = b.along()
    lengths = [b.pick(x.shape[dim], 1, b.size("other_width", 0)) for _ in range(b.pick(1, 2, 4))]
    parts = [x, *(b.tensor("part", x.shape_with(dim, length)) for length in lengths)]
    copies = b.pick(1, 1, 1, 1, 40, 130)  # Kernels take their operands in batches.
    total: Dim = sum(lengths, x.shape[dim])
    return b.call(op, parts * copies, dim=dim, result=x.shape_with(dim, total * copies))


@strategy("torch.stack", family="joining", dtypes=ALL_TYPES, follows=True)
def stack(b: Builder, op: str) -> Tensor:
    x = b.subject(1, 3)
    parts = [x, *(b.tensor("part", x.shape) for _ in range(b.pick(1, 2)))] * b.pick(1, 1, 1, 70)
    dim = b.pick(*range(x.rank + 1))
    return b.call(op, parts, dim=dim, result=(*x.shape[:dim], len(parts), *x.shape[dim:]))


@strategy("Tensor.repeat torch.tile", family="joining", dtypes=ALL_TYPES)
def repeat(b: Builder, op: str) -> Tensor:
    x = b.subject()
    counts = [b.pick(1, 2, 3) for _ in x.shape]
    return b.call(op, x, counts, result=[size * n for size, n in zip(x.shape, counts)])


@strategy("torch.repeat_interleave", family="joining", dtypes=ALL_TYPES)
def repeat_interleave(b: Builder, op: str) -> Tensor:
    (x, dim), copies = b.along(), b.size("copies", typical=(2, 4, 8))
    return b.call(op, x, copies, dim=dim, result=x.shape_with(dim, x.shape[dim] * copies))


@strategy("torch.flip torch.roll", family="joining", dtypes=ALL_TYPES, follows=True)
def rearrange(b: Builder, op: str) -> Tensor:
    x, dim = b.along()
    shifts = [b.pick(1, -3, 17)] if op == "torch.roll" else []
    return b.call(op, x, *shifts, [dim], result=x.shape)


@strategy(
    "Tensor.contiguous Tensor.clone",
    family="joining",
    dtypes=ALL_TYPES,
    nonfinite=True,
    follows=True,
)
def copy(b: Builder, op: str) -> Tensor:
    x = b.subject(0, 5)
    return b.call(op, x, result=x.shape)


@strategy(
    "Tensor.reshape Tensor.flatten", family="views", dtypes=ALL_TYPES, weight=0.4, follows=True
)
def merge(b: Builder, op: str) -> Tensor:
    x = b.subject(2)
    start = b.pick(*range(x.rank - 1))
    result = (*x.shape[:start], product(x.shape[start:]))
    return b.call(op, x, result if op == "Tensor.reshape" else start, result=result)


@strategy("Tensor.view Tensor.unflatten", family="views", dtypes=ALL_TYPES, weight=0.2)
def split_axis(b: Builder, op: str) -> Tensor:
    rows, heads, width = b.count("rows"), b.size("heads"), b.size("width")
    args = [(rows, heads, width)] if op == "Tensor.view" else [-1, (heads, width)]
    return b.call(op, b.tensor("x", (rows, heads * width)), *args, result=(rows, heads, width))


@strategy(
    "Tensor.transpose Tensor.permute", family="views", dtypes=ALL_TYPES, weight=0.4, follows=True
)
def reorder(b: Builder, op: str) -> Tensor:
    x = b.subject(2)
    first, second, order = b.axis(x), b.axis(x), list(range(x.rank))
    order[first], order[second] = order[second], order[first]
    args = [order] if op == "Tensor.permute" else [first, second]
    return b.call(op, x, *args, result=[x.shape[axis] for axis in order])


@strategy("Tensor.narrow Tensor.select", family="views", dtypes=ALL_TYPES, weight=0.4, follows=True)
def part(b: Builder, op: str) -> Tensor:
    x, dim = b.along(least=1)
    start = x.shape[dim] // 2
    if op == "Tensor.select":
        return b.call(op, x, dim, start, result=x.shape_with(dim))
    return b.call(
        op, x, dim, start, x.shape[dim] - start, result=x.shape_with(dim, x.shape[dim] - start)
    )


@strategy(
    "Tensor.unsqueeze Tensor.expand", family="views", dtypes=ALL_TYPES, weight=0.4, follows=True
)
def add_axis(b: Builder, op: str) -> Tensor:
    x = b.subject(1, 3)
    result = (b.count("copies") if op == "Tensor.expand" else 1, *x.shape)
    return b.call(op, x, result if op == "Tensor.expand" else 0, result=result)


@strategy("Tensor.squeeze", family="views", dtypes=ALL_TYPES, weight=0.2)
def squeeze(b: Builder, op: str) -> Tensor:
    shape = b.shape(1, 3)
    return b.call(op, b.tensor("x", (*shape, 1)), -1, result=shape)


@strategy("torch.split torch.chunk torch.unbind", family="views", dtypes=ALL_TYPES, weight=0.2)
def pieces(b: Builder, op: str) -> Tensor:
    rows, width, count = b.count("rows"), b.size("width"), b.pick(2, 3)
    if op == "torch.unbind":
        return b.call(op, b.tensor("x", (rows, count, width)), dim=1, result=(rows, width))
    x = b.tensor("x", (rows, width * count))
    return b.call(op, x, width if op == "torch.split" else count, dim=-1, result=(rows, width))


@strategy("torch.diagonal", family="views", dtypes=ALL_TYPES, weight=0.2)
def diagonal(b: Builder, op: str) -> Tensor:
    x = b.subject(2, 2)
    return b.call(op, x, result=(smaller(*x.shape),))


@strategy("Tensor.unfold", family="views", dtypes=ALL_TYPES, weight=0.4)
def windows(b: Builder, op: str) -> Tensor:
    rows, window, step = b.count("rows"), b.size("window", seldom_above=512), b.pick(1, 2, 160)
    width = larger(b.size("width"), window)
    result = (rows, (width - window) // step + 1, window)
    return b.call(op, b.tensor("x", (rows, width)), -1, window, step, result=result)
