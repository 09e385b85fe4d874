"""Every command's files: none is overwritten by an output, each may be a URI or is refused, and no key is printed."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from test_cli import run  # noqa: F401

import raybp
from raybp.cli import make_app
from raybp.jobs.request import request_for

EDGES = "import-edges edges.csv --coupling weights.csv"


@pytest.fixture
def here(run, tmp_path, monkeypatch, cases):  # noqa: F811
    """Returns a function that runs a command line in a folder of inputs."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(cases / "farm.bif", tmp_path)
    raybp.save(raybp.load("farm.bif"), "farm.raybp")
    Path("report").mkdir()
    for name, text in {
        "cases.csv": "Soil\nrich\n",
        "seen.csv": "variable,state\nSoil,rich\n",
        "asked.txt": "1 0\n",
        "edges.csv": "source,target\n1,2\n",
        "weights.csv": "3,1\n1,3\n",
        "mine.py": "",
        "report/runs.csv": "variable,state\nSoil,rich\n",
    }.items():
        Path(name).write_text(text)
    Path("link.csv").symlink_to("cases.csv")
    Path("link.svg").symlink_to("farm.bif")
    Path("link.raybp").symlink_to(".")
    os.link("cases.csv", "twin.csv")
    return lambda line: run(*line.format(here=tmp_path, uri=tmp_path.as_uri()).split())


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "line",
    [
        "marginals farm.bif -o farm.bif --format csv",
        "marginals farm.bif --cases cases.csv -o {here}/report/../cases.csv",
        "marginals farm.bif --cases cases.csv -o link.csv",
        "marginals farm.bif --cases link.csv --trace cases.csv",
        "logz farm.bif --cases cases.csv -o twin.csv",
        "logz farm.bif --cases {uri}/cases.csv -o cases.csv",
        "map farm.bif --query-file asked.txt -o asked.txt",
        "sample farm.bif --evidence-file seen.csv -o seen.csv",
        "joint farm.bif Soil -o new.csv --trace ./new.csv",
        "plan farm.bif --schedule mine.py:Mine -o mine.py --format json",
        "marginals farm.raybp -o farm.raybp/manifest.json",
        "marginals farm.raybp --checkpoint farm.raybp",
        "marginals farm.bif --checkpoint new.csv -o new.csv",
        "convert farm.bif ./farm.bif",
        "convert farm.raybp farm.raybp/",
        "draw farm.bif -o link.svg",
        "study farm.bif --evidence-file report/runs.csv -o report",
        f"{EDGES} -o link.raybp",
        "import-edges report --coupling 3,1;1,3 -o report/new.raybp",
    ],
)
def test_an_output_that_would_destroy_a_file_of_the_command_is_refused(here, line):
    before = contents()
    for words in (line, f"submit -- {line}"):
        outcome = here(words)
        assert outcome.status == 2 and "could destroy data" in outcome.err
    assert contents() == before


@pytest.mark.parametrize(
    "line",
    [
        "marginals farm.bif --checkpoint . -o new.csv",
        "study farm.bif --schedules synchronous --seeds 1 -o .",
        "logz farm.bif -o /dev/null --format csv --evidence-file seen.csv",
        f"{EDGES} -o new.raybp",
    ],
)
def test_outputs_may_lie_beside_inputs(here, line):
    assert here(line).status == 0


def all_commands():
    app = make_app()
    return {name: app.get_command(None, name) for name in app.list_commands(None)}


def test_every_parameter_that_names_a_file_has_a_role():
    commands = all_commands()
    for name in commands:
        parameters = commands[name].params
        files = {
            each.name
            for each in parameters
            if str(each.metavar).endswith(("MODEL", "FILE", "PATH", "FOLDER", ".raybp"))
        }
        assert files and files <= commands[name].roles.keys()
        assert all(each.type.name in ("text", "integer", "float", "boolean") for each in parameters)


def test_inputs_and_outputs_may_be_uris(here):
    query = "marginals {0}farm.bif --query-file {0}asked.txt --evidence-file {0}seen.csv --cases {0}cases.csv"
    assert here(query.format("{uri}/") + " -o {uri}/far.csv --trace {uri}/trace.json").status == 0
    assert here(query.format("") + " -o near.csv --trace near.json").status == 0
    assert Path("far.csv").read_text() == Path("near.csv").read_text()
    assert json.loads(Path("trace.json").read_text())
    for line in ("convert {uri}/farm.bif {uri}/new.uai", "draw {uri}/farm.bif -o {uri}/new.svg?a=b"):
        assert here(line).status == 0
    assert Path("new.uai").read_text().startswith("BAYES") and "Weeds" in Path("new.svg").read_text()


@pytest.mark.parametrize(
    "words",
    [
        "logz farm.bif --checkpoint nowhere://b/saved",
        "logz farm.bif --schedule nowhere://b/mine.py",
        "study farm.bif --schedules random,nowhere://b/mine.py:Mine -o new",
        "study farm.bif -o nowhere://b/new",
    ],
)
def test_a_uri_is_refused_where_only_a_local_path_works(here, words):
    assert "takes a local path" in here(words).err
    with pytest.raises(raybp.InputError, match="takes a local path"):
        request_for(words.split())


@pytest.mark.parametrize(
    "uri", ["nowhere://AKIA:hun,ter/2@bucket/t.csv", "nowhere://bucket/t.bif?id=AKIA&secret=hunter2"]
)
def test_no_option_prints_a_key(here, uri):
    commands = all_commands()
    lines = [
        "{}",
        "logz {}",
        "logz farm.bif {}",
        "marginals farm.bif {}",
        "convert farm.bif {}",
        "jobs logs {}",
    ]
    lines += ["submit -- {}", "submit -- logz farm.bif --seed={}", "jobs list --dashboard {}"]
    for start in ("marginals farm.bif", "draw farm.bif -o new.svg", f"{EDGES} -o new.raybp"):
        options = [each.opts[0] for each in commands[start.split()[0]].params if each.opts[0][0] == "-"]
        wanted = ("--output",) if start.startswith("draw") else options
        lines += [f"{start} {option}={{}}" for option in wanted]
    for line in lines:
        outcome = here(line.format(uri))
        assert outcome.status == 2 or "--states" in line or "--columns" in line, line
        assert not any(part in outcome.out + outcome.err for part in ("AKIA", "hun", "ter/2")), line


def test_encoding_reaches_the_model(here):
    Path("old.bif").write_text(Path("farm.bif").read_text().replace("rich", "riché"), encoding="cp1252")
    assert "--encoding" in here("marginals old.bif").err
    assert "riché" in here("marginals old.bif --encoding cp1252").out
    assert here("convert old.bif new.bif --encoding cp1252").status == 0
    assert "riché" in Path("new.bif").read_text(encoding="utf-8")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="There is no device that is always full")
@pytest.mark.parametrize("words", ["logz farm.bif", "sample farm.bif -n 2000 --format csv"])
def test_standard_output_on_a_full_disk_is_one_line(cases, words):
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "raybp", *words.split()]
        done = subprocess.run(command, cwd=cases, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, re.sub("Compiling kernels.*\n", "", done.stderr)) == (
        1,
        "Error: The output could not be written. No space left on device.\n",
    )
