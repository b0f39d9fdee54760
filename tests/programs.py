"""Small programs and findings, written by hand."""

from fuzzer.corpus.finding import Case, new_entry
from fuzzer.corpus.store import Corpus
from fuzzer.program.outcomes import Failure, Stack
from fuzzer.program.sizes import Size
from fuzzer.program.steps import Call, Input, Program, Ref

SHAPE = (Size("rows"), Size("width"))


def unary(op="torch.softmax", rows=3, width=300, dtype="float32", **kwargs):
    steps = Input("x", SHAPE), Call("y", op, (Ref("x"),), kwargs, SHAPE)
    return Program(steps, {"rows": rows, "width": width}, dtype=dtype)


def case(program=None, symptom="wrong", device="cpu", **fields):
    program = program or unary(dim=-1)
    failure = Failure(symptom, "y", program.calls()[-1].op, "kernel", "it went wrong")
    return Case(**{"program": program, "failure": failure, "stack": Stack(device)} | fields)


def store(root, stored_case=None, status="confirmed"):
    corpus, entry = Corpus(root), new_entry(status, stored_case or case())
    corpus.save(entry)
    return corpus.folder(entry.finding)
