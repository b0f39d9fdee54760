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
