"""Lookups, scatters and masks."""

from fuzzer import ALL_TYPES, NUMBERS, Builder, Dim, Tensor, Values, product, smaller, strategy

VOCABULARIES = (512, 1000, 30522, 32000, 50257, 128256, 151936)


def target(b: Builder, op: str) -> tuple[Tensor, int]:
    """A tensor that the op may write to, and an axis of it."""
    if not op.endswith("_"):
        return b.along(1, 3, least=1)
    x = b.tensor("x", b.shape(1, 3, least=1), written=True)
    return x, b.axis(x)


@strategy("F.embedding", family="indexing", weight=5)
def embedding(b: Builder, op: str) -> Tensor:
    entries, width = b.size("entries", typical=VOCABULARIES), b.size("width")
    shape = (b.count("batch"), b.count("tokens"))[b.pick(0, 1) :]
    index = b.indices("index", shape, entries, b.pick("int64", "int64", "int32"))
    table = b.tensor("table", (entries, width))
    return b.call(op, index, table, padding_idx=b.pick(None, None, 0), result=(*shape, width))


@strategy("F.embedding_bag", family="indexing")
def embedding_bag(b: Builder, op: str) -> Tensor:
    entries, width, bags = (
        b.size("entries", typical=VOCABULARIES),
        b.size("width"),
        b.count("bags", 1),
    )
    index = b.indices("index", (bags, b.count("bag_size", 1)), entries)
    table, mode = b.tensor("table", (entries, width)), b.pick("sum", "mean")
    return b.call(
        op, index, table, mode=mode, result=(bags, width), scratch=product(index.shape) * width // 4
    )


@strategy("torch.index_select", family="indexing", dtypes=ALL_TYPES, weight=3, nonfinite=True)
def index_select(b: Builder, op: str) -> Tensor:
    (x, dim), count = b.along(least=1), b.count("indices")
    index = b.indices("index", (count,), x.shape[dim], b.pick("int64", "int32"))
    return b.call(op, x, dim, index, result=x.shape_with(dim, count))


@strategy("torch.gather torch.take_along_dim", family="indexing", dtypes=ALL_TYPES, weight=2)
def gather(b: Builder, op: str) -> Tensor:
    x, dim = b.along(least=1)
    index = b.indices("index", x.shape_with(dim, b.count("indices")), x.shape[dim])
    args = (dim, index) if op == "torch.gather" else (index, dim)
    return b.call(op, x, *args, result=index.shape)


@strategy("Tensor.__getitem__", family="indexing", dtypes=ALL_TYPES, weight=2)
def index(b: Builder, op: str) -> Tensor:
    x, count = b.subject(least=1), b.count("indices")
    axes = x.shape[: b.pick(1, 2)]
    indices = [b.indices("index", (count,), size) for size in axes]
    return b.call(op, x, indices, result=(count, *x.shape[len(axes) :]))


