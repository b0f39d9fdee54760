"""Sees kernels before they launch: to steer around known faults, and to name a new one's kernel."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from fuzzer.program.progress import Progress
from fuzzer.program.protocol import Avoid, Focus, Request
from fuzzer.program.rules import CALLS, RESULT, Clause, Features, Kernel
from fuzzer.program.steps import Action, Step, label, op_of
from fuzzer.runtime import kernels, recipes
from fuzzer.runtime.features import downloaded, features_of, result_size
from fuzzer.runtime.recipes import viewed_like
from fuzzer.worker.device import Device


class Avoided(Exception):
    def __init__(self, finding: str, retire: bool = False) -> None:
        self.finding, self.retire = finding, retire


class Watch(kernels.Interceptor):
    def __init__(
        self, device: Device, progress: Progress, report: Callable[[Kernel], None]
    ) -> None:
        super().__init__()
        self._device, self._progress, self._report = device, progress, report
        self._avoid: dict[str, list[Avoid]] = {}
        self._watched_ops: set[str] | None = set()  # None: all.
        self._exposure: Counter[str] = Counter()  # Calls towards each cumulative fault.
        self._actions_since: dict[str, set[str]] = {}  # Since each kernel last launched.
        self._earlier_steps: set[str] = set()
        self._launches: Counter[str] = Counter()
        self._launches_in_step: Counter[str] = Counter()
        self._focus: Focus | None = None
        self._focused = self._backward = self._deferred = False
        self._step_label = self._op = ""
        self._struck: Avoided | None = None

    def prepare(self, request: Request) -> None:
        self._focus, self._deferred = request.focus, request.program.deferred
        self._launches.clear()
        self._earlier_steps, self._step_label = set(), ""
        if request.avoid is not None:
            self._avoid = {}
            for avoid in request.avoid:
                self._avoid.setdefault(avoid.rule.kernel, []).append(avoid)
                self._actions_since.setdefault(avoid.rule.kernel, set())
            ops = [avoid.ops for avoid in request.avoid]
            self._watched_ops = None if None in ops else {op for some in ops for op in some or ()}

    def begin(self, step: Step) -> None:
        self._earlier_steps.add(self._step_label)
        self._step_label, self._op, self._backward = label(step), op_of(step), False
        self._focused = self._focus is not None and self._focus.step == step.name
        if isinstance(step, Action):
            for actions in self._actions_since.values():
                actions.add(step.op)

    @contextlib.contextmanager
    def call(self, op: str, named: dict[str, Any], backward: bool) -> Iterator[None]:
        """Around a public call, or its backward pass."""
        self._backward = backward
        self._launches_in_step.clear()
        if self._device.opaque:  # Its compiler fuses what is launched, so an op is its unit.
            inside = False
        elif self._focus:
            inside = self._focused and self._focus.inside
        else:
            inside = self._watched_ops is None or op in self._watched_ops
        self._struck = None
        with self.launch(f"{op} backward" if backward else op, named):
            with self if inside else contextlib.nullcontext():
                yield
        if self._struck:
            raise self._struck

    def transfer(
        self, source: Tensor, device: torch.device, non_blocking: bool
    ) -> contextlib.AbstractContextManager[None]:
        """Around one of the oracle's own copies."""
        if not self._focused and self._avoid.keys().isdisjoint(("upload", "download", "copy")):
            return contextlib.nullcontext()
        return self.launch(*kernels.transfer(source, device, source.dtype, non_blocking), True)

    @contextlib.contextmanager
    def launch(
        self,
        name: str,
        named: dict[str, Any],
        by_oracle: bool = False,
        result: Callable[[], int | None] | None = None,
    ) -> Iterator[None]:
        """Around one kernel. A silent fault's kernel still runs, lest it hide a fatal one."""
        struck = None
        if self._focused or name in self._avoid:
            with self._progress.during("reference"):
                is_asked = self._focused or any(
                    one.rule.mentions(RESULT) for one in self._avoid[name]
                )
                sized: Features = {RESULT: result()} if result and is_asked else {}
                struck = self._steer(name, named, sized)
                if self._focused:
                    self._launches[name] += 1
                    features = self._features(named, not self._deferred and not by_oracle) | sized
                    features[CALLS] = self._launches[name]
                    self._report(Kernel(name, features, self._backward, by_oracle))
        yield
        if (struck or (self._focused and not self._deferred)) and not self._device.opaque:
            self._device.synchronize()
        if struck:
            raise Avoided(struck.finding)

    def _features(self, named: dict[str, Any], values: bool) -> Features:
        fetch = _by_value if self._device.opaque else downloaded
        return features_of(named, fetch if values else None)

    def _steer(self, name: str, named: dict[str, Any], sized: Features) -> Avoid | None:
        if name not in self._avoid:
            return None
        before = self._earlier_steps | self._actions_since[name]
        features, struck = self._features(named, values=False) | sized, None

        def is_inside(clause: Clause) -> bool:
            if not all(c.holds(features) for c in clause if not c.needs_values()):
                return False
            if any(c.needs_values() for c in clause):
                features.update(self._features(named, values=True))
            return all(c.holds(features) for c in clause)

        for avoid in self._avoid[name]:
            if avoid.confined and self._op not in (avoid.ops or ()):
                continue
            counts = avoid.rule.mentions(CALLS)
            rule = avoid.rule.without(CALLS) if counts else avoid.rule
            if not before.issuperset(rule.after) or not any(map(is_inside, rule.clauses)):
                continue
            if counts:
                self._exposure[avoid.finding] += 1
                if avoid.rule.holds(features | {CALLS: self._exposure[avoid.finding]}):
                    raise Avoided(avoid.finding, retire=True)
            elif avoid.fatal:
                raise Avoided(avoid.finding)
            else:
                struck = avoid
        self._actions_since[name].clear()
        return struck

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not kernels.launches_kernel(func):
            return func(*args, **kwargs)
        if (key := kernels.wrapper_key(func, self._device.type)) is not None:
            # Not every inner call survives the trip through Python. A real error recurs below.
            with contextlib.suppress(RuntimeError, TypeError), self:
                return func._op_dk(key, *args, **kwargs)
        name, named = kernels.identify(func, args, kwargs)
        if self._is_bystander(name):
            with contextlib.suppress(RuntimeError):  # The CPU lacks some kernels.
                return on_host(func, args, kwargs, self._device.torch)
            return func(*args, **kwargs)
        # An exception in a backward pass aborts some backends, so the call ends before we raise.
        result = None
        try:
            with self.launch(name, named, result=lambda: result_size(func, args, kwargs)):
                result = func(*args, **kwargs)
        except Avoided as avoided:
            if not self._backward:
                raise
            self._struck = avoided
            self._progress.enter("backward")
            # Any result will do, and the CPU takes float32 where it lacks halves.
            if result is None:
                result = on_host(func, args, kwargs, self._device.torch, widen=True)
        return result

    def _is_bystander(self, name: str) -> bool:
        focus = self._focus
        if focus is None or focus.only is None or self._backward != focus.backward:
            return False
        self._launches_in_step[name] += 1
        return name != focus.only or focus.ordinal not in (None, self._launches_in_step[name] - 1)


