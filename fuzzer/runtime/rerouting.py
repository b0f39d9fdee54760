"""Ways around a faulty kernel, and the hooks that apply them. workarounds.py carries a copy."""

import contextlib
import functools
import operator
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from fuzzer.program.rules import RESULT, read
from fuzzer.runtime.features import downloaded, features_of, result_size
from fuzzer.runtime.formulas import (
    affine,
    gelu,
    log_softmax,
    mish,
    rms_norm,
    scaled_dot_product_attention,
    silu,
    softmax,
)
from fuzzer.runtime.kernels import identify

When = list[Callable[[Callable[[str], Any]], bool]] | None  # Any of them. None: always.
_LIBRARIES: list[Any] = []
_ROUTES: dict[str, list[tuple[str, When, Callable[..., Any], bool]]] = {}
_PROMISES: dict[Any, list[Any] | None] = {}
_UNROUTED: set[Any] = set()  # Calls that are known to be outside every rule.
_MOST_PROMISES = 4096
_UNDER_WAY = threading.local()


class Launch:
    """One call of a kernel. However it is rerouted, it must have every effect of the original."""

    def __init__(self, op: Any, name: str, named: dict[str, Any], args: Any, kwargs: Any) -> None:
        self.op, self.name, self.named, self.args, self.kwargs = op, name, named, args, kwargs
        self.tensors = _tensors_in((args, kwargs))

    @functools.cached_property
    def written(self) -> list[Tensor]:
        schema = getattr(self.op, "_schema", None)
        if schema is None:  # A Python function, which may write to what it needs no gradient of.
            is_writer = self.name.endswith(("_", "_norm")) and not self.name.endswith("__")
            return [
                t for t in self.tensors if is_writer and not t.requires_grad and 0 not in t.stride()
            ]
        given = dict(zip((p.name for p in schema.arguments), self.args)) | self.kwargs
        names = [p.name for p in schema.arguments if p.alias_info and p.alias_info.is_write]
        if given.get("training", given.get("use_input_stats")):  # Their schemas don't admit it.
            names += ["running_mean", "running_var"]
        return _tensors_in([given.get(name) for name in names])

    @functools.cached_property
    def promised(self) -> list[Any] | None:
        """Each result's dtype and strides, as a meta tensor, or the place of the operand that it shares."""
        flat = tree_flatten((self.args, self.kwargs))[0]
        facts = [(a.shape, a.stride(), a.dtype) if isinstance(a, Tensor) else repr(a) for a in flat]
        if (key := (self.op, *self.kwargs, *facts)) not in _PROMISES:
            if len(_PROMISES) > _MOST_PROMISES:
                _PROMISES.clear()
            _PROMISES[key] = self._ask_meta_kernel()
        return _PROMISES.get(key)

    def _ask_meta_kernel(self) -> list[Any] | None:
        metas = [
            torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta")
            for t in self.tensors
        ]
        try:
            with torch.no_grad():
                results = self._call(
                    metas, lambda a: torch.device("meta") if isinstance(a, torch.device) else a
                )
        except Exception:  # There is none, or the result depends on values.
            return None
        places = {id(meta): place for place, meta in enumerate(metas)}
        roots = ((one, getattr(one, "_base", None)) for one in tree_flatten(results)[0])
        return [places.get(id(one if base is None else base), one) for one, base in roots]

    def _call(self, tensors: list[Tensor], other: Callable[[Any], Any]) -> Any:
        stand_ins = iter(tensors)
        args, kwargs = tree_map(
            lambda arg: next(stand_ins) if isinstance(arg, Tensor) else other(arg),
            (self.args, self.kwargs),
        )
        waits = {"non_blocking": False} if "non_blocking" in kwargs else {}  # `finish` reads it.
        return self.op(*args, **kwargs | waits)

    def gives_view(self) -> bool:
        """Then only the original will do: a result made elsewhere would not share its memory."""
        return not self.written and any(isinstance(one, int) for one in self.promised or ())

    def again(self, change: Callable[[Tensor], Tensor]) -> Any:
        """Makes the call on changed operands. Other routes apply to it."""
        changed = {id(tensor): change(tensor) for tensor in self.tensors}
        dtypes = {t.dtype: changed[id(t)].dtype for t in self.tensors}
        if (
            self.named.get("half_to_float")
            and self.tensors[0].dtype != changed[id(self.tensors[0])].dtype
        ):
            return self.op(changed[id(self.tensors[0])], self.args[1], False)  # It is float now.
        result = self._call(
            [changed[id(tensor)] for tensor in self.tensors],
            lambda arg: dtypes.get(arg, arg) if isinstance(arg, torch.dtype) else arg,
        )
        for tensor in self.written:
            _write(tensor, changed[id(tensor)])
        originals = {id(changed[id(tensor)]): tensor for tensor in self.written}
        return tree_map(lambda one: originals.get(id(one), one), result)

    def finish(self, result: Any, relay: bool = True) -> Any:
        """Gives the results the device, dtypes, strides and places that the caller expects."""
        flat, structure = tree_flatten(result)
        promised = self.promised if len(self.promised or ()) == len(flat) else None
        return tree_unflatten(
            list(
                map(functools.partial(self._finished, relay), flat, promised or [None] * len(flat))
            ),
            structure,
        )

    def _finished(self, relay: bool, result: Any, promise: Any) -> Any:
        if not isinstance(result, Tensor) or any(result is tensor for tensor in self.written):
            return result
        if isinstance(promise, int):
            return _write(self.tensors[promise], result)
        device = self.kwargs.get("device") or max(
            (t.device for t in self.tensors), key=lambda device: device.type != "cpu"
        )
        if not isinstance(promise, Tensor):
            floats = [
                t.dtype
                for t in self.tensors
                if t.is_floating_point() and result.is_floating_point()
            ]
            return result.to(device, floats[0] if floats else result.dtype)
        fits = result.shape == promise.shape and 0 not in promise.stride()
        if relay and fits and result.stride() != promise.stride():
            result = result.new_empty_strided(result.shape, promise.stride()).copy_(result)
        return result.to(promise.dtype).to(device)


