"""Proves each bug that the fuzzer found in torch's lazy backend and in torch-xla, without the fuzzer.

    python benchmarks/stack_bugs.py lazy|xla

Each function runs on that device and on the CPU, in the same dtype. The script prints both answers,
and exits 1 if any pair is close enough to differ only by rounding.
"""

import math
import subprocess
import sys
from functools import partial

import torch
import torch.nn.functional as F

HALF, BFLOAT = torch.float16, torch.bfloat16
BUGS = {"lazy": {}, "xla": {}}


def on(*stacks):
    def register(function):
        for stack in stacks:
            BUGS[stack][function.__name__] = function

    return register


def gradient(function, x):
    x = x.detach().requires_grad_()
    y = function(x)
    return torch.autograd.grad(y, x, torch.ones_like(y), allow_unused=True)[0]


@on("lazy")
def pixel_shuffle(t):
    return F.pixel_shuffle(t([11.0, 12, 13, 14]).view(4, 1, 1), 2)


@on("lazy")
def pixel_unshuffle_gradient(t):
    return gradient(lambda x: F.pixel_unshuffle(x, 2) * 17, t([[[1.0, 2], [3, 4]]]))


@on("lazy")
def std_gradient(t):
    return gradient(lambda x: x.std(-1), t([1.0, 2]))


@on("lazy")
def batch_norm_running_mean(t):
    mean = t([0.0])
    F.batch_norm(t([[1.0], [3]]), mean, t([1.0]), training=True)
    return mean


@on("lazy")
def random_values_are_drawn_again(t):
    y = torch.randint(100, (64,), device=t(0).device)
    return (y.cpu() != (y + 0).cpu()).sum()


@on("lazy")
def copy_to_the_host_with_a_cast(t):
    return torch.zeros(1, dtype=HALF).copy_(t([1.0]))


@on("lazy", "xla")
def group_norm_of_large_halves(t):
    return F.group_norm(t([[-400, 0, 400]], dtype=HALF), 1)


@on("lazy")  # The last, since every later call would raise too.
def smoothed_cross_entropy_gradient(t):
    return gradient(lambda x: F.cross_entropy(x, t([0]), label_smoothing=0.1), t([[1.0, 2]]))


@on("xla")
def count_nonzero_dtype(t):
    return torch.count_nonzero(t([[1.0, 0]]), 1).cpu().dtype


@on("xla")
def count_nonzero_shape(t):
    return torch.count_nonzero(t([1.0, 0]), -1).shape


@on("xla")
def layer_norm_of_close_values(t):
    return F.layer_norm(t([100.0, 100.01]), (2,))


@on("xla")
def celu_gradient(t):
    return gradient(lambda x: F.celu(x, 0.5), t([-1.0]))


@on("xla")
def selu_gradient(t):
    return gradient(F.selu, t([-1.0, 1]))


@on("xla")
def dilated_max_pool_gradient(t):
    x = t([[[1.0, 9, 2], [9, 9, 9], [3, 9, 4]]])
    return gradient(lambda x: F.max_pool2d(x, 2, dilation=2), x)


@on("xla")
def scatter_reduce_gradient(t):
    index, source = t([0, 0, 0]), t([5.0, 6, 7])
    return gradient(
        lambda x: x.scatter_reduce(0, index, source, "sum", include_self=False), t([1.0, 2])
    )


@on("xla")
def cumsum_of_nothing(t):
    return t([]).cumsum(0)


@on("xla")
def cumsum_of_bytes(t):
    return t([200, 200], dtype=torch.uint8).cumsum(0)


@on("xla")
def mean_of_many_halves(t):
    return t([1.5] * 70000, dtype=HALF).mean()


@on("xla")
def std_of_halves(t):
    return t([-20, 20] * 200, dtype=HALF).std()


@on("xla")
def division_gradient_in_half(t):
    return gradient(lambda x: t([60000], dtype=HALF) / x, t([300], dtype=HALF))


@on("xla")
def nearest_interpolation_of_many_rows(t):
    x = t([0, 1] * 150, dtype=BFLOAT).view(1, 1, 300, 1)
    return F.interpolate(x, scale_factor=2.0)[0, 0, -6:, 0]


@on("xla")
def product_summed_in_half(t):
    """How many elements are off by more than two roundoffs of the largest."""
    torch.manual_seed(0)
    a, b = torch.randn(2, 36, 456).half(), torch.randn(2, 456, 671).half()
    exact, device = a.double() @ b.double(), t(0).device
    return (((a.to(device) @ b.to(device)).cpu() - exact).abs() > exact.abs().max() * 2**-10).sum()


