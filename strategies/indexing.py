"""Lookups, scatters and masks."""

from fuzzer import ALL_TYPES, NUMBERS, Builder, Tensor, Values, product, smaller, strategy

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


@strategy("torch.scatter Tensor.scatter_", family="scatter", dtypes=ALL_TYPES)
def scatter(b: Builder, op: str) -> Tensor:
    """With distinct indices, because the winner among duplicates is undefined."""
    x, dim = target(b, op)
    shape = x.shape_with(dim, smaller(b.count("indices", 1), x.shape[dim]))
    index = b.indices("index", shape, x.shape[dim], distinct_along=dim)
    return b.call(
        op, x, dim, index, b.tensor("source", shape) if b.pick(1, 1, 0) else 1, result=x.shape
    )


@strategy(
    "torch.scatter_add Tensor.scatter_add_ torch.scatter_reduce", family="scatter", dtypes=NUMBERS
)
def scatter_add(b: Builder, op: str) -> Tensor:
    x, dim = target(b, op)
    shape = x.shape_with(dim, b.count("indices", 1))
    args = x, dim, b.indices("index", shape, x.shape[dim]), b.tensor("source", shape)
    if op != "torch.scatter_reduce":
        return b.call(op, *args, result=x.shape)
    return b.call(
        op, *args, b.pick("sum", "amax", "amin"), include_self=b.maybe(False), result=x.shape
    )


@strategy(
    "torch.index_add Tensor.index_add_ Tensor.index_copy_ Tensor.index_fill_",
    family="scatter",
    dtypes=NUMBERS,
)
def along_index(b: Builder, op: str) -> Tensor:
    (x, dim), copies = target(b, op), op == "Tensor.index_copy_"
    count = smaller(b.count("indices", 1), x.shape[dim]) if copies else b.count("indices")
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
    count = b.count("indices") if adds else smaller(b.count("indices", 1), x.shape[0])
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
