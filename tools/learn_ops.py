"""Learns the ops in torch's OpInfo database, and writes what it learns into the package.

    python tools/learn_ops.py [OP ...]

fuzzer/ops/learned.json gets each op's facts. strategies/learned.json gets a few templates for each
op that has no hand-written strategy. With names, it learns only those again.
"""

import contextlib
import itertools
import json
import math
import re
import sys
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, get_args

import msgspec
import torch
from msgspec.structs import replace
from opinfo import by_op
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map

from fuzzer.errors import UsageError
from fuzzer.generate import capture, catalogue
from fuzzer.generate.learn import learn
from fuzzer.generate.lessons import Lesson, Lessons
from fuzzer.ops import calls
from fuzzer.ops.table import LEARNED, OPS, Op
from fuzzer.program import edits
from fuzzer.program.layouts import PLAIN
from fuzzer.program.recorded import RecordedCall
from fuzzer.program.steps import STORAGE_TYPES, DType, Ref, TypeName, Values
from fuzzer.resources import bundled
from fuzzer.runtime import recipes

MOST_LESSONS, MOST_SAMPLES = 6, 250
INFOS = by_op()
WRITTEN = {one.op for one in catalogue.load([bundled("strategies")])}
SMALL, NEAR_ONE, WHOLE = (
    Values(low=0.0, high=100.0),
    Values(low=0.96875, high=1.03125),
    Values("integers", 1, 10),
)
# Values that trials accept, but for which the answer is undefined or depends on the order of work.
RANGES = {
    **dict.fromkeys((f"Tensor.{name}" for name in "byte char short int long".split()), SMALL),
    **dict.fromkeys(("torch.masked.prod", "torch.masked.cumprod", "torch.linalg.vander"), NEAR_ONE),
    **dict.fromkeys(("Tensor.__rmod__", "torch.gcd", "torch.lcm", "torch.special.zeta"), WHOLE),
    **dict.fromkeys(
        ("torch.bitwise_left_shift", "torch.bitwise_right_shift"), Values("integers", 0, 7)
    ),
    **dict.fromkeys(
        ("torch.linalg.householder_product", "torch.ormqr"), Values(low=-0.125, high=0.125)
    ),
}
RANGES |= {"torch.native_layer_norm": Values(), "torch.mvlgamma": Values(low=2.25, high=40.0)}
RANGES["F.multi_head_attention_forward"] = Values(low=-0.25, high=0.25)
RANGES |= dict.fromkeys(("F.pdist", "torch.cdist"), Values())
DEGREES = Values("integers", 0, 12)  # Of polynomials.
# Arguments that leave the answer free, or that ask for what few devices have.
REFUSED = {
    ("sorted", False),
    ("reduce", "prod"),
    ("pivot", False),
    ("compute_uv", False),
    ("requires_grad", True),
}


