"""Strategies that run a chain of other strategies' ops in a region."""

from collections.abc import Sequence

from msgspec.structs import replace

from fuzzer.generate.builder import Builder
from fuzzer.generate.strategy import FLOATS, Strategy
from fuzzer.ops.table import OPS
from fuzzer.program.steps import Call, Region

STRATEGY_NAMES: dict[Region, str] = {"stream": "streams", "compile": "compile", "graph": "graphs"}


def strategies_over(known: Sequence[Strategy]) -> list[Strategy]:
    """Of ops that neither write, draw nor wait for the host, which no graph can capture."""
    plain = [
        one
        for one in known
        if one.op in OPS
        and not (one.giant or OPS[one.op].writes or OPS[one.op].several or OPS[one.op].view)
        and (one.follows or one.weight >= 3)
        and set(FLOATS) <= set(one.dtypes)
    ]
    followers = [one for one in plain if one.follows]
    return [
        Strategy(
            name,
            _Chain(region, plain, followers).build,
            "regions",
            FLOATS[:3],
            1,
            False,
            False,
            False,
            False,
            region,
        )
        for region, name in STRATEGY_NAMES.items()
    ]


class _Chain:
    def __init__(
        self, region: Region, firsts: Sequence[Strategy], followers: Sequence[Strategy]
    ) -> None:
        self._region, self._firsts, self._followers = region, firsts, followers

    def build(self, b: Builder, _: str) -> None:
        result = None
        for place in range(b.pick(2, 1, 3, 4)):
            chosen = b.pick(*(self._followers if place else self._firsts))
            b._start(result, backward=False)
            if (result := chosen.build(b, chosen.op)) is None or not result.shape:
                break
        calls = [step for step in b._steps if isinstance(step, Call)]
        inputs = [step for step in b._steps if not isinstance(step, Call)]
        b._steps = [
            *inputs,
            *(replace(call, region=self._region, attention=None) for call in calls),
        ]
