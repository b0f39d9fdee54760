"""Proves each bug that the fuzzer found in torch 2.13's CPU kernels, without the fuzzer.

Each function gives the kernel's answer and the formula's, written out in float64. The script prints
the gap as a share of the formula's largest value, and exits 1 if one is small enough to be rounding.
"""

import math
import subprocess
import sys

import torch
import torch.nn.functional as F

torch.set_num_threads(1)
torch.manual_seed(0)
LAST = torch.channels_last


def standardized(x, dims):
    centred = x - x.mean(dims, keepdim=True)
    return centred / (centred.square().mean(dims, keepdim=True) + 1e-5).sqrt()


def gradient(function, x, outer):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x), x, outer)[0]


def batch_norm_gradient_with_a_strided_weight():
    x, weight, outer = torch.randn(8, 2), torch.tensor([1.0, 7, 2, 7])[::2], torch.randn(8, 2)
    got = gradient(lambda x: F.batch_norm(x, None, None, weight, training=True), x, outer)
    return got, gradient(lambda x: standardized(x, 0) * weight, x.double(), outer.double())


def instance_norm_gradient_from_a_channels_last_gradient():
    x, outer = (
        torch.randn(1, 2, 1, 8),
        torch.randn(1, 1, 8, 2).as_strided((1, 2, 1, 8), (16, 1, 16, 2)),
    )
    expected = gradient(lambda x: standardized(x, (2, 3)), x.double(), outer.double())
    return gradient(F.instance_norm, x, outer), expected


def group_norm_of_offset_channels_last_input():
    x = (torch.rand(1, 2, 4, 4) + 3000).contiguous(memory_format=LAST)
    return F.group_norm(x, 1), standardized(x.double(), (1, 2, 3))


def layer_norm_bias_gradient_sums_in_half():
    x, ones = torch.randn(4096, 2).bfloat16(), torch.ones(4096, 2).bfloat16()
    return gradient(
        lambda bias: F.layer_norm(x, (2,), ones[0], bias), ones[0], ones
    ), ones.double().sum(0)


def layer_norm_weight_gradient_sums_in_half():
    x, ones = torch.tensor([[-1.0, 1]] * 4096).bfloat16(), torch.ones(4096, 2).bfloat16()
    return gradient(lambda weight: F.layer_norm(x, (2,), weight), ones[0], ones), x.double().sum(0)


def conv2d_with_one_channel_and_channels_last_strides():
    x, weight = torch.randn(100).as_strided((2, 1, 25, 2), (50, 1, 2, 1)), torch.randn(1, 1, 1, 2)
    return F.conv2d(x, weight, stride=(1, 3)), (x.double() * weight).sum(-1, keepdim=True)


def causal_attention_with_a_scale_that_is_not_positive():
    query, key, value = torch.randn(3, 1, 1, 2, 4)
    weights = (query.double() @ key.double().mT * -0.5).exp().tril()
    expected = weights / weights.sum(-1, keepdim=True) @ value.double()
    return F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=-0.5), expected


def log_softmax_of_a_wide_half_row():
    return torch.zeros(70000).half().log_softmax(0), torch.full((70000,), -math.log(70000))


def median_along_an_expanded_axis():
    return torch.tensor([1234.5]).expand(5).median(0).values, torch.tensor(1234.5)


def nansum_over_strided_axes_sums_in_half():
    x = torch.ones(4096, 4).bfloat16()[:, :2]
    return x.nansum((0, 1)), torch.tensor(8192.0)


def adaptive_avg_pool3d_sums_in_half():
    return F.adaptive_avg_pool3d(torch.ones(1, 1, 1, 8192).bfloat16(), (1, 1, 2)), torch.ones(
        1, 1, 1, 2
    )


def nll_loss_gradient_of_channels_last_input():
    x, target = torch.randn(1, 2, 1, 2).contiguous(memory_format=LAST), torch.tensor([[[0, 1]]])
    expected = -F.one_hot(target).movedim(-1, 1) / 2
    return gradient(lambda x: F.nll_loss(x, target), x, None), expected


def group_norm_weight_gradient_of_channels_last_input():
    x, outer = torch.randn(1, 2, 2, 2).contiguous(memory_format=LAST), torch.randn(1, 2, 2, 2)
    expected = (standardized(x.double(), (1, 2, 3)) * outer).sum((0, 2, 3))
    return gradient(lambda weight: F.group_norm(x, 1, weight), torch.ones(2), outer), expected


