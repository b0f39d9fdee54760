"""Matrix products."""

from fuzzer import Builder, Size, Tensor, product, strategy

FEATURES = (64, 256, 768, 1024, 2560, 3072, 3840, 4096, 5120, 8192, 11008, 11520, 14336)


def sides(b: Builder) -> tuple[Size, Size, Size]:
    return (
        b.count("rows"),
        b.size("inner", 0, typical=FEATURES),
        b.size("columns", 0, typical=FEATURES),
    )


@strategy("F.linear", family="linear", weight=14, follows=True)
def linear(b: Builder, op: str) -> Tensor:
    features = (b.count("batch"), b.count("rows"), b.size("in_features", 0, typical=FEATURES))
    x = b.continued(1, 4) or b.tensor("x", features[-b.pick(2, 3, 2, 3, 1) :])
    out = b.size("out_features", 0, typical=FEATURES)
    weight, bias = b.tensor("weight", (out, x.shape[-1])), b.optional("bias", (out,))
    return b.call(
        op, x, weight, bias=bias, result=x.shape_with(-1, out), work=product(x.shape) * out
    )


@strategy("torch.matmul", family="linear", weight=4)
def matmul(b: Builder, op: str) -> Tensor:
    rows, inner, columns = sides(b)
    batch = (b.count("batch"), b.count("heads"))[: b.pick(0, 1, 2)]
    left = b.tensor("a", (*batch, rows, inner))
    right = b.tensor("b", (*b.pick(batch, (), (1,) * len(batch), batch), inner, columns))
    result = (*batch, rows, columns)
    # Broadcasting may copy the right operand for each batch.
    scratch = product(batch) * inner * columns if batch else 0
    return b.call(op, left, right, result=result, work=product(result) * inner, scratch=scratch)


@strategy("torch.mm torch.bmm", family="linear", weight=5)
def plain_product(b: Builder, op: str) -> Tensor:
    rows, inner, columns = sides(b)
    batch = (b.count("batch"),) if op == "torch.bmm" else ()
    left, right = b.tensor("a", (*batch, rows, inner)), b.tensor("b", (*batch, inner, columns))
    result = (*batch, rows, columns)
    return b.call(op, left, right, result=result, work=product(result) * inner)


@strategy("torch.addmm torch.baddbmm torch.addmv", family="linear", weight=2)
def added_product(b: Builder, op: str) -> Tensor:
    rows, inner, columns = sides(b)
    batch = (b.count("batch"),) if op == "torch.baddbmm" else ()
    last = () if op == "torch.addmv" else (columns,)
    result = (*batch, rows, *last)
    bias = b.tensor("bias", b.pick(result, result[-1:]))
    left, right = b.tensor("a", (*batch, rows, inner)), b.tensor("b", (*batch, inner, *last))
    beta, alpha = b.pick(None, 0.5, 0), b.pick(None, -2)
    work = product(result) * inner
    return b.call(op, bias, left, right, beta=beta, alpha=alpha, result=result, work=work)


@strategy("torch.mv torch.dot", family="linear")
def vector_product(b: Builder, op: str) -> Tensor:
    rows, inner = (b.count("rows"),) if op == "torch.mv" else (), b.size("inner", 0)
    left, right = b.tensor("a", (*rows, inner)), b.tensor("b", (inner,))
    return b.call(op, left, right, result=rows, work=product(left.shape))


@strategy("torch.outer", family="linear")
def outer(b: Builder, op: str) -> Tensor:
    rows, columns = b.count("rows"), b.size("columns", 0)
    return b.call(op, b.tensor("a", (rows,)), b.tensor("b", (columns,)), result=(rows, columns))


@strategy("torch.einsum", family="linear", weight=2)
def einsum(b: Builder, op: str) -> Tensor:
    names = {"b": "batch", "h": "heads", "i": "rows", "j": "columns", "k": "inner"}
    equation = b.pick(
        "ik,kj->ij", "bik,bjk->bij", "bhik,bhjk->bhij", "bihk,bjhk->bhij", "i,j->ij", "bi,j->bij",
        "bik,bik->bi",
    )  # fmt: skip
    sizes = {letter: b.size(name) for letter, name in names.items() if letter in equation}
    left, right, result = (
        [sizes[c] for c in part] for part in equation.replace("->", ",").split(",")
    )
    operands = b.tensor("a", left), b.tensor("b", right)
    return b.call(op, equation, *operands, result=result, work=product(sizes.values()))


@strategy("streamed_weights", family="linear", weight=10, backward=False)
def streamed_weights(b: Builder, _: str) -> None:
    """Offloaded inference: upload a layer, run it, wait, and free it."""
    tokens, width = b.count("tokens", 1), b.size("features", typical=FEATURES)
    x = b.tensor("x", (tokens, width))
    for layer in range(b.pick(1, 2, 1, 3, 1, 7)):
        out = b.size(f"layer{layer}_features", typical=FEATURES)
        weight, bias = b.tensor("weight", (out, width)), b.tensor("bias", (out,))
        x = b.call(
            "F.linear", x, weight, bias=bias, result=(tokens, out), work=tokens * width * out
        )
        b.synchronize()
        b.free(weight)
        b.free(bias)
        width = out
