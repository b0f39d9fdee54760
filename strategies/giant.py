"""Row-wise ops on more than 2^31 and 2^32 elements, where 32-bit offsets wrap."""

from fuzzer import Builder, strategy

OPTIONS: dict[str, dict[str, int]] = {
    name: {"dim": -1}
    for name in ("torch.softmax", "torch.log_softmax", "torch.mean", "torch.sum", "torch.amax")
}


def giant(b: Builder, op: str) -> None:
    # An odd count of rows keeps a wrapped offset from landing on the same values.
    rows, width = b.count("rows", 1) * 2 + 1, b.size("width", 64)
    x, tiles = b.tensor("x", (rows, width)), b.size("elements") // (rows * width) + 2
    args = [(width,)] if op == "F.layer_norm" else [3] * (op in ("torch.add", "torch.mul"))
    result = (rows,) if op in ("torch.mean", "torch.sum", "torch.amax") else x.shape
    b.call(op, x, *args, result=result, tiles=tiles, **OPTIONS.get(op, {}))  # type: ignore[arg-type]


floats = strategy(
    "torch.softmax torch.log_softmax torch.mean torch.sum F.layer_norm F.gelu F.silu torch.exp",
    family="giant",
    dtypes=("float16", "bfloat16", "float32"),
    backward=False,
    giant=True,
)(giant)
small_items = strategy(
    "torch.add torch.mul torch.amax Tensor.clone",
    family="giant",
    dtypes=("int8", "uint8", "float16"),
    backward=False,
    giant=True,
)(giant)
