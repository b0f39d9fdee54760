"""Calls that are judged a piece at a time."""

import pytest
import torch

from fuzzer.generate.room import Room
from fuzzer.ops import calls, cutting
from fuzzer.oracle import judge as oracle
from fuzzer.oracle import pieces
from fuzzer.oracle.numerics import Numerics
from fuzzer.oracle.reference import Reference
from fuzzer.program.stacks import Stack
from fuzzer.program.steps import Call, Input, Program, Ref
from fuzzer.runtime import recipes

ATTENTION = "F.scaled_dot_product_attention"
GPU, CPU = Numerics.of(Stack("unknown")), Numerics.of(Stack("cpu"))
needs_attention = pytest.mark.skipif(torch.__version__ < "2.5", reason="needs enable_gqa")


def random(*shape):
    return recipes.uniform(sum(shape), shape, -2, 2, torch.float32)


X, ROW, SQUARE = random(3, 70, 330), random(330), random(270, 270)
QUERY, KEY = random(2, 6, 300, 24), random(2, 2, 300, 24)
MASK = recipes.keep_mask(0, (2, 1, 1, 300), -1, 1, torch.bool)
CALLS = [
    ("torch.add", (X, ROW), {"alpha": 2}),
    ("torch.mul", (X[:, :, :1], X), {}),
    ("torch.lt", (X, 0.5), {}),
    ("torch.where", (X > 0, X, ROW), {}),
    ("F.gelu", (X,), {}),
    ("torch.softmax", (X,), {"dim": 1}),
    ("torch.cumsum", (X, -1), {}),
    ("torch.sum", (X,), {"dim": 1}),
    ("torch.amax", (X, (-1,), True), {}),
    ("F.layer_norm", (X, (330,)), {"weight": ROW}),
    ("F.linear", (X, random(90, 330)), {"bias": random(90)}),
    ("torch.mm", (SQUARE, SQUARE), {}),
    ("torch.matmul", (X, random(1, 330, 50)), {}),
    ("torch.baddbmm", (random(50), X, random(3, 330, 50)), {"beta": 0.5}),
    (ATTENTION, (QUERY, QUERY, QUERY), {"is_causal": True}),
    (ATTENTION, (QUERY, KEY, KEY), {"attn_mask": MASK, "enable_gqa": True}),
]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(cutting, "_LEAST_ELEMENTS", 2**16)
    monkeypatch.setattr(cutting, "_PIECE", 2**14)
    monkeypatch.setattr(cutting, "_PIECE_OF_PRODUCT", 2**15)
    monkeypatch.setattr(cutting, "_PIECE_OF_ATTENTION", 2**16)


def reference_of(op, args, kwargs):
    operands = {}

    def encode(arg):
        if torch.is_tensor(arg):
            operands[ref := Ref(f"t{id(arg)}")] = arg
            return ref
        return arg

    call = Call("y", op, tuple(map(encode, args)), {k: encode(v) for k, v in kwargs.items()})
    return Reference(call, Program(), operands, by_formula=False)


@needs_attention
@pytest.mark.parametrize(("op", "args", "kwargs"), CALLS, ids=[op for op, *_ in CALLS])
def test_the_pieces_make_the_whole_and_a_wrong_element_is_placed_in_it(op, args, kwargs):
    reference, got = reference_of(op, args, kwargs), calls.resolve(op)(*args, **kwargs)
    assert len(list(reference.cutting().boxes())) > 1
    assembled = torch.zeros_like(got)
    pieces.fill([assembled], reference)
    torch.testing.assert_close(assembled, got, rtol=1e-4, atol=1e-3)

    for numerics in GPU, CPU:
        assert oracle.judge([got], reference, numerics, False) == "passed"
        place, spoilt = tuple(n * 2 // 3 for n in got.shape), got.clone()
        spoilt[place] = ~got[place] if got.dtype == torch.bool else got[place] + got.std() / 8
        found = oracle.judge([spoilt], reference, numerics, False)
        assert (found.shape, found.worst, found.wrong) == (got.shape, place, 1)
    assert oracle.judge([got[1:]], reference, GPU, False).kind == "shape"
    assert reference._first_run is None


@needs_attention
def test_rows_of_zeros_do_not_crowd_out_a_wrong_one():
    got = torch.zeros_like(QUERY)
    got[1, 3, 201, 5] = 0.01

    reference = reference_of(ATTENTION, (QUERY, QUERY, torch.zeros_like(QUERY)), {})
    assert oracle.judge([got], reference, GPU, False).worst == (1, 3, 201, 5)


def test_damage_in_several_pieces_is_counted_in_all():
    got = X.exp()
    got[:, 5:] *= 2

    found = oracle.judge([got], reference_of("torch.exp", (X,), {}), GPU, False)
    assert (found.wrong, found.first, found.last) == (3 * 65 * 330, (0, 5, 0), (2, 69, 329))


@pytest.mark.parametrize(
    ("op", "args"),
    [("torch.add", (X, random(165))), ("torch.matmul", (X, random(300, 9))), ("torch.sum", (X, 3))],
)
def test_an_invalid_call_is_still_refused(op, args):
    with pytest.raises((RuntimeError, IndexError)):
        oracle.prepare(reference_of(op, args, {}))


def test_long_attention_needs_little_of_the_host(monkeypatch):
    monkeypatch.undo()
    shape, refs = (1, 24, 4096, 128), tuple(map(Ref, "qkv"))
    call = Call("y", ATTENTION, refs, shape=shape, scratch=24 * 4096**2)
    program = Program((*(Input(ref.name, shape) for ref in refs), call))

    assert Room(host=4 * 10**9, device=8 * 10**9).holds(program)
    assert not Room(host=10**9, device=8 * 10**9).holds(program)
    assert not Room(host=4 * 10**9, device=10**9).holds(program)
