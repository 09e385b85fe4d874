"""Row by row: other spellings of unknown, best assignments, joints, filled tables and scores."""

import pandas as pd
import pytest
from numpy.testing import assert_allclose
from test_cli import run  # noqa: F401

import raybp


@pytest.mark.parametrize("form", ["dicts", "frame", "csv"])
def test_missing_names_other_spellings_of_unknown(form, cases, tmp_path):
    engine = raybp.Engine(raybp.load(cases / "farm.bif"))
    rows = [{"Weeds": " ? ", "Feed": "yes"}, {"Weeds": "yes", "Feed": -1.0}, {"Weeds": "n/A", "Feed": "no"}]
    pd.DataFrame(rows).to_csv(tmp_path / "t.csv")
    table = {"dicts": rows, "frame": pd.DataFrame(rows), "csv": tmp_path / "t.csv"}[form]
    found = engine.batch_marginals(table, missing=["?", -1, "N/a", "no"])
    assert_allclose(found.table, engine.batch_marginals([{"Feed": "yes"}, {"Weeds": "yes"}, {}]).table)
    with pytest.raises(raybp.InputError, match=r"no state '-1'|no state '-1.0'") as error:
        engine.batch_marginals(table, missing="?")
    assert "--missing" in str(error.value)
    with pytest.raises(raybp.InputError, match="missing must be"):
        engine.batch_marginals(table, missing={"Weeds": "?"})


def test_missing_on_the_command_line(run, tmp_path):  # noqa: F811
    (tmp_path / "t.csv").write_text("Weeds,Feed\n?,yes\n")
    assert run("logz", "farm.bif", "--cases", tmp_path / "t.csv").status == 4
    assert run("logz", "farm.bif", "--cases", tmp_path / "t.csv", "--missing", "?").status == 0
