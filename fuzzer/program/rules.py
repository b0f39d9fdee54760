"""When a fault strikes: a conjunction of conditions on the features of one kernel call."""

import math
from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

Feature = None | bool | int | float | str
Features = dict[str, Feature]
CALLS = "calls"  # How often the kernel has run in the process: the feature of cumulative faults.
VALUE_FEATURES = ("max", "min", "magnitude", "spread", "nonfinite")  # These need a download.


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
    """A feature, or the product or difference of two."""
    for sign in " * ", " - ":
        if sign in name:
            first, second = (features.get(part) for part in name.split(sign, 1))
            if not isinstance(first, int) or not isinstance(second, int):
                return None
            return first * second if sign == " * " else first - second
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


class Rule(Struct, frozen=True, omit_defaults=True):
    kernel: str
    conditions: tuple[Condition, ...]
    after: tuple[str, ...] = ()  # Labels of the steps that must come first.
    text: str = ""  # Empty where no rule fits: the conditions then only outline the failures.
    evidence: str = ""  # The fresh points that it was tested on.
    nearly: str = ""  # Where no rule fits: what all failures share, if few passes do.

    def holds(self, features: Mapping[str, Feature]) -> bool:
        return all(condition.holds(features) for condition in self.conditions)


class Point(Struct, frozen=True, omit_defaults=True):
    """One experiment near a finding."""

    features: Features
    sizes: dict[str, int]
    failed: bool
