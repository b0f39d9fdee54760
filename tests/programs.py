"""Small programs and findings, written by hand."""

from fuzzer.corpus.finding import new_finding
from fuzzer.corpus.store import Corpus
from fuzzer.program.cases import Case
from fuzzer.program.outcomes import Failure
from fuzzer.program.sizes import Size
from fuzzer.program.stacks import Stack
from fuzzer.program.steps import Call, Input, Program, Ref
from fuzzer.render import texts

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
