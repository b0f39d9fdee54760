"""Attention: fused, written out, and in chunks."""

from fuzzer import Builder, Size, Tensor, product, strategy

HEAD_SIZES = (32, 40, 64, 72, 80, 96, 128, 160, 256)
HEADS = (1, 2, 8, 12, 16, 24, 32)
BACKENDS = ("FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH")
TOKENS = (1, 77, 197, 256, 512, 1024, 1500, 4096)


def sizes(b: Builder) -> tuple[Size, Size, Size, Size, Size]:
    batch, heads = b.size("batch", typical=(1, 1, 2)), b.size("heads", typical=HEADS)
    queries, keys = b.size("queries", typical=TOKENS), b.size("keys", typical=TOKENS)
    return (
        batch,
        heads,
        queries,
        keys,
        b.size("head_size", typical=HEAD_SIZES, seldom_above=256, multiple=8),
    )


@strategy("F.scaled_dot_product_attention", family="attention", weight=12)
def fused(b: Builder, op: str) -> Tensor:
    batch, heads, queries, keys, head_size = sizes(b)
    grouped, outer = b.pick(None, None, None, True), b.pick(*[(batch,)] * 11, ())
    query_heads = heads * b.size("group_size", 1, 8, typical=(2, 3, 4)) if grouped else heads
    value_size = b.size("value_size", typical=HEAD_SIZES) if b.pick(*[0] * 9, 1) else head_size
    masking = b.pick("causal", "none", "causal", "boolean", "causal", "additive", "none", "bias")
    if masking == "causal" and b.pick(1, 1, 1, 1, 0):  # Flash attention takes no other.
        keys = queries
    query = b.tensor("query", (*outer, query_heads, queries, head_size))
    key = b.tensor("key", (*outer, heads, keys, head_size))
    value = b.tensor("value", (*outer, heads, keys, value_size))
    scores = (*outer, query_heads, queries, keys)
    mask, shape = None, b.pick(scores[-2:], scores, (*outer, 1, 1, keys))
    if masking == "bias":
        mask = b.tensor("bias", shape)
    elif masking in ("boolean", "additive"):
        mask = b.mask("mask", shape, additive=masking == "additive")
    return b.call(
        op,
        query,
        key,
        value,
        attn_mask=mask,
        is_causal=masking == "causal" or None,
        scale=b.pick(None, None, None, 0.125, 1.0, -0.5, 0.0),
        enable_gqa=grouped,
        backend=b.pick(*[None] * 12, *BACKENDS[bool(mask) :]),
        result=query.shape_with(-1, value_size),
        work=product(scores) * (head_size + value_size),
        scratch=product(scores) + product(scores[:-2]) * keys * head_size * bool(grouped),
    )


def attend(b: Builder, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    keys, head_size = key.shape[-2:]
    shape = query.shape_with(-1, keys)
    work = product(shape) * head_size
    flipped = b.call("Tensor.transpose", key, -2, -1, result=(*key.shape[:-2], head_size, keys))
    scores = b.call("torch.matmul", query, flipped, result=shape, work=work)
    scaled = b.call("torch.mul", scores, 0.125, result=shape)
    weights = b.call("torch.softmax", scaled, dim=-1, result=shape)
    return b.call("torch.matmul", weights, value, result=query.shape, work=work)


@strategy("written_out_attention", family="attention", weight=2)
def written_out(b: Builder, _: str) -> Tensor:
    """With the head split and the repeated key heads that models write around it."""
    batch, heads, queries, keys, head_size = sizes(b)
    group = b.size("group_size", 1, 8, typical=(1, 3, 4))
    x = b.tensor("x", (batch, queries, heads * group * head_size))
    shape = (batch, queries, heads * group, head_size)
    split = b.call("Tensor.reshape", x, shape, result=shape)
    query = b.call(
        "Tensor.transpose", split, 1, 2, result=(batch, heads * group, queries, head_size)
    )
    key = b.tensor("key", (batch, heads, keys, head_size))
    key = b.call("Tensor.unsqueeze", key, 2, result=key.shape_with(1, heads, 1))
    key = b.call("Tensor.repeat", key, (1, 1, group, 1, 1), result=key.shape_with(2, group))
    key = b.call("Tensor.flatten", key, 1, 2, result=query.shape_with(2, keys))
    return attend(b, query, key, b.tensor("value", key.shape))


@strategy("chunked_attention", family="attention")
def chunked(b: Builder, _: str) -> None:
    """Each chunk of queries is assigned into a slice of the output."""
    batch, heads, chunk, keys, head_size = sizes(b)
    chunks, part = b.pick(2, 3, 8), (batch, heads, chunk, head_size)
    query = b.tensor("query", (batch, heads, chunk * chunks, head_size))
    key, value = (b.tensor(name, (batch, heads, keys, head_size)) for name in ("key", "value"))
    output = b.tensor("output", query.shape, written=True)
    for number in range(chunks):
        rows = b.call("Tensor.narrow", query, 2, chunk * number, chunk, result=part)
        target = b.call("Tensor.narrow", output, 2, chunk * number, chunk, result=part)
        b.call("Tensor.copy_", target, attend(b, rows, key, value), result=part)
