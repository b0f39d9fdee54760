"""The oracle passes every legal answer, and sees small illegal ones."""

import hashlib
import itertools
import math
import re
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from fuzzer import kernel
from fuzzer.backends import messages
from fuzzer.generate import catalogue
from fuzzer.ops import calls
from fuzzer.oracle import checksum
from fuzzer.oracle import judge as oracle
from fuzzer.oracle.numerics import Numerics
from fuzzer.oracle.reference import Reference
from fuzzer.program.outcomes import Mismatch
from fuzzer.program.stacks import Stack
from fuzzer.program.steps import HOST, Backward, Call, DType, Input, Program, Ref, Values
from fuzzer.runtime import formulas, recipes
from fuzzer.worker import errors

HALF, BFLOAT, SINGLE = torch.float16, torch.bfloat16, torch.float32
INF = math.inf
GPU, CPU = Numerics.of(Stack("unknown")), Numerics.of(Stack("cpu"))


def t(values, dtype=SINGLE):
    return torch.tensor(values, dtype=dtype)


def random(*shape, low=-2, high=2, dtype=SINGLE, seed=0):
    return recipes.uniform(seed, shape, low, high, dtype)


def verdict(
    op, *args, kernel=None, spoil=None, gradient=None, on=None, leaf="t0", work=0, **kwargs
):
    """Judge what `kernel` (the CPU's own by default) gives, after `spoil`."""
    operands = {}

    def encode(arg):
        if not torch.is_tensor(arg):
            return arg
        operands[ref := Ref(f"t{len(operands)}")] = arg
        return ref

    arguments = tuple(map(encode, args)), {name: encode(arg) for name, arg in kwargs.items()}
    backward = None if gradient is None else Backward((Ref(leaf),))
    call, program = Call("y", op, *arguments, backward=backward, work=work), Program()
    reference = Reference(call, program, operands, by_formula=False)
    leaves = calls.with_leaves(call, operands)
    binding = calls.Binding.of(call, program, leaves, calls.HOST, widen=False)
    try:
        got = binding.run(kernel or calls.resolve(op))
    except (RuntimeError, TypeError) as error:
        if torch.__version__ < "2.13" and messages.meaning(str(error))[0] == "unsupported":
            pytest.skip("this torch lacks the kernel")
        raise
    if gradient is not None:
        reference.differentiate(gradient)
        got = calls.gradients(call, leaves, got[0], gradient)
    got = [result.detach() for result in got]
    found = oracle.judge(spoil(got) if spoil else got, reference, on or GPU, False)
    return ("imprecise" if found.excuse else "wrong") if isinstance(found, Mismatch) else found


def late_ties(x, k, dim):
    values, indices = x.flip(dim).topk(k, dim)
    return values, x.shape[dim] - 1 - indices


def running_sum(x, dim):
    total = x[0]
    for value in x[1:]:
        total = total + value
    return total


def norm_by_running_sums(x, *_, **__):
    values = x.flatten()
    centred = values - running_sum(values, 0) / len(values)
    return (centred / (running_sum(centred * centred, 0) / len(values) + 1e-5).sqrt()).view_as(x)


def long_norm(op, *args, **kwargs):
    """With few distinct values, the roundings of a running sum don't cancel."""
    x = recipes.integers(103, (30_000, 1), 0, 3, SINGLE) * 0.3
    return verdict(op, x, *args, kernel=norm_by_running_sums, **kwargs)


