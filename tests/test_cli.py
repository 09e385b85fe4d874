"""The command line, as a user meets it: output, notes and exit statuses."""

import csv
import io
import json
import math
import os
import re
import signal
import subprocess
import sys
import warnings
from typing import NamedTuple

import numpy as np
import openpyxl
import pandas as pd
import pytest

from raybp.__main__ import main
from raybp.cli.console import progress_line
from raybp.limits import Compiling


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def run(monkeypatch, capsys, cases):
    monkeypatch.chdir(cases)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # Or `main` would set a variable for later tests.
    for setting in ("signal.signal", "gc.freeze", "gc.set_threshold"):
        monkeypatch.setattr(setting, lambda *_: signal.SIG_DFL)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["raybp", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended, warnings.catch_warnings():
            main()
        out, err = capsys.readouterr()  # Whether a test is the first to need a kernel depends on the order.
        return Outcome(ended.value.code or 0, out, re.sub("Compiling kernels.*\n", "", err))

    return run


def test_marginals_as_a_table_and_as_json(run):
    table = run("marginals", "farm.bif", "Crop", "-e", "Weeds=yes", "--do", "Feed=yes")
    assert table.status == 0 and "0.550000" in table.out and "█" in table.out and "exact" in table.out
    found = json.loads(run("marginals", "symbols.bif", "-e", "Dose=>=7.5", "--format", "json").out)
    assert list(found["marginals"]) == ["Age", "Dose"] and found["exact"] and found["format_version"] == 1
    assert found["marginals"]["Age"]["12+"] == pytest.approx(0.7522123893805309)


def test_the_other_questions(run):
    def ask(*arguments):
        return json.loads(run(*arguments, "--format", "json").out)

    assert ask("map", "route.bif")["assignment"] == {"Route": "north", "Stop": "p"}
    assert ask("map", "route.bif", "Route", "--probability")["log_probability"] == pytest.approx(
        -0.544727175441672
    )
    assert [
        each["log_score"] for each in ask("map", "alternate.uai", "-k", 2)["assignments"]
    ] == pytest.approx([math.log(27)] * 2)
    assert ask("logz", "farm.bif", "-e", "Soil=rich", "--likelihood", "Soil=0.5,1")["log_z"] == pytest.approx(
        math.log(0.175)
    )
    assert ask("joint", "farm.bif", "Weeds", "Feed", "-e", "Crop=big")["table"][1][0] == pytest.approx(
        0.6875623745654345
    )
    assert ask("effect", "farm.bif", "Feed", "Crop")["doing"]["yes"]["big"] == pytest.approx(
        0.3425 * 0.55 + 0.6575 * 0.9
    )
    assert [row[0] for row in ask("sample", "farm.bif", "-n", 3, "-e", "Soil=poor")["samples"]] == [
        "poor"
    ] * 3
    plan = ask("plan", "farm.bif", "--workers", 2)
    assert (plan["method"], plan["width"], plan["shards"]) == ("junction-tree", 2, 2)


def test_uai_files_in_and_out(run, tmp_path):
    (tmp_path / "e.evid").write_text("1\n1 2 0\n")
    (tmp_path / "q.query").write_text("1 1\n")
    given = ("bayes3.uai", "--evidence-file", tmp_path / "e.evid", "--format", "uai")
    marginals = run("marginals", *given).out.split()
    assert marginals[:3] == ["MAR", "3", "3"] and float(marginals[3]) == pytest.approx(0.16168717047451672)
    assert float(run("logz", *given).out.split()[1]) == pytest.approx(math.log10(0.2845))
    assert run("map", *given).out.split() == ["MAP", "3", "2", "1", "0"]
    assert run("map", *given, "--query-file", tmp_path / "q.query").out.split()[1:] == ["1", "1", "1"]


def test_evidence_from_a_table(run, tmp_path):
    (tmp_path / "seen.csv").write_text("State;Variable\nRICH;soil\n;Feed\n")
    assert (
        run("logz", "farm.bif", "--evidence-file", tmp_path / "seen.csv").out
        == run("logz", "farm.bif", "-e", "Soil=rich").out
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("marginals nowhere.bif", "nowhere.bif"),
        ("marginals missing_row.bif", "missing_row.bif, line"),
        ("marginals farm.bif Crp --workers 2", "Did you mean 'Crop'"),
        ("marginals farm.bif -e Soil", "VAR=STATE"),
        ("marginals farm.bif -e Soil=[red]rich", "no state '[red]rich'"),
        ("marginals farm.bif -e Soil=rich -e Soil=poor", "cannot be both"),
        ("marginals farm.bif --likelihood Soil=a,b", "numbers"),
        ("marginals lamp.bif -e Lamp=yes -e Power=no", "probability zero"),
        ("map alternate.uai --do 0=1", "undirected"),
        ("logz farm.bif --method junction-tree --memory-limit 100", "memory limit"),
        ("logz farm.bif --format parquet", "--output"),
        ("logz farm.bif --output nowhere/out.json", "folder does not exist"),
        ("joint farm.bif Soil --format uai", "UAI"),
        ("marginals farm.bif --keep id", "--cases"),
        ("generate tree --size 5 --torus -o x.uai", "does not apply"),
    ],
)
def test_bad_input_is_one_message_and_status_2(run, arguments, cause):
    outcome = run(*arguments.split())
    assert (outcome.status, outcome.out) == (2, "")
    assert cause in outcome.err and outcome.err.count("\n") == 1


