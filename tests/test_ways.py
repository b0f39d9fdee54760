"""Ops are called as programs call them, and what is wrong in only one way of calling is found."""

import random

import pytest
import torch
from conftest import TESTS
from programs import case, script_says
from torch.utils._pytree import tree_leaves

from fuzzer.generate import catalogue
from fuzzer.generate.spending import spend, stretched
from fuzzer.generate.strategy import draw_templates, sequences
from fuzzer.generate.variants import Variant
from fuzzer.runtime.kernels import Interceptor, plain_name

WIDE = (torch.float64, torch.complex128)
pytestmark = [
    pytest.mark.skipif(
        torch.__version__ < "2.13", reason="it names this version's kernels and bugs"
    ),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]


def templates(op):
    chosen = (one for one in catalogue.built_in() if one.op == op and not one.giant)
    return [
        t
        for one in chosen
        for t in draw_templates(sequences(one, ()), 80 if op == "Tensor.to" else 25, 0)
    ]


def programs(op, dtype, count=400):
    rng, drawn = random.Random(0), templates(op)
    for _ in range(count):
        template = rng.choice(drawn)
        yield Variant(template, spend(template, 2**12, 2**20, rng), dtype, True, rng).program()


class Faulty(Interceptor):
    """Calls `damage(args, kwargs, result)` after one kernel, except for the float64 reference."""

    def __init__(self, kernel, damage):
        super().__init__()
        self._kernel, self._damage = kernel, damage

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        is_wide = any(getattr(one, "dtype", None) in WIDE for one in tree_leaves(args))
        if plain_name(func) == self._kernel and not is_wide:
            self._damage(args, kwargs or {}, result)
        return result


def when(condition, effect):
    return lambda args, kwargs, result: condition(args, kwargs, result) and effect(result)


FAULTS = {
    "in place into a strided target": (
        "torch.addcdiv",
        "float32",
        "addcdiv",
        when(lambda a, k, y: y is a[0] and not y.is_contiguous(), torch.Tensor.zero_),
    ),
    "a strided out": (
        "torch.mm",
        "float32",
        "mm",
        when(lambda a, k, y: "out" in k and not y.is_contiguous(), torch.Tensor.zero_),
    ),
    "a Python number": (
        "torch.xlogy",
        "float32",
        "xlogy",
        when(lambda a, k, y: not all(map(torch.is_tensor, a)), torch.Tensor.neg_),
    ),
    "mixed dtypes": (
        "torch.maximum",
        "float16",
        "maximum",
        when(lambda a, k, y: a[0].dtype != a[1].dtype, torch.Tensor.neg_),
    ),
    "true division of integers": (
        "torch.div",
        "int32",
        "div",
        when(lambda a, k, y: y.is_floating_point(), torch.Tensor.trunc_),
    ),
    "a cast of large bytes": (
        "Tensor.to",
        "uint8",
        "to_copy",
        when(lambda a, k, y: y.dtype == torch.float32, lambda y: y.clamp_(max=127)),
    ),
    "a cast through float32": (
        "Tensor.to",
        "int64",
        "to_copy",
        when(lambda a, k, y: y.dtype == torch.int32, lambda y: y.copy_(y.float())),
    ),
    "complex numbers": (
        "torch.mul",
        "complex64",
        "mul",
        when(lambda a, k, y: y.dtype == torch.complex64, torch.Tensor.conj_physical_),
    ),
    "a random fill of a strided target": (
        "Tensor.normal_",
        "float32",
        "normal",
        when(lambda a, k, y: not y.is_contiguous(), torch.Tensor.zero_),
    ),
    "an empty index": (
        "torch.scatter",
        "float32",
        "scatter",
        when(lambda a, k, y: not a[2].numel(), torch.Tensor.zero_),
    ),
    "the second of a list": (
        "torch._foreach_sqrt",
        "float32",
        "foreach_sqrt",
        when(lambda a, k, y: y and len(y) > 1, lambda y: y[1].zero_()),
    ),
    "an optimizer's state": (
        "torch._fused_adamw_",
        "float32",
        "fused_adamw",
        lambda a, k, y: a[3][0].mul_(1.01),
    ),
    "a Fourier transform": ("torch.fft.rfft", "float32", "fft_r2c", lambda a, k, y: y.mul_(1.001)),
    "a factor that is not orthogonal": (
        "torch.linalg.qr",
        "float32",
        "linalg_qr",
        lambda a, k, y: (y[0].mul_(1.01), y[1].div_(1.01)),
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_found_and_its_script_tells_it_from_health(execute, name):
    op, dtype, *fault = FAULTS[name]
    for program in programs(op, dtype):
        with Faulty(*fault):
            failure = execute(program).failure
        if failure:
            break

    assert failure.symptom == "wrong"
    assert execute(program).verdict == "passed"
    assert script_says(case(program, failure=failure)) == "ok"
    if (
        "int" not in dtype
    ):  # There the script's reference has the same dtype, and so the same fault.
        with Faulty(*fault):
            assert script_says(case(program, failure=failure)) != "ok"


def test_a_factorisation_may_choose_its_signs(execute):
    def flip(args, kwargs, result):
        result[0].neg_(), result[1].neg_()

    with Faulty("linalg_qr", flip):
        verdicts = {
            execute(program).verdict for program in programs("torch.linalg.qr", "float32", 30)
        }

    assert verdicts == {"passed"}


@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        ("torch.floor_divide", "bfloat16"),
        ("torch._fused_sgd_", "bfloat16"),
        ("torch.arange", "int64"),
    ],
)
def test_reported_bugs_of_the_cpu_are_within_reach(execute, op, dtype):
    assert any(execute(program).failure for program in programs(op, dtype, 200))


