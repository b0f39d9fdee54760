"""Five real debugging scripts, cut down to fewer tokens. Each checks its answers against the CPU.

python benchmarks/workloads.py DEVICE NUMBER [FOLDER_WITH_WORKAROUNDS]
"""

import faulthandler
import sys

if sys.argv[3:]:
    sys.path.insert(0, sys.argv[3])
    import workarounds  # noqa: F401

import torch
import torch.nn.functional as F

device = torch.device(sys.argv[1])
backend = getattr(torch, device.type)


def check(function, *operands):
    got = function(*(operand.to(device) for operand in operands))
    backend.synchronize()
    expected = function(*(operand.float() for operand in operands))
    tolerance = 2e-2 if got.dtype == torch.float16 else 1e-4
    assert (got.cpu() - expected).abs().max() <= tolerance * expected.abs().max()


def half(*shape):
    return (torch.rand(shape) - 0.5).half()


def streamed_weights():
    shapes = (
        (1024, 256),
        (256, 1024),
        (3840, 2560),
        (3840, 64),
        (11520, 3840),
        (3840, 3840),
        (3840, 11520),
    )
    for out, inner in shapes:
        check(F.linear, half(16, inner), half(out, inner), half(out))


def softmax_threshold():
    for width in 256, 512, 1024, 1536, 2048, 4096:
        check(lambda x: torch.softmax(x, -1), torch.randn(1, 24, 16, width))
    check(F.scaled_dot_product_attention, *torch.randn(3, 1, 24, 128, 128))


def transformer_ops():
    x = half(1, 64, 3840)
    check(F.silu, x)
    check(F.gelu, x)
    heads = x.view(1, 64, 24, 160).transpose(1, 2)
    keys = half(1, 8, 64, 160).unsqueeze(2).repeat(1, 1, 3, 1, 1).flatten(1, 2)
    check(F.scaled_dot_product_attention, heads, keys, keys)
    check(lambda x: F.layer_norm(x, (3840,)), x)


def transfer_stress():
    host = half(1024, 1024)
    for _ in range(100):
        assert torch.equal(host.to(device).cpu(), host)


def silent_layer_norm():
    for width in 128, 131, 132, 256:
        check(lambda x: F.layer_norm(x, x.shape), torch.linspace(-1, 1, width))


faulthandler.dump_traceback_later(40, exit=True)
scripts = streamed_weights, softmax_threshold, transformer_ops, transfer_stress, silent_layer_norm
scripts[int(sys.argv[2]) - 1]()
print("ok")
