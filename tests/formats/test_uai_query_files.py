import math

import numpy as np
import pytest
from format_samples import written

from raybp.errors import FormatError
from raybp.formats import uai_queries as uai


@pytest.mark.parametrize(
    ("text", "evidence"),
    [
        ("2 4 1 0 2", {4: 1, 0: 2}),
        ("1\r\n2 4 1 0 2\r\n", {4: 1, 0: 2}),
        ("1 1 0", {1: 0}),
        ("1 1 1 0", {1: 0}),
        ("0", {}),
        ("1\n0", {}),
    ],
)
def test_evidence(tmp_path, text, evidence):
    assert uai.read_evidence(written(tmp_path, "e", text)) == evidence


@pytest.mark.parametrize(
    ("read", "text", "cause"),
    [
        (uai.read_evidence, "2\n1 0 0\n1 0 1", "2 samples"),
        (uai.read_evidence, "3 0 1 2 0", "needs 6 numbers where 4 remain"),
        (uai.read_evidence, "1 0 1 2 0", "2 more numbers"),
        (uai.read_evidence, "2 0 1\n0 0", "line 2: Variable 0 is given both state 1 and 0"),
        (uai.read_evidence, "1 0 -1", "Found -1"),
        (uai.read_evidence, "", "is empty"),
        (uai.read_evidence, "inf 0", "Found inf"),
        (uai.read_query, "2 3 3", "Variable 3 is listed twice"),
        (uai.read_query, "1 3 4", "1 more numbers"),
        (uai.read_result, "MAR 2 2 0.5 0.5 3 1", "marginal of variable 1"),
        (uai.read_result, "2 0 1", "should start with MAR"),
    ],
)
def test_faults(tmp_path, read, text, cause):
    with pytest.raises(FormatError, match=cause):
        read(written(tmp_path, "f", text))


def test_query_keeps_its_order(tmp_path):
    assert uai.read_query(written(tmp_path, "q", "3 7 0 2\n")) == [7, 0, 2]


def test_results_are_written_and_read_back(tmp_path):
    def read(text):
        return uai.read_result(written(tmp_path, "r", text))

    marginals = uai.marginals_text(iter([np.array([1 / 3, 2 / 3]), np.ones(1)]))
    assert marginals == "MAR\n2 2 0.3333333333333333 0.6666666666666666 1 1.0\n"
    assert [row.tolist() for row in read(marginals).marginals] == [[1 / 3, 2 / 3], [1]]
    assert uai.log_z_text(np.log(100)) == "PR\n2.0\n"
    assert read("PR\n2").log_z == pytest.approx(math.log(100))
    assert read(uai.log_z_text(-math.inf)).log_z == -math.inf
    assert uai.assignment_text(np.array([2, 0])) == "MAP\n2 2 0\n"
    assert read("MAP\n2 2 0\n").assignment == {0: 2, 1: 0}
    assert uai.marginal_map_text([5, 3], np.array([1, 0])) == "MMAP\n2 5 1 3 0\n"
    assert read("MMAP\n2 5 1 3 0\n").assignment == {5: 1, 3: 0}
