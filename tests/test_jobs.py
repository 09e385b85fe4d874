"""Reading a job's command, packing its files, and talking to a dashboard, here a mock one."""

import io
import json
import socket
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import raybp
from raybp import jobs
from raybp.cluster.resources import checked_resources
from raybp.jobs import archive
from raybp.jobs.request import request_for
from raybp.quantities import parse_size

TOKEN = "5ecret" * 8


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "*")
    for name in ("RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH", "RAYBP_DASHBOARD"):
        monkeypatch.delenv(name, raising=False)
    for name in ("net.bif", "cases.csv", "mine.py"):
        (tmp_path / name).write_text(name)


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            given = self.headers.get("Authorization")
            mock.seen.append((self.command, self.path, given, body))
            answer = mock.answers.get(self.path, {} if self.command != "GET" else None)
            code = 404 if answer is None else 200
            if mock.token and given != f"Bearer {mock.token}":
                code = 403 if given else 401
            mock.headers = self.headers
            self.send_response(mock.codes.get(self.command, code))
            self.send_header("Location", "/login?secret=1")
            self.end_headers()
            self.wfile.write(answer if isinstance(answer, bytes) else json.dumps(answer).encode())

        do_PUT = do_DELETE = do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock:
        mock.answers, mock.seen, mock.token = {"/api/version": {"ray_version": "2.61.0"}}, [], None
        mock.codes = {}
        mock.url = f"127.0.0.1:{mock.server_port}"
        threading.Thread(target=mock.serve_forever, args=(0.01,), daemon=True).start()
        yield mock
        mock.shutdown()


def test_files_are_found_wherever_the_command_names_them():
    words = (
        "marginals -e net.bif=cases.csv --cases cases.csv --schedule=mine.py:Mine -oout.csv --actor-per-node"
    )
    request = request_for([*words.split(), "--checkpoint", "saved", "--", "net.bif", "-x", "cases.csv"])
    names = {path.name: name for name, path in request.inputs.items()}
    assert sorted(names) == ["cases.csv", "mine.py", "net.bif"]
    assert request.arguments[-4:] == ["--", names["net.bif"], "-x", "cases.csv"]
    assert set(request.arguments[1:-4]) == {
        "--evidence=net.bif=cases.csv",
        f"--cases={names['cases.csv']}",
        f"--schedule={names['mine.py']}:Mine",
        "--output=outputs/output/out.csv",
        "--actor-per-node",
    }
    assert (request.outputs, request.checkpoint) == ({"output": Path("out.csv")}, "saved")
    assert request.joins_cluster


@pytest.mark.parametrize(
    ("words", "joins"),
    [
        ("generate ising --size 3 -o a.raybp", True),
        ("generate ising --size 3 -o a.uai", False),
        ("study ising --size 3 --simulate -o report", False),
        ("convert net.bif net.uai", False),
        ("import-edges cases.csv --coupling 3,1;1,3 -o a.raybp", True),
    ],
)
def test_only_commands_that_can_use_the_cluster_join_it(words, joins):
    request = request_for(words.split())
    assert request.joins_cluster == joins and list(request.outputs) == ["output"]


def test_a_spec_goes_with_its_tables_and_files_on_the_head_stay():
    Path("g.toml").write_text('[edges]\ntable = ["cases.csv", "head:e.csv"]\ncoupling = "3,1;1,3"')
    request = request_for(["import-graph", "g.toml", "-o", "head:g.raybp"])
    assert request.arguments[1:] == ["--output=head/g.raybp", "--", "spec1.json"] and not request.outputs
    assert json.loads(request.written["spec1.json"])["edges"] == {
        "table": ["input1/cases.csv", "head/e.csv"],
        "coupling": "3,1;1,3",
    }
    request = request_for(["update", "head:/mnt/g.raybp", "--edges", "paid=cases.csv"])
    assert request.arguments[1:] == ["--edges=paid=input1/cases.csv", "--", "/mnt/g.raybp"]
    with pytest.raises(raybp.InputError, match="only its copy"):
        request_for(["update", "g.raybp", "--edges", "cases.csv"])


def test_a_script_goes_with_the_modules_that_it_imports_and_the_files_that_it_is_given():
    files = {
        "run": "import os, a.b",
        "a/b": "from c import d",
        "a/e": "",
        "c": "import a, raybp",
        "raybp": "",
        "no": "",
    }
    Path("code/a").mkdir(parents=True)
    for name, text in files.items():
        Path(f"code/{name}.py").write_text(text)
    words = ["code/run.py", "--cases=cases.csv", "new.csv", ".", "/etc"]
    request = request_for(["python3", *words], ["net.bif"])
    assert request.arguments == words and set(request.modules) == {"a/b.py", "a/e.py", "c.py"}
    assert set(request.inputs) == {"work/code/run.py", "work/cases.csv", "work/net.bif"}


