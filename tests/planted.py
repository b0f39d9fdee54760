"""Lemon's own catalogue, and faults that only the tests need."""

import atexit
import os
import runpy
import signal
import sys
import threading
import time
import warnings

import torch
from lemon import device, faults
from lemon.planted import fault

runpy.run_path(faults.__file__)
_calls = {"cos": 0}
_blocks = {}


def _raise(error):
    raise error


@fault("relu")
def relu_hangs(call):
    return device.hang if call.args[0].numel() > 40 else None


@fault("relu")
def relu_spins(call):
    return device.spin


@fault("relu")
def relu_compiles(call):
    """Slow in each process, but healthy."""
    if not os.environ.get("COMPILED"):
        os.environ["COMPILED"] = "1"
        return lambda: time.sleep(9)


@fault("relu")
def relu_eats_memory(call):
    def eat():
        eaten = []
        for _ in range(100):
            eaten.append(b"x" * 10**7)
            time.sleep(0.02)
        device.segfault()

    return eat


@fault("relu")
def relu_floods(call):
    atexit.register(device.hang)
    return lambda: sys.stderr.write("noise\n" * 500_000)


@fault("relu")
def relu_prints_an_error(call):
    return lambda: print("Error: command buffer exited with error status", file=sys.stderr)


@fault("relu")
def relu_falls_back(call):
    return lambda: print("aten::relu will fall back to run on the CPU", file=sys.stderr)


@fault("relu")
def relu_gossips(call):
    words = f"<script>alert(1)</script> ``` {os.path.expanduser('~')}/x.so {os.environ['SECRET']}"
    return lambda: device.abort(f"Memory access fault by GPU node-1 {words} {os.uname().nodename}")


@fault("relu")
def relu_wedges_the_device(call):
    def wedge():
        open(os.environ["LEMON_WEDGED_WHILE"], "w").close()
        device.segfault()

    return wedge


@fault("relu", "tanh", "sigmoid")
def no_kernel_image(call):
    return lambda: _raise(RuntimeError("CUDA error: no kernel image is available for execution"))


@fault("relu", "sin")
def refuses(call):
    return lambda: _raise(NotImplementedError(f"\"{call.op}\" not implemented for 'Float'"))


@fault("tanh")
def tanh_wrong_once(call):
    mark = os.environ["ONCE"]
    if call.out.numel() and not os.path.exists(mark):
        open(mark, "w").close()
        return lambda: call.out.fill_(5)


@fault("cos")
def cos_wrong_after_30_calls(call):
    _calls["cos"] += 1
    return (lambda: call.out.fill_(5)) if _calls["cos"] >= 30 else None


@fault("sin")
def sin_wrong_rarely(call):
    return (lambda: call.out.fill_(5)) if int.from_bytes(os.urandom(2), "big") < 300 else None


@fault("to_host")
def download_loses_its_tail(call):
    return (lambda: call.out.view(-1)[-1:].fill_(3)) if call.out.numel() > 100 else None


@fault("asinh")
def asinh_wrong_when_wide(call):
    x = call.args[0]
    return (lambda: call.out.mul_(1.5)) if x.dim() and x.shape[-1] > 300 else None


@fault("channel_shuffle")
def shuffle_wrong_with_many_channels(call):
    return call.out.neg_ if call.args[0].shape[1] > 64 else None


@fault("_cdist_forward")
def cdist_crashes_when_deep(call):
    return device.segfault if call.args[0].shape[-1] >= 200 else None


@fault("_softmax")
def softmax_leaves_the_device_down(call):
    def wedge():
        open(os.environ["LEMON_WEDGED_WHILE"], "w").close()
        device.poison("HIP error: unspecified launch failure")

    return wedge if call.out.dim() and call.out.shape[call.args[1]] > 2048 else None


@fault("mm", "addmm", "bmm")
def library_claims_no_memory(call):
    return lambda: _raise(RuntimeError("CUDA error: HIPBLAS_STATUS_ALLOC_FAILED in hipblasCreate"))


@fault("tanh")
def tanh_refusal_kills_the_context(call):
    return lambda: device.poison("CUDA error: operation not supported")


@fault("tanh")
def tanh_calls_exit(call):
    return lambda: device.at_next_sync(lambda: os._exit(255))


@fault("tanh")
def tanh_kills_its_process(call):
    return lambda: os.kill(os.getpid(), signal.SIGKILL)


@fault("tanh")
def tanh_aborts_for_memory(call):
    return lambda: device.abort("terminate called after throwing std::bad_alloc")


@fault("tanh")
def tanh_dies_a_moment_later(call):
    return threading.Timer(0.3, device.segfault).start


@fault("linalg_vector_norm")
def norm_wrong_for_infinite_order(call):
    return (lambda: call.out.add_(1)) if call.args[1] == float("inf") else None


@fault("sum")
def sum_keeps_half(call):
    """A plain running sum in the half type."""
    x = call.args[0]
    if x.dtype == call.out.dtype == torch.bfloat16 and call.out.numel() == 1 and x.numel():
        places = torch.zeros(x.numel(), dtype=torch.int64)
        return lambda: call.out.fill_(x.new_zeros(1).index_add_(0, places, x.flatten()).item())


@fault("mm")
def product_skips_a_term(call):
    a, b = call.args
    if a.dtype == torch.bfloat16 and a.shape[1] > 4096:
        return lambda: call.out.copy_(a[:, :-1].float() @ b[:-1].float())


@fault("uniform")
def random_values_are_sorted(call):
    return lambda: call.out.copy_(call.out.flatten().sort().values.view_as(call.out))


@fault("wait_event")
def wait_comes_too_late(call):
    """The main stream reads a long result before the side stream has written its end."""
    if call.out.numel() > 300 and call.out.is_floating_point() and call.out.is_contiguous():
        return call.out.view(-1)[300:].zero_


@fault("to_device")
def one_bad_cell(call):
    """In the third block that memory is tested in, whose address is then always bad."""
    if call.out.dtype == torch.int32 and call.out.numel() > 100_000:
        _blocks.setdefault(call.out.data_ptr(), len(_blocks))
        if _blocks[call.out.data_ptr()] == 2:
            return lambda: call.out.view(-1)[77].bitwise_xor_(64)


_shapes = set()


@fault("convolution")
def each_shape_compiles(call):
    """Healthy, as MIOpen is."""
    key = tuple(getattr(arg, "shape", None) or str(arg) for arg in call.args[:2] + call.args[3:])
    if (key, call.out.dtype) not in _shapes:
        _shapes.add((key, call.out.dtype))
        return lambda: time.sleep(float(os.environ["COMPILE_SECONDS"]))


@fault("relu")
def relu_prints_notices(call):
    notice = "rocBLAS warning: no match in TensileLibrary_lazy_gfx1030.dat\ninvalid device function"
    return lambda: print(notice, file=sys.stderr)


@fault("relu")
def relu_warns_of_its_fallback(call):
    """Python shows a warning once for each place."""
    return lambda: warnings.warn("relu is falling back to run on the CPU.", stacklevel=1)