@pytest.mark.parametrize(
    ("op", "edge", "size"),
    [("F.conv2d", 2**8, "kernel_width"), ("torch.linalg.solve", 2**16, "batch")],
)
def test_any_one_size_goes_past_an_edge_while_the_others_are_tiny(op, edge, size):
    sized = [
        one for template in templates(op) for one in stretched(template, edge, random.Random(0))
    ]

    assert any(one.sizes.get(size, 0) > edge and one.cost() < 2**23 for one in sized)


@pytest.mark.parametrize(
    "example",
    [
        "torch.fft.rfft(torch.randn(4, 16))",
        "torch.linalg.solve(torch.randn(3, 3), torch.randn(3, 2))",
        "F.dropout(torch.randn(4, 16), 0.5)",
    ],
)
def test_a_strategy_can_be_learned_for_any_op(shell, example):
    assert shell.fuzzer("strategies", "new", "mine", "--like", example).returncode == 0

    checked = shell.fuzzer("strategies", "check", "strategies/mine.py")
    assert (checked.returncode, "passed" in checked.stdout, "note" in checked.stdout) == (
        0,
        True,
        False,
    )


@pytest.mark.slow
def test_a_missing_wait_between_streams_is_found_and_shrunk(lemon):
    lemon.plant("wait_comes_too_late")
    lemon.fuzz_until(
        lemon.having("script"), "--only=streams", "--dtype=float32", "--triage-budget=15s"
    )

    (finding,) = lemon.findings()
    assert finding["title"] == "neg on a side stream: gives wrong values"
    assert finding["script"] == "fails"
    assert lemon.python(lemon.corpus / finding["id"] / "repro.py", LEMON_FAULTS="").stdout == "ok\n"


def test_a_bug_that_the_cpu_shares_is_torchs_own(lemon):
    flags = "--only=floor_divide", "--dtype=bfloat16"
    lemon.fuzz_until(lambda: lemon.findings("upstream/"), *flags)

    assert "Torch's own bugs" in lemon.output
    assert not lemon.findings()


def test_every_kind_of_detour_suits_every_op(lemon):
    done = lemon.python(TESTS / "detours.py")

    assert done.stdout == "ok", done.stdout + done.stderr