def test_an_unconverged_answer_is_given_with_status_3(run):
    outcome = run("marginals", "farm.bif", "--schedule", "synchronous", "--max-rounds", 1, "--format", "json")
    assert (
        outcome.status == 3 and not json.loads(outcome.out)["converged"] and "did not converge" in outcome.err
    )


CLEAN = "id,Power,Switch,Lamp\n=1+1,yes,,\n2,no,,yes\n3,,,\n4,maybe,,\n"


def test_cases_give_a_row_each_and_mark_those_without_an_answer(run, tmp_path):
    (tmp_path / "cases.csv").write_text(CLEAN)
    arguments = ("marginals", "lamp.bif", "Power", "--cases", tmp_path / "cases.csv", "--keep", "id")
    outcome = run(*arguments, "--format", "csv")
    header, *rows = csv.reader(io.StringIO(outcome.out))
    assert outcome.status == 4 and "2 of 4" in outcome.err
    assert header == ["id", "Power=yes", "Power=no", "log_z", "error"]
    assert not rows[0][0].startswith("=") and rows[0][1:3] == ["1.0", "0.0"]
    assert rows[1][1:4] == [""] * 3 and "probability zero" in rows[1][4]
    assert float(rows[2][3]) == pytest.approx(0, abs=1e-12) and "Line 5" in rows[3][4]
    assert [
        case["error"] is None for case in json.loads(run(*arguments, "--format", "json").out)["cases"]
    ] == [True, False] * 2
    run(*arguments, "--output", tmp_path / "out.parquet")
    assert pd.read_parquet(tmp_path / "out.parquet")["Power=yes"][2] == float(rows[2][1])
    assert "Did you mean" in run(*arguments[:-2], "--keep", "idd").err
    assert run(*arguments[:-2]).status == 2


def test_likelihoods_for_each_case(run, tmp_path):
    np.savez(tmp_path / "w.npz", ids=["Power"], weights=[[[2, 0]], [[0, 0]]])
    given = ("--likelihoods", tmp_path / "w.npz", "--format", "json")
    outcome = run("marginals", "lamp.bif", "Power", *given)
    first, second = json.loads(outcome.out)["cases"]
    assert outcome.status == 4 and first["marginals"] == {"Power": {"yes": 1, "no": 0}} and second["error"]
    alone = json.loads(run("logz", "lamp.bif", "--likelihood", "Power=2,0", "--format", "json").out)
    assert json.loads(run("logz", "lamp.bif", *given).out)["cases"][0]["log_z"] == pytest.approx(
        alone["log_z"]
    )


def test_cases_as_people_save_them(run, tmp_path):
    (tmp_path / "clean.csv").write_text("Power,Switch\nyes,\n,\nno,yes\n")
    (tmp_path / "excel.csv").write_bytes(
        "\ufeffMy cases\r\n\r\n POWER ;switch\r\nYes;\r\n\r\n;\r\nno ;YES\r\n".encode()
    )
    book = openpyxl.Workbook()
    for row in (["Power", "Switch"], ["yes", None], [" ", None], ["no", "yes"]):
        book.active.append(row)
    book.save(tmp_path / "book.xlsx")
    outputs = [
        run("marginals", "lamp.bif", "--cases", tmp_path / name, "--format", "csv").out
        for name in ("clean.csv", "excel.csv")
    ]
    assert outputs[0] == outputs[1] and outputs[0].count("\n") == 4
    from_book = run(
        "marginals", "lamp.bif", "--cases", tmp_path / "book.xlsx", "--format", "csv"
    ).out.splitlines()
    assert from_book[:2] + from_book[-1:] == [outputs[0].splitlines()[i] for i in (0, 1, 3)]


