"""What the vendors' docs and torch's source say that a real card will do."""

import pytest
from conftest import wait_for
from msgspec.structs import replace
from programs import case, unary

from fuzzer import platforms
from fuzzer.backends import messages
from fuzzer.backends.known import report_of
from fuzzer.pool.devices import usual_workers
from fuzzer.pool.display import DisplayLimit
from fuzzer.program.outcomes import Failure, Outcome
from fuzzer.program.stacks import Stack
from fuzzer.supervisor.compiling import Compilations

GIB = 2**30


@pytest.mark.parametrize(
    ("stack", "workers"),
    [
        (Stack("cpu"), 8),
        (Stack("cuda", free_memory=80 * GIB, own_memory=True), 4),
        (Stack("cuda", free_memory=5 * GIB, own_memory=True), 2),
        (Stack("cuda", free_memory=GIB, own_memory=True), 1),
        (Stack("cuda", versions={"hip": "6.4"}, free_memory=24 * GIB, own_memory=True), 1),
    ],
)
def test_workers_go_by_the_backend_and_its_memory(monkeypatch, stack, workers):
    monkeypatch.setattr(platforms, "usable_cores", lambda: 64)

    assert usual_workers(stack, 1) == workers


@pytest.mark.parametrize(
    "text",
    [
        "self.size(0) needs to be greater than 16, but got 3",
        "Adaptive pool MPS: input sizes must be divisible by output sizes.",
        "Calling torch.linalg.eig on a CUDA tensor requires compiling PyTorch with MAGMA",
    ],
)
def test_a_stated_limit_is_no_fault(text):
    assert messages.meaning(text)[0] == "unsupported"


def test_a_notice_is_not_the_cause_of_a_crash():
    assert messages.meaning("rocBLAS info: TensileLibrary_lazy_gfx906.dat") == (None, "")


@pytest.mark.parametrize(
    ("device", "message", "is_known"),
    [
        ("cuda", "CUDA error: invalid configuration argument", True),
        ("cuda", "CUDA error: misaligned address", False),
        ("xpu", "CUDA error: invalid configuration argument", False),
    ],
)
def test_a_bug_that_upstream_knows_gets_its_link(device, message, is_known):
    failure = Failure("error", "y", "F.pad", "kernel", message)
    found = replace(case(unary("F.pad"), failure=failure), stack=Stack(device))

    assert ("issues/139333" in report_of(found, is_the_cpus=False)) == is_known


@pytest.mark.parametrize(("seconds", "allowed"), [(0.001, True), (0.1, False)])
def test_with_a_display_a_large_case_must_be_foretold_to_be_quick(seconds, allowed):
    limit, small, large = DisplayLimit(), unary(width=2**20), unary(width=2**26)
    assert (limit.allows(small), limit.allows(large)) == (True, False)

    limit.note(small, Outcome("passed", device_seconds=seconds))
    assert limit.allows(large) == allowed


@pytest.mark.parametrize(("again", "resting"), [(0.001, {"torch.tanh"}), (1.9, set())])
def test_an_op_that_compiles_rests_until_other_work_has_caught_up(again, resting):
    seen, program = Compilations(), unary("torch.tanh")
    for _ in range(2):
        first, second = (Outcome("passed", device_seconds=seconds) for seconds in (2, again))
        assert seen.is_suspect(program, first)
        seen.add_work(2 + again)
        seen.compare(program, first, second)
    assert seen.resting() == resting

    seen.add_work(10)
    assert not seen.resting()


def test_shapes_that_were_compiled_are_used_again(lemon):
    lemon.plant("each_shape_compiles", COMPILE_SECONDS="0.3", LEMON_LOG=str(lemon.folder / "log"))
    process = lemon.fuzz("--only=F.conv1d", "--dtype=float32")
    wait_for(lambda: lemon.cases() > 300)
    lemon.stop(process)

    assert "No findings" in lemon.output
    assert len((lemon.folder / "log").read_text().split()) < lemon.cases() / 4