def _tensors_in(values: Any) -> list[Tensor]:
    return [value for value in tree_flatten(values)[0] if isinstance(value, Tensor)]


def _write(target: Tensor, values: Tensor) -> Tensor:
    if target is values:
        return target
    return (target if target.shape == values.shape else target.resize_(values.shape)).copy_(values)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


@contextlib.contextmanager
def _reentrant() -> Iterator[None]:
    """Let the route that is under way apply to the calls that its workaround makes."""
    route = _UNDER_WAY.routes.pop()
    try:
        yield
    finally:
        _UNDER_WAY.routes.append(route)


def written_out(launch: Launch) -> Any:
    """The op's textbook formula, in float32."""
    a = tree_map(lambda arg: _widened(arg) if isinstance(arg, Tensor) else arg, launch.named)
    if "attention" in launch.name:
        return (
            launch.again(lambda t: t)
            if a["dropout_p"]
            else _attention(a).to(launch.named["query"].dtype)
        )
    if launch.name.endswith("softmax_backward_data"):
        g, y, dim = a["grad_output"], a["output"], a["dim"]
        is_log = launch.name.startswith("log")
        return launch.finish(
            g - y.exp() * g.sum(dim, keepdim=True)
            if is_log
            else y * (g - (g * y).sum(dim, keepdim=True))
        )
    x = a["input"]
    if launch.name == "layer_norm":
        dims = list(range(-len(a["normalized_shape"]), 0))
        mean = x.mean(dims, keepdim=True)
        scale = ((x - mean).square().mean(dims, keepdim=True) + a["eps"]).rsqrt()
        return launch.finish((affine((x - mean) * scale, a["weight"], a["bias"]), mean, scale))
    if "rms_norm" in launch.name:
        eps = torch.finfo(x.dtype).eps if a["eps"] is None else a["eps"]
        return rms_norm(x, a["normalized_shape"], a["weight"], eps=eps).to(
            launch.named["input"].dtype
        )
    if launch.name == "safe_softmax":
        return launch.finish(softmax(x, a["dim"]).masked_fill(x.isneginf().all(a["dim"], True), 0))
    formulas: dict[str, Callable[..., Tensor]] = {"softmax": softmax, "log_softmax": log_softmax}
    formulas |= {"gelu": gelu, "silu": silu, "mish": mish}
    options = {key: a[key] for key in ("dim", "approximate") if key in a}
    return launch.finish(formulas[launch.name](x, **options).contiguous())


def _attention(a: dict[str, Any]) -> Tensor:
    """As in torch, a query that may see no key gets zeros."""
    options, mask = (
        {key: a[key] for key in ("is_causal", "scale", "enable_gqa") if key in a},
        a["attn_mask"],
    )
    if mask is None:
        return scaled_dot_product_attention(a["query"], a["key"], a["value"], **options)
    blind = (~mask if mask.dtype == torch.bool else mask.isneginf()).all(-1, keepdim=True)
    mask = mask.masked_fill(blind, mask.dtype == torch.bool)
    return scaled_dot_product_attention(
        a["query"], a["key"], a["value"], mask, **options
    ).masked_fill(blind, 0)


