"""The peer: a plain Hypothesis test with no isolation. It prints its checked ops a second."""

import sys
import time

import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

SIDES = st.integers(1, 256)
CALLS = {
    "linear": F.linear,
    "softmax": lambda x: torch.softmax(x, -1),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[1:]),
}
checked = 0
torch.set_num_threads(1)  # It is faster so, at these sizes.


@settings(max_examples=500, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(sorted(CALLS)), SIDES, SIDES, SIDES)
def test(op, rows, width, out):
    global checked
    operands = [torch.randn(rows, width), *([torch.randn(out, width)] if op == "linear" else [])]
    expected = CALLS[op](*(operand.double() for operand in operands))
    torch.testing.assert_close(CALLS[op](*operands).double(), expected, rtol=1e-2, atol=1e-2)
    checked += 1


started = time.monotonic()
while time.monotonic() - started < float(sys.argv[1]):
    test()
print(checked / (time.monotonic() - started))
