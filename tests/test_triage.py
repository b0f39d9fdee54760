"""Shrinking finds the exact edge, and fitting finds the rule or admits that there is none."""

import math
import random

import pytest
from msgspec.structs import replace
from programs import SHAPE, case, unary

from fuzzer.corpus.finding import new_finding
from fuzzer.program.cases import Rate, Site
from fuzzer.program.edits import looped, with_step
from fuzzer.program.layouts import PLAIN, Layout
from fuzzer.program.protocol import Focus
from fuzzer.program.rules import Condition, Kernel, Point, Rule
from fuzzer.program.steps import Action, Backward, Call, Input, Program, Ref, Values
from fuzzer.rules.fit import fit
from fuzzer.rules.identity import same_fault
from fuzzer.rules.wording import describe, rule_of
from fuzzer.triage.nearby import Neighbourhood
from fuzzer.triage.shrink import shrink


@pytest.mark.parametrize("costly", [False, True])
@pytest.mark.parametrize(
    ("condition", "start", "edge"),
    [
        (lambda width: width > 1536, 50_000, 1537),
        (lambda width: width > 128 and width % 4 == 0, 3840, 132),
        (lambda width: 256 < width <= 384, 380, 257),
        (lambda width: width > 512 and width % 64 == 1, 8193, 513),
        (lambda width: width > 128 and width % 64, 200, 129),
    ],
)
def test_a_size_shrinks_to_its_edge(condition, start, edge, costly):
    def fails(program, validate):
        return condition(program.sizes["width"])

    assert shrink(unary(width=start), "y", fails, costly=costly).sizes == {"width": edge}


def test_a_product_ends_up_in_one_size():
    def fails(program, validate):
        return math.prod(program.sizes.values()) > 4096

    assert shrink(unary(rows=97, width=101), "y", fails).sizes == {"width": 4097}


def test_a_loops_count_is_never_traded_for_a_size():
    tried = []

    def fails(program, validate):
        tried.append(program.sizes.get("repeats", 1))
        return program.has_loop() and tried[-1] >= 80 and program.elements() > 1000

    assert shrink(looped(unary(), 100), "y", fails).sizes["repeats"] == 80
    assert max(tried) == 100


def test_only_what_matters_is_left():
    steps = (
        Action("release", "empty_cache"),
        Input("x", SHAPE, values=Values(low=-400.0), layout=Layout("transposed", stepped=0)),
        Input("unused", SHAPE),
        Call("first", "torch.exp", (Ref("x"),), shape=SHAPE),
        Action("wait", "synchronize"),
        Call("y", "F.gelu", (Ref("first"),), {"approximate": "tanh"}, SHAPE),
    )
    program = Program(steps, {"rows": 9, "width": 9}, dtype="bfloat16", deferred=True)

    smallest = shrink(program, "y", lambda p, validate: p.steps[0].name == "release")

    assert [step.name for step in smallest.steps] == ["release", "first", "y"]
    assert (smallest.inputs()[0].layout, smallest.calls()[0].kwargs) == (PLAIN, {})
    assert replace(smallest, steps=(), sizes={}) == Program()


def points(condition):
    rng, found = random.Random(0), []
    widths = [
        *range(120, 140),
        *range(250, 262),
        *range(380, 390),
        513,
        577,
        641,
        449,
        1025,
        1057,
        545,
    ]
    for width in widths * 4 + [rng.randint(1, 2000) for _ in range(100)]:
        rows, dtype = rng.randint(1, 40), rng.choice(["float32", "float16"])
        features = {"x.shape[-1]": width, "x.shape[-2]": rows, "x.dtype": dtype}
        found.append(Point(features, {}, bool(condition(width, rows, dtype))))
    return found


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        (lambda w, r, d: w > 128 and w % 4 == 0, [(">", 128, 0), ("in", 0, 4)]),
        (lambda w, r, d: 256 < w <= 384 and d == "float16", [("in", "float16", 0), (">", 256, 0), ("<=", 384, 0)]),
        (lambda w, r, d: w > 512 and w % 64 == 1, [(">", 512, 0), ("in", 1, 64)]),
        (lambda w, r, d: w * r > 4096, [(">", 4096, 0)]),
    ],
)  # fmt: skip
def test_the_simplest_rule_is_found(condition, expected):
    found = fit(points(condition))

    assert (found.luck, len(found.clauses)) == (0, 1)
    assert [(c.test, *c.values, c.modulus) for c in found.clauses[0]] == expected


def test_a_rule_blames_the_gradient_that_is_wanted_and_names_it():
    def point(mask):
        features = {f"output_mask[{place - 3}]": wanted for place, wanted in enumerate(mask)}
        return Point(features | {"output_mask.count": 3}, {}, failed=mask[1])

    found = [point((False, True, False)), point((True, False, False))] * 9
    shrunk = case()

    assert describe(fit(found), found, shrunk) == "wrong when weight requires grad"


def test_fresh_cases_ask_for_other_gradients():
    call = Call("y", "torch.mul", (Ref("x"), Ref("w")), shape=SHAPE, backward=Backward((Ref("w"),)))
    program = Program((Input("x", SHAPE), Input("w", SHAPE), call), {"rows": 9, "width": 9})
    near = Neighbourhood(program, (), random.Random(0))

    wanted = {near.draw().calls()[0].backward.operands for _ in range(60)}

    assert wanted == {(Ref("x"),), (Ref("w"),), (Ref("x"), Ref("w"))}


def test_no_rule_is_claimed_for_noise():
    rng = random.Random(1)

    assert not fit(points(lambda *_: rng.random() < 0.5)).is_telling


