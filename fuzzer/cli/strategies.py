"""`fuzzer strategies list`, `new` and `check`"""

import argparse
import contextlib
import keyword
import re
import statistics
import textwrap
import warnings
from pathlib import Path

from fuzzer.cli import logs
from fuzzer.cli.common import corpus_from
from fuzzer.corpus.reading import read_finding
from fuzzer.errors import UsageError
from fuzzer.generate import catalogue
from fuzzer.generate.checking import check
from fuzzer.pool import devices
from fuzzer.pool.launcher import Launcher
from fuzzer.pool.runner import Runner
from fuzzer.program.sizes import shape_of
from fuzzer.program.stacks import Stack
from fuzzer.program.steps import Program
from fuzzer.render.statements import Statements
from fuzzer.settings import Settings


def main(options: argparse.Namespace) -> int:
    return {"list": _list, "new": _new, "check": _check}[options.action](options)


def _list(options: argparse.Namespace) -> int:
    families: dict[str, list[str]] = {}
    for strategy in catalogue.chosen(options.strategies or ()):
        families.setdefault(strategy.family, []).append(strategy.name)
    for family, names in sorted(families.items()):
        words = " ".join(sorted(set(names)))
        print(textwrap.fill(words, 100, initial_indent=f"{family:12} ", subsequent_indent=" " * 13))
    return 0


def _new(options: argparse.Namespace) -> int:
    name = options.name.removesuffix(".py")
    if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) or keyword.iskeyword(name):
        raise UsageError(f"{name!r} is not a name for a Python file, like pixel_shuffle")
    path = Path("strategies", f"{name}.py")
    if path.exists():
        raise UsageError(f"{path} exists already")
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")
    from fuzzer.generate import examples, learn, write

    if "(" in options.like and not Path(options.like[:200]).exists():
        example = examples.from_expression(options.like)
    else:
        case = read_finding(corpus_from(options).find(options.like)).case
        example = examples.from_program(case.program, case.failure.step)
    source = write.source(name, learn.learn(example))
    try:
        path.parent.mkdir(exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(source)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    print(f"Wrote {path}:\n\n{source}\nNext: fuzzer run --strategies {path} --only {name}")
    return 0


def _check(options: argparse.Namespace) -> int:
    if not (strategies := catalogue.load([options.path])):
        raise UsageError(f"no @strategy is declared in {options.path}")
    logs.configure()
    mistakes = 0
    with contextlib.closing(Launcher()) as launcher:
        pool = devices.make_pool(launcher, Settings(strategies=[options.path]), "cpu")
        with contextlib.closing(Runner(pool)) as runner:
            for strategy in strategies:
                found = check(strategy, runner.run)
                counts = ", ".join(f"{n} {verdict}" for verdict, n in found.verdicts.most_common())
                print(f"{strategy.name}: {counts or 'nothing ran'}")
                for program in found.programs[20::50]:
                    print(f"  sample  {_sample(program)}")
                for name in dict.fromkeys(name for p in found.programs[:1] for name in p.sizes):
                    sizes = [p.sizes[name] for p in found.programs if name in p.sizes]
                    print(
                        f"  size    {name}: {min(sizes)} to {max(sizes)}, median {statistics.median_low(sizes)}"
                    )
                for note in sorted(found.notes):
                    print(f"  note    {note}")
                for mistake, example in list(found.mistakes.items())[:5]:
                    print(mistake + (f"\n  as in   {_sample(example)}" if example else ""))
                mistakes += len(found.mistakes)
    print("Mend the mistakes above." if mistakes else "No mistakes.")
    return int(mistakes > 0)


def _sample(program: Program) -> str:
    shapes = {step.name: shape_of(step.shape, program.sizes) for step in program.inputs()}
    statements = Statements(program, Stack("cpu"))
    expressions = (
        statements.expression(call, lambda ref: f"{ref.name}{list(shapes.get(ref.name, ())) or ''}")
        for call in program.calls()
    )
    return textwrap.shorten(f"{program.dtype}: {'; '.join(expressions)}", 150)
