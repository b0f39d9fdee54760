"""Five real debugging scripts. Cut down to few tokens, each checks its answers against the CPU.

At full size they only run, for `fuzzer trace` to record.
"""

import argparse
import faulthandler
import runpy

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("device")
parser.add_argument("numbers", type=int, nargs="+", choices=range(1, 6))
parser.add_argument("--full", action="store_true")
parser.add_argument("--workarounds", metavar="FILE")
options = parser.parse_args()
# Its hooks last as long as its names do.
workarounds = options.workarounds and runpy.run_path(options.workarounds)

import torch
import torch.nn.functional as F

device = torch.device(options.device)
backend = getattr(torch, device.type)
TOKENS, QUERIES, SEQUENCE = (1024, 512, 4096) if options.full else (16, 16, 128)
WEIGHTS = (1024, 256), (256, 1024), (3840, 2560), (3840, 64), (11520, 3840), (3840, 3840), (3840, 11520)  # fmt: skip


def check(function, *operands):
    got = function(*(operand.to(device) for operand in operands))
    backend.synchronize()
    if not options.full:
        expected = function(*(operand.float() for operand in operands))
        tolerance = 2e-2 if got.dtype == torch.float16 else 1e-4
        assert (got.cpu() - expected).abs().max() <= tolerance * expected.abs().max()


def half(*shape):
    return torch.empty(shape, dtype=torch.float16).uniform_(-0.5, 0.5)


def streamed_weights():
    for out, inner in WEIGHTS:
        check(F.linear, half(TOKENS, inner), half(out, inner), half(out))


def softmax_threshold():
    for width in 256, 512, 1024, 1536, 2048, 4096:
        check(lambda x: torch.softmax(x, -1), torch.randn(1, 24, QUERIES, width))
    check(F.scaled_dot_product_attention, *torch.randn(3, 1, 24, SEQUENCE, 128))


def transformer_ops():
    x = half(1, TOKENS, 3840)
    check(F.silu, x)
    check(F.gelu, x)
    heads = x.view(1, TOKENS, 24, 160).transpose(1, 2)
    keys = half(1, 8, TOKENS, 160).unsqueeze(2).repeat(1, 1, 3, 1, 1).flatten(1, 2)
    check(F.scaled_dot_product_attention, heads, keys, keys)
    check(lambda x: F.layer_norm(x, (3840,)), x)


def transfer_stress():
    for count, shape in [(100, (1024, 1024)), (50, (3840, 2560))][: 1 + options.full]:
        host = half(*shape)
        for _ in range(count):
            assert torch.equal(host.to(device).cpu(), host)
    check(torch.mm, half(TOKENS * 5 // 2, 2560), half(2560, 2560))


def silent_layer_norm():
    for width in 128, 131, 132, 256:
        check(lambda x: F.layer_norm(x, x.shape), torch.linspace(-1, 1, width))


faulthandler.dump_traceback_later(120 if options.full else 40, exit=True)
scripts = streamed_weights, softmax_threshold, transformer_ops, transfer_stress, silent_layer_norm
for number in options.numbers:
    scripts[number - 1]()
print("ok")