def worded(condition):
    found = sorted(points(condition), key=lambda point: not point.failed)
    named = [
        replace(p, sizes={"width": p.features["x.shape[-1]"], "rows": p.features["x.shape[-2]"]})
        for p in found
    ]
    return rule_of(fit(named), case(), Site(Kernel("softmax", {}), Focus("y")), named)


@pytest.mark.parametrize(
    ("luck", "text", "nearly"),
    [(0.08, "usually wrong when width > 128; any dtype", ""), (0.35, "", "width > 128")],
)
def test_lucky_passes_add_no_conditions(luck, text, nearly):
    rng = random.Random(1)
    rule = worded(lambda width, *_: width > 128 and rng.random() > luck)

    assert (rule.text, rule.nearly) == (text, nearly)


def test_a_rule_may_have_or():
    rule = worded(lambda w, r, d: (w > 384 and d == "float16") or (r > 32 and w % 2 == 0))

    assert {frozenset(side.split(" and ")) for side in rule.text[11:].split(", or when ")} == {
        frozenset({"dtype is float16", "width > 384"}),
        frozenset({"rows > 32", "width % 2 == 0"}),
    }


def test_a_rule_may_be_about_a_quotient():
    rng = random.Random(0)
    pairs = [(rng.randint(1, 40), rng.randint(1, 40)) for _ in range(150)]
    found = [Point({"C": a * b, "group": a}, {}, b > 16) for a, b in pairs]

    assert fit(found).clauses == ((Condition("C / group", ">", (16,)),),)


def test_a_rarer_fault_gets_more_tries():
    assert Rate(24, 24).is_certain
    assert not Rate(2, 2).is_certain
    assert 1 - 0.5 ** Rate(2, 2).tries_to_see(0.999) > 0.999  # A coin gives two of two often.
    assert 1 - (1 - 1e-4) ** Rate(3, 30_000).tries_to_see(0.999) > 0.999


def fault(condition, conditions, text=""):
    found = points(condition)
    site = Site(Kernel("softmax", next(p.features for p in found if p.failed)), Focus("y"))
    return replace(
        new_finding("confirmed", case()),
        site=site,
        rule=Rule("softmax", conditions, text=text),
        points=tuple(found),
    )


HALF, WIDE = Condition("x.dtype", "in", ("float16",)), Condition("x.shape[-1]", ">", (384,))


def test_two_faults_without_rules_are_not_merged_for_want_of_a_difference():
    rng = random.Random(0)
    first = fault(lambda w, r, d: w > 384 and d == "float16" and rng.random() < 0.6, (HALF, WIDE))
    narrow = Condition("x.shape[-1]", "<=", (128,))
    second = fault(lambda w, r, d: w <= 128 and rng.random() < 0.6, (narrow,))

    assert not same_fault(first, second)


def test_faults_that_share_only_a_dtype_are_two():
    narrow = Condition("x.shape[-1]", "<=", (128,))
    first = fault(lambda w, r, d: w > 384 and d == "float16", (HALF, WIDE))
    second = fault(lambda w, r, d: w <= 128 and d == "float16", (HALF, narrow), "a rule")

    assert not same_fault(first, second)


def test_a_rule_that_begins_where_another_ends_is_the_same_fault():
    """Each was studied with the other's cases steered around, so neither has points there."""
    below, above = (Condition("x.shape[-1]", test, (1024,)) for test in ("<=", ">"))
    first = fault(lambda w, r, d: 384 < w <= 1024, (WIDE, below), "a rule")
    second = fault(lambda w, r, d: w > 1024, (above,), "a rule")
    first, second = (
        replace(
            one,
            points=tuple(
                replace(p, look="finite") for p in one.points if not other.rule.holds(p.features)
            ),
        )
        for one, other in ((first, second), (second, first))
    )

    assert same_fault(first, second)


def explained(width, condition, sure, layout=PLAIN, **rule):
    """A finding whose shrunk case has this width."""
    program = unary(width=width, dim=-1)
    program = with_step(program, replace(program.inputs()[0], layout=layout))
    kernel = Kernel("softmax", {"width": width, "input.strided": layout != PLAIN})
    found = replace(new_finding("confirmed", case(program)), site=Site(kernel, Focus("y")))
    return replace(found, rule=Rule("softmax", (condition,), text="wrong", sure=sure, **rule))


@pytest.mark.parametrize("sure", [False, True])
def test_only_a_well_tested_rule_takes_in_a_finding_that_has_its_own(sure):
    wide = explained(257, Condition("width", "in", (1,), 2), sure)
    other = explained(4097, Condition("width", ">", (4096,)), False)

    assert same_fault(wide, other) == same_fault(other, wide) == sure


@pytest.mark.parametrize("patchy", [False, True])
def test_patchy_findings_that_need_the_same_layout_are_one(patchy):
    first = explained(3, Condition("width", "<", (4,)), False, Layout(stepped=-1), patchy=patchy)
    second = explained(9, Condition("width", ">", (8,)), False, Layout("transposed"))

    assert same_fault(first, second) == patchy


@pytest.mark.parametrize(("layout", "is_one"), [(Layout("transposed"), True), (PLAIN, False)])
def test_an_op_that_needs_a_strided_out_to_fail_has_one_fault(layout, is_one):
    def into_out(symptom):
        finding = explained(3, Condition("width", "<", (4,)), False)
        x, call = finding.case.program.steps
        out = replace(x, name="out", layout=layout, written=True)
        steps = x, out, replace(call, kwargs={"out": Ref("out")})
        return replace(finding, case=case(replace(finding.case.program, steps=steps), symptom))

    assert same_fault(into_out("wrong"), into_out("crash")) == is_one
