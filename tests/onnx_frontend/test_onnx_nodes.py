"""onnx's own node tests: all of them through the interpreter, and a sample compiled."""

import copy
from collections import Counter

import pytest

from tolk_mlir.onnx import suite


def failures(cases, device):
    verdicts = {case.name: suite.judge(case, device) for case in cases}
    assert not {name: why for name, (verdict, why) in verdicts.items() if verdict in ("wrong", "crashed")}
    return {name: verdict for name, (verdict, _) in verdicts.items() if verdict != "passed"}


def one_for_each_operator():
    cases = [case for case in suite.load_cases() if len(case.model.graph.node) == 1 and suite.is_core(case)]
    return list({case.model.graph.node[0].op_type: case for case in cases}.values())


def test_every_case_is_imported_rightly_or_refused():
    others = failures(suite.load_cases(), None)
    core = Counter(others.get(case.name, "passed") for case in suite.load_cases() if suite.is_core(case))
    assert core == {"passed": 1855, "refused": 16, "rounding": 4}


def test_a_sample_compiles():
    refused = failures(one_for_each_operator()[::2], "cpu")
    assert len(refused) <= 3, refused


def test_each_operator_takes_symbolic_sizes():
    cases = copy.deepcopy(one_for_each_operator())
    for case in cases:
        for item in case.model.graph.input:
            for dimension in item.type.tensor_type.shape.dim:
                dimension.dim_param = f"n{dimension.dim_value}"
    assert failures(cases, None) == failures(one_for_each_operator(), None)


@pytest.mark.parametrize("name", ["test_exp", "test_dft_inverse"])
def test_a_mismatch_is_not_taken_for_rounding(name):
    case = copy.deepcopy(next(case for case in suite.load_cases() if case.name == name))
    case.data_sets[0][1][0].flat[0] += 0.5
    assert suite.judge(case, None)[0] == "wrong"


def test_the_command_prints_the_counts(capsys):
    assert suite.main(["^test_(relu|nonzero_example)$"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert rows[0] == ["cases", "passed", "refused", "rounding", "wrong", "crashed"]
    assert rows[-1] == ["all", "2", "1", "1", "0", "0", "0"]
