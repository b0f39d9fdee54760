"""Every strategy builds valid programs, and together they reach every kind of case."""

import functools
import math
import random

import pytest
import torch
from programs import unary

from fuzzer.generate import catalogue, variants
from fuzzer.generate.room import Room
from fuzzer.generate.schedule import TIERS, Schedule
from fuzzer.generate.spending import spend
from fuzzer.generate.strategy import FLOATS, draw_templates, sequences
from fuzzer.ops import calls
from fuzzer.ops.table import OPS
from fuzzer.ops.validate import validate
from fuzzer.program import edits
from fuzzer.program.codec import pack, unpack
from fuzzer.program.layouts import SIMPLE_LAYOUTS
from fuzzer.program.sizes import Size, shape_of, substitute, value_of
from fuzzer.program.steps import Action, Call, Input, Program, Ref
from fuzzer.runtime import formulas, recipes

STRATEGIES = catalogue.built_in()
BY_NAME = {one.name: one for one in STRATEGIES if not one.giant}
FOLLOWERS = [one for one in STRATEGIES if one.follows]


def function_for(call):
    op = OPS[call.op]
    return (
        getattr(formulas, op.formula)
        if op.formula_only and not op.unfused
        else calls.function_of(call)
    )


def run_plainly(program):
    """On the CPU in float64, where torch itself says whether each call is valid."""
    tensors = {}
    for step in program.steps:
        if isinstance(step, Input):
            shape, dtype = shape_of(step.shape, program.sizes), step.dtype or program.dtype
            made = calls.make(step.values, step.layout, shape, getattr(torch, dtype), program.sizes)
            tensors[Ref(step.name)] = recipes.exact(made)
        elif isinstance(step, Call):
            binding = calls.Binding.of(step, program, tensors, calls.HOST, widen=True)
            result = tensors[Ref(step.name)] = binding.run(function_for(step))[0]
            if step.shape is not None and step.op not in ("torch.masked_select", "torch.nonzero"):
                assert result.shape == shape_of(step.shape, program.sizes), program


def is_mixed(program, original):
    dtypes = {step.name: step.dtype for step in original.inputs()}
    return any(dtypes.get(step.name, step.dtype) != step.dtype for step in program.inputs())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("strategy", STRATEGIES, ids=lambda one: one.name)
def test_programs_are_valid_and_have_the_shapes_that_they_declare(strategy):
    rng = random.Random(0)
    for template in draw_templates(
        sequences(strategy, rng.sample(FOLLOWERS, 6)), 6 if strategy.learned else 12, 0
    ):
        for budget in 2**6, 2**13:
            sized = spend(template, budget, 2**20, rng)
            dtype = rng.choice(
                [one for one in template.dtypes if one in FLOATS] or template.dtypes[:1]
            )
            program = variants.Variant(template, sized, dtype, True, rng).program()
            validate(program)
            assert unpack(pack(program), Program) == program
            try:
                if not is_mixed(program, template.program):  # Some ops refuse some mixtures.
                    run_plainly(program)
            except (NotImplementedError, TypeError):
                if torch.__version__ >= "2.13":
                    raise
                pytest.skip("this torch lacks the op or an argument")


def test_there_are_over_six_hundred_ops():
    assert len({one.op for one in STRATEGIES if one.op in OPS}) > 600


@functools.cache
def stream():
    """What a long night's schedule hands out, if every case took the same share of its tier."""
    schedule, programs = Schedule([one for one in STRATEGIES if not one.learned], seed=0), []
    while len(programs) < 9000:
        batch = schedule.next_batch(Room(2**36, 2**36))
        schedule.charge(batch, 5)
        programs += batch.programs[:4]
    return programs


def inputs():
    return ((step, shape_of(step.shape, p.sizes)) for p in stream() for step in p.inputs())


def longest_axes():
    """Large cases are rare in the stream, so some more are drawn."""
    large = (
        size
        for name in ("neg", "linear")
        for program in sized(BY_NAME[name], 2**25, 100)
        for size in program.sizes.values()
    )
    return {max(shape, default=0) for _, shape in inputs()} | set(large)


