"""Puts a rule into words, using the program's own names for sizes wherever they fit."""

import itertools
import math
import re
from collections.abc import Sequence

from msgspec.structs import replace

from fuzzer.program.cases import Case, Site
from fuzzer.program.rules import CALLS, Condition, Point, Rule, read
from fuzzer.program.steps import Call, Ref
from fuzzer.rules.fit import Fit
from fuzzer.rules.relevance import prerequisites

_VERBS = {
    "crash": "crashes",
    "hang": "hangs",
    "error": "raises",
    "wrong": "wrong",
    "wrong shape": "wrong shape",
    "wrong dtype": "wrong dtype",
    "wrong missing": "no gradient",
    "wrong random": "not properly random",
    "overwrite": "overwrites memory",
    "freeze": "freezes",
}
_LAYOUTS = {
    "strided": ("is not contiguous", "is contiguous"),
    "gapped": ("has gaps", "has no gaps"),
    "offset": ("has a storage offset", "has no storage offset"),
    "unaligned": ("is not 16-byte aligned", "is 16-byte aligned"),
    "expanded": ("is expanded", "is not expanded"),
    "permuted": ("is permuted", "is not permuted"),
    "inner_stride": ("has a strided last axis", "has a dense last axis"),
    "channels_last": ("is channels_last", "is not channels_last"),
}
_STATES = _LAYOUTS | {
    "nonfinite": ("holds NaN or infinity", "is finite"),
    "repeats": ("has repeats", "has no repeats"),
    "requires_grad": ("requires grad", "does not require grad"),
}
_PHRASES = {
    "casts": ("the copy changes the dtype", "the copy keeps the dtype"),
    "dim is last": ("dim is the last", "dim is not the last"),
    "dim is first": ("dim is the first", "dim is not the first"),
}
# Where a kernel has three gradients, these are they.
_GRADIENTS = {"output_mask[-3]": "input", "output_mask[-2]": "weight", "output_mask[-1]": "bias"}
_MEASURES = {
    "numel": "{}.numel()",
    "rank": "{}.dim()",
    "bytes": "{}.nbytes",
    "rows": "prod({}.shape[:-1])",
    "batches": "prod({}.shape[:-2])",
    "plane": "prod({}.shape[-2:])",
    "area": "prod({}.shape[2:])",
    "sample": "prod({}.shape[1:])",
    "per_channel": "{0}.numel() / {0}.shape[1]",
    "slices": "{0}.numel() / {0}.shape[dim]",
    "count": "len({})",
    "total": "the elements in {}",
    "largest": "the elements in the largest of {}",
    "max": "{}.max()",
    "min": "{}.min()",
    "magnitude": "{}.abs().max()",
    "spread": "the range of a row of {}",
}


def rule_of(
    fitted: Fit, case: Case, site: Site, points: Sequence[Point], fresh: Sequence[Point] = ()
) -> Rule:
    """Only a telling fit is put into words, since a wrong rule is worse than none."""
    after = prerequisites(case.program, case.failure.step)
    rule = Rule(
        site.kernel.name,
        fitted.clauses[0],
        after,
        others=fitted.clauses[1:],
        patchy=not fitted.is_crisp,
    )
    if not fitted.is_telling or len(points) <= 3:
        almost = (
            _either(fitted, points, case) if fitted.purity >= 0.5 and fitted.failures >= 10 else ""
        )
        return replace(rule, evidence=_outline(fitted, points, case), nearly=almost)
    text = describe(fitted, points, case)
    text = f"after {' and '.join(after)}: {text}" if after else text
    return replace(rule, text=text, evidence=_evidence(fitted, fresh, points))


def describe(fitted: Fit, points: Sequence[Point], case: Case) -> str:
    """Such as "wrong when width > 128 and width % 4 == 0; any dtype and layout"."""
    way = case.failure.symptom_in_full()
    verb = _VERBS.get(way) or _VERBS.get(case.failure.symptom) or f"{way},"
    clauses = _either(fitted, points, case)
    if not case.rate.never_missed:
        verb = f"sometimes {verb}"
    elif not fitted.is_crisp:
        verb = f"usually {verb}"
    text = (
        f"{verb} when {clauses}"
        if clauses
        else f"{verb} in {'the cases' if fitted.luck else 'every case'} tried"
    )
    mentioned = [condition.feature for clause in fitted.clauses for condition in clause]
    free = [
        aspect
        for aspect, endings in (("dtype", ("dtype",)), ("layout", tuple(_LAYOUTS)))
        if not any(feature.endswith(endings) for feature in mentioned) and _varied(points, endings)
    ]
    return f"{text}; any {' and '.join(free)}" if free else text


def _evidence(fitted: Fit, fresh: Sequence[Point], points: Sequence[Point]) -> str:
    inside = sum(point.failed for point in fresh)
    tested = (
        f"then held on {len(fresh)} fresh ones ({inside} failing, {len(fresh) - inside} passing)"
        if fresh
        else "and not yet tested on fresh ones (`fuzzer explain` does that)"
    )
    luck = f" Of all those inside it, {fitted.luck} passed." * bool(fitted.luck)
    return f"Fitted to {len(points) - len(fresh)} cases, {tested}.{luck} {_ranges(points)}"


