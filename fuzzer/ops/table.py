"""Every op that a program may name, with what the oracle must know of it.

`learned.json` holds what tools/learn_ops.py found out by trial. This file adds what trials can't tell.
"""

import math
import re
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from fuzzer.program.steps import FLOAT_TYPES, TypeName, Values

# How far one result element reaches: to one element of each operand, along an axis, over a whole
# operand, or to wherever indices and windows send it.
Reach = Literal["element", "axis", "whole", "scatter"]


class Op(Struct, frozen=True, omit_defaults=True):
    reach: Reach = "element"
    exact: bool = False  # The forward result involves no arithmetic.
    formula: str | None = None  # A function of `fuzzer.runtime.formulas`, with the same signature.
    formula_only: bool = False  # The formula is always the reference.
    unfused: bool = (
        False  # Kernels fuse its steps in any way, so an error may land anywhere in a row.
    )
    definition: str | None = None  # A function of `fuzzer.runtime.definitions`, to judge it by.
    own_dtype: bool = False  # Its answer depends on the dtype, so the reference keeps that.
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
    domains: dict[int, Values] = {}  # What the operands at these positions must hold.
    takes_masks: bool = False  # Models give it scores in which the lowest number hides some.
    number: bool = False  # It returns a Python number.
    # The ways in which it may be called.
    dtypes: tuple[TypeName, ...] = ()
    pointwise: bool = False  # Its operands broadcast, and their types promote.
    numbers: tuple[int, ...] = ()  # Positions at which a Python number may stand for a tensor.
    in_place: Literal["method", "keyword", "function"] | None = None
    outs: tuple[TypeName | None, ...] = ()  # The dtypes that `out=` takes. None: the operands'.


# Starts the name of a user's own kernel, which only a strategy file can supply. The name holds its
# facts too, as in "user.writes0.random.dropout_", so that a case can be rendered without that file.
CUSTOM = "user."
_CUSTOM_NAME = re.compile(r"user(\.writes\d\d?){0,9}(\.random)?\.[A-Za-z]\w{0,60}", re.ASCII)
LEARNED = Path(__file__).with_name("learned.json")
FOREACH = """add sub mul div pow lerp addcmul addcdiv maximum minimum clamp_min clamp_max abs neg sqrt rsqrt
    reciprocal exp log sigmoid tanh sign floor"""
_ANY = (-1e300, 1e300)


class _Table(dict[str, Op]):
    def __missing__(self, name: str) -> Op:
        if not is_custom(name):
            raise KeyError(name)
        facts = name.split(".")[1:-1]
        writes = tuple(int(fact.removeprefix("writes")) for fact in facts if fact != "random")
        return Op(reach="whole", writes=writes, random=_ANY if "random" in facts else None)


OPS = _Table(msgspec.json.decode(LEARNED.read_bytes(), type=dict[str, Op]))


def is_custom(name: str) -> bool:
    return name.startswith(CUSTOM) and _CUSTOM_NAME.fullmatch(name) is not None


def may_run(name: str) -> bool:
    return name in OPS or is_custom(name)


def _add(namespace: str, names: str, **facts: Any) -> None:
    for name in names.split():
        writes = (0,) if name.endswith("_") and not name.endswith("__") else ()
        known = OPS.get(op := f"{namespace}.{name}", Op())
        usual = {"writes": writes, "exact": False, "reach": "element"}
        OPS[op] = replace(known, **usual | facts)


def _amend(names: str, **facts: Any) -> None:
    for name in names.split():
        OPS[name] = replace(OPS.get(name, Op()), **facts)


def _domain(names: str, values: Values, place: int = 0) -> None:
    _amend(" ".join(f"torch.{name}" for name in names.split()), domains={place: values})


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
_add(
    "F",
    "scaled_dot_product_attention",
    reach="axis",
    product="matmul",
    widens=True,
    unfused=True,
    formula_only=True,
)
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
_add("F", "interpolate grid_sample upsample_nearest", reach="scatter")
_add("torch", "grid_sampler_2d grid_sampler_3d", reach="scatter")
_add("torch", "scatter_add scatter_reduce index_add index_put", reach="scatter")
_add("Tensor", "index_add_ scatter_add_ index_put_", reach="scatter")

_add("torch", "rand rand_like bernoulli", random=(0, 1))
_add("torch", "randn randn_like", random=(-9, 9))
_add("torch", "randint", random=(0, 99))

_add(
    "F",
    "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout rrelu",
    random=_ANY,
)
_add("torch", "normal", random=_ANY)
_add("torch", "poisson multinomial randperm", random=(0, 1e300))
_add("torch", "randint_like", random=(0, 99))
_add("Tensor", "normal_", random=_ANY)
_add("Tensor", "cauchy_", random=(-math.inf, math.inf))
_add("Tensor", "uniform_ bernoulli_", random=(0, 1))
_add("Tensor", "exponential_ geometric_ log_normal_ random_", random=(0, 1e300))

_add("Tensor", "__setitem__", exact=True, reach="scatter", writes=(0,))
_add("Tensor", "put", reach="scatter")
_add("torch", "index_copy histc bincount", exact=True, reach="scatter")
_add("torch", "histogram lu_unpack", exact=True, reach="scatter", several=True)
_add("torch", "mode nanmedian", exact=True, picks=True, several=True)
_add("torch", "nextafter isclose allclose hash_tensor", exact=True, own_dtype=True)
_add("torch", "lu_solve linalg.lu_solve linalg.ldl_solve _segment_reduce", reach="whole")
_add("F", "ctc_loss", reach="whole")
_add(
    "F",
    "max_unpool1d max_unpool2d max_unpool3d fractional_max_pool2d fractional_max_pool3d",
    exact=True,
    reach="scatter",
)
# cuDNN runs these, under its own flag for TF32.
_add("torch", "lstm gru rnn_tanh rnn_relu lstm_cell", reach="whole", product="conv", several=True)
_add("torch", "gru_cell", reach="whole", product="matmul")
for _name, _formula in {
    "torch._int_mm": "int_mm",
    "torch._scaled_mm": "scaled_mm",
    "torch._weight_int8pack_mm": "weight_int8pack_mm",
    "composite.int4_matmul": "unpacked_int4_matmul",
}.items():
    OPS[_name] = Op("axis", formula=_formula, formula_only=True)