def subscript(b: Builder, x: Tensor, distinct: bool) -> tuple[list[object], list[Dim]]:
    """What stands between the brackets, and the shape that it selects."""
    parts: list[object] = []
    shape: list[Dim] = []
    kinds = [b.pick("slice", "all", "step", "one", "tail") for _ in x.shape]
    if b.flag():  # Beside a tensor, an integer would move the result's axes.
        kinds = [kind.replace("one", "all") for kind in kinds]
        kinds[b.axis(x)] = "tensor"
    for kind, size in zip(kinds, x.shape):
        if kind == "tensor":
            count = smaller(b.count("indices"), size) if distinct else b.count("indices")
            parts.append(b.indices("index", (count,), size, distinct_along=0 if distinct else None))
            shape.append(count)
        elif kind == "one":
            parts.append(b.pick(-1, size // 2))
        else:
            part, length = {
                "all": (slice(None), size),
                "slice": (slice(size // 3, size - size // 4), size - size // 4 - size // 3),
                "step": (slice(1, None, 2), size // 2),
                "tail": (slice(-1, None), 1),
            }[kind]
            parts.append(part)
            shape.append(length)
    return b.pick(parts, [..., *parts]), shape


@strategy("Tensor.__getitem__", family="indexing", dtypes=ALL_TYPES)
def sliced(b: Builder, op: str) -> None:
    x = b.subject(least=1)
    if b.pick(False, False, False, True):
        b.call(op, x, b.mask("mask", x.shape[: b.pick(1, 4)]), scratch=product(x.shape))
    else:
        parts, shape = subscript(b, x, distinct=False)
        b.call(op, x, parts, result=shape)


@strategy("Tensor.__setitem__", family="indexing", dtypes=ALL_TYPES, weight=2.5)
def assignment(b: Builder, op: str) -> None:
    """On the device, or from one side to the other."""
    side = b.pick("device", "down", "device", "up", "number", "mask")
    x = b.tensor("x", b.shape(least=1), written=True, on_host=side == "down")
    if side == "mask":
        b.call(op, x, b.mask("mask", x.shape[: b.pick(1, 4)]), 1, result=x.shape)
        return
    if side in ("down", "up"):
        row = x.shape[0] // 2
        parts, shape = b.pick(
            ([row], x.shape[1:]), ([slice(row, None)], x.shape_with(0, x.shape[0] - row))
        )
    else:
        parts, shape = subscript(b, x, distinct=True)
    source = (
        1
        if side == "number"
        else b.tensor("source", b.pick(shape, shape[-1:]), on_host=side == "up")
    )
    b.call(op, x, parts, source, result=x.shape)


@strategy("Tensor.put", family="scatter", dtypes=NUMBERS, weight=0.3)
def put(b: Builder, op: str) -> None:
    x, adds = b.subject(least=1), b.flag()
    count = b.count("indices") if adds else smaller(b.count("indices"), product(x.shape))
    index = b.indices("index", (count,), product(x.shape), distinct_along=None if adds else 0)
    b.call(op, x, index, b.tensor("source", (count,)), adds, result=x.shape)


@strategy(
    "torch.histc torch.histogram",
    family="indexing",
    dtypes=("float32", "float64"),
    weight=0.3,
    backward=False,
)
def histogram(b: Builder, op: str) -> None:
    """Of whole numbers, each in the middle of its bin."""
    bins = b.pick(16, 256, 4096)
    x = b.tensor("x", b.shape(1, 2), Values("integers", -2, bins + 2))
    if op == "torch.histc":
        b.call(op, x, bins, -0.5, bins - 0.5, result=(bins,))
    else:
        b.call(op, x, bins, range=(-0.5, bins - 0.5), scratch=bins)


@strategy("torch.bincount", family="indexing", dtypes=("int64", "int32"), weight=0.3)
def bincount(b: Builder, op: str) -> None:
    bins = b.size("bins")
    b.call(
        op,
        b.tensor("x", (b.count("items", 1),), Values("integers", 0, bins)),
        minlength=b.maybe(bins + 3),
        scratch=bins,
    )


@strategy("torch._segment_reduce", family="scatter", weight=0.3)
def segments(b: Builder, op: str) -> None:
    count, length, width = b.count("segments", 1), b.pick(1, 3, 40), b.size("width")
    lengths = b.tensor("lengths", (count,), Values("integers", length, length + 1), "int64")
    x = b.tensor("x", (count * length, width), Values())
    b.call(op, x, b.pick("sum", "mean", "max"), lengths=lengths, result=(count, width))


@strategy("torch.scatter Tensor.scatter_", family="scatter", dtypes=ALL_TYPES)
def scatter(b: Builder, op: str) -> Tensor:
    """With distinct indices, because the winner among duplicates is undefined."""
    x, dim = target(b, op)
    shape = x.shape_with(dim, smaller(b.count("indices"), x.shape[dim]))
    index = b.indices("index", shape, x.shape[dim], distinct_along=dim)
    return b.call(
        op, x, dim, index, b.tensor("source", shape) if b.pick(1, 1, 0) else 1, result=x.shape
    )


@strategy(
    "torch.scatter_add Tensor.scatter_add_ torch.scatter_reduce", family="scatter", dtypes=NUMBERS
)
def scatter_add(b: Builder, op: str) -> Tensor:
    x, dim = target(b, op)
    shape = x.shape_with(dim, b.count("indices"))
    args = x, dim, b.indices("index", shape, x.shape[dim]), b.tensor("source", shape)
    if op != "torch.scatter_reduce":
        return b.call(op, *args, result=x.shape)
    return b.call(
        op, *args, b.pick("sum", "amax", "amin"), include_self=b.maybe(False), result=x.shape
    )


@strategy(
    "torch.index_add Tensor.index_add_ torch.index_copy Tensor.index_copy_ Tensor.index_fill_",
    family="scatter",
    dtypes=NUMBERS,
)
def along_index(b: Builder, op: str) -> Tensor:
    (x, dim), copies = target(b, op), "copy" in op
    count = smaller(b.count("indices"), x.shape[dim]) if copies else b.count("indices")
    index = b.indices("index", (count,), x.shape[dim], distinct_along=0 if copies else None)
    source = 3 if op == "Tensor.index_fill_" else b.tensor("source", x.shape_with(dim, count))
    alpha = b.maybe(2) if "add" in op else None
    return b.call(
        op,
        x,
        dim,
        index,
        source,
        alpha=alpha,
        result=x.shape,
        scratch=product(x.shape_with(dim, count)),
    )


@strategy("torch.index_put Tensor.index_put_", family="scatter", dtypes=NUMBERS)
def index_put(b: Builder, op: str) -> Tensor:
    x, adds = target(b, op)[0], b.flag()
    count = b.count("indices") if adds else smaller(b.count("indices"), x.shape[0])
    index = b.indices("index", (count,), x.shape[0], distinct_along=None if adds else 0)
    # By position: triage may drop keywords, and duplicates are defined only when added.
    return b.call(op, x, [index], b.tensor("source", x.shape_with(0, count)), adds, result=x.shape)


@strategy("Tensor.masked_fill Tensor.masked_fill_", family="masking", nonfinite=True)
def masked_fill(b: Builder, op: str) -> Tensor:
    x = target(b, op)[0]
    value = b.pick(0.0, float("-inf"), -1024.0)
    return b.call(op, x, b.mask("mask", b.broadcast(x)), value, result=x.shape)


@strategy("torch.where", family="masking", dtypes=ALL_TYPES, nonfinite=True, follows=True)
def where(b: Builder, op: str) -> Tensor:
    x = b.subject()
    return b.call(
        op, b.mask("mask", b.broadcast(x)), x, b.tensor("other", b.broadcast(x)), result=x.shape
    )


@strategy("torch.tril torch.triu", family="masking", dtypes=ALL_TYPES, follows=True)
def triangle(b: Builder, op: str) -> Tensor:
    x = b.subject(2)
    return b.call(op, x, diagonal=b.pick(None, 1, -1, 5), result=x.shape)


@strategy(
    "torch.masked_select torch.nonzero",
    family="masking",
    dtypes=ALL_TYPES,
    weight=0.5,
    backward=False,
)
def compact(b: Builder, op: str) -> None:
    x = b.subject()
    masks = [b.mask("mask", b.broadcast(x))] if op == "torch.masked_select" else []
    b.call(op, x, *masks, result=(product(x.shape), x.rank))  # At most.


@strategy("F.one_hot", family="indexing", dtypes=("int64",))
def one_hot(b: Builder, op: str) -> None:
    count, classes = b.count("tokens"), b.size("classes")
    b.call(op, b.indices("index", (count,), classes), classes, result=(count, classes))


@strategy("torch.bucketize", family="indexing", dtypes=("float32", "float64"), backward=False)
def bucketize(b: Builder, op: str) -> None:
    x, count = b.tensor("x", b.shape(), Values(low=-5.0, high=300.0)), b.size("boundaries", 1, 256)
    edges = b.tensor("edges", (count,), Values(low=0.0, high=256.0))
    b.call(
        op, x, b.call("torch.sort", edges, dim=0, result=(count,)), right=b.flag(), result=x.shape
    )