def attention_with_an_expanded_query():
    query = torch.randn(2).as_strided((1, 1, 2, 2), (2, 1, 0, 1))
    key, value = torch.randn(2, 1, 1, 1, 2)
    return F.scaled_dot_product_attention(query, key, value), value.expand(1, 1, 2, 2)


def antialiased_resize_of_one_column():
    """The weights sum to one, so the flat ends of a step keep their values."""
    x = torch.tensor([0.0] * 4 + [1] * 4).view(1, 1, 8, 1).repeat(1, 2, 1, 1)
    got = F.interpolate(x, size=(16, 1), mode="bicubic", antialias=True)
    return got[..., [0, -1], :], x[..., [0, -1], :]


def conv3d_of_long_bfloat16_channels_last_input():
    x = torch.ones(49155).bfloat16().as_strided((1, 1, 1, 16385, 3), (49155, 1, 49155, 3, 1))
    weight, outer = torch.ones(1, 1, 1, 1, 3).bfloat16(), torch.ones(1, 1, 1, 8193, 3).bfloat16()
    options = {"stride": (1, 2, 1), "padding": (0, 0, 1), "dilation": (1, 2, 1)}
    got = F.conv3d(x, weight, weight.new_zeros(1), **options)
    return got, outer * torch.tensor([2, 3, 2])


def floor_divide_of_bfloat16():
    x = torch.full((64,), 560.0).bfloat16()
    return torch.floor_divide(x, torch.full_like(x, 3)) - 185, torch.ones(64)


def fused_sgd_of_bfloat16():
    parameter = torch.nn.Parameter(torch.ones(64).bfloat16())
    parameter.grad = torch.ones_like(parameter)
    torch.optim.SGD([parameter], lr=0.5, fused=True).step()
    return parameter.detach(), torch.full((64,), 0.5)


def arange_of_int64_to_a_fraction():
    return torch.tensor(len(torch.arange(0, 2.5, 1, dtype=torch.int64))), torch.tensor(3.0)


def tril_into_a_strided_out():
    x, out = torch.randn(2, 2, 3, 3), torch.zeros(2, 2, 3, 3).transpose(0, 1)
    return torch.tril(x, out=out), x * torch.ones(3, 3).tril()


def narrow_copy_into_a_strided_out():
    x = torch.randn(4, 3)
    return torch.narrow_copy(x, 0, 0, 2, out=torch.zeros(3, 2).T), x[:2]


def avg_pool3d_into_a_strided_out():
    x = torch.randn(1, 2, 2, 3)
    return F.avg_pool3d(x, 1, out=torch.zeros(1, 2, 3, 2).mT), x


def gelu_into_a_strided_out():
    x = torch.randn(2, 3)
    return F.gelu(x, out=torch.zeros(3, 2).T), x * (1 + (x.double() / 2**0.5).erf()) / 2


def matrix_exp_of_half():
    return torch.matrix_exp(torch.eye(2).half()).nan_to_num(9, 9, 9), torch.eye(2) * math.e


def soft_margin_loss_of_a_large_margin():
    return F.soft_margin_loss(torch.tensor([100.0]), torch.tensor([-1.0])), torch.tensor(100.0)


def view_as_real_gradient_with_an_offset():
    x, outer = torch.randn(2, dtype=torch.complex64), torch.ones(5)[1:].view(2, 2)
    return torch.view_as_real(gradient(torch.view_as_real, x, outer)), outer


def conv1d_gradient_with_many_filters():
    x, weight, outer = torch.ones(8, 1, 5), torch.ones(12289, 1, 5), torch.ones(8, 12289, 1)
    return gradient(lambda x: F.conv1d(x, weight, stride=2), x, outer), x * 12289


def max_pool2d_of_channels_last_bytes():
    x = torch.ones(1, 2, 12, 12, dtype=torch.uint8).contiguous(memory_format=LAST)
    return F.max_pool2d(x, 2), torch.ones(1, 2, 6, 6)


def nll_loss_of_many_half_rows():
    x, target = torch.full((70000, 1), -0.25).half(), torch.zeros(70000, dtype=torch.int64)
    return F.nll_loss(x, target), torch.tensor(0.25)