LEGAL = {
    "a complex NaN in both parts": lambda: verdict(
        "torch.neg", t([complex(math.nan, 0)], torch.complex64), spoil=lambda got: [got[0] * 1j * math.nan]
    ),
    "small terms, added in turn to a large bias": lambda: verdict(
        "torch.addmm", t([[-185.6]]), random(1, 8193, low=1e-6, high=7e-6), random(8193, 1, low=0.99, high=1),
        kernel=lambda bias, a, b: running_sum(torch.cat([bias, a.T * b]), 0)[None],
    ),
    "an epsilon that underflows": lambda: verdict("torch.masked.normalize", t([1.2e-7, 0], HALF), -INF, -1),
    "a margin's gradient, summed in turn": lambda: verdict(
        "F.multi_margin_loss", torch.zeros(4000), torch.tensor([0]), gradient=t(1.7)
    ),
    "a long batch, summed in turn": lambda: long_norm("F.batch_norm", None, None, training=True),
    "a norm over every axis, summed in turn": lambda: long_norm("F.layer_norm", (30_000, 1)),
    "the gradient of a length over several axes, summed in turn": lambda: verdict(
        "torch.linalg.vector_norm", torch.full((14, 14, 14, 14), 0.3), gradient=t(1.0),
        kernel=lambda x: x.square().sum().sqrt(),
        spoil=lambda got: [0.3 / running_sum(torch.full((14**4,), 0.09), 0).sqrt().expand_as(got[0])],
    ),
    "the gradient of many keys, whose weights are summed in turn": lambda: verdict(
        "F.scaled_dot_product_attention", t([[50.0]]), random(20_000, 1, low=-1e-5, high=1e-5),
        t([[1.0], [-1.0]]).repeat(10_000, 1), gradient=t([[1.0]]), leaf="t1", work=40_000,
        spoil=lambda got: [got[0] * (1 + 20_000 * 2**-25)],  # Half the worst drift of that sum.
    ),
    "ties in topk": lambda: verdict("torch.topk", torch.zeros(40), 3, dim=0, kernel=late_ties),
    "ties in sort": lambda: verdict("torch.sort", torch.ones(17), dim=0, kernel=lambda x, dim: late_ties(x, 17, dim)),
    "ties in median": lambda: verdict("torch.median", torch.zeros(5), dim=0, spoil=lambda got: [got[0], got[1] * 0 + 4]),
    "ties made by rounding": lambda: verdict("torch.argmax", t([1, 1.001], BFLOAT), dim=0, spoil=lambda got: [1 - got[0]]),
    "signed zero": lambda: verdict("torch.maximum", t([-0.0]), t([0.0]), spoil=lambda got: [-got[0]]),
    "half product overflows": lambda: verdict("torch.mul", t([300], HALF), t([300], HALF)),
    "half exp overflows": lambda: verdict("torch.exp", t([12], HALF)),
    "half sum overflows": lambda: verdict("torch.sum", torch.ones(70000, dtype=HALF)),
    "half square underflows": lambda: verdict("torch.square", t([1e-4], HALF)),
    "logsumexp overflows on the way": lambda: verdict("torch.logsumexp", torch.zeros(70000, dtype=HALF), dim=0),
    "layer_norm overflows on the way": lambda: verdict("F.layer_norm", t([1e30, -1e30]), (2,)),
    "order decides overflow": lambda: verdict("torch.sum", t([3e38, 3e38, -3e38, -3e38]), dim=0, kernel=running_sum),
    "row masked with -1e9": lambda: verdict(
        "F.scaled_dot_product_attention", *(random(1, 4, 8, seed=n) for n in range(3)),
        attn_mask=torch.full((4, 4), -1e9),
    ),
    "rounding switches a saturated softmax": lambda: verdict(
        "F.scaled_dot_product_attention", random(900, 7, 27, low=-400, high=400, dtype=BFLOAT),
        random(900, 7, 27, low=29, high=31, dtype=BFLOAT, seed=1), random(900, 7, 27, dtype=BFLOAT, seed=2),
        kernel=formulas.scaled_dot_product_attention,
    ),
    "flash attention's gradient from its rounded result": lambda: verdict(
        "F.scaled_dot_product_attention", random(4000, 1, 1, 17, dtype=HALF),
        random(4000, 1, 2, 17, low=-20, high=20, dtype=HALF, seed=1), random(4000, 1, 2, 17, dtype=HALF, seed=2),
        scale=0.5, gradient=random(4000, 1, 1, 17, dtype=HALF, seed=3),
    ),
    "flash attention's weights from a rounded log-sum": lambda: verdict(
        "F.scaled_dot_product_attention", random(1, 1, 40, 2, low=-1e4, high=1e4), random(1, 1, 12, 2, seed=1),
        random(1, 1, 12, 2, seed=2), gradient=random(1, 1, 40, 2, seed=3), leaf="t2",
    ),
    "wholly masked row": lambda: verdict("torch.softmax", t([-INF, -INF]), dim=0, spoil=lambda got: [t([0, 0])]),
    "mean of nothing": lambda: verdict("torch.mean", t([])),
    "variance of one": lambda: verdict("torch.var", t([1.0])),
    "empty inner size": lambda: verdict("torch.mm", torch.ones(2, 0), torch.ones(0, 2)),
    "cancellation": lambda: verdict("torch.sum", t([1e8, 1, -1e8]), dim=0, kernel=running_sum),
    "long running sum": lambda: verdict("torch.sum", torch.full((20000,), 0.1), dim=0, kernel=running_sum),
    "layer_norm backward over two": lambda: verdict(
        "F.layer_norm", random(50, 2, dtype=BFLOAT), (2,), gradient=random(50, 2, dtype=BFLOAT, seed=1)
    ),
    "layer_norm backward over equal values": lambda: verdict(
        "F.layer_norm", t([[9000.0]], BFLOAT), (1,), gradient=t([[0.4]], BFLOAT), spoil=lambda got: [got[0] + 3e-5]
    ),
    "layer_norm backward over equal values, beside a large bias": lambda: verdict(
        "F.layer_norm", random(9000, 1, low=-100, high=100), (1,), weight=t([0.01]), bias=t([20]), eps=1e-6,
        gradient=random(9000, 1, seed=1), spoil=lambda got: [got[0] + 1e-4 * (random(9000, 1).abs() > 1.9)],
    ),
    "group_norm backward over two close values, far from zero": lambda: verdict(
        "F.group_norm", random(51, 2, low=999, high=1001, seed=559), 1, weight=random(2, seed=173), eps=1e-6,
        gradient=random(51, 2, seed=563),
    ),
    "layer_norm of one huge value": lambda: verdict(
        "F.layer_norm", t([4e8], BFLOAT), (1,), spoil=lambda got: [got[0] * 0 + 808]
    ),
    "batch_norm of offset data": lambda: verdict(
        "F.batch_norm", random(2, 9, low=29, high=31, dtype=BFLOAT), None, None, training=True
    ),
    "batch_norm of a constant": lambda: verdict("F.batch_norm", torch.full((7, 3), 1000.1), None, None, training=True),
    "log_softmax flushes": lambda: verdict("torch.log_softmax", t([0, -8], BFLOAT), dim=0),
    "log_softmax backward from its rounded result": lambda: verdict(
        "torch.log_softmax", torch.ones(3015, dtype=HALF), dim=0, gradient=torch.full((3015,), 0.3, dtype=HALF)
    ),
    "tanh's gradient flushes": lambda: verdict("torch.tanh", t([4], BFLOAT), gradient=t([1], BFLOAT)),
    "gelu's tail": lambda: verdict("F.gelu", t([-6.0]), kernel=formulas.gelu),
    "fast erf near zero": lambda: verdict("torch.erf", t([-8e-8], BFLOAT)),
    "a saturated gate": lambda: verdict("F.glu", t([90, 11], HALF), gradient=t([1], HALF)),
    "a subnormal mean": lambda: verdict("F.instance_norm", random(9, 9, 2, low=0, high=2e-5, dtype=HALF)),
    "a rounded step": lambda: verdict("torch.linspace", -1, 1, 33330, dtype=DType("float16"), device=HOST),
    "a bag's gradient summed in half": lambda: verdict(
        "F.embedding_bag", recipes.integers(0, (10, 513), 0, 3, torch.int64), random(3, 15, dtype=HALF),
        gradient=torch.full((10, 15), 0.57, dtype=HALF), leaf="t1",
    ),
    "sinh halves what has overflowed": lambda: verdict("torch.sinh", t([89.0]), spoil=lambda got: [got[0] * INF]),
    "batch_norm as a scale and a shift": lambda: verdict(
        "F.batch_norm", t([[1.5]]), t([1.5]), t([3.0]), spoil=lambda got: [got[0] + 4e-8, *got[1:]]
    ),
    "a bag's mean overflows on the way": lambda: verdict(
        "F.embedding_bag", torch.zeros(1, 70000, dtype=torch.int64), t([[2.0]], HALF), spoil=lambda got: [got[0] * INF]
    ),
    "layer_norm backward over one huge value": lambda: verdict(
        "F.layer_norm", t([[19999.0]]), (1,), weight=t([1.7]), gradient=t([[1.3]]), spoil=lambda got: [got[0] * 0 - 0.03]
    ),
    "integers summed as floats": lambda: verdict(
        "torch.sum", t([2**26 + 3, -(2**26)], torch.int64), dim=0, dtype=DType("float32")
    ),
    "half products flush": lambda: verdict(
        "torch.mm", t([[0.005]], HALF), random(1, 1024, low=-0.01, high=0.01, dtype=HALF), spoil=lambda got: [got[0] * 0]
    ),
    "a one-pass variance comes out as zero": lambda: verdict(
        "F.group_norm", t([[1000, 1000.5, 1000.5]], HALF), 1, spoil=lambda got: [got[0] * 74.5]
    ),
    "one of many elements is three roundoffs off": lambda: verdict(
        "F.binary_cross_entropy", *(random(50_000, low=0.1, high=0.9, dtype=HALF, seed=n) for n in range(2)),
        reduction="none", spoil=lambda got: [got[0] + got[0] * random(50_000, dtype=HALF).sign() * 2**-11],
    ),
    "a count of ties overflows": lambda: verdict("torch.amax", torch.ones(70000, dtype=HALF), dim=0, gradient=t(1.0, HALF)),
    "a bare gradient kernel adds 1 to erf": lambda: verdict(
        "aten.gelu_backward", t([1e-4], BFLOAT), t([-6.4], BFLOAT), spoil=lambda got: [got[0] * 0]
    ),
    "a running sum overflows and stays so": lambda: verdict(
        "torch.cumsum", t([60000, 60000, -60000], HALF), 0, spoil=lambda got: [t([60000, INF, INF], HALF)]
    ),
    "denormals flush": lambda: verdict("torch.exp", t([-95.0]), spoil=lambda got: [got[0] * 0]),
    "split sums in half": lambda: verdict(
        "torch.mm", random(8, 512, dtype=BFLOAT), random(512, 8, dtype=BFLOAT, seed=1),
        kernel=lambda a, b: a[:, :256] @ b[:256] + a[:, 256:] @ b[256:],
    ),
}  # fmt: skip