def examples(op: str) -> Iterator[tuple[list[Any], dict[str, Any]]]:
    for info in INFOS[op]:
        supported = info.supported_dtypes("cpu")
        order = (torch.float32, torch.complex64, torch.int64)
        with contextlib.suppress(Exception):  # Some need a GPU.
            dtype = next(one for one in order if one in supported)
            samples = list(itertools.islice(info.sample_inputs("cpu", dtype), 2000))
            for sample in samples[:: len(samples) // MOST_SAMPLES + 1]:
                args = [sample.input, *sample.args]
                kwargs = {
                    name: arg
                    for name, arg in sample.kwargs.items()
                    if not callable(arg) and name != "return_indices"
                }
                is_swapped = op.endswith("polygamma")
                yield (
                    tree_map(coarse, args[::-1] if is_swapped else args),
                    tree_map(coarse, kwargs),
                )


def coarse(arg: Any) -> Any:
    """A kernel may round a number to its own dtype, so each becomes one that all dtypes hold."""
    return torch.tensor(arg).bfloat16().item() if type(arg) is float else arg


def tensors_in(value: Any) -> list[Tensor]:
    return [one for one in tree_flatten(value)[0] if isinstance(one, Tensor)]


def usable(op: str) -> Iterator[tuple[RecordedCall, list[Any], dict[str, Any], Any]]:
    """The examples that a program can state, and that run."""
    for args, kwargs in examples(op):
        given = tensors_in((args, kwargs))
        options = {(k, v) for k, v in kwargs.items() if isinstance(v, bool | str)} | {
            ("reduce", a) for a in args if isinstance(a, str)
        }
        on_host = op == "torch.tensor_split" and len(given) > 1
        unchecked = "sorter" in kwargs or tensors_in(kwargs.get("spacing"))
        is_steep = (
            4 < abs(kwargs.get("p", 0) or 0) < math.inf if "dist" in op else False
        )  # It underflows.
        is_huge = is_steep or any(type(arg) is int and abs(arg) > 10**5 for arg in args)
        if (
            options & REFUSED
            or is_huge
            or on_host
            or unchecked
            or not all(t.numel() for t in given)
        ):
            continue
        with contextlib.suppress(Exception):
            call, before = capture.recorded(op, args, kwargs), [t.clone() for t in given]
            result = calls.resolve(op)(*args, **kwargs)
            untouched = all(
                torch.equal(a.nan_to_num(), b.nan_to_num()) for a, b in zip(given, before)
            )
            is_wide = any(
                isinstance(a, DType) and a.name not in (None, "float32")
                for a in (*call.args, *call.kwargs.values())
            )
            if not call.uncovered and untouched and not (is_wide and given):
                yield call, args, kwargs, result


def traits(call: RecordedCall) -> set[object]:
    arguments = [*enumerate(call.args), *call.kwargs.items()]
    varies = (Ref, tuple, float)
    special = (0, 1, 2, math.inf, -math.inf)  # As the order of a norm.
    kinds = {
        (key, type(arg) if isinstance(arg, varies) and arg not in special else arg)
        for key, arg in arguments
    }
    return {*kinds, *((n, len(one.shape)) for n, one in enumerate(call.operands[:2]))}


def diverse(found: list[RecordedCall]) -> Iterator[RecordedCall]:
    """Each time the one with the most unseen arguments, and then with the most axes to learn."""
    seen: set[object] = set()

    def worth(call: RecordedCall) -> tuple[bool, int, int]:
        axes = sum(n > 1 for one in call.operands[:3] for n in one.shape[-4:])
        return bool(traits(call) - seen) and axes > 0, min(len(traits(call) - seen), 3), axes

    while found and traits(best := max(found, key=worth)) - seen:
        seen |= traits(best)
        yield best


def facts_of(op: str, found: list[tuple[RecordedCall, list[Any], dict[str, Any], Any]]) -> Op:
    infos, function = INFOS[op], calls.resolve(op)
    _, args, kwargs, result = max(found, key=lambda one: sum(t.dim() for t in tensors_in(one[1])))
    kinds = {base.__name__ for info in infos for base in type(info).__mro__}
    pointwise = bool(kinds & {"UnaryUfuncInfo", "BinaryUfuncInfo"}) or op.endswith(
        ("addcmul", "addcdiv", "lerp")
    )
    names = {
        str(dtype).removeprefix("torch.")
        for info in infos
        if info.variant_test_name != "with_dtype"  # That casts any input first.
        for dtype in info.supported_dtypes("cpu") | info.supported_dtypes("cuda")
    }
    results, name = tensors_in(result), op.rpartition(".")[2]
    # In half precision these make complex32, or save statistics whose dtype differs from device to device.
    if any(one.is_complex() for one in results) or "fft" in op or (op in RANGES and "native" in op):
        names -= {"float16", "bfloat16"}
    is_view = any(torch._C._is_alias_of(y, x) for y in results for x in tensors_in(args))  # type: ignore[attr-defined]

    def accepts(*args: Any, **more: Any) -> bool:
        try:
            copies = tree_map(lambda a: a.clone() if isinstance(a, Tensor) else a, args)
            return function(*copies, **kwargs, **more) is not NotImplemented
        except Exception:
            return False

    in_place: Any = None
    if OPS[op].random:
        pass
    elif op.startswith("F.") and accepts(*args, inplace=True):
        in_place = "keyword"
    elif (
        op.count(".") == 1
        and not op.startswith("F.")
        and hasattr(Tensor, f"{name}_")
        and not is_view
    ):
        in_place = (
            "method"
            if infos[0].inplace_variant and not name.endswith(("_copy", "polygamma"))
            else None
        )
    several = isinstance(result, tuple | list)
    empties = [torch.empty_like(one) for one in results]
    takes_out = 0 < len(results) <= 3 and all(one.shape == results[0].shape for one in results)
    takes_out = (
        takes_out and not is_view and accepts(*args, out=tuple(empties) if several else empties[0])
    )
    main = next(
        (t.dtype for t in tensors_in(args) if calls.is_inexact(t)),
        next((t.dtype for t in tensors_in(args)), None),
    )
    outs: Any = tuple(
        None if one.dtype == main else str(one.dtype).removeprefix("torch.") for one in results
    )
    places = [n for n, arg in enumerate(args) if isinstance(arg, Tensor)] if pointwise else []
    return Op(
        reach="element" if pointwise else "whole",
        view=is_view and not pointwise,
        several=several,
        number=isinstance(result, bool | int | float),
        dtypes=tuple(dtype for dtype in get_args(TypeName) if dtype in names),
        pointwise=pointwise,
        numbers=tuple(
            n for n in places if len(places) > 1 and accepts(*args[:n], 2, *args[n + 1 :])
        ),
        in_place=in_place,
        outs=outs if takes_out and set(outs) <= {None, "bool", "int64", "int32"} else (),
    )


def is_exact(op: str, args: list[Any], kwargs: dict[str, Any]) -> bool:
    """Whether float32 gives the very digits that float64 does."""

    def widened(arg: Any) -> Any:
        return (
            recipes.exact(arg)
            if isinstance(arg, Tensor)
            else torch.float64
            if arg is torch.float32
            else arg
        )

    try:
        single, double = (
            tensors_in(calls.resolve(op)(*tree_map(change, args), **tree_map(change, kwargs)))
            for change in (lambda arg: arg, widened)
        )
    except Exception:
        return False
    return all(
        torch.equal(a.to(b.dtype).nan_to_num(), b.nan_to_num()) for a, b in zip(single, double)
    )


def lesson_from(call: RecordedCall) -> Lesson:
    lesson = learn(call)
    program = lesson.program
    for step in program.inputs():
        if call.op in RANGES and step.dtype is None:
            step = replace(step, values=RANGES[call.op], fixed_values=True)
        if "polynomial" in call.op:
            step = replace(
                step, values=DEGREES if step.name == "x2" else Values(), fixed_values=True
            )
        if re.search("loss|entropy", call.op) and program.calls()[0].kwargs.get("weight") == Ref(
            step.name
        ):
            step = replace(step, values=Values(low=0.125, high=2.0), fixed_values=True)
        if "stft" in call.op:  # Its gradient is shared out among elements that overlap.
            step = replace(step, written=True)
        reads_storage = "as_strided" in call.op or call.op == "torch.view_as_complex"
        program = edits.with_step(program, replace(step, fixed_layout=reads_storage))
    if call.op == "F.bilinear":  # It launches several kernels for each output feature.
        outputs = str(program.inputs()[2].shape[0])
        program = replace(program, limits=program.limits | {outputs: (1, 256)})
    # A matrix norm has no one gradient where singular values meet, or are zero.
    orders = {"nuc", *(2, -2) * ("linalg" in call.op)} if call.op.endswith("norm") else set()
    has_kinks = bool(orders & {*call.args[1:2], call.kwargs.get("ord"), call.kwargs.get("p")})
    has_kinks |= "quantile" in call.op  # Nor has a quantile among ties.
    return Lesson(program, lesson.backward and "as_strided" not in call.op and not has_kinks)


def family_of(op: str, facts: Op) -> str:
    *_, space, _ = op.split(".")
    if space in ("fft", "linalg", "special", "masked", "windows"):
        return space
    return (
        "elementwise"
        if facts.pointwise
        else "layers"
        if space == "F"
        else "linalg"
        if OPS[op].domains
        else "others"
    )


def study(op: str) -> tuple[Op, Lessons | None] | None:
    torch.manual_seed(0)
    OPS.setdefault(op, Op())
    found = list(usable(op))
    tuples = sum(isinstance(one[3], tuple | list) for one in found)
    several = OPS[op].several or (op not in WRITTEN and 2 * tuples > len(found))
    if not (found := [one for one in found if isinstance(one[3], tuple | list) == several]):
        return None
    facts = facts_of(op, found)
    if op in WRITTEN:
        return _without_storage_types(facts, OPS[op].exact), None
    OPS[op] = replace(OPS[op], pointwise=facts.pointwise, view=facts.view)
    lessons = []
    for call in itertools.islice(diverse([one[0] for one in found]), 2 * MOST_LESSONS):
        with contextlib.suppress(UsageError):
            lessons.append(lesson_from(call))
        if len(lessons) == MOST_LESSONS:
            break
    lessons = list({encoded(one): one for one in lessons}.values())
    lessons = [one for one in lessons if one.program.sizes] or lessons
    if not lessons:
        return None
    facts = replace(facts, exact=all(is_exact(op, *one[1:3]) for one in found))
    facts = _without_storage_types(facts, facts.exact)
    return facts, Lessons(family_of(op, facts), tuple(lessons))


def _without_storage_types(facts: Op, exact: bool) -> Op:
    """OpInfo leaves most of them out. They suit the ops that only move values."""
    moves = exact and not facts.pointwise and "bool" in facts.dtypes and set(facts.outs) <= {None}
    usual = tuple(dtype for dtype in facts.dtypes if dtype not in STORAGE_TYPES)
    return replace(facts, dtypes=usual + STORAGE_TYPES * moves)


def isolated(op: str) -> tuple[Op, Lessons | None] | None:
    """Odd sizes crash some kernels."""
    try:
        with ProcessPoolExecutor(1) as pool:
            return pool.submit(study, op).result()
    except (BrokenProcessPool, NotImplementedError) as error:
        print(f"{op}: {error}", file=sys.stderr)
        return None


def encoded(data: object) -> str:
    return json.dumps(msgspec.to_builtins(data), separators=(",", ":"))


def write(file: Path, entries: dict[str, Any]) -> None:
    """One op to a line, so that a change shows as one."""
    lines = (f'"{op}": {encoded(entries[op])}' for op in sorted(entries))
    text = ",\n".join(lines)
    for name, default in ("values", Values()), ("layout", PLAIN):
        text = text.replace(f',"{name}":{encoded(default)}', "")
    file.write_text(f"{{\n{text}\n}}\n")


def main() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    ops = sys.argv[1:] or list(INFOS)
    facts, lessons = (
        {k: v for k, v in json.loads(file.read_bytes()).items() if sys.argv[1:] and k not in ops}
        for file in (LEARNED, catalogue.LESSONS)
    )
    for op, studied in zip(ops, ThreadPool(2).imap(isolated, ops)):
        if studied is None:
            print(f"{op}: nothing learned")
            continue
        facts[op] = studied[0]
        lessons |= {op: studied[1]} if studied[1] else {}
    write(LEARNED, facts)
    write(catalogue.LESSONS, lessons)


if __name__ == "__main__":
    main()