def dilated_conv2d_gradient_in_bfloat16():
    x, outer = torch.randn(2, 1, 2, 2, 64).bfloat16()
    x, weight = x.contiguous(memory_format=LAST), torch.ones(2, 1, 1, 1).bfloat16()
    got = gradient(lambda weight: F.conv2d(x, weight, groups=2, dilation=2), weight, outer)
    return got.flatten(), (x.double() * outer).sum((0, 2, 3))


def matmul_into_a_channels_last_out():
    a, b = torch.randn(1, 2, 2, 1), torch.randn(1, 1)
    return torch.matmul(a, b, out=torch.zeros(1, 2, 1, 2).movedim(-1, 1)), a * b


def max_pool3d_of_one_unbatched_column():
    x = torch.ones(2).as_strided((1, 2, 1, 1), (2, 1, 2, 2))
    return F.max_pool3d(x, (2, 1, 1)), torch.ones(1, 1, 1, 1)


def index_reduce_counts_in_half():
    index, source = torch.zeros(4096, dtype=torch.int64), torch.zeros(4096).bfloat16()
    got = torch.tensor([4097.0]).bfloat16().index_reduce(0, index, source, "mean")
    return got, torch.ones(1)


def renorm_gradient_of_complex_numbers():
    x = torch.randn(99, 1, dtype=torch.complex64)
    got = gradient(lambda x: x.renorm(math.inf, 0, 0.01), x, torch.ones_like(x))
    expected = gradient(lambda x: x * 0.01 / x.abs(), x.cdouble(), torch.ones_like(x).cdouble())
    return torch.view_as_real(got), torch.view_as_real(expected)


def conv_transpose2d_gradient_with_output_padding():
    x, outer = torch.ones(1, 3, 1, 6827).contiguous(memory_format=LAST), torch.ones(1, 1, 3, 6827)
    options = {"stride": (3, 1), "output_padding": (2, 0)}
    got = gradient(lambda w: F.conv_transpose2d(x, w, **options), torch.ones(3, 1, 1, 1), outer)
    return got, torch.full((3, 1, 1, 1), 6827.0)


def pdist_gradient_of_no_rows():
    got = gradient(F.pdist, torch.ones(0, 2), torch.ones(0))
    return got.sum() + 1, torch.tensor(1.0)


def conv_transpose2d_sums_in_half():
    x = torch.ones(1, 1, 1, 1024).bfloat16()
    with torch.backends.mkldnn.flags(False):  # As for float16 on most processors.
        return F.conv_transpose2d(x, x)[..., 1023], torch.tensor(1024.0)


def put_accumulates_in_half_precision():
    index, ones = torch.zeros(1024, dtype=torch.int64), torch.ones(1024).bfloat16()
    return ones.new_zeros(1).put(index, ones, True), torch.tensor(1024.0)


def softsign_of_the_least_integer():
    return F.softsign(torch.tensor([-128], dtype=torch.int8)), torch.tensor(-128 / 129)


def sinh_just_below_its_overflow():
    x = torch.full((64,), 89.0)
    return x.sinh().clamp(max=torch.finfo().max), x.double().sinh()


def polygamma_underflows_in_half():
    x = torch.tensor([10.0])
    return x.half().polygamma(8), x.double().polygamma(8)


def conv2d_weight_gradient_with_wide_padding():
    x, outer = torch.arange(36.0).view(2, 1, 18, 1), torch.ones(2, 1, 10, 1)
    got = gradient(
        lambda w: F.conv2d(x, w, stride=2, padding=(9, 0)), torch.ones(1, 1, 18, 1), outer
    )
    return got.flatten(), F.pad(x.sum(0).flatten(), (9, 9)).unfold(0, 18, 2).sum(0)


BUGS = [name for name in list(globals()) if name.count("_") >= 3 and not name.startswith("_")]

if __name__ == "__main__" and sys.argv[1:]:
    got, expected = globals()[sys.argv[1]]()
    print(f"{(got.double() - expected).abs().max() / expected.abs().max():.3g}")
elif __name__ == "__main__":
    unproved = 0
    for name in BUGS:  # Each in a process of its own, since one is a segfault.
        done = subprocess.run([sys.executable, __file__, name], capture_output=True, text=True)
        died = (
            f"signal {-done.returncode}"
            if done.returncode < 0
            else done.stderr.strip().split("\n")[-1]
        )
        unproved += not done.returncode and float(done.stdout) < 0.05
        print(f"{name:56} {died if done.returncode else 'off by ' + done.stdout.strip()}")
    sys.exit(unproved > 0)
