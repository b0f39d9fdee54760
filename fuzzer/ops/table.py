"""Every op that a program may name, with what the oracle must know of it."""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal

# How far one result element reaches: to one element of each operand, along an axis, over a whole
# operand, or to wherever indices and windows send it.
Reach = Literal["element", "axis", "whole", "scatter"]


@dataclass(frozen=True)
class Op:
    reach: Reach = "element"
    exact: bool = False  # The forward result involves no arithmetic.
    formula: str | None = None  # A function of `fuzzer.runtime.formulas`, with the same signature.
    unfused: bool = False  # The formula is always the reference.
    widens: bool = False  # The forward pass must not overflow a half type on the way.
    product: Literal["matmul", "conv"] | None = None
    picks: bool = False  # It returns indices, and any among ties are right.
    view: bool = False
    several: bool = False  # It returns a tuple.
    relative: bool = (
        False  # Nothing cancels in its forward pass, so small results are accurate too.
    )
    sums: bool = False  # Each pass only adds up products, so it is exact on small whole numbers.
    writes: tuple[int, ...] = ()  # Positions of the operands that it changes.
    random: tuple[float, float] | None = None  # The range of its draws.
    basic: bool = False  # A stack that refuses it in float32 is broken, not merely incomplete.


# Starts the name of a user's own kernel, which only a strategy file can supply. The name holds its
# facts too, as in "user.writes0.random.dropout_", so that a case can be rendered without that file.
CUSTOM = "user."
_ANY = (-1e300, 1e300)


class _Table(dict[str, Op]):
    def __missing__(self, name: str) -> Op:
        if not is_custom(name):
            raise KeyError(name)
        facts = name.split(".")[1:-1]
        writes = tuple(int(fact.removeprefix("writes")) for fact in facts if fact != "random")
        return Op(reach="whole", writes=writes, random=_ANY if "random" in facts else None)


OPS = _Table()


def is_custom(name: str) -> bool:
    return (
        re.fullmatch(r"user(\.writes\d\d?){0,9}(\.random)?\.[A-Za-z]\w{0,60}", name, re.ASCII)
        is not None
    )


def may_run(name: str) -> bool:
    return name in OPS or is_custom(name)


def _add(namespace: str, names: str, **facts: Any) -> None:
    for name in names.split():
        writes = (0,) if name.endswith("_") and not name.endswith("__") else ()
        OPS[f"{namespace}.{name}"] = Op(writes=writes, **facts)


def _amend(names: str, **facts: Any) -> None:
    for name in names.split():
        OPS[name] = replace(OPS[name], **facts)


_add(
    "Tensor",
    """to contiguous clone view reshape flatten unflatten transpose permute squeeze unsqueeze narrow
    select expand repeat copy_ fill_ zero_ masked_fill masked_fill_ clamp_ relu_ neg_ index_copy_
    index_fill_ scatter_ max min""",
    exact=True,
)
_add(
    "torch",
    """cat stack split chunk unbind flip roll tril triu diagonal where masked_select nonzero abs neg
    sign floor ceil round trunc clamp maximum minimum eq ne lt le gt ge isnan isinf isfinite
    logical_and logical_or logical_not logical_xor bitwise_and bitwise_or bitwise_xor bitwise_not
    nan_to_num any all count_nonzero amax amin zeros ones full eye zeros_like full_like scatter
    bucketize tile""",
    exact=True,
)
_add("F", "relu relu6 hardtanh one_hot pixel_shuffle pixel_unshuffle", exact=True)
_add("Tensor", "__getitem__ unfold", exact=True, reach="scatter")
_add("torch", "index_select gather take_along_dim repeat_interleave", exact=True, reach="scatter")
_add(
    "F",
    """embedding pad unfold max_pool1d max_pool2d max_pool3d adaptive_max_pool1d adaptive_max_pool2d
    adaptive_max_pool3d""",
    exact=True,
    reach="scatter",
)
_add("torch", "sort argsort topk max min argmax argmin median kthvalue", exact=True, picks=True)

_add(
    "torch",
    """add sub mul div pow remainder fmod floor_divide atan2 lerp addcmul addcdiv exp exp2 expm1 log
    log2 log10 log1p sqrt rsqrt reciprocal square sin cos tan asin acos atan sinh cosh tanh sigmoid
    erf erfc logaddexp hypot outer arange linspace""",
)
_add("Tensor", "add_ sub_ mul_ div_ exp_ sigmoid_ tanh_ addcmul_ lerp_")
_add("F", "leaky_relu prelu hardswish hardsigmoid softsign glu logsigmoid softplus elu selu celu")
_add("F", "gelu silu mish", widens=True)