@on("xla")
def roll_of_nothing(t):
    """It aborts, so it gets a process of its own."""
    code = "import torch, torch_xla; torch.zeros(0, device='%s').roll(1, -1).cpu()"
    return subprocess.run(
        [sys.executable, "-c", code % t(0).device], capture_output=True
    ).returncode


@on("xla")
def minimum_with_nan(t):
    return torch.minimum(t([1.0] * 17), t([math.nan] * 17)).isnan()


@on("xla")
def hardtanh_gradient_at_its_edge(t):
    """Torch's notes on autograd ask for the gradient of least norm there."""
    return gradient(F.relu6, t([0.0]))


@on("xla")
def layer_norm_of_doubles(t):
    """Scaled, to show that eps is kept in float32."""
    return F.layer_norm(t([-0.01, 0.01], dtype=torch.float64), (2,), eps=1e-3) * 1e10 % 1000


@on("xla")
def loss_summed_in_half(t):
    x = t([2048] + [0.25] * 31, dtype=HALF)
    return F.l1_loss(x, x * 0, reduction="sum") - 2048


@on("xla")
def upload_of_complex_doubles(t):
    return torch.view_as_real(t([1 + 2j], dtype=torch.complex128).cpu())


@on("xla")
def complex_division_dtype(t):
    return (t([1 + 2j]) / t([3 + 1j])).dtype


@on("xla")
def complex_variance(t):
    return torch.var_mean(t([1 + 2j]))[1].cpu().abs()


@on("xla")
def tanh_of_booleans(t):
    return t([True]).tanh()


@on("xla")
def copy_that_broadcasts(t):
    return torch.zeros(3, 1).copy_(t([1.0])).shape


@on("xla")
def batch_norm_running_variance(t):
    variance = t([0.0])
    F.batch_norm(t([[1.0], [3]]), t([0.0]), variance, training=True)
    return variance


@on("xla")
def batch_norm_gradient_in_evaluation(t):
    return gradient(lambda x: F.batch_norm(x, t([0.0]), t([4.0])), t([[[1.0, 3]]]))


@on("xla")
def fused_adam(t):
    parameter = t([1.0])
    lists = [parameter], [t([1.0])], [t([0.0])], [t([0.0])], [], [t(1.0)]
    options = {"beta1": 0.9, "beta2": 0.9, "eps": 1e-8, "amsgrad": False, "maximize": False}
    torch._fused_adam_(*lists, lr=0.5, weight_decay=0, **options)
    return parameter


@on("xla")
def unscaling_of_halves(t):
    gradients = [t([8], dtype=HALF)]
    torch._amp_foreach_non_finite_check_and_unscale_(gradients, t([0.0]), t([0.125]))
    return gradients[0]


@on("xla")
def infinite_exponential_draws(t):
    return t([0] * 100_000, dtype=HALF).exponential_().cpu().isinf().sum()


@on("xla")
def acos_near_one(t):
    """How many results are off by more than four roundoffs."""
    x = torch.linspace(0.9, 0.999, 200).half()
    return ((t(x.tolist(), dtype=HALF).acos().cpu() / x.double().acos() - 1).abs() > 2**-9).sum()


def answer(function, device):
    try:
        result = function(partial(torch.tensor, device=device))
        return result.cpu() if torch.is_tensor(result) else result
    except RuntimeError as error:
        return f"raises {str(error)[:50]!r}"


def agree(got, expected):
    if not (torch.is_tensor(got) and torch.is_tensor(expected)):
        return str(got) == str(expected)
    return torch.allclose(got.double(), expected.double(), rtol=0.05, atol=1e-3)


if __name__ == "__main__":
    [stack] = sys.argv[1:]
    if stack == "lazy":
        import torch._lazy.ts_backend

        torch._lazy.ts_backend.init()
    else:
        import torch_xla  # noqa: F401
    unproved = 0
    for name, function in BUGS[stack].items():
        got, expected = answer(function, stack), answer(function, "cpu")
        unproved += (same := agree(got, expected) or str(expected).startswith("raises"))
        shown = [x.flatten()[:6].tolist() if torch.is_tensor(x) else x for x in (got, expected)]
        print(f"{name:36} {'UNPROVED: ' * same}{shown[0]}, and on the CPU {shown[1]}")
    sys.exit(unproved > 0)
