"""Each study in scheduler/ runs, at a small size."""

import runpy
import sys
from pathlib import Path

import pandas
import pytest

FOLDER = Path(__file__).parents[1] / "scheduler"
SCRIPTS = sorted(
    path.name for path in FOLDER.glob("*.py") if "publish(" in path.read_text() and path.stem != "common"
)


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_study_runs_and_its_readme_names_it(script, tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setattr(sys, "argv", [script, "4", "--seeds", "1", "-o", str(tmp_path)])
    monkeypatch.setattr("raybp.study.report.render", lambda *_: "")  # Drawing is slow, and has its own tests.
    # The benchmarks have a module of this name too.
    monkeypatch.delitem(sys.modules, "common", raising=False)
    runpy.run_path(str(FOLDER / script), run_name="__main__")
    del sys.modules["common"]
    runs = pandas.concat(map(pandas.read_csv, tmp_path.glob("*/runs.csv")))
    assert runs.failure.isna().all() and runs.converged.mean() > 0.5
    assert "is the quickest" in capsys.readouterr().out
    assert script in (FOLDER / "README.md").read_text()