def test_convert_generate_and_draw(run, tmp_path):
    assert run("convert", "pump.xdsl", tmp_path / "pump.bif").status == 0
    assert run("marginals", tmp_path / "pump.bif").out == run("marginals", "pump.xdsl").out
    run("generate", "ising", "--size", 3, "--coupling", 0, "--field", 0, "-o", tmp_path / "free.uai")
    assert f"{9 * math.log(2):.6f}" in run("logz", tmp_path / "free.uai").out
    for view in ("network", "factor-graph", "junction-tree"):
        assert (
            run("draw", "farm.bif", "--view", view, "--do", "Feed=yes", "-o", tmp_path / "farm.svg").status
            == 0
        )
        assert "Weeds" in (tmp_path / "farm.svg").read_text()


@pytest.mark.parametrize("command", ["marginals", "map", "logz", "joint", "effect", "sample", "plan", "draw"])
def test_help_lists_the_shared_options(run, command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    assert all(option in run(command, "--help").out for option in ("VAR=STATE", "Most rounds", "Ray actors"))


def test_a_closed_pipe_ends_quietly(cases):
    command = [sys.executable, "-m", "raybp", "sample", cases / "farm.bif", "-n", "100000", "--format", "csv"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b"Soil")
        process.stdout.close()
        assert b"Traceback" not in process.stderr.read()


def test_a_query_loads_no_other_command(cases):
    code = "import atexit, os, sys, raybp.__main__ as program\n"
    code += "atexit.register(lambda: print(*sys.modules, os.getenv('OPENBLAS_NUM_THREADS'))); program.main()"
    names = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    command = [sys.executable, "-c", code, "plan", cases / "farm.bif"]
    ended = subprocess.run(command, capture_output=True, check=True, env=names)
    assert ended.stdout.split()[-1] == b"1"
    loaded = set(ended.stdout.decode().split())
    assert "raybp.cli.queries" in loaded
    assert not loaded & {"raybp.jobs", "raybp.study", "raybp.cli.study", "raybp.cli.files"}
    assert not loaded & {"raybp.batches", "raybp.results.batch", "raybp.files.writing"}
    assert not loaded & {
        "raybp.results.tables",
        "raybp.results.assignments",
        "raybp.methods.junction_tree.shard",
    }
    assert not loaded & {"numpy.random", "difflib", "html", *["psutil"] * (sys.platform == "linux")}


@pytest.mark.parametrize("schedule", [None, "residual", "own.py", "own:Schedule"])
def test_later_runs_are_not_said_to_skip_compiling_a_priority(capsys, schedule):
    with progress_line(schedules=schedule):
        Compiling().run(int)
    assert ("every run" in capsys.readouterr().err) == (schedule or "").startswith("own")


def test_log_z_of_each_case(run, tmp_path):
    (tmp_path / "cases.csv").write_text("Soil\nrich\npoor\n")
    header, *rows = csv.reader(
        io.StringIO(run("logz", "farm.bif", "--cases", tmp_path / "cases.csv", "--format", "csv").out)
    )
    assert header == ["log_z", "error"]
    assert [math.exp(float(row[0])) for row in rows] == pytest.approx([0.35, 0.65])


def test_two_tables_in_one_file_are_refused(run, tmp_path):
    (tmp_path / "cases.csv").write_text("Soil\nrich\npoor\nSoil,Feed\nrich,yes\n")
    outcome = run("marginals", "farm.bif", "--cases", tmp_path / "cases.csv")
    assert outcome.status == 2 and "one table in a file" in outcome.err


def test_samples_read_back_as_cases_in_any_locale(cases, tmp_path):
    text = (cases / "farm.bif").read_text().replace("rich", "+李").replace("poor", "-ve")
    (tmp_path / "farm.bif").write_text(text, encoding="utf-8")
    options = {
        "cwd": tmp_path,
        "capture_output": True,
        "check": True,
        "env": os.environ | {"PYTHONIOENCODING": "cp1252"},
    }
    command = [sys.executable, "-m", "raybp"]
    (tmp_path / "drawn.csv").write_bytes(
        subprocess.run([*command, "sample", "farm.bif", "--format", "csv"], **options).stdout
    )
    answers = subprocess.run(
        [*command, "marginals", "farm.bif", "Soil", "--cases", "drawn.csv", "--format", "csv"], **options
    )
    assert answers.stdout.decode().startswith("Soil=+李,") and answers.stdout.count(b"1.0,") == 10
