"""When a fault strikes: conditions on the features of one kernel call."""

import math
from collections.abc import Mapping
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

Feature = None | bool | int | float | str
Features = dict[str, Feature]
CALLS = "calls"  # How often the kernel has run in the process: the feature of cumulative faults.
RESULT = "result.numel"  # Before a launch, only the meta kernel knows it.
VALUE_FEATURES = (
    "max",
    "min",
    "magnitude",
    "spread",
    "nonfinite",
    "repeats",
)  # These need a download.


class Kernel(Struct, frozen=True):
    """One launch. Its name is an ATen op, a transfer, or a public op that we can't see inside."""

    name: str
    features: Features
    backward: bool = False
    by_oracle: bool = False  # A transfer of ours, not part of the op.


def finite(value: Feature) -> Feature:
    """Infinity and NaN are special cases to a kernel, not large numbers, so they become words."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def read(features: Mapping[str, Feature], name: str) -> Feature:
    """A feature, or the product, quotient or difference of two."""
    for sign in " * ", " - ", " / ":
        if sign in name:
            first, second = (features.get(part) for part in name.split(sign, 1))
            if not isinstance(first, int) or not isinstance(second, int):
                return None
            return (
                first * second
                if "*" in sign
                else first - second
                if "-" in sign
                else first // max(second, 1)
            )
    return features.get(name)


class Condition(Struct, frozen=True, omit_defaults=True):
    feature: str
    test: Literal[">", ">=", "<", "<=", "in", "not in"]
    values: tuple[Feature, ...]
    modulus: int = 0  # Test the feature's remainder.

    def holds(self, features: Mapping[str, Feature]) -> bool:
        value = read(features, self.feature)
        if self.modulus:
            if not isinstance(value, int):
                return False
            value %= self.modulus
        if self.test in ("in", "not in"):
            return (value in self.values) == (self.test == "in")
        limit = self.values[0]
        if not isinstance(value, int | float) or not isinstance(limit, int | float):
            return False
        if value == limit:
            return "=" in self.test
        return value > limit if ">" in self.test else value < limit

    def needs_values(self) -> bool:
        return self.feature.rpartition(".")[2] in VALUE_FEATURES


Clause = tuple[Condition, ...]  # All of them hold.


class Rule(Struct, frozen=True, omit_defaults=True):
    kernel: str
    conditions: Clause
    after: tuple[str, ...] = ()  # Labels of the steps that must come first.
    text: str = ""  # Empty where no rule fits: the conditions then only outline the failures.
    evidence: str = ""  # The fresh points that it was tested on.
    nearly: str = ""  # Where no rule fits: what all failures share, if few passes do.
    others: tuple[Clause, ...] = ()  # Or one of these holds.
    patchy: bool = False  # Many cases inside it pass, so it is only an outline.
    sure: bool = False  # It has foretold many fresh cases, near its edge and far from it.

    @property
    def clauses(self) -> tuple[Clause, ...]:
        return self.conditions, *self.others

    def holds(self, features: Mapping[str, Feature]) -> bool:
        return any(all(one.holds(features) for one in clause) for clause in self.clauses)

    def mentions(self, feature: str) -> bool:
        return any(one.feature == feature for clause in self.clauses for one in clause)

    def without(self, feature: str) -> "Rule":
        first, *others = (
            tuple(c for c in clause if c.feature != feature) for clause in self.clauses
        )
        return replace(self, conditions=first, others=tuple(others))


class Point(Struct, frozen=True, omit_defaults=True):
    """One experiment near a finding."""

    features: Features
    sizes: dict[str, int]
    failed: bool
    look: str = ""  # Of the failure.
    extent: str = ""
