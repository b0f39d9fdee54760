"""The TorchScript backend inside stock torch. It needs no GPU."""

from fuzzer.backends.backend import Backend

BACKEND = Backend(
    "lazy",
    device="lazy",
    computes_on_host=True,
    most_workers=8,
    # A set-up file may have started it, and it can't start twice.
    opening="""import torch._lazy.ts_backend
if not torch._C._dispatch_has_backend_fallback(torch._C.DispatchKey.Lazy):
    torch._lazy.ts_backend.init()""",
    wait="torch._lazy.mark_step(wait=True)",
)