def contiguous(launch: Launch) -> Any:
    """Fresh, densely packed copies of the operands."""

    def packed(tensor: Tensor) -> Tensor:
        keep = any(tensor is other for other in launch.written)
        return tensor if keep else tensor.clone(memory_format=torch.contiguous_format)

    return launch.finish(launch.again(packed))


def in_dtype(launch: Launch, dtype: torch.dtype) -> Any:
    """The same kernel at a higher precision."""
    result = launch.again(
        lambda t: (
            t.to(dtype) if t.is_floating_point() and 1 < t.element_size() < dtype.itemsize else t
        )
    )
    return launch.finish(result, relay=False)  # The kernel has chosen the strides itself.


def _dense(matrix: Tensor) -> Tensor:
    return matrix if matrix.mT.is_contiguous() else matrix.contiguous()


def in_halves(launch: Launch, axis: str) -> Any:
    """A matrix product in two parts. Each part is halved again until it is outside the rule."""
    a = launch.named
    left, right = a["mat1"], a["mat2"]
    size = {"rows": left.shape[-2], "columns": right.shape[-1], "inner": left.shape[-1]}[axis]
    if size < 2:
        return launch.again(lambda tensor: tensor)
    with _reentrant():
        if axis == "inner":
            pairs = zip(_widened(left).tensor_split(2, -1), _widened(right).tensor_split(2, -2))
            result = torch.add(*(_dense(first) @ _dense(second) for first, second in pairs))
        elif axis == "rows":
            result = torch.cat([_dense(part) @ right for part in left.tensor_split(2, -2)], -2)
        else:
            result = torch.cat([left @ _dense(part) for part in right.tensor_split(2, -1)], -1)
    if "bias" in a:
        result = _widened(result) * a["alpha"]
        result = result + _widened(a["bias"]) * a["beta"] if a["beta"] else result
    return launch.finish(result)


def sum_in_halves(launch: Launch) -> Any:
    """A sum in two parts along its first reduced axis."""
    x, dims = launch.named["input"], launch.named.get("dim") or [0]
    if launch.written or not x.dim() or x.shape[dims[0]] < 2:
        return launch.again(lambda tensor: tensor)
    with _reentrant():
        parts = (_widened(part) for part in x.tensor_split(2, dims[0]))
        return launch.finish(
            torch.add(*(launch.op(p, *launch.args[1:], **launch.kwargs) for p in parts))
        )


def on_cpu(launch: Launch) -> Any:
    """The same kernel on the host."""

    def fetched(tensor: Tensor) -> Tensor:
        host = tensor.clone(memory_format=torch.contiguous_format).cpu()
        return host if launch.name == "nextafter" else _widened(host)

    return launch.finish(launch.again(fetched))


def _applies(when: Any, launch: Launch, reads_values: bool) -> bool:
    features = features_of(launch.named, downloaded if reads_values else None)

    def feature(name: str) -> Any:
        if RESULT in name:
            features[RESULT] = result_size(launch.op, launch.args, launch.kwargs)
        return read(features, name)

    for clause in when:
        with contextlib.suppress(TypeError):  # The call lacks an argument that the clause compares.
            if clause(feature):
                return True
    return False


def _routed(
    launch: Launch, original: Callable[..., Any], on_missing: Callable[[], object] = bool
) -> Any:
    """`on_missing` hears that no such call is ever rerouted, whatever its values."""
    under_way = _UNDER_WAY.__dict__.setdefault("routes", [])
    target = launch.kwargs.get("device")
    devices = {t.device.type for t in launch.tensors} | {getattr(target, "type", None)}
    for route in _ROUTES.get(launch.name, ()):
        device, when, workaround, reads_values = route
        if device not in devices or route in under_way:
            continue
        under_way.append(route)
        try:
            if (when is None or _applies(when, launch, reads_values)) and not launch.gives_view():
                is_kernel = hasattr(launch.op, "_schema")  # So autocast has had its turn.
                with torch._C._DisableAutocast() if is_kernel else contextlib.nullcontext():
                    return workaround(launch)
        finally:
            under_way.pop()
    if not under_way and not any(reads_values for *_, reads_values in _ROUTES.get(launch.name, ())):
        on_missing()
    return original(*launch.args, **launch.kwargs)