@pytest.mark.filterwarnings("ignore:var")
@pytest.mark.parametrize("name", LEGAL)
def test_legal_answers_are_never_findings(name):
    assert LEGAL[name]() in ("passed", "inconclusive")


CALLS = {
    "F.linear": lambda: ((random(64, 256), random(32, 256, seed=1)), {}),
    "torch.softmax": lambda: ((random(9, 1000),), {"dim": -1}),
    "F.layer_norm": lambda: ((random(9, 768), (768,)), {}),
    "F.gelu": lambda: ((random(999),), {}),
    "torch.sum": lambda: ((random(9, 4096),), {"dim": -1}),
    "F.conv2d": lambda: ((random(1, 8, 9, 9), random(4, 8, 3, 3, seed=1)), {}),
    "F.scaled_dot_product_attention": lambda: (
        tuple(random(2, 40, 16, seed=n) for n in range(3)),
        {},
    ),
}


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("op", CALLS)
def test_a_tenth_of_a_percent_in_one_element_is_seen(op, backward):
    def spoil(got):
        result = got[0].clone(memory_format=torch.contiguous_format)
        result.view(-1)[result.abs().argmax()] *= 1.001
        return [result]

    args, kwargs = CALLS[op]()
    if backward:
        kwargs["gradient"] = random(*calls.resolve(op)(*args, **kwargs).shape, seed=5)

    assert verdict(op, *args, **kwargs) == "passed"
    assert verdict(op, *args, spoil=spoil, **kwargs) == "wrong"


