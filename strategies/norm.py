"""Normalisation layers."""

from fuzzer import Builder, Size, Tensor, Values, product, strategy

CHANNELS = (3, 4, 16, 32, 64, 128, 320, 512)
SIDES = (7, 14, 32, 56, 64, 128, 224, 512)
POSITIVE = Values(low=0.25, high=4.0)


def spatial(b: Builder, rank: int, least: int = 1) -> list[Size]:
    names = ("width", "height", "depth")[:rank]
    return [b.size(name, least if name == "width" else 1, typical=SIDES) for name in names][::-1]


@strategy("F.layer_norm F.rms_norm", family="norm", weight=7, follows=True)
def layer_norm(b: Builder, op: str) -> Tensor:
    x = b.subject(least=1)
    shape = x.shape[-b.pick(1, 1, 1, 2) :]
    weight = b.optional("weight", shape)
    bias = b.optional("bias", shape) if op == "F.layer_norm" else None
    # rms_norm's default eps depends on the dtype, so the reference's would differ.
    eps = b.pick(1e-5, 1e-6) if op == "F.rms_norm" else b.pick(None, 1e-6, 1e-3)
    return b.call(op, x, shape, weight=weight, bias=bias, eps=eps, result=x.shape)


@strategy("F.group_norm", family="norm", weight=5)
def group_norm(b: Builder, op: str) -> Tensor:
    groups, rank = b.size("groups", typical=(1, 8, 32)), b.pick(2, 1, 2, 3, 0)
    channels = groups * b.size("group_size", 1 if rank else 2, typical=(2, 4, 10, 20, 40))
    x = b.tensor("x", (b.count("batch", 1), channels, *spatial(b, rank, least=2)))
    weight, bias = b.optional("weight", (channels,)), b.optional("bias", (channels,))
    return b.call(op, x, groups, weight=weight, bias=bias, eps=b.maybe(1e-6), result=x.shape)


@strategy("F.instance_norm", family="norm")
def instance_norm(b: Builder, op: str) -> Tensor:
    channels = b.size("channels", typical=CHANNELS)
    x = b.tensor("x", (b.count("batch", 1), channels, *spatial(b, b.pick(2, 1, 3), least=2)))
    weight, bias = b.optional("weight", (channels,)), b.optional("bias", (channels,))
    return b.call(op, x, weight=weight, bias=bias, eps=b.maybe(1e-3), result=x.shape)


@strategy("F.batch_norm", family="norm", weight=5)
def batch_norm(b: Builder, op: str) -> Tensor:
    channels, training, rank = b.size("channels", typical=CHANNELS), b.flag(), b.pick(2, 1, 3, 0)
    x = b.tensor("x", (b.count("batch", 1 if rank else 2), channels, *spatial(b, rank, least=2)))
    mean = variance = None
    if not training or b.flag():
        mean = b.tensor("mean", (channels,), written=True, differentiable=False)
        variance = b.tensor("variance", (channels,), POSITIVE, written=True, differentiable=False)
    weight, bias = b.optional("weight", (channels,)), b.optional("bias", (channels,))
    momentum = b.maybe(0.5)
    return b.call(
        op, x, mean, variance, weight=weight, bias=bias, training=training, momentum=momentum,
        result=x.shape,
    )  # fmt: skip


@strategy("F.normalize", family="norm")
def normalize(b: Builder, op: str) -> Tensor:
    x, dim = b.along(least=1)
    # The default eps is zero in float16.
    return b.call(op, x, p=b.pick(None, 1.0), dim=dim, eps=2.0**-10, result=x.shape)


@strategy("written_out_rms_norm", family="norm")
def written_out_rms_norm(b: Builder, _: str) -> Tensor:
    x = b.subject(least=1)
    reduced = x.shape_with(-1, 1)
    squares = b.call("torch.pow", x, 2, result=x.shape)
    mean = b.call("torch.mean", squares, dim=-1, keepdim=True, result=reduced)
    scale = b.call(
        "torch.rsqrt", b.call("torch.add", mean, 2.0**-10, result=reduced), result=reduced
    )
    return b.call("torch.mul", x, scale, result=x.shape)


@strategy("feed_forward", family="norm")
def feed_forward(b: Builder, _: str) -> Tensor:
    """A transformer's second half: norm, a wider layer, an activation, and back."""
    x = b.subject(2, 3, least=1)
    width = x.shape[-1]
    x = b.call("F.layer_norm", x, (width,), result=x.shape)
    for out, activation in (width * 4, b.pick("F.silu", "F.gelu")), (width, None):
        weight = b.tensor("weight", (out, x.shape[-1]))
        x = b.call("F.linear", x, weight, result=x.shape_with(-1, out), work=product(x.shape) * out)
        x = b.call(activation, x, result=x.shape) if activation else x
    return x
