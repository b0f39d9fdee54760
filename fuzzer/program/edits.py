"""Changes to a program that keep it well formed."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import asdict, astuple, replace

from fuzzer.program.sizes import Size, names_in, substitute
from fuzzer.program.steps import Action, Call, DType, Input, Loop, Program, Ref, Step

_Node = TypeVar("_Node")


def rewrite(node: _Node, change: Callable[[Any], Any]) -> _Node:
    """Apply `change` to every size, reference and dtype inside a step or a tuple of steps."""
    result: Any = node
    if isinstance(node, Size | Ref | DType):
        result = change(node)
    elif isinstance(node, tuple):
        result = tuple(rewrite(item, change) for item in node)
    elif isinstance(node, dict):
        result = {key: rewrite(item, change) for key, item in node.items()}
    elif isinstance(node, Struct):
        result = replace(node, **rewrite(asdict(node), change))
    return result  # type: ignore[no-any-return]


def leaves(node: object) -> list[Size | Ref | DType]:
    found, unread = [], [node]
    while unread:
        if isinstance(node := unread.pop(), Size | Ref | DType):
            found.append(node)
        elif isinstance(node, tuple):
            unread += node
        elif isinstance(node, dict):
            unread += node.values()
        elif isinstance(node, Struct):
            unread += astuple(node)
    return found


def needs(step: Step) -> set[str]:
    if isinstance(step, Call):
        return {ref.name for ref in step.operands()}
    return {step.target.name} if isinstance(step, Action) and step.target else set()


def with_steps(program: Program, steps: Iterable[Step]) -> Program:
    """Also forgets the sizes that are no longer used."""
    kept = tuple(steps)
    used = {name for leaf in leaves(kept) if isinstance(leaf, Size) for name in names_in(leaf)}
    return replace(
        program,
        steps=kept,
        sizes={name: size for name, size in program.sizes.items() if name in used},
        limits={name: pair for name, pair in program.limits.items() if name in used},
    )


def with_step(program: Program, step: Step) -> Program:
    """Replace the step of the same name."""
    steps = tuple(step if old.name == step.name else old for old in program.steps)
    return replace(program, steps=steps)


def with_sizes(program: Program, sizes: dict[str, int]) -> Program:
    return replace(program, sizes=program.sizes | sizes)


def without(program: Program, names: Iterable[str]) -> Program:
    """Drop these steps, and all that depend on them."""
    dropped = set(names)
    for step in program.steps:
        if needs(step) & dropped:
            dropped.add(step.name)
    return with_steps(program, (step for step in program.steps if step.name not in dropped))


def only(program: Program, name: str) -> Program:
    """Keep one step, and what it depends on."""
    kept = {name}
    for step in reversed(program.steps):
        if step.name in kept:
            kept |= needs(step)
    return with_steps(program, (step for step in program.steps if step.name in kept))


def looped(program: Program, count: int) -> Program:
    """Repeat a program that has no loop."""
    steps = (Loop("loop", Size("repeats")), *program.steps)
    return replace(program, steps=steps, sizes=program.sizes | {"repeats": count})


def reseeded(program: Program, shift: int) -> Program:
    for step in program.inputs():
        values = replace(step.values, seed=(step.values.seed + shift) % 2**31)
        program = with_step(program, replace(step, values=values))
    return program


def after(history: Sequence[Program], program: Program) -> Program:
    """One program that runs the earlier ones, at their fixed sizes, and then this one."""
    steps: list[Step] = []
    for number, earlier in enumerate(history):
        steps += _frozen(earlier, f"p{number}_")
        if earlier.has_loop():
            steps.append(Loop(f"p{number}_end", 1))
    return replace(program, steps=(*steps, *program.steps))


def _frozen(program: Program, prefix: str) -> list[Step]:
    def freeze(leaf: Size | Ref | DType) -> object:
        if isinstance(leaf, Size):
            return substitute(leaf, program.sizes)
        if isinstance(leaf, Ref):
            return replace(leaf, name=prefix + leaf.name)
        return DType(leaf.name or program.dtype)

    steps = [replace(step, name=prefix + step.name) for step in rewrite(program.steps, freeze)]
    return [
        replace(step, dtype=step.dtype or program.dtype) if isinstance(step, Input) else step
        for step in steps
    ]