ILLEGAL = {
    "a gradient where there is none": lambda: verdict(
        "torch.sgn", random(99), gradient=random(99), spoil=lambda got: [torch.ones(99)]
    ),
    "a cast that keeps its dtype": lambda: verdict("Tensor.half", t([1.0]), spoil=lambda got: [got[0].float()]),
    "NaN left in the result": lambda: verdict("torch.exp", random(9), spoil=lambda got: [got[0] * math.nan]),
    "an index twice": lambda: verdict("torch.topk", torch.zeros(9), 3, dim=0, spoil=lambda got: [got[0], got[1] * 0]),
    "an index out of range": lambda: verdict("torch.argmax", torch.zeros(9), dim=0, spoil=lambda got: [got[0] + 9]),
    "an unstable stable sort": lambda: verdict(
        "torch.sort", torch.ones(9), dim=0, stable=True, spoil=lambda got: [got[0], got[1].flip(0)]
    ),
    "a copy off by one bit": lambda: verdict("Tensor.clone", t([1.0]), spoil=lambda got: [got[0] + 2**-23]),
    "the wrong shape": lambda: verdict("torch.exp", random(2, 3), spoil=lambda got: [got[0].T]),
    "the wrong dtype": lambda: verdict("torch.tanh", random(9), spoil=lambda got: [got[0].bfloat16()]),
    "a wider dtype": lambda: verdict("F.relu", random(9, dtype=HALF), spoil=lambda got: [got[0].float()]),
    "a count in floats": lambda: verdict("torch.count_nonzero", random(9), spoil=lambda got: [got[0].float()]),
    "a bias within each element's bound": lambda: verdict(
        "F.layer_norm", random(64, 64, dtype=BFLOAT), (64,), spoil=lambda got: [got[0] * 1.02]
    ),
    "a wide half loss of zero": lambda: verdict(
        "F.mse_loss", random(30000, dtype=HALF), random(30000, dtype=HALF, seed=1), reduction="none",
        spoil=lambda got: [got[0] * 0],
    ),
    "a small one beside large ones": lambda: verdict("torch.exp", t([-30.0, 9.0]), spoil=lambda got: [got[0] * t([0, 1])]),
    "a softmax's small weight": lambda: verdict("torch.softmax", t([-30.0, 9.0]), dim=0, spoil=lambda got: [got[0].round()]),
    "the tail of a long row of weights": lambda: verdict(
        "torch.softmax", random(300, dtype=BFLOAT), dim=0, spoil=lambda got: [got[0] * (torch.arange(300) < 256)]
    ),
    "one weight of a long row": lambda: verdict(
        "torch.softmax", random(999, dtype=BFLOAT), dim=0, spoil=lambda got: [got[0] + got[0] * (torch.arange(999) == 7)]
    ),
    "an infinite logarithm of a weight": lambda: verdict(
        "torch.log_softmax", random(70000, dtype=HALF), dim=0, spoil=lambda got: [got[0] * INF]
    ),
    "axes that are not summed": lambda: verdict("torch.sum", random(2**17, 2), dim=1, spoil=lambda got: [got[0] * 1.0001]),
    "one term in a probe": lambda: verdict(
        "torch.dot", *(recipes.sparse(n, (100_000,), -1.05, 1.05, BFLOAT) for n in range(2)), spoil=lambda got: [got[0] - 1]
    ),
    "squares in half": lambda: verdict("F.layer_norm", t([300, -300], HALF), (2,), spoil=lambda got: [got[0] * 0]),
    "a fifth off in bfloat16": lambda: verdict("F.silu", random(99, dtype=BFLOAT), spoil=lambda got: [got[0] * 1.2]),
}  # fmt: skip


