"""Tells a finding that everybody has from one of this stack alone."""

from fuzzer.backends import backend_of, every
from fuzzer.backends.backend import KnownBug
from fuzzer.program.cases import Case
from fuzzer.program.steps import short_name


def report_of(shrunk: Case, is_the_cpus: bool) -> str:
    """Where upstream tracks a bug that looks like this one, if we know."""
    backend = every()["cpu"] if is_the_cpus else backend_of(shrunk.stack)
    return next((str(bug) for bug in backend.known_bugs if _fits(bug, shrunk)), "")


def _fits(bug: KnownBug, case: Case) -> bool:
    failure, program = case.failure, case.program
    return (
        short_name(failure.op) in bug.ops.split()
        and (bug.saying in failure.message if bug.saying else failure.symptom == "wrong")
        and (not bug.strided or bool(program.odd_layouts()))
        and (not bug.dtypes or program.dtype in bug.dtypes.split())
    )
