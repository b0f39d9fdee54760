"""Triage knows only "run this, give me the outcome", so a function can stand in for a device."""

import random

import pytest
from programs import case, unary

from fuzzer.program.cases import Rate
from fuzzer.program.layouts import Layout
from fuzzer.program.outcomes import Failure, Outcome
from fuzzer.program.rules import Kernel
from fuzzer.program.steps import Backward, Call, Input, Program, Ref
from fuzzer.triage.confirm import Confirmation
from fuzzer.triage.explain import explain
from fuzzer.triage.locate import locate
from fuzzer.triage.minimize import minimize
from fuzzer.triage.replay import replay
from fuzzer.triage.trial import Budget, Trial

WRONG = Failure("wrong", "y", "torch.softmax", "kernel", "it went wrong")


class Model:
    """Fails where `fails(sizes, calls)` holds. `calls` counts the tries in this process."""

    takedowns = calls = 0

    def __init__(self, fails, verdict="passed"):
        self._fails, self._verdict = fails, verdict

    def fits(self, program):
        return True

    def most_bytes(self):
        return 0

    def run(self, request, *, fresh=False, **_):
        self.calls *= not fresh
        program = request.program
        sizes = {"rows": 1, "width": 1, "repeats": 1} | program.sizes
        features = {"input.shape[-1]": sizes["width"], "input.dtype": program.dtype}
        kernels = Kernel("torch.softmax", {}), Kernel("softmax", features)
        for attempt in range(request.tries):
            self.calls += sizes["repeats"]
            if program.calls() and self._fails(sizes, self.calls):
                return Outcome("failed", WRONG, kernels=kernels, tries=attempt + 1)
        return Outcome(self._verdict, kernels=kernels, tries=request.tries)


def confirm(fails):
    return Confirmation(Model(fails), case(failure=WRONG), Budget(), pytest.fail).confirm()


def test_shrinking_starts_again_if_a_hasty_verdict_misled_it():
    class Marginal(Model):
        def run(self, request, **options):
            least = 2 if request.suspected else 6
            return Model(lambda sizes, _: sizes["width"] >= least).run(request, **options)

    confirmed = confirm(lambda *_: True)

    shrunk = minimize(lambda: Trial(Marginal(None), confirmed, Budget()), ())

    assert shrunk.program.sizes["width"] == 6


def test_a_steady_fault_is_confirmed_shrunk_located_and_explained():
    def fails(sizes, _):
        return sizes["width"] > 128 and sizes["width"] % 4 == 0

    model, confirmed = Model(fails), confirm(fails)
    shrunk = minimize(lambda: Trial(model, confirmed, Budget()), ())
    site = locate(Trial(model, shrunk, Budget()))
    rule = explain(Trial(model, shrunk, Budget()), site, ()).rule

    assert (shrunk.rate.is_certain, max(shrunk.program.sizes.values())) == (True, 132)
    assert (rule.kernel, rule.text) == (
        "softmax",
        "wrong when width > 128 and width % 4 == 0; any dtype",
    )


def test_confirmation_tells_kinds_of_recurrence_apart():
    rng = random.Random(0)

    assert confirm(lambda *_: False) is None
    assert confirm(lambda _, calls: calls >= 40).program.sizes["repeats"] == 40
    assert confirm(lambda _, calls: calls == 1).first_call
    rate = confirm(lambda *_: rng.random() < 0.05).rate
    assert 0.03 < rate.failures / rate.tries < 0.08


def test_a_fault_that_failed_twice_in_two_tries_is_not_gone_after_one_pass():
    stored = case(failure=WRONG, rate=Rate(2, 2))

    assert replay(Model(lambda _, calls: calls % 5 == 0), stored).result == "still fails"
    assert replay(Model(lambda *_: False), stored).result == "does not reproduce"


@pytest.mark.parametrize("verdict", ["unsupported", "cpu fallback", "inconclusive", "fuzzer error"])
def test_only_a_pass_says_that_a_fault_is_gone(verdict):
    assert replay(Model(lambda *_: False, verdict), case(unary())).result == "could not tell"


@pytest.mark.parametrize(("keepdim", "verdict"), [(True, "passed"), (False, "invalid")])
def test_an_edit_may_not_leave_a_strided_gradient_with_a_stale_shape(execute, keepdim, verdict):
    backward = Backward((Ref("x"),), layout=Layout(offset=1))
    kwargs = {"dim": 1, "keepdim": keepdim}
    call = Call("y", "torch.sum", (Ref("x"),), kwargs, (3, 1), backward=backward)

    assert execute(Program((Input("x", (3, 4)), call)), edited=True).verdict == verdict
