"""Older corpora open whole, and what people do to a corpus is respected."""

import getpass
import json
import shutil
import sys
from pathlib import Path

import msgpack
import msgspec
import pytest
from conftest import TESTS
from msgspec.structs import replace
from programs import case, store, unary

from fuzzer.app.trace import MAGIC
from fuzzer.cli import main
from fuzzer.corpus.privacy import scrub
from fuzzer.corpus.reading import read_finding
from fuzzer.corpus.store import Corpus
from fuzzer.program.codec import pack
from fuzzer.program.edits import looped
from fuzzer.program.steps import Call, Input, Program, Ref
from fuzzer.render import texts

FORMAT_1 = TESTS / "format1"  # As commit 67c1fa3 wrote it.


def test_a_corpus_of_format_1_opens_whole(tmp_path):
    corpus = Corpus(Path(shutil.copytree(FORMAT_1, tmp_path / "corpus")))
    findings = corpus.findings(pytest.fail)

    states = {
        f.id[:-6]: (f.status, bool(f.fixed_on), f.case.rate.never_missed) for f in findings[:4]
    }
    assert states == {
        "layer_norm-wrong": ("confirmed", True, True),
        "sin-wrong": ("confirmed", False, False),
        "softmax-crash": ("confirmed", False, True),
        "relu-hang": ("pending", False, True),
    }
    assert [finding.status for finding in findings[4:]] == ["pending", "unconfirmed"]
    for finding in findings:
        folder = corpus.folder(finding)
        stored = json.loads((folder / "finding.json").read_text())
        now = json.loads(msgspec.json.encode(finding.summary()))
        assert {key for key in stored if stored[key] != now.get(key)} <= {
            "version",
            "setup",
            "fixed_on",
        }
        for name, one in ("case", finding.case), ("original", finding.original):
            packed = msgpack.unpackb((folder / f"{name}.msgpack").read_bytes())
            assert pack(one.program) == msgpack.packb(packed["program"])
            assert bool(one.stack.setup) == packed["had_setup"]
        corpus.save(finding, texts.of(finding))
        assert "not-a-real-secret" not in (folder / "finding.json").read_text()
    assert corpus.findings(pytest.fail) == findings


def test_a_run_carries_on_from_format_1(lemon):
    shutil.copytree(FORMAT_1, lemon.corpus)
    (lemon.folder / "setup.py").write_text("import torch")
    lemon.plant("layer_norm_wave64")
    only = "--only=F.layer_norm,F.softmax", "--setup=setup.py"
    lemon.fuzz_until(lambda: '"fixed"' in lemon.output, *only)

    found = {finding["id"][:-6]: finding for finding in lemon.findings()}
    assert (found["layer_norm-wrong"]["fixed_on"], found["layer_norm-wrong"]["returned"]) == (
        None,
        True,
    )
    assert found["softmax-crash"]["fixed_on"]


def test_the_examples_open():
    assert len(Corpus(TESTS.parent / "corpus").findings(pytest.fail)) >= 4


def saved_again(folder, **changes):
    finding = replace(read_finding(folder), **changes)
    Corpus.holding(folder).save(finding, texts.of(finding))


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_notes_at_the_end_of_a_report_stay_as_it_is_updated(tmp_path, newline):
    report = store(tmp_path) / "report.md"
    report.write_text(report.read_text() + "Filed as 123.\n", "utf-8-sig", newline=newline)
    saved_again(report.parent, count=77)

    assert "77 times" in report.read_text()
    assert report.read_text().endswith("Filed as 123.\n")


@pytest.mark.parametrize("name", ["report.md", "repro.py"])
def test_an_edited_file_is_left_alone_even_when_its_finding_is_merged(tmp_path, name):
    path = store(tmp_path) / name
    path.write_text(edited := "# Mine.\n" + path.read_text())
    saved_again(path.parent, count=77)
    assert path.read_text() == edited
    assert path.with_suffix(f".new{path.suffix}").exists()

    Corpus(tmp_path).remove(read_finding(path.parent))
    assert not Corpus(tmp_path).folders()
    assert [kept.read_text() for kept in tmp_path.glob(f"superseded/*/{name}")] == [edited]


def test_a_folder_may_have_any_name(tmp_path):
    folder = store(tmp_path).rename(tmp_path / "my bug (filed) ✓")
    saved_again(folder, count=2)

    assert [(one.id, one.count) for one in Corpus(tmp_path).findings(pytest.fail)] == [
        (folder.name, 2)
    ]


def test_a_report_replaces_only_a_report(tmp_path, capsys):
    store(tmp_path / "corpus")
    (thesis := tmp_path / "thesis.html").write_text("<title>Mine</title>")
    outputs = thesis, tmp_path, tmp_path / "new.html", tmp_path / "new.html"
    statuses = [
        main(["report", f"--corpus={tmp_path}/corpus", f"--output={one}"]) for one in outputs
    ]

    assert (statuses, thesis.read_text()) == ([2, 2, 0, 0], "<title>Mine</title>")
    assert "is not a report" in capsys.readouterr().err


def test_a_mistyped_command_leaves_the_earlier_trace(shell):
    (trace := shell.folder / "model.trace").write_bytes(earlier := MAGIC + b"calls")
    assert shell.fuzzer("trace", "--", sys.executable, "absent.py").returncode == 2
    assert trace.read_bytes() == earlier

    shell.fuzzer("trace", "--", sys.executable, "-c", "import torch; torch.ones(2); exit(2)")
    assert trace.read_bytes() != (shell.folder / "model.trace.old").read_bytes() == earlier


def test_a_case_that_lies_about_its_size_is_not_run(shell):
    steps = Input("x", (2**17,)), Call("y", "torch.outer", (Ref("x"), Ref("x")), shape=(1,))
    store(shell.corpus, case(Program(steps)))
    done = shell.fuzzer("replay")

    assert (done.returncode, "could not tell: out of memory" in done.stdout) == (2, True)


def test_replay_has_a_time_limit(shell):
    store(shell.corpus, case(looped(unary(dim=-1), 1_000_000)))
    done = shell.fuzzer("replay", "--time-limit=1s")

    assert (done.returncode, "time limit" in done.stdout) == (2, True)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Cannot read /mnt/Acme Secret Project/lib/a.dat: no", "Cannot read .../a.dat: no"),
        (r"at C:\Users\Jo Ann Lee\My Models\x.dll now", "at .../x.dll now"),
        ("open('/a/one two three four five six/x.so')", "open('.../x.so')"),
        ("the square root of 1 / 2 and 3 / 4", "the square root of 1 / 2 and 3 / 4"),
    ],
)
def test_folders_are_scrubbed_and_words_are_not(monkeypatch, text, expected):
    monkeypatch.setattr(getpass, "getuser", lambda: "root")

    assert scrub(text) == expected


def test_a_personal_name_is_scrubbed(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "jlee7")

    assert scrub("denied for jlee7") == "denied for <user>"