def _by_value(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu()


def on_host(
    func: Any, args: Any, kwargs: dict[str, Any], device: torch.device, widen: bool = False
) -> Any:
    """Run one ATen call on contiguous host copies, and put its effects on the device."""
    originals: dict[int, tuple[Tensor, Tensor]] = {}
    inputs = [arg for arg in args if isinstance(arg, Tensor)]
    target = kwargs.get("device") or (inputs[0].device if inputs else device)

    def fetch(value: Any) -> Any:
        if widen and isinstance(value, torch.dtype) and value.is_floating_point:
            return torch.float32
        if not isinstance(value, Tensor):
            return torch.device("cpu") if isinstance(value, torch.device) else value
        host = recipes.move(value, "cpu").clone(memory_format=torch.contiguous_format)
        host = host.float() if widen and host.is_floating_point() else host
        originals[id(host)] = host, value
        return host

    def restore(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if id(value) not in originals or not func._schema.is_mutable:
            return value.to(target)
        original = originals[id(value)][1]
        if original.shape != value.shape:
            original.resize_(value.shape)
        flat = recipes.storage(original).to("cpu", copy=True)
        viewed_like(flat, original).copy_(value)
        recipes.storage(original).copy_(flat)
        return original

    return tree_map(restore, func(*tree_map(fetch, args), **tree_map(fetch, kwargs)))