@pytest.mark.parametrize("name", ILLEGAL)
def test_illegal_answers_are_findings(name):
    assert ILLEGAL[name]() == "wrong"


@pytest.mark.parametrize(("allowed", "expected"), [(True, "passed"), (False, "wrong")])
def test_tf32_is_legal_only_where_it_is_on(allowed, expected):
    def truncated(x):
        return (x.view(torch.int32) & -8192).view(SINGLE)

    def kernel(x, weight):
        return F.linear(truncated(x), truncated(weight))

    device = Numerics.of(Stack("cuda", flags={"cuda.matmul.allow_tf32": allowed}))
    operands = random(64, 256, low=0), random(32, 256, low=0, seed=1)

    assert verdict("F.linear", *operands, kernel=kernel, on=device) == expected


@pytest.mark.parametrize(
    ("architecture", "op", "expected"),
    [
        ("sm_80", "F.conv2d", "passed"),
        ("sm_75", "F.conv2d", "wrong"),
        ("sm_80", "torch.acosh", "wrong"),
    ],
)
def test_tf32_needs_the_hardware_and_a_product(architecture, op, expected):
    flags = {"cudnn.allow_tf32": True, "cuda.matmul.allow_tf32": True}
    card = Numerics.of(Stack("cuda", architecture=architecture, flags=flags))
    operands = [random(1, 8, 9, 9, low=1), random(4, 8, 1, 1, low=1)][: 1 + (op == "F.conv2d")]

    assert verdict(op, *operands, on=card, spoil=lambda got: [got[0] * 1.0005]) == expected
    assert verdict(op, *operands, on=card, spoil=lambda got: [got[0] * 1.005]) == "wrong"


def half_scan(x, dim):
    return torch.stack(list(itertools.accumulate(x)))


def one_pass_norm(x, groups):
    return (x - x.mean()) * ((x * x).mean() - x.mean() ** 2).clamp(min=1e-5).rsqrt()


@pytest.mark.parametrize(
    ("on", "expected"), [(GPU, ("passed", "inconclusive")), (CPU, ("imprecise",))]
)
def test_a_shortcut_is_imprecise_unless_the_backend_is_known_for_it(on, expected):
    x = random(900, low=0, dtype=BFLOAT)
    assert verdict("torch.cumsum", x, dim=0, kernel=half_scan, on=on) in expected
    x = random(1, 2, 9, low=2999, high=3001)
    assert verdict("F.group_norm", x, 1, kernel=one_pass_norm, on=on) in expected


def usual_norm(x, groups):
    return F.group_norm(x, groups)


def test_a_users_norm_in_one_pass_is_imprecise_too():
    op, x = kernel("one_pass", one_pass_norm, usual_norm), random(1, 2, 9, low=2999, high=3001)

    assert verdict(op, x, 1, on=CPU) == "imprecise"
    assert verdict(op, x - 3000, 1, on=CPU, spoil=lambda got: [got[0] * 1.01]) == "wrong"