for _name, (_formula, _writes) in {
    "torch._fused_sgd_": ("sgd", (0, 2)),
    "torch._fused_adam_": ("adam", (0, 2, 3, 4)),
    "torch._fused_adamw_": ("adamw", (0, 2, 3, 4)),
    "torch._fused_adagrad_": ("adagrad", (0, 2)),
    "torch._amp_foreach_non_finite_check_and_unscale_": ("unscaled", (0, 1)),
    "torch._amp_update_scale_": ("updated_scale", (0, 1)),
}.items():
    OPS[_name] = Op(formula=_formula, formula_only=True, writes=_writes)
for _name in FOREACH.split():
    OPS[f"torch._foreach_{_name}"] = Op(several=True, in_place="function")
_add("torch", "_foreach_norm _foreach_max", reach="whole", several=True)
_add("torch", "_foreach_copy_ _foreach_zero_", exact=True)
for _name, _definition in {
    "linalg.qr": "qr",
    "qr": "qr",
    "geqrf": "geqrf",
    "linalg.svd": "svd",
    "svd": "old_svd",
    "linalg.eigh": "eigh",
    "linalg.eig": "eig",
    "linalg.eigvals": "eigvals",
    "linalg.lu": "lu",
    "lu": "lu_factor",
    "linalg.lu_factor": "lu_factor",
    "linalg.lu_factor_ex": "lu_factor",
    "linalg.lstsq": "lstsq",
}.items():
    _add("torch", _name, reach="whole", definition=f"{_definition}_defined")
_amend("torch.linalg.lstsq", several=True)
_amend("F.prelu", pointwise=False)  # Its weight runs along the channels, and not the last axis.
# Kernels that have no public function. Only `fuzzer fix` meets them, in a running script.
_add(
    "aten",
    """gelu_backward silu_backward mish_backward sigmoid_backward tanh_backward threshold_backward elu_backward
    leaky_relu_backward hardtanh_backward hardswish_backward hardsigmoid_backward softplus_backward elu""",
    pointwise=True,
)
_add(
    "aten",
    """convolution _log_softmax_backward_data embedding_dense_backward nll_loss_backward mse_loss_backward
    mse_loss avg_pool2d avg_pool2d_backward _adaptive_avg_pool2d _adaptive_avg_pool2d_backward
    upsample_bilinear2d upsample_bilinear2d_backward linalg_vector_norm""",
    reach="whole",
)
_add(
    "aten",
    "convolution_backward native_layer_norm_backward nll_loss_forward",
    reach="whole",
    several=True,
)
_add(
    "aten",
    """embedding index select_backward slice_backward reflection_pad1d reflection_pad2d replication_pad1d
    replication_pad2d""",
    reach="scatter",
    exact=True,
)
# A rounded quotient may cross a whole number, so their strategies give them whole operands.
_amend("torch.floor_divide", exact=True)
_amend("torch.arange", formula="arange")
_amend("torch.where", outs=(None,))
_amend("F.linear", outs=())  # Its signature has none, and the one that it takes is half built.
_amend("torch.masked_select torch.nonzero", outs=())  # Their results' shapes are not known.
# Their examples are exact only by luck.
_amend("torch.trace torch.float_power F.softshrink aten.native_dropout_backward", exact=False)
# These work in one operand's own dtype before they promote.
_amend("torch.ldexp Tensor.__rdiv__", pointwise=False)
_amend("torch.istft", dtypes=("complex64",))
_add("torch", "special.expit")
_add("F", "lp_pool1d lp_pool2d affine_grid", reach="whole")
# In integers these round a computed float, or take another algorithm.
_amend(
    "torch.linspace torch.logspace F.interpolate F.upsample_bilinear aten._upsample_bilinear2d_aa",
    dtypes=FLOAT_TYPES,
)

_domain(
    """linalg.solve linalg.solve_ex linalg.inv linalg.inv_ex linalg.det linalg.slogdet linalg.cond
    linalg.matrix_power matrix_exp pinverse linalg.lstsq linalg.lu lu linalg.lu_factor
    linalg.lu_factor_ex linalg.eig linalg.eigvals linalg.qr qr geqrf""",
    Values("invertible"),
)
_domain(
    """cholesky linalg.cholesky linalg.cholesky_ex cholesky_inverse logdet linalg.solve_triangular
    linalg.ldl_factor linalg.ldl_factor_ex linalg.eigh linalg.eigvalsh linalg.pinv linalg.matrix_rank""",
    Values("positive_definite"),
)
_domain("cholesky_solve triangular_solve", Values("positive_definite"), place=1)
_domain("searchsorted", Values("ascending"))
_domain("linalg.svd svd linalg.tensorinv linalg.tensorsolve", Values())
_amend(
    """torch.sort torch.topk torch.max torch.min torch.median torch.kthvalue torch.var_mean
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
_amend(
    "torch.softmax torch.log_softmax torch.logsumexp F.cross_entropy torch.exp torch.sigmoid",
    takes_masks=True,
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
