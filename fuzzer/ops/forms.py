"""How one call is spelled, and what it writes. Unlike the op's facts, these differ from call to call."""

import itertools
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from fuzzer.ops.table import OPS
from fuzzer.program.steps import Arg, Call, Ref, Step

# The functions of `fuzzer.runtime.regions`.
REGION_FUNCTIONS = {"stream": "on_side_stream", "compile": "compiled", "graph": "replayed"}


def refs_in(args: Iterable[Arg]) -> list[Ref]:
    atoms = (atom for arg in args for atom in (arg if isinstance(arg, tuple) else (arg,)))
    return [atom for atom in atoms if isinstance(atom, Ref)]


def targets(call: Call) -> list[Ref]:
    """The operands that take the results, which the plain form would return as new tensors."""
    return refs_in(call.args[:1] if call.in_place else [call.kwargs.get("out")])


def written(call: Call) -> list[Ref]:
    by_op = refs_in(call.args[place] for place in OPS[call.op].writes if place < len(call.args))
    return [*targets(call), *by_op]


def functional(call: Call) -> Call:
    if not call.in_place and "out" not in call.kwargs:
        return call
    kwargs = {name: arg for name, arg in call.kwargs.items() if name != "out"}
    return replace(call, in_place=False, kwargs=kwargs)


def spelling(call: Call) -> tuple[str, dict[str, Arg]]:
    """The function to call, and its keyword arguments."""
    match OPS[call.op].in_place if call.in_place else None:
        case "method":
            return f"Tensor.{call.op.rpartition('.')[2]}_", call.kwargs
        case "function":
            return f"{call.op}_", call.kwargs
        case "keyword":
            return call.op, call.kwargs | {"inplace": True}
    return call.op, call.kwargs


def regions_of(steps: Sequence[Step]) -> dict[str, list[Call]]:
    """Each run of calls that share a region, by the name of its last."""
    runs = itertools.groupby(steps, lambda step: isinstance(step, Call) and step.region)
    groups = ([step for step in run if isinstance(step, Call)] for region, run in runs if region)
    return {group[-1].name: group for group in groups}


def inputs_of(group: Sequence[Call]) -> list[Ref]:
    own = {call.name for call in group}
    return list(
        dict.fromkeys(ref for call in group for ref in call.operands() if ref.name not in own)
    )
