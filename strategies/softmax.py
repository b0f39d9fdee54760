"""Softmax, fused and written out."""

from fuzzer import Builder, DType, Tensor, strategy


@strategy("torch.softmax torch.log_softmax", family="softmax", weight=8, follows=True)
def softmax(b: Builder, op: str) -> Tensor | None:
    x, dim = b.along()
    dtype = b.pick(None, None, None, DType("float32"))
    y = b.call(op, x, dim=dim, dtype=dtype, result=x.shape)
    return None if dtype else y


@strategy("masked_softmax", family="softmax")
def masked_softmax(b: Builder, _: str) -> None:
    x = b.mask("x", b.shape(least=1), additive=True)
    b.call(b.pick("torch.softmax", "torch.log_softmax"), x, dim=-1, result=x.shape)


@strategy("written_out_softmax", family="softmax")
def written_out_softmax(b: Builder, _: str) -> Tensor:
    x, dim = b.along(least=1)
    reduced = x.shape_with(dim, 1)
    peak = b.call("torch.amax", x, dim=dim, keepdim=True, result=reduced)
    powers = b.call("torch.exp", b.call("torch.sub", x, peak, result=x.shape), result=x.shape)
    total = b.call("torch.sum", powers, dim=dim, keepdim=True, result=reduced)
    return b.call("torch.div", powers, total, result=x.shape)
