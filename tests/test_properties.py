"""What holds for every program: edits keep it valid, it survives the codec, and its script is true."""

import itertools
import random
import weakref
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from programs import SHAPE, case, script_says

from fuzzer.generate import catalogue
from fuzzer.generate.spending import spend
from fuzzer.generate.strategy import draw_templates, sequences
from fuzzer.generate.variants import Variant
from fuzzer.ops import calls
from fuzzer.ops.validate import validate
from fuzzer.program import edits
from fuzzer.program.codec import pack, unpack
from fuzzer.program.layouts import Layout
from fuzzer.program.stacks import Stack
from fuzzer.program.steps import Action, Call, Input, Program, Ref, Values
from fuzzer.runtime import recipes
from fuzzer.runtime.kernels import Interceptor
from fuzzer.triage import changes, nearby, shrink
from fuzzer.worker.device import Device
from fuzzer.worker.transfers import Transfers

STRATEGIES = [one for one in catalogue.built_in() if not one.giant]
FOLLOWERS = [one for one in STRATEGIES if one.follows]
seeded = settings(max_examples=150, deadline=None, database=None, derandomize=True)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def generated(strategy, seed):
    rng = random.Random(seed)
    template = draw_templates(sequences(strategy, rng.sample(FOLLOWERS, 3)), 4, seed)[-1]
    sized = spend(template, 2**9, 2**20, rng)
    return Variant(template, sized, rng.choice(template.dtypes), True, rng).program()


def programs(count):
    rng = random.Random(0)
    return [generated(rng.choice(STRATEGIES), seed) for seed in range(count)]


def edited(program):
    step, rng = program.steps[-1].name, random.Random(0)
    passes = (
        shrink.drop_steps, shrink.results_to_inputs, shrink.all_plain, shrink.drop_options,
        shrink.simpler_inputs, shrink.to_float32, shrink.drop_arguments, shrink.merge_sizes,
    )  # fmt: skip
    near = nearby.Neighbourhood(program, (), rng)
    return itertools.chain(
        *(propose(program, step) for propose in passes),
        nearby.other_dtypes(program),
        nearby.other_layouts(program),
        nearby.other_calls(program, step),
        nearby.other_values(program),
        changes.higher_rank(program),
        (near.draw() for _ in range(3)),
        [edits.after([program], program), edits.reseeded(program, 1)],
    )


def test_every_edit_keeps_a_program_valid_and_the_codec_keeps_it_equal():
    count = 0
    for program in programs(60):
        for candidate in edited(program):
            validate(candidate)
            assert unpack(pack(candidate), Program) == candidate
            count += 1

    assert count > 2000


class Spoiled(Interceptor):
    """A faulty device: what it computes in less than float64 is too large."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        is_work = (
            torch.Tag.pointwise in func.tags or "softmax" in func.name() or "mm" in func.name()
        )
        if is_work and torch.is_tensor(result) and result.dtype in (torch.float16, torch.bfloat16):
            result.add_(1)
        return result


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older CPUs lack half kernels")
@pytest.mark.parametrize("opaque", [False, True])
def test_a_script_agrees_with_the_executor(execute, opaque):
    failures = 0
    for program in programs(500):
        if program.dtype not in ("float16", "bfloat16") or execute(program).verdict != "passed":
            continue
        with Spoiled():
            failure = execute(program).failure
        if failure and failure.symptom == "wrong":
            stored = case(program, failure=failure, stack=Stack("cpu", opaque=opaque))
            assert script_says(stored) == "ok", program
            with Spoiled():
                assert script_says(stored) != "ok", program
            failures += 1

    assert failures > 30


axes = st.none() | st.integers(-2, 1)
orders = st.sampled_from(["plain", "transposed", "permuted", "channels_last"])


@seeded
@given(
    st.lists(st.integers(1, 4), max_size=5).map(tuple),
    st.builds(Layout, orders, axes, axes, axes, st.integers(0, 5)),
)  # fmt: skip
def test_view_ops_make_the_same_layout_as_strides_do(shape, layout):
    host = calls.make(Values(), layout, shape, torch.float32, {})
    made = recipes.sliced(host, "cpu")

    assert torch.equal(made, host)
    assert made.storage_offset() == host.storage_offset()
    assert all(a == b for a, b, size in zip(made.stride(), host.stride(), shape) if size > 1)


def test_the_free_step_frees(execute):
    uploads, alive = [], []
    steps = (
        Input("x", SHAPE),
        Call("y", "torch.cat", ((Ref("x"), Ref("x")),)),
        Action("drop", "free", Ref("x")),
        Action("release", "empty_cache"),
    )

    def upload(self, *arguments, original=Transfers.upload):
        uploads.append(weakref.ref(tensor := original(self, *arguments)))
        return tensor

    with (
        mock.patch.object(Transfers, "upload", upload),
        mock.patch.object(Device, "empty_cache", lambda _: alive.append(uploads[0]() is not None)),
    ):
        assert execute(Program(steps, {"rows": 2, "width": 2})).verdict == "passed"

    assert alive == [False]