def _outline(fitted: Fit, points: Sequence[Point], case: Case) -> str:
    """Where no rule fits: what the failures have in common."""
    text = f"{fitted.failures} of {len(points)} failed"
    if shared := _either(fitted, points, case):
        text += f". In all of those {shared}"
        text += f", but that is also true of {fitted.luck} that passed" * bool(fitted.luck)
    return f"{text}. {_ranges(points)}"


def _either(fitted: Fit, points: Sequence[Point], case: Case) -> str:
    return ", or when ".join(_clauses(clause, points, case) for clause in fitted.clauses)


def _ranges(points: Sequence[Point]) -> str:
    tried = {name: [p.sizes[name] for p in points if name in p.sizes] for name in points[0].sizes}
    ranges = ", ".join(f"{name} {min(sizes)} to {max(sizes)}" for name, sizes in tried.items())
    return f"Tried: {ranges or 'one size'}."


def _clauses(conditions: Sequence[Condition], points: Sequence[Point], case: Case) -> str:
    clauses = " and ".join(_clause(condition, points) for condition in conditions)
    step = case.program.step(case.failure.step)
    if isinstance(step, Call):  # A public call's arguments go by position; people know their names.
        for place, arg in enumerate(step.args):
            if isinstance(arg, Ref):
                clauses = re.sub(rf"\barg{place}\b", arg.name, clauses)
    return clauses


def _varied(points: Sequence[Point], endings: tuple[str, ...]) -> bool:
    failing = [point.features for point in points if point.failed]
    names = [name for name in failing[0] if name.endswith(endings)]
    return any(len({features.get(name) for features in failing} - {None}) > 1 for name in names)


def _clause(condition: Condition, points: Sequence[Point]) -> str:
    feature, values = condition.feature, condition.values
    owner, _, ending = feature.rpartition(".")
    if len(values) == 1 and isinstance(values[0], bool):
        if feature in _PHRASES:
            return _PHRASES[feature][not values[0]]
        if feature in _GRADIENTS and points[0].features.get("output_mask.count") == 3:
            return f"{_GRADIENTS[feature]} {_STATES['requires_grad'][not values[0]]}"
        if ending in _STATES:
            return f"{owner} {_STATES[ending][not values[0]]}"
    if values in ((None,), ("given",)):
        return f"{feature} is given" if values[0] else f"there is no {owner or feature}"
    if len(values) == 1 and isinstance(values[0], bool):
        return f"{feature} is {values[0]}"
    if ending == "dtype":
        same = all(p.features.get(feature) == _first_dtype(p) for p in points if p.failed)
        return f"{'dtype' if same else owner} is {' or '.join(map(str, values))}"
    if " - " in feature:
        first, second = _terms(feature.split(" - "), points)
        return f"{first} {_sign(condition)} {second}"
    term = _term(feature, points)
    if condition.modulus:
        term = f"({term}) % {condition.modulus}" if " " in term else f"{term} % {condition.modulus}"
    about = "about " if condition.needs_values() and isinstance(values[0], float) else ""
    return f"{term} {_sign(condition)} {about}{' or '.join(map(repr, values))}"


def _sign(condition: Condition) -> str:
    return {"in": "==", "not in": "!="}.get(condition.test, condition.test)


def _first_dtype(point: Point) -> object:
    return next(
        (
            v
            for name, v in point.features.items()
            if name.endswith(".dtype") and name != "bias.dtype"
        ),
        None,
    )


def _term(feature: str, points: Sequence[Point]) -> str:
    if feature == CALLS:
        return "such calls in one process"
    named = size_names(feature, points)
    if len(named) == 1 and feature.endswith(".numel"):  # A vector's length would mislead.
        named *= all(p.features.get(feature) == p.sizes.get(named[0]) for p in points if p.failed)
    if named:
        return " * ".join(named)
    for sign in " * ", " / ":
        if sign in feature:
            return sign.join(_terms(feature.split(sign), points))
    return _measure(feature)


def _terms(features: Sequence[str], points: Sequence[Point]) -> list[str]:
    """Two that differ in only a few cases may have got one name."""
    terms = [_term(feature, points) for feature in features]
    return terms if len(set(terms)) == len(terms) else list(map(_measure, features))


def _measure(feature: str) -> str:
    owner, _, ending = feature.rpartition(".")
    return _MEASURES[ending].format(owner) if ending in _MEASURES else feature


def size_names(feature: str, points: Sequence[Point]) -> tuple[str, ...]:
    """The named sizes whose product the feature is, in the cases that have them."""
    if feature.endswith((".max", ".rank")):
        return ()
    best: tuple[str, ...] = ()
    # It keeps its name, whatever other calls have there.
    first = points[0]
    points = [
        p
        for p in points
        if (p.features.keys(), p.sizes.keys()) == (first.features.keys(), first.sizes.keys())
    ]
    most = 0.85  # A few cases had `dim` or another argument changed, which moves the names.
    for count in range(1, 5):
        for names in itertools.combinations(points[0].sizes, count):
            agreements = [
                read(point.features, feature) == math.prod(point.sizes[name] for name in names)
                for point in points
                if point.sizes.keys() >= set(names) and read(point.features, feature) is not None
            ]
            if agreements and agreements[0] and (share := sum(agreements) / len(agreements)) > most:
                best, most = names, share
    return best