_add("torch", "matmul mm bmm mv dot addmm addmv baddbmm einsum", reach="axis", product="matmul")
_add("F", "linear", reach="axis", product="matmul")
_add("F", "scaled_dot_product_attention", reach="axis", product="matmul", widens=True, unfused=True)
_add("F", "conv1d conv2d conv3d", reach="whole", product="conv")
_add("F", "conv_transpose1d conv_transpose2d conv_transpose3d", reach="whole", product="conv")
_add("torch", "softmax log_softmax", reach="axis", widens=True)
_add("torch", "cumsum cumprod logcumsumexp", reach="axis")
_add("torch", "sum nansum prod logsumexp linalg.vector_norm", reach="axis")
_add("torch", "mean var std var_mean", reach="axis", widens=True)
_add("F", "normalize cosine_similarity", reach="axis")
_add("F", "layer_norm rms_norm group_norm instance_norm batch_norm", reach="whole", widens=True)
_add(
    "F",
    """cross_entropy nll_loss mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy
    binary_cross_entropy_with_logits kl_div""",
    reach="whole",
)
_add(
    "F",
    """avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
    fold embedding_bag""",
    reach="scatter",
)
_add("F", "interpolate grid_sample", reach="scatter")
_add("torch", "scatter_add scatter_reduce index_add index_put", reach="scatter")
_add("Tensor", "index_add_ scatter_add_ index_put_", reach="scatter")

_add("torch", "rand rand_like bernoulli", random=(0, 1))
_add("torch", "randn randn_like", random=(-9, 9))
_add("torch", "randint", random=(0, 99))

# These have no built-in strategy. Users' strategies and traces may name them.
_add(
    "torch",
    """acosh asinh atanh erfinv logit sinc deg2rad rad2deg frac copysign fmax fmin xlogy lgamma digamma
    i0 logaddexp2 float_power rsub true_divide ldexp heaviside nanmean std_mean dist norm renorm trace
    diff trapezoid cumulative_trapezoid kron inner vdot cross tensordot addr addbmm cdist cov
    linalg.cross linalg.vecdot linalg.matrix_power special.entr special.erfcx special.expit
    special.log_ndtr special.ndtr special.xlog1py special.i1""",
    reach="whole",
)
_add(
    "F",
    """tanhshrink softshrink hardshrink threshold softmin local_response_norm lp_pool1d lp_pool2d
    pairwise_distance pdist bilinear affine_grid soft_margin_loss margin_ranking_loss
    hinge_embedding_loss poisson_nll_loss gaussian_nll_loss triplet_margin_loss
    multilabel_soft_margin_loss""",
    reach="whole",
)
_add(
    "torch",
    """diag diag_embed diagflat block_diag hstack vstack dstack column_stack fliplr flipud rot90 take
    index_fill index_copy masked_scatter select_scatter slice_scatter diagonal_scatter signbit
    isposinf isneginf isin clamp_min clamp_max ones_like msort bitwise_left_shift
    bitwise_right_shift gcd lcm""",
    exact=True,
    reach="whole",
)
_add("F", "channel_shuffle", exact=True)
_amend(
    """torch.std_mean torch.sort torch.topk torch.max torch.min torch.median torch.kthvalue torch.var_mean
    torch.split torch.chunk torch.unbind""",
    several=True,
)
_amend(
    """Tensor.view Tensor.reshape Tensor.flatten Tensor.unflatten Tensor.transpose Tensor.permute
    Tensor.squeeze Tensor.unsqueeze Tensor.narrow Tensor.select Tensor.expand Tensor.unfold
    torch.split torch.chunk torch.unbind torch.diagonal""",
    view=True,
)
_amend(
    "torch.softmax torch.prod torch.cumprod torch.var torch.std torch.linalg.vector_norm",
    relative=True,
)
_amend(
    """torch.matmul torch.mm torch.bmm torch.mv torch.dot torch.addmm torch.addmv torch.baddbmm
    torch.einsum F.linear F.conv1d F.conv2d F.conv3d F.conv_transpose1d F.conv_transpose2d
    F.conv_transpose3d torch.sum torch.nansum torch.mean torch.cumsum torch.scatter_add torch.index_add
    torch.index_put Tensor.index_add_ Tensor.scatter_add_ Tensor.index_put_ F.fold F.unfold F.embedding
    F.embedding_bag torch.index_select torch.gather torch.take_along_dim Tensor.__getitem__""",
    sums=True,
)
_amend("F.batch_norm", writes=(1, 2))
_amend(
    """torch.add torch.mul torch.sum torch.mm torch.bmm torch.matmul torch.softmax
    torch.cat F.relu F.linear F.layer_norm F.conv2d""",
    basic=True,
)
for _name in """torch.softmax torch.log_softmax torch.linspace F.glu F.gelu F.silu F.mish F.layer_norm F.rms_norm
        F.group_norm F.instance_norm F.batch_norm F.scaled_dot_product_attention""".split():
    _amend(_name, formula=_name.partition(".")[2])