def test_what_is_not_here_stays_where_it_is_and_keys_are_not_shown():
    request = request_for(["map", "/not/here/big.raybp", "-o", "s3://key:secret@bucket/out.parquet"])
    assert not request.inputs and not request.outputs and "/not/here" in request.notes[0]
    assert "--output=s3://key:secret@bucket/out.parquet" in request.arguments
    assert request.shown == "map /not/here/big.raybp -o s3://bucket/out.parquet"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "list of words"),
        ("marginals net.bif", "list of words"),
        (["marginal", "net.bif"], "Did you mean 'marginals'"),
        (["submit"], "no command 'submit'"),
        (["marginals"], "Missing argument"),
        (["mine.py"], "write: -- python SCRIPT"),
        (["python", "-c", "1"], "no options for Python"),
        (["python", "none.py"], "No such file"),
        (["python", "broken.py"], r"broken.py: This is not valid Python.*line 1"),
        (["python", "mine.py", "full/../../outside.csv"], "outside the current folder"),
        (["marginals", "net.bif", "--dampin", "1"], "No such option"),
        (["marginals", "nte.bif"], "no such file"),
        (["marginals", "net.bif", "-o", "nowhere/out.csv"], "folder does not exist"),
        (["marginals", "net.bif", "-o", "full"], "not empty"),
        (["marginals", "net.bif", "--checkpoint", "s3://bucket/x"], "takes a local path"),
    ],
)
def test_a_bad_command_is_refused_before_anything_is_sent(server, words, cause):
    Path("full/folder").mkdir(parents=True)
    Path("broken.py").write_text("def")
    Path("../outside.csv").touch()
    with pytest.raises(raybp.InputError, match=cause):
        jobs.submit(words, server.url)
    assert not server.seen


def test_inputs_go_in_pieces_whatever_git_ignores_and_arguments_reach_no_shell(server, monkeypatch):
    monkeypatch.setattr(archive, "PIECE_BYTES", 100)
    Path("big.raybp/parts").mkdir(parents=True)
    Path("big.raybp/parts/0").write_text("part")
    for folder in (".", "big.raybp"):
        Path(folder, ".gitignore").write_text("*\n")
    jobs.submit(["marginals", "big.raybp", "-e", "a='; $(reboot)"], server.url)
    *pieces, package = [body for method, _, _, body in server.seen if method == "PUT"]
    sent = zipfile.ZipFile(io.BytesIO(b"".join(pieces)))
    assert len(pieces) > 3 and sent.read("input1/big.raybp/parts/0") == b"part"
    assert "--evidence=a='; $(reboot)" in json.loads(sent.read("request.json"))["arguments"]
    assert "reboot" not in json.loads(server.seen[-1][3])["entrypoint"]
    assert "raybp/jobs/driver.py" in zipfile.ZipFile(io.BytesIO(package)).namelist()


def test_too_much_input_names_the_remedy(server):
    with open("huge.uai", "wb") as sparse:
        sparse.truncate(archive.MOST_INPUT_BYTES + 1)
    with pytest.raises(raybp.TooLargeError, match="object store"):
        jobs.submit(["logz", "huge.uai"], server.url)


@pytest.mark.parametrize(
    ("method", "code", "remedy"), [("POST", 302, "RAY_JOB_HEADERS"), ("PUT", 413, "--installed")]
)
def test_a_gateway_that_passes_nothing_on_is_an_error(server, method, code, remedy):
    server.codes[method] = code
    with pytest.raises(raybp.ClusterError, match=remedy) as refusal:
        jobs.submit(["logz", "net.bif"], server.url)
    assert "secret" not in str(refusal.value) and not any("login" in path for _, path, *_ in server.seen)