def test_the_schedule_reaches_every_kind_of_case():
    every_call = [call for program in stream() for call in program.calls()]
    layouts, axes = {step.layout for step, _ in inputs()}, longest_axes()
    reached = {
        "empty and single": {0, 1} <= {n for _, shape in inputs() for n in shape},
        "tile edges": {31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 256, 257} <= axes,
        "model sizes": {768, 3840, 11520} <= axes,
        **{f"past 2^{n}": any(2**n < size < 2 ** (n + 3) for size in axes) for n in (16, 19, 23)},
        "orders": len({layout.order for layout in layouts}) == 4,
        **{kind: any(getattr(one, kind) for one in layouts) for kind in ("stepped", "padded", "expanded", "offset")},
        "values": len({step.values.kind for step, _ in inputs()}) >= 11,
        "large and offset values": {-20000, 999, 0} <= {step.values.low for step, _ in inputs()},
        "dtypes": {program.dtype for program in stream()} >= {"complex64", "uint8", "bool", "float64", "int16"},
        "mixtures": any(i.dtype == "float32" != p.dtype for p in stream() for i in p.inputs()),
        "targets": {(c.in_place, "out" in c.kwargs) for c in every_call} >= {(True, False), (False, True)},
        "regions": {call.region for call in every_call} >= {"stream", "graph"},
        "pinned attention": len({call.attention for call in every_call}) >= 4,
        "autocast": {call.autocast for call in every_call} == {None, "float16", "bfloat16"},
        "only the weight needs a gradient": any(c.backward and c.backward.operands == (Ref("weight"),) for c in every_call),
        "strided gradients": any(call.backward and call.backward.layout.stepped for call in every_call),
        "steps feed each other": any(Ref("y") in call.operands() for call in every_call),
        "no synchronize": any(program.deferred for program in stream()),
        "churn": {s.op for p in stream() for s in p.steps if isinstance(s, Action)} >= {"free", "empty_cache", "dirty"},
        "pinned": any(step.pinned and step.non_blocking for step, _ in inputs()),
        "one argument changed": any(
            len(found := p.calls()) == 2 and found[0].op == found[1].op and found[0].kwargs != found[1].kwargs
            for p in stream()
        ),
    }  # fmt: skip

    assert [kind for kind, found in reached.items() if not found] == []


def sized(strategy, budget, count):
    rng = random.Random(0)
    templates = draw_templates(sequences(strategy, ()), 40, 0)
    return (spend(rng.choice(templates), budget, 2**33, rng) for _ in range(count))


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("streamed_weights", lambda s: s["tokens"] >= 1024 and s["features"] >= 3840 and s["layer0_features"] >= 11520),
        ("softmax", lambda s: s["width"] == 4096 and math.prod(s.values()) >= 24 * 512 * 4096),
        ("scaled_dot_product_attention", lambda s: s["heads"] >= 24 and min(s["queries"], s.get("keys", 4096)) >= 4096),
        ("chunked_attention", lambda s: s["heads"] >= 24 and s["queries"] >= 512),
        ("written_out_attention", lambda s: s["head_size"] == 160 and s["queries"] >= 1024),
        ("feed_forward", lambda s: s["width"] == 3840 and s["rows"] >= 1024),
        ("many_transfers", lambda s: s["repeats"] >= 50 and s["rows"] * s["width"] >= 3840 * 2560),
        ("layer_norm", lambda s: s["width"] > 128 and s["width"] % 4 == 0),
    ],
)  # fmt: skip
def test_real_workloads_are_within_reach(name, wanted):
    largest = 2 ** max(tier.high for tier in TIERS)

    assert any(wanted(program.sizes) for program in sized(BY_NAME[name], largest, 3000))


def test_a_models_widest_layers_come_first_among_large_cases():
    schedule, large = Schedule(catalogue.select(STRATEGIES, ["F.linear"]), 0), []
    while len(large) < 6:
        batch = schedule.next_batch(Room(2**36, 2**36))
        schedule.charge(batch, 5, cases=100)
        large += batch.programs * (batch.tier.low == 25)

    assert {(p.dtype, p.sizes["in_features"], p.sizes["out_features"]) for p in large} == {
        (dtype, *sizes)
        for dtype in ("float32", "float16", "bfloat16")
        for sizes in ((14336, 3840), (3840, 14336))
    }


def test_a_paused_op_keeps_its_given_programs_for_later():
    given = [unary("torch.neg"), unary("torch.exp")]
    schedule, room = Schedule([BY_NAME["abs"]], 0, first=given), Room(2**30, 2**30)

    assert schedule.next_batch(room, {"torch.neg"}).programs == given[1:]
    assert schedule.next_batch(room, {"torch.neg"}).strategy == BY_NAME["abs"]
    assert schedule.next_batch(room).programs == given[:1]


