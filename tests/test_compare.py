"""`fuzzer compare` and `run --junit`, which serve a backend's CI."""

import json
from xml.etree import ElementTree

from programs import case, store, unary

from fuzzer.cli import main
from fuzzer.corpus import status
from fuzzer.corpus.status import Cell, Status, Tally
from fuzzer.corpus.store import Corpus


def corpus(folder, faults, passed):
    for op in faults:
        store(folder, case(unary(f"torch.{op}")))
    coverage = {f"torch.{op}": {"float32": Cell({"passed": 1000}, 10**6)} for op in passed}
    Corpus(folder).state.mkdir(parents=True, exist_ok=True)
    status.write(Corpus(folder), Status(1, 0, "", 1, 1, tally=Tally(coverage=coverage)))
    return str(folder)


def test_a_fault_is_fixed_or_new_only_where_the_other_side_tested_it(tmp_path, capsys):
    old = corpus(tmp_path / "old", ["sin", "cos", "exp"], passed=["tanh"])
    new = corpus(tmp_path / "new", ["sin", "tanh", "abs"], passed=["cos"])

    assert main(["compare", old, new, "--json"]) == 1
    groups = json.loads(capsys.readouterr().out)
    assert {name: [one["id"].split("-")[0] for one in some] for name, some in groups.items()} == {
        "new": ["tanh"],
        "fixed": ["cos"],
        "changed": [],
        "unchanged": ["sin"],
        "not_tested_in_old": ["abs"],
        "not_tested_in_new": ["exp"],
    }
    assert main(["compare", old, old]) == 0
    assert main(["compare", old, str(tmp_path / "typo")]) == 2


def test_junit_has_a_failure_for_a_fault_and_a_pass_for_a_sound_op(lemon):
    lemon.plant("asinh_wrong_when_wide")
    lemon.fuzz_until(lemon.findings, "--only=asinh,neg", "--junit=result.xml")

    suite = ElementTree.parse(lemon.folder / "result.xml").getroot()
    failed = [test.get("name") for test in suite if test.find("failure") is not None]
    assert failed and all(name.startswith("asinh-wrong") for name in failed)
    assert suite.get("failures") == str(len(failed))
    assert "torch.neg" in {test.get("name") for test in suite}
