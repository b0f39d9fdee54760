"""Sums, statistics, scans and orderings along axes."""

from fuzzer import ALL_TYPES, NUMBERS, Builder, DType, Tensor, Values, smaller, strategy

NEAR_ONE = Values(low=0.75, high=1.25)


def reduce(b: Builder, op: str, least: int, several: bool = True, **options: object) -> Tensor:
    x, dim = b.along(least=min(least, 1))
    dims = [dim]
    if several and x.rank > 1 and b.pick(False, False, False, True):
        dims = b.pick([0, -1], [-2, -1], list(range(x.rank)))
    keep, gone = b.flag(), {axis % x.rank for axis in dims}
    result = [1 if a in gone else n for a, n in enumerate(x.shape) if keep or a not in gone]
    axes = dims if len(dims) > 1 else dim
    return b.call(op, x, dim=axes, keepdim=keep or None, result=result, **options)  # type: ignore[arg-type]


@strategy(
    "torch.sum", family="reductions", dtypes=ALL_TYPES, weight=8, nonfinite=True, follows=True
)
def total(b: Builder, op: str) -> Tensor | None:
    if b.pick(False, False, False, False, True):
        return b.call(op, b.subject(), result=())
    dtype = b.pick(None, None, None, DType("float32"))
    y = reduce(b, op, 0, dtype=dtype)
    return None if dtype else y


@strategy("torch.mean", family="reductions", weight=4, nonfinite=True, follows=True)
def mean(b: Builder, op: str) -> Tensor:
    return reduce(b, op, 1)


@strategy(
    "torch.amax torch.amin", family="reductions", dtypes=NUMBERS, nonfinite=True, follows=True
)
def extreme(b: Builder, op: str) -> Tensor:
    return reduce(b, op, 1)


@strategy("Tensor.max Tensor.min", family="reductions", dtypes=NUMBERS, nonfinite=True)
def overall_extreme(b: Builder, op: str) -> Tensor:
    return b.call(op, b.subject(least=1), result=())


@strategy("torch.logsumexp torch.nansum", family="reductions")
def other_sum(b: Builder, op: str) -> Tensor:
    return reduce(b, op, 1)


@strategy("torch.var torch.std torch.var_mean", family="reductions", weight=2)
def spread(b: Builder, op: str) -> Tensor:
    return reduce(b, op, 1, correction=b.pick(None, 0))


@strategy("torch.linalg.vector_norm", family="reductions", weight=2)
def vector_norm(b: Builder, op: str) -> Tensor:
    return reduce(b, op, 1, ord=b.pick(None, None, 1, float("inf"), 3))


@strategy("torch.any torch.all", family="reductions", dtypes=ALL_TYPES, backward=False)
def truth(b: Builder, op: str) -> None:
    reduce(b, op, 0, several=False)


@strategy("torch.count_nonzero", family="reductions", dtypes=ALL_TYPES, backward=False)
def count_nonzero(b: Builder, op: str) -> None:
    x, dim = b.along()
    b.call(op, x, dim=dim, result=x.shape_with(dim))


@strategy("torch.prod torch.cumprod", family="reductions")
def products(b: Builder, op: str) -> Tensor:
    """Short and near 1, since a partial product's overflow depends on the order."""
    x = b.tensor("x", (b.count("rows"), b.size("width", 1, 32), b.count("columns")), NEAR_ONE)
    return b.call(op, x, dim=1, result=x.shape if op == "torch.cumprod" else x.shape_with(1))


@strategy("torch.cumsum", family="scans", dtypes=NUMBERS, weight=3, follows=True)
def cumsum(b: Builder, op: str) -> Tensor:
    x, dim = b.along()
    return b.call(op, x, dim=dim, result=x.shape)


@strategy("torch.logcumsumexp", family="scans", weight=0.5)
def logcumsumexp(b: Builder, op: str) -> Tensor:
    x, dim = b.along()
    return b.call(op, x, dim=dim, result=x.shape)


@strategy("F.cosine_similarity", family="reductions")
def cosine_similarity(b: Builder, op: str) -> Tensor:
    x, dim = b.along(least=1)
    other = b.tensor("other", x.shape)
    return b.call(op, x, other, dim=dim, eps=2.0**-6, result=x.shape_with(dim))


@strategy(
    "torch.max torch.min torch.median torch.nanmedian torch.mode", family="ordering", dtypes=NUMBERS
)
def with_indices(b: Builder, op: str) -> Tensor:
    return reduce(b, op, 1, several=False)


@strategy("torch.argmax torch.argmin", family="ordering", dtypes=NUMBERS, weight=2, backward=False)
def only_indices(b: Builder, op: str) -> None:
    reduce(b, op, 1, several=False)


def order(b: Builder, op: str) -> Tensor:
    x, dim = b.along()
    return b.call(op, x, dim=dim, descending=b.maybe(True), stable=b.flag(), result=x.shape)


sort = strategy("torch.sort", family="ordering", dtypes=NUMBERS, weight=2)(order)


@strategy("torch.argsort", family="ordering", dtypes=NUMBERS, backward=False)
def argsort(b: Builder, op: str) -> None:
    order(b, op)


def top(b: Builder, op: str) -> Tensor:
    x, dim = b.along(least=1)
    k = smaller(b.size("k", typical=(1, 5, 40, 50)), x.shape[dim])
    if op == "torch.kthvalue":
        return b.call(op, x, k, dim=dim, result=x.shape_with(dim))
    return b.call(op, x, k, dim=dim, largest=b.maybe(False), result=x.shape_with(dim, k))


topk = strategy("torch.topk", family="ordering", dtypes=NUMBERS, weight=4)(top)
kthvalue = strategy("torch.kthvalue", family="ordering", dtypes=NUMBERS)(top)