@pytest.mark.parametrize("name", ["torch.exp", "torch.sinc"])
def test_a_rare_op_soon_meets_values_of_every_range(name):
    schedule, ranges = Schedule(catalogue.select(STRATEGIES, [name]), 0), {}
    for _ in range(60):
        batch = schedule.next_batch(Room(2**26, 2**26))
        schedule.charge(batch, 0.01)
        for program in batch.programs * batch.is_pass:
            ranges[program.inputs()[0].values.high, program.dtype] = program.elements()

    assert all(ranges[high, "float32"] >= 32 for high in (1e-5, 20, 100, 20000))


def test_a_rare_op_soon_runs_large_with_each_of_its_options():
    schedule, large = Schedule(catalogue.select(STRATEGIES, ["F.l1_loss"]), 0), set()
    for _ in range(20):
        batch = schedule.next_batch(Room(2**30, 2**30))
        schedule.charge(batch, 0.01)
        for program in (one for one in batch.programs if batch.is_pass and one.cost() > 2**16):
            large.add((program.calls()[0].kwargs.get("reduction", "mean"), program.dtype))

    assert large >= {(kind, "float16") for kind in ("none", "sum", "mean")}


def test_first_cases_that_a_failure_cut_short_wait_until_their_op_is_free():
    schedule, room = Schedule([BY_NAME["download"]], 0), Room(2**30, 2**30)
    first = schedule.next_batch(room)
    schedule.give_back(first, rest := first.programs[1:])

    assert rest
    assert schedule.next_batch(room, {"Tensor.to"}).programs != rest
    assert schedule.next_batch(room).programs == rest
    assert schedule.next_batch(room).programs != rest


def test_two_workers_do_not_start_on_a_models_largest_layers_at_once():
    schedule, room = Schedule(catalogue.select(STRATEGIES, ["F.linear"]), 0), Room(2**36, 2**36)
    while (batch := schedule.next_batch(room)).tier.low != 25:
        schedule.charge(batch, 0.2, cases=10)

    assert schedule.next_batch(room).tier.low != 25


def test_a_common_op_soon_meets_each_layout_and_a_long_axis():
    schedule, first = Schedule([BY_NAME["silu"]], 0), []
    for _ in range(8):
        batch = schedule.next_batch(Room(2**30, 2**30))
        schedule.charge(batch, 0.01)
        first += batch.programs * batch.comes_once

    assert {program.inputs()[0].layout for program in first} >= set(SIMPLE_LAYOUTS)
    assert {p.dtype for p in first if 4096 < p.sizes.get("width", 0) < 5000} == {
        "float32",
        "float16",
        "bfloat16",
    }


def test_giants_pass_two_to_the_32_only_where_they_fit():
    giants = list(sized(next(one for one in STRATEGIES if one.giant), 2**16, 20))

    assert {program.load().tiled.bit_length() for program in giants} == {32, 33}
    assert all(Room(2**36, 2**36).holds(program) for program in giants)
    assert not any(Room(2**36, 2**31).holds(program) for program in giants)


def test_cases_fit_the_memory_that_is_free():
    schedule, room = Schedule(catalogue.select(STRATEGIES, ["linear"]), 0), Room(2**34, 2**26)
    elements = []
    for _ in range(300):
        batch = schedule.next_batch(room)
        schedule.charge(batch, 5)
        elements += [program.elements() for program in batch.programs]

    assert 2**20 < max(elements) <= 2**22


@pytest.mark.parametrize("name", ["F.softmax", "aten::_softmax", "nn.Softmax", "torch.softmax"])
def test_ops_answer_to_the_names_that_people_use(name):
    assert {one.op for one in catalogue.select(STRATEGIES, [name])} == {"torch.softmax"}


def test_size_expressions_keep_their_meaning_as_text():
    a, b, sizes = Size("a"), Size("b"), {"a": 17, "b": 5}
    size = (a - (b - 1)) * (a // b) // (b * 2 - 7) + 3 * (a + 1)

    assert value_of(size, sizes) == (17 - 4) * 3 // 3 + 54
    assert value_of(substitute(size, {"b": 5}), {"a": 17}) == substitute(size, sizes) == 67


def test_history_joins_into_one_valid_program():
    joined = edits.after(stream()[800:830], stream()[900])

    validate(joined)
    assert joined.cost() == sum(program.cost() for program in [*stream()[800:830], stream()[900]])
