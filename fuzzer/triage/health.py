"""Is it the op, or the whole device? A panel of plain, unrelated ops tells."""

from collections.abc import Collection
from dataclasses import dataclass

from msgspec.structs import replace

from fuzzer.program import edits
from fuzzer.program.cases import Case, Rate
from fuzzer.program.outcomes import SILENT, Failure
from fuzzer.program.protocol import Avoid
from fuzzer.program.sizes import Size
from fuzzer.program.steps import Action, Arg, Call, Input, Loop, Program, Ref, TypeName, Values
from fuzzer.program.troubles import Trouble, largest_tensor
from fuzzer.triage.trial import Runs, careful, wait_for

_X, _SHAPE = Ref("x"), (Size("rows"), Size("width"))
_PANEL: dict[str, tuple[Arg, ...]] = {
    "torch.neg": (_X,), "torch.mul": (_X, _X), "torch.add": (_X, 2), "torch.sqrt": (_X,), "torch.sigmoid": (_X,),
    "torch.amax": (_X, 0),
}  # fmt: skip
_DTYPES: tuple[TypeName, ...] = ("float32", "float16", "bfloat16")
_SMALL, _LARGE = 8, 2**12
_ROUNDS = 600  # Of each op, to see a sporadic trouble.
_MOST_BLOCK_WORDS, _BLOCKS = 2**26, 24


def _program(
    ops: Collection[str], dtype: TypeName, width: int = _SMALL, rounds: int = 1
) -> Program:
    x = Input("x", _SHAPE, values=Values(low=0.5, high=2.0), fixed_values=True)
    calls = (Call(f"y{n or ''}", op, _PANEL[op]) for n, op in enumerate(ops))
    loop = [Loop("loop", rounds)] * (rounds > 1)
    return Program((x, *loop, *calls), {"rows": 1, "width": width}, dtype=dtype, steady=rounds > 1)


def canaries(skipped: Collection[str]) -> list[Program]:
    """The same work all night. Each round is compared with the first, and that with the CPU."""
    ops = [op for op in _PANEL if op not in skipped]
    return [_program(ops, dtype, 1024, rounds=4) for dtype in _DTYPES]


def sweep(size: int) -> Program:
    """Over about so many bytes."""
    words = min(size // 4 // _BLOCKS, _MOST_BLOCK_WORDS)
    return Program((Action("memory", "sweep", elements=words, count=size // 4 // words),))


@dataclass
class Examination:
    runner: Runs
    suspect: Case
    avoid: tuple[Avoid, ...]
    skipped: Collection[str]
    worked_for: float | None  # When the canaries last passed, if they ever did.

    def diagnose(self) -> tuple[Trouble, Case] | None:
        """The trouble, and the plainest case that shows it."""
        steps = self.suspect.program.steps
        if isinstance(first := steps[0], Action) and first.op == "sweep":
            return (Trouble("memory"), self.suspect) if self.suspect.silent else None
        if len(self._ops) < 4:
            return None
        return self._at_any_size() or self._past_a_size() or self._now_and_then()

    def is_steady(self) -> bool:
        """Whether one pass over the suspect fails again and again, as no accident does."""
        program = self.suspect.program
        once = edits.without(
            program, [step.name for step in program.steps if isinstance(step, Loop)]
        )
        failures = (
            self.runner.run(careful(once)).failure for _ in range(3 if once.is_small() else 2)
        )
        return all(failure and failure.step == self.suspect.failure.step for failure in failures)

    @property
    def _ops(self) -> list[str]:
        return [op for op in _PANEL if op not in self.skipped]

    def _failure(self, program: Program) -> Failure | None:
        """Of the kernel itself, and of the suspect's kind."""
        if self.runner.takedowns:
            return None
        request = careful(program, avoid=self.avoid)
        failure = self.runner.run(request, wait=wait_for(self.suspect.failure)).failure
        is_own = (
            failure and failure.step == "y" and not failure.instead and failure.phase != "download"
        )
        return (
            failure
            if failure and is_own and (failure.symptom in SILENT) == self.suspect.silent
            else None
        )

    def _nearly_all_fail(self, dtype: TypeName, width: int, spared: int = 1) -> Case | None:
        found = None
        for op in self._ops:
            if failure := self._failure(program := _program([op], dtype, width)):
                found = found or Case(
                    program, failure, self.suspect.stack, Rate(len(self._ops), len(self._ops))
                )
            elif (spared := spared - 1) < 0:
                return None
        return found

    def _at_any_size(self) -> tuple[Trouble, Case] | None:
        failing = {
            dtype: case for dtype in _DTYPES if (case := self._nearly_all_fail(dtype, _SMALL))
        }
        if not failing:
            return None
        own = self.suspect.program.dtype
        dtype = own if own in failing else next(iter(failing))
        if self.worked_for is not None:
            return Trouble("late", seconds=round(self.worked_for)), failing[dtype]
        if "float32" in failing and len(failing) > 1:
            return Trouble("everything"), failing["float32"]
        return Trouble("dtype", dtype=dtype), failing[dtype]

    def _past_a_size(self) -> tuple[Trouble, Case] | None:
        own, high = self.suspect.program.dtype, largest_tensor(self.suspect.program)
        dtype = own if own in _DTYPES else "float32"
        if high < _LARGE or not (case := self._nearly_all_fail(dtype, high, spared=0)):
            return None
        low = _SMALL
        while high - low > 1:
            middle = (low + high) // 2
            if failure := self._failure(
                program := edits.with_sizes(case.program, {"width": middle})
            ):
                high, case = middle, replace(case, program=program, failure=failure)
            else:
                low = middle
        return Trouble("size", elements=high), case

    def _now_and_then(self) -> tuple[Trouble, Case] | None:
        if (
            not self.suspect.silent
            or self.suspect.failure.symptom == "imprecise"
            or self.is_steady()
        ):
            return None
        found: list[Case] = []
        for place, op in enumerate(self._ops):
            if failure := self._failure(program := _program([op], "float32", 256, _ROUNDS)):
                found.append(Case(program, failure, self.suspect.stack, Rate(1, 2)))
            elif place and not found:
                break
        return (Trouble("sporadic"), found[0]) if len(found) >= 3 else None