@pytest.mark.parametrize(("op", "args"), [("torch.sub", (3,)), ("torch.floor", ())])
def test_a_compiler_may_pass_on_a_result_before_it_is_rounded(op, args):
    unrounded = t([2.999, 3.001, 2.995])
    call = Call("y", op, (Ref("x"), *args))
    program = Program(steps=(Call("x", "torch.exp", ()), call), deferred=True)
    got = [calls.resolve(op)(unrounded, *args).bfloat16()]

    def judged(numerics):
        reference = Reference(call, program, {Ref("x"): unrounded.bfloat16()}, by_formula=False)
        return oracle.judge(got, reference, numerics, False)

    assert judged(Numerics(fuses=True)) in ("passed", "inconclusive")
    assert isinstance(judged(Numerics()), Mismatch)


def test_a_constant_in_float32_makes_float64_imprecise():
    x = random(64, 64, dtype=torch.float64)

    assert verdict("F.layer_norm", x, (64,), spoil=lambda got: [got[0] * (1 + 1e-9)]) == "imprecise"


def test_an_axis_that_does_not_exist_is_invalid_even_for_an_empty_operand():
    def accepts(axis):
        call = Call("y", "torch.roll", (Ref("x"), 1, axis))
        return errors.cpu_accepts(call, Program(), {Ref("x"): t([])}, None)

    assert accepts(0)
    assert not accepts(1)


