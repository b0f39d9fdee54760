"""What a training step launches after its backward pass: ops on lists of tensors."""

from typing import Any

from fuzzer import Builder, Dim, Tensor, Values, product, strategy
from fuzzer.ops.table import FOREACH

POSITIVE = (Values(low=0.125, high=4.0), Values(low=1e-8, high=1e-6))
Shapes = list[tuple[Dim, ...]]


def shapes(b: Builder, many: int = 120) -> Shapes:
    """Kernels take their tensors in batches, and each in chunks."""
    rows, width = b.count("rows", 1), b.size("width", 0)
    some: Shapes = [(rows, width), (width,), (b.size("other_width"),)]
    return some[: b.pick(1, 2, 3)] + [(3,)] * b.pick(*[0] * 11, many)


def tensors(
    b: Builder, name: str, like: Shapes, values: Values | None = None, **options: Any
) -> list[Tensor]:
    return [b.tensor(name, shape, values, **options) for shape in like]


def elements(like: Shapes) -> Dim:
    return sum(map(product, like[:3]), 64 * len(like))


@strategy(
    " ".join(f"torch._foreach_{name}" for name in FOREACH.split()),
    family="foreach",
    weight=0.5,
    backward=False,
)
def foreach(b: Builder, op: str) -> None:
    name, like, in_place = op.removeprefix("torch._foreach_"), shapes(b), b.flag()
    positive = b.pick(*POSITIVE)
    domain = positive if name in ("sqrt", "rsqrt", "reciprocal", "log") else None
    args: list[object] = [tensors(b, "x", like, domain, written=in_place)]
    if name in ("addcmul", "addcdiv"):
        args += [tensors(b, "top", like), tensors(b, "bottom", like, positive), -0.5]
    elif name == "lerp":
        args += [tensors(b, "end", like), 0.125]
    elif name in (
        "add",
        "sub",
        "mul",
        "div",
        "pow",
        "maximum",
        "minimum",
        "clamp_min",
        "clamp_max",
    ):
        form = b.pick("number", "numbers", "tensors") if name != "pow" else "number"
        others = (
            tensors(b, "other", like, positive if name == "div" else None)
            if form == "tensors"
            else None
        )
        args.append(others or (2 if form == "number" else [1.5 + n % 4 for n in range(len(like))]))
    b.call(op, *args, scratch=elements(like), in_place=in_place)


@strategy(
    "torch._foreach_norm torch._foreach_copy_ torch._foreach_zero_",
    family="foreach",
    weight=0.5,
    backward=False,
)
def other_foreach(b: Builder, op: str) -> None:
    like = shapes(b)
    sources = [tensors(b, "source", like)] if "copy" in op else []
    b.call(op, tensors(b, "x", like), *sources, scratch=elements(like))


@strategy(
    "torch._fused_adam_ torch._fused_adamw_ torch._fused_sgd_ torch._fused_adagrad_",
    family="optimizers",
    backward=False,
)
def fused(b: Builder, op: str) -> None:
    """With a rate so high that a step shows in half precision. They take only dense tensors."""
    like = shapes(b, many=40)

    def dense(name: str, values: Values) -> list[Tensor]:
        return tensors(b, name, like, values, fixed_layout=True)

    def steps() -> list[Tensor]:
        return tensors(
            b,
            "step",
            [()] * len(like),
            Values("integers", 1, b.pick(2, 100)),
            dtype="float32",
            fixed_layout=True,
        )

    lists = [
        dense("parameter", Values()),
        dense("gradient", b.pick(Values(), Values(low=-1e-3, high=1e-3))),
    ]
    options: dict[str, Any] = {
        "lr": 0.5,
        "weight_decay": b.pick(0.0, 0.125),
        "maximize": b.pick(False, False, True),
    }
    if op == "torch._fused_sgd_":
        momentum = b.pick(0.0, 0.875)
        lists.append(dense("buffer", Values()) if momentum else [])
        options |= {
            "momentum": momentum,
            "dampening": 0.0,
            "nesterov": bool(momentum) and b.flag(),
            "is_first_step": bool(momentum) and b.flag(),
        }
    elif op == "torch._fused_adagrad_":
        lists += [dense("total", POSITIVE[0]), steps()]
        options |= {"lr_decay": b.pick(0.0, 0.125), "eps": 1e-10}
    else:
        peaks = b.pick(False, False, True)
        lists += [dense("mean", Values()), dense("square", POSITIVE[0])]
        lists += [dense("peak", POSITIVE[0]) if peaks else [], steps()]
        options |= {"beta1": 0.875, "beta2": 0.96875, "eps": 1e-8, "amsgrad": peaks}
    b.call(op, *lists, scratch=elements(like) * 4, **options)


@strategy(
    "torch._amp_foreach_non_finite_check_and_unscale_",
    family="optimizers",
    dtypes=("float32", "float16"),
    backward=False,
    nonfinite=True,
)
def unscale(b: Builder, op: str) -> None:
    found = b.tensor("found", (1,), Values("integers", 0, 1), "float32")
    scale = b.tensor("scale", (1,), Values(low=0.125, high=0.125), "float32")
    b.call(op, tensors(b, "gradient", like := shapes(b)), found, scale, scratch=elements(like))


@strategy(
    "torch._amp_update_scale_", family="optimizers", dtypes=("float32",), weight=0.3, backward=False
)
def update_scale(b: Builder, op: str) -> None:
    scale = b.tensor("scale", (1,), Values(low=2.0, high=65536.0))
    successes = b.tensor("successes", (1,), Values("integers", 0, b.pick(1, 3)), "int32")
    found = b.tensor("found", (1,), Values("integers", 0, b.pick(1, 2)))
    b.call(op, scale, successes, found, 2.0, 0.5, 3, result=(1,))
