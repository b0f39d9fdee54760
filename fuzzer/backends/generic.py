"""Any device that has no file of its own, and what torch says on every device."""

from fuzzer.backends.backend import GPU_NUMERICS, Backend

BACKEND = Backend(
    "generic",
    sayings={
        "device fault": ("The GPU device instance has been suspended",),  # DirectML.
        "out of memory": (
            "out of memory",
            "not enough GPU video memory available",
            "DefaultCPUAllocator",
            "std::bad_alloc",
            "MemoryError",
        ),
        "unsupported": (
            "not implemented for",
            "NotImplementedError",
            "Could not run 'aten::",
            "No available kernel",
            "No viable backend",
            "is not currently implemented for",
            "not supported",
            "only support",
            "Unsupported dtype",
            "doesn't support",
            "does not support",
            "requires compiling PyTorch with",
            "unsupported autocast device_type",
            "unexpected keyword argument",  # In an older torch.
        ),
        # Legal refusals that depend on strides, which the contiguous reference can't share.
        "layout": (
            "view size is not compatible",
            "must have a last dimension with stride 1",
            "refers to a single memory location",
            "refer to a single memory location",
        ),
        "cpu fallback": ("will fall back to run on the CPU",),
    },
    prefixes="PYTORCH_ TORCH TRITON_",
    switches="PYTORCH_ALLOC_CONF TORCHDYNAMO_DISABLE",
    worker_defaults={
        "THP_MEM_ALLOC_ENABLE": "1",  # Large host tensors get several times cheaper.
        # Or glibc hands each freed tensor back to the system, and faults its pages in again.
        "MALLOC_MMAP_THRESHOLD_": str(2**25),
        "MALLOC_TRIM_THRESHOLD_": str(2**27),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # Or each worker starts a pool of compilers.
    },
    borrows=("rocm", "zluda", "cuda"),  # It may be built on any of them.
    # Whatever some healthy GPU does, an unknown one may.
    flushes_half_denormals=True,
    **GPU_NUMERICS,
)
