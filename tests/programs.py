"""Small programs and findings, written by hand."""

import contextlib
import io
import sys
from unittest import mock

from msgspec.structs import replace

from fuzzer.corpus.finding import new_finding
from fuzzer.corpus.store import Corpus
from fuzzer.program.cases import Case, Rate
from fuzzer.program.outcomes import Failure
from fuzzer.program.sizes import Size
from fuzzer.program.stacks import Stack
from fuzzer.program.steps import Call, Input, Program, Ref
from fuzzer.render import repro, texts

SHAPE = (Size("rows"), Size("width"))


def unary(op="torch.softmax", rows=3, width=300, dtype="float32", **kwargs):
    steps = Input("x", SHAPE), Call("y", op, (Ref("x"),), kwargs, SHAPE)
    return Program(steps, {"rows": rows, "width": width}, dtype=dtype)


def case(program=None, symptom="wrong", device="cpu", **fields):
    program = program or unary(dim=-1)
    failure = Failure(symptom, "y", program.calls()[-1].op, "kernel", "it went wrong")
    return Case(**{"program": program, "failure": failure, "stack": Stack(device)} | fields)


def store(root, stored_case=None, status="confirmed"):
    corpus, finding = Corpus(root), new_finding(status, stored_case or case())
    corpus.save(finding, texts.of(finding))
    return corpus.folder(finding)


def script_says(stored):
    source = repro.render(new_finding("confirmed", replace(stored, rate=Rate(24, 24))))
    with (
        mock.patch.object(sys, "argv", ["repro.py"]),
        mock.patch("faulthandler.dump_traceback_later"),
    ):
        try:
            with contextlib.redirect_stdout(io.StringIO()) as output:
                exec(source, {})
        except (SystemExit, AssertionError) as error:
            return str(error)
    return output.getvalue().strip()
