"""Calls the guilty kernel by its own op. A `bmm` fault may first show in the gradient of `svd`."""

import contextlib
import math
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from fuzzer.generate import variants
from fuzzer.generate.spending import within
from fuzzer.ops.table import OPS
from fuzzer.program import edits
from fuzzer.program.cases import Case, Site
from fuzzer.program.layouts import PLAIN, Layout
from fuzzer.program.rules import Features
from fuzzer.program.sizes import shape_of
from fuzzer.program.steps import Backward, Input, Program, Ref, short_name
from fuzzer.rules.merging import op_name_for
from fuzzer.triage.trial import Relatives, Spent, Trial, careful

_MOST_TRIES = 12
_LAYOUTS = {
    "channels_last": Layout(order="channels_last"),
    "gapped": Layout(stepped=-1),
    "expanded": Layout(expanded=0),
    "permuted": Layout(order="transposed"),
    "offset": Layout(offset=1),
}
_Shapes = Sequence[tuple[int, ...]]


def called_directly(trial: Trial, site: Site, relatives: Relatives) -> Case | None:
    case = trial.case
    name = op_name_for(site.kernel.name.partition("_backward")[0])
    kin = (short_name(one.calls()[0].op) for one in relatives(case.failure.op))
    if case.failure.symptom == "hang" or case.failure.region or (site.is_direct and name in kin):
        return None
    names = {name, site.kernel.name}
    own = [
        one
        for op in OPS
        if short_name(op) in names
        for one in relatives(op)
        if one.calls()[0].op == op
    ]
    with contextlib.suppress(Spent):
        for program in _like_the_launch(site, own):
            request = careful(program, tries=case.rate.tries_to_explore(0.99))
            outcome = trial.runner.run(request, fresh=trial.fresh)
            if outcome.failure and outcome.failure.way() in case.all_ways:
                rate = replace(case.rate, tries=max(case.rate.tries, outcome.tries))
                return Case(program, outcome.failure, case.stack, rate, first_call=case.first_call)
            if trial.runner.takedowns:
                break
    return None


def _like_the_launch(site: Site, templates: Sequence[Program]) -> Iterator[Program]:
    """Those whose operands can be given the launch's shapes, the closest first."""
    features, backward = site.kernel.features, "_backward" in site.kernel.name
    operands = [name for name, value in features.items() if value == "given"]
    if backward:
        operands = [name for name in operands if name in ("input", "output", "weight", "bias")]
    if not operands or (dtype := features[f"{operands[0]}.dtype"]) is None:
        return
    shapes = [_shape(features, name) for name in operands]
    sized = [_sized(variants.plain(one, dtype), shapes) for one in templates if one.takes(dtype)]  # type: ignore[arg-type]
    for program in sorted(sized, key=lambda one: _distance(one, shapes))[:_MOST_TRIES]:
        for step, name in zip(program.inputs(), operands):
            layout = next((v for k, v in _LAYOUTS.items() if features.get(f"{name}.{k}")), PLAIN)
            if step.allows(layout):
                program = edits.with_step(program, replace(step, layout=layout))
        if backward:
            leaves = tuple(Ref(step.name) for step in program.inputs() if _is_leaf(step))
            program = edits.with_step(
                program, replace(program.calls()[0], backward=Backward(leaves))
            )
        yield program


def _is_leaf(step: Input) -> bool:
    return step.differentiable and step.dtype is None


def _shape(features: Features, name: str) -> tuple[int, ...]:
    rank = features[f"{name}.rank"]
    assert isinstance(rank, int)
    return tuple(int(features[f"{name}.shape[{axis}]"] or 0) for axis in range(-rank, 0))


def _distance(program: Program, shapes: _Shapes) -> float:
    """From the last axis on. Axes that one side lacks are folded into the other's first."""
    total = abs(len(program.inputs()) - len(shapes)) / 8
    for step, wanted in zip(program.inputs(), shapes):
        own = shape_of(step.shape, program.sizes)
        kept = max(min(len(own), len(wanted)) - 1, 0)
        pairs = zip(*(
            (math.prod(shape[: len(shape) - kept]), *shape[len(shape) - kept :]) for shape in (own, wanted)
        ))  # fmt: skip
        total += sum(abs(math.log((max(a, 0) + 1) / (b + 1))) for a, b in pairs)
        total += abs(len(own) - len(wanted)) / 16
    return total


def _sized(program: Program, shapes: _Shapes) -> Program:
    """Sets one size at a time, since an axis may be any expression in them."""
    lengths = {1, *(n for shape in shapes for n in shape), *(math.prod(s[:-1]) for s in shapes)}
    for name in [*program.sizes] * 2:
        tried = sorted({within(length, program.limits_of(name)) for length in lengths})
        resized = (edits.with_sizes(program, {name: size}) for size in tried)
        program = min(resized, key=lambda one: _distance(one, shapes))
    return program
