"""Watching kernels, to place a fault or to steer around it, must not make up faults of its own."""

import pytest
import torch
from msgspec.structs import replace
from programs import case, unary

from fuzzer.corpus.finding import new_finding
from fuzzer.generate import catalogue
from fuzzer.generate.schedule import Schedule
from fuzzer.program import edits
from fuzzer.program.cases import Site
from fuzzer.program.layouts import Layout
from fuzzer.program.outcomes import Failure, Outcome
from fuzzer.program.progress import Progress
from fuzzer.program.protocol import Avoid, Focus, Request
from fuzzer.program.rules import Kernel, Rule
from fuzzer.program.sizes import shape_of
from fuzzer.program.steps import Backward, Call, Input, Program, Ref, Values
from fuzzer.runtime.features import features_of
from fuzzer.triage.confirm import Confirmation, NoFault
from fuzzer.triage.direct import called_directly
from fuzzer.triage.locate import locate
from fuzzer.triage.trial import Budget, Trial, avoid_of
from fuzzer.worker.device import Device
from fuzzer.worker.serve import answer
from fuzzer.worker.watch import Watch

pytestmark = pytest.mark.skipif(torch.__version__ < "2.13", reason="it names 2.13's kernels")


class OnTheCpu:
    takedowns = 0

    def fits(self, program):
        return True

    def __init__(self, folder):
        self._device, self._progress = Device("cpu"), Progress.create(folder / "progress")

    def run(self, request, **_):
        kernels = []
        watch = Watch(self._device, self._progress, kernels.append)
        return replace(answer(request, self._device, watch, self._progress), kernels=tuple(kernels))


def test_a_half_precision_backward_pass_is_steered_around(tmp_path):
    program = unary(dtype="float16", dim=-1)
    program = edits.with_step(program, replace(program.calls()[0], backward=Backward((Ref("x"),))))
    avoid = Avoid("known", Rule("softmax_backward_data", ()), True, None)

    assert OnTheCpu(tmp_path).run(Request(program, avoid=(avoid,))).verdict == "avoided"


def test_a_kernel_that_an_op_misuses_is_not_blamed(tmp_path):
    out = Input("out", (1, 2, 2, 1), layout=Layout("channels_last"), written=True)
    call = Call("y", "torch.matmul", (Ref("a"), Ref("b")), {"out": Ref("out")}, (1, 2, 2, 1))
    program = Program((Input("a", (1, 2, 2, 1)), Input("b", (1, 1)), out, call))
    runner = OnTheCpu(tmp_path)
    seen = case(program, failure=runner.run(Request(program)).failure)

    assert locate(Trial(runner, seen, Budget())).kernel.name == "torch.matmul"


@pytest.mark.parametrize(("launches", "verdict"), [(1, "avoided"), (3, "passed")])
def test_an_error_that_needs_its_op_steers_no_other(tmp_path, launches, verdict):
    site = Site(Kernel("softmax", {}), Focus("y"), launches)
    finding = new_finding("confirmed", case(unary("F.softmin", dim=-1), "error"))
    avoid = avoid_of(replace(finding, site=site, rule=Rule("softmax", ())), everywhere=True)
    watch_all = Avoid("other", Rule("tanh", ()), True, None)

    def outcome(program):
        return OnTheCpu(tmp_path).run(Request(program, avoid=(avoid, watch_all))).verdict

    assert (outcome(finding.case.program), outcome(unary(dim=-1))) == ("avoided", verdict)


@pytest.mark.parametrize(("kernel", "steers"), [("upload", False), ("softmax", True)])
def test_a_transfer_with_no_rule_does_not_stop_all_testing(kernel, steers):
    finding = replace(new_finding("confirmed", case(unary(dim=-1))), rule=Rule(kernel, ()))

    assert (avoid_of(finding) is not None) == steers


def test_an_error_that_only_watching_causes_is_no_finding(tmp_path):
    out = Input("out", (2, 4, 3), layout=Layout("transposed"), written=True)
    call = Call("y", "torch.matmul", (Ref("a"), Ref("b")), {"out": Ref("out")}, (2, 4, 3))
    program = Program((Input("a", (2, 4, 1)), Input("b", (1, 1, 3)), out, call))
    runner, avoid = OnTheCpu(tmp_path), Avoid("known", Rule("tanh", ()), True, None)
    seen = case(program, failure=runner.run(Request(program, avoid=(avoid,))).failure)

    with pytest.raises(NoFault, match="only while it is watched"):
        Confirmation(runner, seen, Budget(), pytest.fail).confirm()


def test_nor_is_a_wrong_result(tmp_path):
    out = Input("out", (), "int64", Values("integers", 7, 8), written=True)
    call = Call("y", "torch.linalg.matrix_rank", (Ref("a"),), {"atol": 0.01, "out": Ref("out")}, ())
    program = Program((Input("a", (2, 9)), out, call))
    runner, avoid = OnTheCpu(tmp_path), Avoid("known", Rule("tanh", ()), True, None)
    seen = case(program, failure=runner.run(Request(program, avoid=(avoid,))).failure)

    with pytest.raises(NoFault, match="only while it is watched"):
        Confirmation(runner, seen, Budget(), pytest.fail).confirm()


def test_a_fault_inside_another_op_moves_to_the_kernels_own():
    class FailsForTwoRows:
        takedowns = 0

        def run(self, request, **_):
            batch, rows, _ = shape_of(request.program.inputs()[0].shape, request.program.sizes)
            failure = Failure("crash", "y", "torch.bmm", "kernel", "")
            return Outcome("failed", failure) if (batch, rows) == (9, 2) else Outcome("passed")

    launch = features_of({"mat1": torch.ones(9, 2, 5), "mat2": torch.ones(9, 5, 3)})
    site = Site(Kernel("bmm", launch, backward=True), Focus("y", True), launches=4)
    trial = Trial(FailsForTwoRows(), case(unary("torch.linalg.svdvals"), "crash"), Budget())
    direct = called_directly(trial, site, Schedule(catalogue.built_in(), 0).relatives)

    assert [call.op for call in direct.program.calls()] == ["torch.bmm"]


def test_the_lowest_float64_is_a_finite_number():
    features = features_of(
        {"x": torch.tensor([torch.finfo(torch.float64).min, 1], dtype=float)}, torch.clone
    )

    assert (features["x.nonfinite"], features["x.min"] < -1e38) == (False, True)
