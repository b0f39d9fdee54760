"""Tries a strategy on the CPU, to find its own mistakes."""

import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from fuzzer.generate import variants
from fuzzer.generate.catalogue import blame
from fuzzer.generate.spending import spend
from fuzzer.generate.strategy import Strategy, draw_templates, sequences
from fuzzer.ops.table import is_custom
from fuzzer.ops.validate import validate
from fuzzer.program.outcomes import Outcome
from fuzzer.program.protocol import Request
from fuzzer.program.steps import Program

_BUDGETS = (2**6, 2**9, 2**12, 2**14, 2**17)


@dataclass
class Check:
    programs: list[Program] = field(default_factory=list)
    verdicts: Counter[str] = field(default_factory=Counter)
    mistakes: dict[str, Program | None] = field(default_factory=dict)
    notes: set[str] = field(default_factory=set)


def check(strategy: Strategy, run: Callable[[Request], Outcome], count: int = 30) -> Check:
    found, rng = Check(), random.Random(0)
    try:
        templates = draw_templates(sequences(strategy, ()), count, 0)
        for number in range(count * len(_BUDGETS)):
            template, budget = templates[number % len(templates)], _BUDGETS[number // count]
            sized, dtype = (
                spend(template, budget, 2**20, rng),
                variants.pick_dtype(template.dtypes, rng),
            )
            found.programs.append(variants.Variant(template, sized, dtype, True, rng).program())
            validate(found.programs[-1])
    except Exception as error:
        found.mistakes[blame(error, strategy.file)] = None
        return found
    where, kinds = f"{strategy.file}:{strategy.build.__code__.co_firstlineno}", set()
    for program in found.programs:
        outcome = run(Request(program))
        found.verdicts[outcome.verdict] += 1
        refused_layout = "memory location" in outcome.reason or "view size" in outcome.reason
        kind = "".join(c for c in outcome.reason if c.isalpha())
        invalid = outcome.verdict == "invalid" or "unexpected keyword" in outcome.reason
        # Torch refuses the gradient of some empty results that it has given.
        refused_gradient = 0 in program.sizes.values() and any(c.backward for c in program.calls())
        if invalid and not (refused_layout or refused_gradient) and kind not in kinds:
            kinds.add(kind)
            found.mistakes[f"{where}: {strategy.name} builds an invalid call: {outcome.reason}"] = (
                program
            )
        elif outcome.failure:
            why = (
                "it may need its GPU"
                if is_custom(outcome.failure.op)
                else "that would be torch's fault"
            )
            found.notes.add(f"Some valid calls fail on the CPU ({outcome.failure.symptom}); {why}.")
    if not found.mistakes and not {"passed", "failed"} & found.verdicts.keys():
        found.mistakes[f"{where}: no call of {strategy.name} could be run: {outcome.reason}"] = None
    return found