def test_a_gateway_gets_the_users_headers_and_ray_its_own(server, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", TOKEN)
    monkeypatch.setenv("RAY_JOB_HEADERS", '{"Cookie": "who=somebody"}')
    server.token, server.answers["/api/jobs/one/logs"] = TOKEN, {"logs": "who=somebody\n"}
    assert jobs.Job("one", server.url).logs() == "***\n"
    assert (server.headers["Cookie"], server.headers["X-Ray-Authorization"]) == (
        "who=somebody",
        f"Bearer {TOKEN}",
    )
    monkeypatch.setenv("RAY_JOB_HEADERS", "Cookie: who=somebody")
    with pytest.raises(raybp.InputError, match="must be a JSON object"):
        jobs.list_jobs(server.url)


def test_the_token_goes_only_to_who_asks_and_is_never_shown(server, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "http://127.0.0.1:1")
    server.token = TOKEN
    with pytest.raises(raybp.ClusterError, match="needs a token"):
        jobs.list_jobs(server.url)
    for wrong in (f"{TOKEN}x", f"{TOKEN}\nx"):
        monkeypatch.setenv("RAY_AUTH_TOKEN", wrong)
        with pytest.raises(raybp.ClusterError, match="RAY_AUTH_TOKEN") as refusal:
            jobs.list_jobs(server.url)
        assert TOKEN not in str(refusal.value)
    monkeypatch.delenv("RAY_AUTH_TOKEN")
    Path(".ray").mkdir()
    Path(".ray/auth_token").write_text(TOKEN + "\n")
    server.answers["/api/jobs/one/logs"] = {"logs": f"The token is {TOKEN}.\n"}
    assert jobs.Job("one", server.url).logs() == "The token is ***.\n"
    server.token, server.seen = None, []
    assert jobs.list_jobs(server.url) == []
    assert {given for _, _, given, _ in server.seen} == {None}


@pytest.mark.parametrize(
    ("answer", "cause"),
    [({"ray_version": "2.9.3"}, r"runs Ray 2\.9\.3"), (b"<html>", "not as a Ray"), (None, "not as a Ray")],
)
def test_what_is_no_usable_dashboard_is_named(server, answer, cause):
    server.answers["/api/version"] = answer
    with pytest.raises(raybp.ClusterError, match=cause):
        jobs.list_jobs(server.url)


def test_an_address_that_nobody_answers_on():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        with pytest.raises(raybp.ClusterError, match=r"No Ray dashboard answers.*Connection refused"):
            jobs.list_jobs(f"127.0.0.1:{unheard.getsockname()[1]}")


@pytest.mark.parametrize(
    "url", [None, "ray://localhost:10001", "http://me:hunter2@localhost", "localhost:port"]
)
def test_a_malformed_address(url):
    with pytest.raises(raybp.InputError, match="dashboard") as refusal:
        jobs.list_jobs(url)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(("name", "cause"), [("raybp-0", "no job"), ("../version", "not a job's id")])
def test_an_unknown_job(server, name, cause):
    with pytest.raises(raybp.InputError, match=cause):
        jobs.Job(name, server.url).status()


def test_damaged_results_replace_nothing():
    Path("job/outputs/output").mkdir(parents=True)
    Path("job/stdout").touch()
    Path("job/outputs/output/out.csv").write_text("the new result")
    archive.pack_results(Path("job"), Path("results.zip"))
    whole = Path("results.zip").read_bytes()
    Path("out.csv").write_text("old")
    for damaged in (whole[:-40], whole.replace(b"the new", b"the n3w")):
        with pytest.raises(raybp.ClusterError, match="damaged"):
            archive.unpack_results(io.BytesIO(damaged), {"output": Path("out.csv")}, io.BytesIO())
        assert Path("out.csv").read_text() == "old"
    archive.unpack_results(io.BytesIO(whole), {"output": Path("out.csv")}, io.BytesIO())
    assert Path("out.csv").read_text() == "the new result"


def finished_job(server, status="SUCCEEDED", **metadata):
    server.answers["/api/jobs/one"] = {
        "type": "SUBMISSION",
        "submission_id": "one",
        "status": status,
        "driver_exit_code": 0,
        "start_time": 0,
        "metadata": {"raybp": "0.1.0", "command": "logz net.bif"} | metadata,
    }
    return jobs.Job("one", server.url)


@pytest.mark.parametrize(
    ("words", "output"),
    [("-o folder/cases.csv", None), ("-o out.csv", "net.bif"), ("-o a.csv --trace folder/a.csv", None)],
)
def test_a_later_fetch_overwrites_no_input_of_the_job_and_no_other_result(server, words, output):
    Path("folder").mkdir()
    jobs.submit(["logz", "net.bif", "--cases=cases.csv", *words.split()], server.url)
    job = finished_job(server, **json.loads(server.seen[-1][3])["metadata"])
    with pytest.raises(raybp.InputError, match="could destroy data"):
        job.fetch(output)


def test_a_running_job_is_not_deleted(server):
    with pytest.raises(raybp.InputError, match="Stop it first"):
        finished_job(server, "RUNNING").delete()
    assert {method for method, *_ in server.seen} == {"GET"}


def test_a_jobs_log_and_error_show_no_key(server):
    line = "OSError: s3://AKIA:hunter2@bucket/a.csv?token=hunter2 is gone"
    job = finished_job(server, "FAILED")
    server.answers["/api/jobs/one"]["message"] = line
    server.answers["/api/jobs/one/logs"] = {"logs": line}
    assert job.logs() == job.status().error == "OSError: s3://bucket/a.csv is gone"


def test_the_cluster_configs_are_well_formed():
    import yaml
    from ray.autoscaler._private.util import prepare_config, validate_config

    folder = Path(__file__).parents[1] / "cluster"
    validate_config(prepare_config(yaml.safe_load((folder / "ray-cluster.yaml").read_text())))
    spec = yaml.safe_load((folder / "rayjob.yaml").read_text())["spec"]
    request = request_for(spec["entrypoint"].split()[1:])
    options = dict(word.split("=", 1) for word in request.arguments if word.startswith("--") and "=" in word)
    (group,) = spec["rayClusterSpec"]["workerGroupSpecs"]
    limits, each = group["template"]["spec"]["containers"][0]["resources"]["limits"], options["--resources"]
    assert spec["rayClusterSpec"]["enableInTreeAutoscaling"] and group["minReplicas"] == 0
    assert (
        group["maxReplicas"] > int(options["--workers"]) and checked_resources(each)["CPU"] == limits["cpu"]
    )
    # The rest is Ray's object store.
    assert checked_resources(each)["memory"] <= 0.7 * parse_size(limits["memory"])
    assert not request.inputs and not request.outputs