def test_the_oracle_works_under_a_backend_that_takes_over_bare_kernels():
    class Backend(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            assert not isinstance(func, torch._ops.OpOverload)
            return func(*args, **(kwargs or {}))

    with Backend():
        assert verdict("torch.exp", random(9), spoil=lambda got: [got[0] * 2]) == "wrong"


def test_autocast_may_make_close_keys_equal():
    operands = {
        Ref("q"): t([[100.0]]),
        Ref("k"): t([[999.0 + n / 16] for n in range(32)]),
        Ref("v"): random(32, 1),
    }
    call = Call("y", "F.scaled_dot_product_attention", tuple(operands), autocast="bfloat16")
    got = F.scaled_dot_product_attention(*(x.bfloat16() for x in operands.values()))
    reference = Reference(call, Program(), operands, by_formula=False)

    assert oracle.judge([got], reference, GPU, False) in ("passed", "inconclusive")


def test_no_shortcut_excuses_a_nan():
    x = t([100.0, 100.01])

    assert (
        verdict("F.layer_norm", x, (2,), on=CPU, spoil=lambda got: [got[0] * math.nan]) == "wrong"
    )


def test_a_verdict_does_not_depend_on_the_clock():
    sources = Path(oracle.__file__).parent.glob("*.py")

    assert not [
        path.name
        for path in sources
        if re.search(r"^import (time|datetime)", path.read_text(), re.M)
    ]


def unseeded():
    return torch.rand(20000, generator=torch.Generator().manual_seed(next(SEEDS)))


SEEDS = itertools.count()
DRAWS = {
    "correlation between places": lambda: torch.rand(20000).sort().values,
    "correlation": lambda: torch.rand(4000).repeat(5),
    "mean": lambda: torch.rand(20000) * 0.95,
    "out of range": lambda: torch.rand(20000) - 0.004,
    "equal pairs": lambda: torch.rand(20000, generator=torch.Generator().manual_seed(0)),
    "one seed does not repeat": unseeded,
}


@pytest.mark.parametrize("oddity", DRAWS)
def test_what_is_not_random_is_seen(oddity):
    assert oddity in str(
        recipes.oddities(DRAWS[oddity], lambda: torch.rand(20000).double(), 0, 1, calls.HOST)
    )


@pytest.mark.parametrize("dtype", [SINGLE, HALF, BFLOAT])
def test_healthy_draws_pass_whatever_pattern_their_operands_have(dtype):
    rows = recipes.constant_rows(0, (8, 999), -9, 9, dtype)

    def draws(x):
        return lambda: F.dropout(x.float(), 0.1).to(x.dtype)

    assert not recipes.oddities(draws(rows), draws(rows.double()), -INF, INF, calls.HOST)


def test_a_seed_need_not_repeat_on_a_device_that_torch_does_not_seed():
    assert not recipes.oddities(unseeded, lambda: torch.rand(20000), 0, 1, torch.device("xla"))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older CPUs lack half kernels")
def test_a_slice_of_the_kill_benchmark():
    benchmark = runpy.run_path(str(Path(__file__).parent.parent / "benchmarks/oracle_kills.py"))
    ops = "F.linear F.gelu F.conv1d torch.log_softmax F.rms_norm torch.index_add F.mse_loss torch.amax"
    chosen = [one for one in catalogue.built_in() if one.op in ops.split() and not one.giant]
    total, survivors = benchmark["measure"](chosen, seed=0, sizes=["small"])

    assert total > 250
    assert len(survivors) <= total / 100, survivors


def test_a_gpu_is_not_blamed_for_the_references_own_bug():
    """Torch 2.13's contiguous kernel repeats the first row of a one-column image."""

    def kernel(x, **options):
        return F.interpolate(x.repeat(1, 1, 1, 2), **options | {"size": (4, 2)})[..., :1]

    gpu, options = Numerics(), {"size": (4, 1), "mode": "bicubic", "antialias": True}

    assert verdict("F.interpolate", random(1, 2, 8, 1), kernel=kernel, on=gpu, **options) != "wrong"


def test_inputs_are_the_same_on_every_torch_and_cpu():
    made = [recipes.uniform(7, (70000,), -2, 2, dtype) for dtype in (SINGLE, HALF, BFLOAT)]
    made += [
        recipes.integers(7, (999,), -5, 2**40, torch.int64),
        recipes.keep_mask(7, (9, 9), -1, 1, torch.bool),
    ]
    digest = hashlib.sha256(repr([tensor.tolist() for tensor in made]).encode()).hexdigest()

    assert digest[:16] == "a911ccf7abbd6841"


@pytest.mark.parametrize("dtype", [SINGLE, HALF, BFLOAT])
@pytest.mark.parametrize("op", ["F.linear", "torch.matmul"])
def test_the_checksum_passes_a_healthy_product_and_nothing_that_is_a_finding(op, dtype):
    x, weight = random(40, 300, dtype=dtype), random(203, 300, dtype=dtype, seed=1)
    tensors = (x, weight, random(203, dtype=dtype, seed=2)) if op == "F.linear" else (x, weight.T)
    operands = {Ref(f"t{place}"): tensor for place, tensor in enumerate(tensors)}
    quick, full = (
        Reference(Call("y", op, tuple(operands), work=work), Program(), operands, False)
        for work in (checksum.LEAST_WORK, 40 * 300 * 203)
    )
    healthy, device = full.expected[0].to(dtype), Numerics(is_host=True)
    assert checksum.applies(quick)
    assert checksum.agrees(healthy, quick, device)

    for place in (0, 0), (39, 202):
        for power in range(-16, 3, 1 if dtype != SINGLE else 2):
            got = healthy.clone()
            got[place] += 2.0**power * healthy.float().std()
            if isinstance(oracle.judge([got], full, device, False), Mismatch):
                assert not checksum.agrees(got, quick, device)
        assert isinstance(oracle.judge([got], quick, device, False), Mismatch)


def test_the_casts_of_autocast_count_as_roundings(execute):
    x = Input("x", (89, 46), values=Values(low=-1e-5, high=1e-5, seed=895))
    weight = Input("weight", (61, 46), values=Values(seed=330))
    bias = Input("bias", (61,), values=Values(low=-1e-5, high=1e-5, seed=251))
    call = Call("y", "F.linear", (Ref("x"), Ref("weight"), Ref("bias")), autocast="float16")

    assert execute(Program((x, weight, bias, call))).verdict != "failed"


def test_a_random_op_may_be_given_a_range_of_its_own(execute):
    call = Call("y", "Tensor.uniform_", (Ref("x"), -0.5, 0.5))

    assert execute(Program((Input("x", (4096,), written=True), call))).verdict == "passed"


def test_autocast_may_turn_an_operand_into_denormals(execute):
    a = Input("a", (1, 1, 13), values=Values(low=1e-8, high=1e-7, seed=696))
    call = Call("y", "torch.bmm", (Ref("a"), Ref("b")), autocast="float16")

    assert execute(Program((a, Input("b", (1, 13, 4096)), call))).failure is None


def test_a_norm_in_a_list_may_drift_as_any_other(execute):
    call = Call("y", "torch._foreach_norm", ((Ref("x"),),))
    for value in 0.3, 1.1, 1.167, 1.7:
        x = Input("x", (40_000,), values=Values(low=value, high=value))
        assert execute(Program((x, call))).verdict in ("passed", "inconclusive")


def test_elimination_rounds_each_element_once_for_each_row(execute):
    call = Call("y", "torch.linalg.solve", (Ref("a"), Ref("b")))
    for seed in range(4):
        a = Input("a", (700, 700), values=Values(seed=seed))
        assert execute(Program((a, Input("b", (700, 2)), call))).failure is None


def test_a_wider_out_does_not_widen_the_arithmetic(execute):
    inputs = Input("a", (99,)), Input("b", (99,)), Input("out", (99,), "float64", written=True)
    call = Call("y", "torch.mul", (Ref("a"), Ref("b")), {"out": Ref("out")})

    assert execute(Program((*inputs, call))).verdict == "passed"


def test_a_function_of_integers_is_held_to_float64_and_not_to_the_cpus_float32():
    x = torch.full((64,), 89, dtype=torch.uint8)  # The CPU's vectorised sinh overflows there.

    def right(x):
        return x.double().sinh().float()

    assert verdict("torch.sinh", x, kernel=right) == "passed"
    assert verdict("torch.sinh", x - 1, kernel=lambda x: right(x) * 1.001) == "wrong"


def relu_of_product(x, weight):
    return (x @ weight).relu()


def relu_of_flushed_product(x, weight):
    product = x @ weight
    return (product * (product.abs() >= 2**-14)).relu()


def test_a_product_that_is_flushed_to_zero_may_switch_a_relu_off():
    op = kernel("flushing", relu_of_flushed_product, relu_of_product)
    x = torch.linspace(0.004, 0.005, 200).half().view(-1, 1)  # Just below the least normal product.
    arguments = op, x, t([[0.0121]], HALF)

    assert verdict(*arguments, gradient=torch.ones_like(x)) != "wrong"
    assert verdict(*arguments, gradient=torch.ones_like(x), on=CPU) == "wrong"


def test_a_hinge_that_rounding_switches_on_has_a_gradient():
    triplet = [random(33, 2, dtype=BFLOAT, seed=seed) for seed in (931, 752, 58)]
    options = {"gradient": random(dtype=BFLOAT, seed=784), "leaf": "t2"}

    assert verdict("F.triplet_margin_with_distance_loss", *triplet, **options) == "passed"


def test_a_margin_loss_may_sum_a_term_for_each_label_and_class():
    x, labels, one = random(405), torch.zeros(405, dtype=torch.int64), random(seed=37)

    assert verdict("F.multilabel_margin_loss", x, labels, gradient=one) != "wrong"
    assert verdict("F.multilabel_margin_loss", x, labels, gradient=one, spoil=doubled) == "wrong"


def doubled(results):
    return [result * 2 for result in results]


@pytest.mark.parametrize("seed", range(3))
def test_draws_do_not_follow_the_operand_that_was_made_from_a_seed(seed):
    odds = random(30000, low=0.25, high=0.5, seed=seed)

    assert not recipes.oddities(odds.bernoulli, odds.double().bernoulli, 0, 1, calls.HOST)


def test_equal_gradients_of_one_tensor_may_drift_as_they_are_added_up():
    ref, x = Ref("x"), random(3, 40, dtype=HALF)
    call = Call("y", "torch.cat", ((ref,) * 300,), {}, backward=Backward((ref,)))
    reference, leaves = (
        Reference(call, Program(), {ref: x}, False),
        {ref: x.clone().requires_grad_()},
    )
    reference.differentiate(gradient := random(1, 40, dtype=HALF).expand(900, 40))
    got = calls.gradients(call, leaves, torch.cat([leaves[ref]] * 300), gradient)

    assert oracle.judge(got, reference, GPU, False) == "passed"
    assert isinstance(oracle.judge(doubled(got), reference, GPU, False), Mismatch)


def test_a_few_of_many_hinges_may_switch_but_a_lost_gradient_is_wrong():
    triplet = [random(44547, 1, dtype=BFLOAT, seed=seed) for seed in range(3)]
    options = {"gradient": random(44547, dtype=BFLOAT, seed=99), "leaf": "t1", "reduction": "none"}

    def lost(results):
        return [results[0] * (torch.arange(44547)[:, None] % 16 > 0)]

    assert verdict("F.triplet_margin_loss", *triplet, **options) != "wrong"
    assert verdict("F.triplet_margin_loss", *triplet, **options, spoil=lost) == "wrong"


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older CPUs lack half kernels")
def test_subtracting_a_tiny_mean_may_round_the_same_way_everywhere():
    x, mask = random(83291, dtype=BFLOAT), recipes.keep_mask(1, (83291,), -1, 3, torch.bool)
    gradient = random(dtype=BFLOAT, seed=99)

    assert verdict("torch.masked.std", x, mask=mask, correction=-1, gradient=gradient) == "passed"


def test_a_float16_gradient_may_underflow_beside_a_bfloat16_operand():
    operands = torch.ones(15, dtype=BFLOAT), t([6e-8], HALF), t([1.0], HALF)
    options = {"gradient": torch.ones(15) * 0.2, "leaf": "t2", "value": 0.5}

    assert verdict("torch.addcmul", *operands, **options) == "passed"
