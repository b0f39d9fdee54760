"""Loss functions."""

from fuzzer import Builder, Dim, Values, product, strategy

CLASSES = (2, 10, 1000, 32000, 50257)
PROBABILITIES = Values(low=0.03125, high=0.96875)


def reduction(b: Builder, shape: tuple[Dim, ...]) -> tuple[str | None, tuple[Dim, ...]]:
    kind = b.pick(None, "none", "sum")
    return kind, shape if kind == "none" else ()


@strategy("F.cross_entropy F.nll_loss", family="losses", weight=2)
def classification(b: Builder, op: str) -> None:
    batch, classes = b.count("batch", 1), b.size("classes", typical=CLASSES)
    spatial = [b.size(name) for name in ("width", "height")[: b.pick(0, 0, 1, 2)]]
    x = b.tensor("x", (batch, classes, *spatial))
    target = b.indices("target", (batch, *spatial), classes)
    weight = (
        b.tensor("weight", (classes,), PROBABILITIES, differentiable=False) if b.flag() else None
    )
    kind, result = reduction(b, target.shape)
    b.call(
        op,
        x,
        target,
        weight=weight,
        reduction=kind,
        ignore_index=b.pick(None, None, 0),
        label_smoothing=b.pick(None, None, 0.125) if op == "F.cross_entropy" else None,
        result=result,
        scratch=product(x.shape),
    )


@strategy(
    """F.mse_loss F.l1_loss F.smooth_l1_loss F.huber_loss F.binary_cross_entropy
    F.binary_cross_entropy_with_logits F.kl_div""",
    family="losses",
)
def regression(b: Builder, op: str) -> None:
    x = b.tensor("x", b.shape(least=1), PROBABILITIES if op == "F.binary_cross_entropy" else None)
    target = b.tensor("target", x.shape, PROBABILITIES if "entropy" in op or "kl" in op else None)
    kind, result = reduction(b, x.shape)
    beta = b.maybe(0.5) if op == "F.smooth_l1_loss" else None
    b.call(op, x, target, reduction=kind, beta=beta, result=result, scratch=product(x.shape))


@strategy("F.ctc_loss", family="losses", dtypes=("float32", "float64"), weight=0.3)
def ctc(b: Builder, op: str) -> None:
    batch, classes = b.pick(1, 3), b.size("classes", 2, typical=CLASSES)
    labels = b.size("labels", 1, 300, seldom_above=16)
    frames = labels * 2 + b.size("spare_frames", 1, 1500, seldom_above=32)
    shape = frames, batch, classes
    scores = b.call("torch.log_softmax", b.tensor("x", shape, Values()), dim=-1, result=shape)
    targets = b.tensor("targets", (batch, labels), Values("integers", 1, classes), "int64")
    lengths = [frames] * batch, [labels] * batch
    b.call(
        op,
        scores,
        targets,
        *lengths,
        reduction="none",
        result=(batch,),
        scratch=frames * labels * 16,
    )