def _rewrapped(arg: Any, args: Any) -> Any:
    """Python gets a scalar operand as a number. Make it a tensor that promotes as a number does."""
    if not isinstance(arg, int | float):
        return arg
    other = next((t for t in args if isinstance(t, Tensor)), None)
    own = {float: torch.float64, bool: torch.bool}.get(type(arg), torch.int64)
    if other is not None and not (other.dim() and other.is_floating_point()):
        own = torch.result_type(other, arg)
    return torch.scalar_tensor(arg, dtype=own)


def _shape_of(arg: Any) -> Any:
    if isinstance(arg, Tensor):
        is_dense = arg.layout is torch.strided
        return is_dense and (arg.shape, arg.stride(), arg.storage_offset(), arg.dtype, arg.is_cpu)
    return tuple(map(_shape_of, arg)) if isinstance(arg, list | tuple) else arg


def _hook_kernel(op: Any) -> None:
    """BackendSelect lies below autograd and above every device, in every thread."""
    takes_tensor = [str(parameter.type) == "Tensor" for parameter in op._schema.arguments]
    cpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    redispatch = op.redispatch

    def original(*args: Any, **kwargs: Any) -> Any:
        tensors = _tensors_in((args, kwargs))
        if kwargs.get("device") is not None:
            tensors.append(torch.empty(0, device=kwargs["device"]))
        keys = functools.reduce(lambda a, b: a | b, map(torch._C._dispatch_keys, tensors), cpu)
        return op.redispatch(keys & below, *args, **kwargs)

    def hook(keys: Any, *args: Any, **kwargs: Any) -> Any:
        call = (op, *map(_shape_of, args), *kwargs, *map(_shape_of, kwargs.values()))
        if call in _UNROUTED:
            return redispatch(keys & below, *args, **kwargs)
        given = tuple(
            _rewrapped(arg, args) if wanted else arg for arg, wanted in zip(args, takes_tensor)
        )
        is_plain = "device" not in kwargs and all(map(operator.is_, given, args))
        if len(_UNROUTED) > _MOST_PROMISES:
            _UNROUTED.clear()
        launch = Launch(op, *identify(op, given, kwargs), given, kwargs)
        return _routed(launch, original, lambda: _UNROUTED.update([call] * is_plain))

    _LIBRARIES.append(library := torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of overriding a kernel.
        library.impl(op, hook, "BackendSelect", with_keyset=True)


def _hook_function(path: str) -> None:
    """For a fault that has no kernel of its own to hook. These workarounds run under autograd."""

    def hooked(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def hook(*args: Any, **kwargs: Any) -> Any:
            named = {f"arg{place}": arg for place, arg in enumerate(args)} | kwargs
            if name in ("scaled_dot_product_attention", "rms_norm"):  # Their formulas go by names.
                named |= identify(getattr(torch.ops.aten, name).default, args, kwargs)[1]
            return _routed(Launch(original, path, named, args, kwargs), original)

        return hook

    name = path.removesuffix(" backward").partition(".")[2]
    *spaces, name = name.split(".")
    inner = functools.reduce(getattr, spaces, torch)
    for owner in [inner] if spaces else [torch, Tensor, torch.nn.functional]:
        if callable(getattr(owner, name, None)):
            setattr(owner, name, hooked(getattr(owner, name)))


@functools.cache
def _hook_packet(name: str) -> None:
    packet = getattr(torch.ops.aten, name, None)
    for overload in getattr(packet, "overloads", tuple)():
        op = getattr(packet, overload)
        takes_tensor = op._schema.arguments and "Tensor" in str(op._schema.arguments[0].type)
        if takes_tensor and torch._C._dispatch_has_kernel(op.name()):
            _hook_kernel(op)


def reroute(
    kernel: str, device: str, when: When, workaround: Callable[..., Any], reads_values: bool = False
) -> None:
    """Send the kernel's calls on this type of device through the workaround, when the rule holds."""
    if kernel in ("upload", "download", "copy"):
        spellings = ["copy_", "_to_copy"]
    else:
        names = [kernel, *{"mm": ["addmm"], "bmm": ["baddbmm"]}.get(kernel, [])]
        spellings = [
            form.format(n)
            for n in names
            for form in ("{}", "_{}", "native_{}", "{}_", "_{}_", "_native_{}", "__{}__")
        ]
    if "." not in kernel:
        for spelling in spellings:
            _hook_packet(spelling)
    elif kernel not in _ROUTES:
        _hook_function(kernel)
    _UNROUTED.clear()
    _ROUTES.setdefault(kernel, []).append((device, when, workaround, reads_values))
