"""Three hosts that share no disk: joining them, jobs from a laptop, and a few of the seeded faults."""

import csv
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from numpy.testing import assert_allclose
from rigging import faults, rig, wait_until

import raybp

pytestmark = [
    pytest.mark.skipif(rig.obstacle() is not None, reason=str(rig.obstacle())),
    pytest.mark.filterwarnings("ignore::raybp.ApproximationWarning"),
]

JOINING = """
import socket, sys, ray, raybp
def refusal(*workers, address=sys.argv[1]):
    try:
        raybp.Cluster(*workers, address=address, wait=0)
    except raybp.RaybpError as error:
        print(" ".join(str(error).split()))
refusal(address="localhost")
with socket.socket() as unheard:
    unheard.bind(("127.0.0.1", 0))
    refusal(address="127.0.0.1:%d" % unheard.getsockname()[1])
refusal(address=sys.argv[1].replace("6379", "8265"))
refusal(4)
ray.__version__ = "2.0.0"
refusal()
"""


@pytest.fixture(scope="module")
def hosts():
    with rig.Rig(workers=2) as started:
        yield started


@pytest.fixture
def cli(hosts):
    def run(*words, status=0):
        done = hosts.laptop.run(sys.executable, "-m", "raybp", *words, timeout=300)
        assert done.returncode == status, done.stderr
        assert hosts.token not in done.stdout + done.stderr and "Traceback" not in done.stderr
        return done

    return run


def test_a_cluster_that_cannot_be_joined_says_why(hosts):
    malformed, unheard, dashboard, small, other = hosts.head.check(
        sys.executable, "-c", JOINING, hosts.address
    ).splitlines()
    assert "HOST:PORT" in malformed
    assert "No Ray cluster answers" in unheard
    assert "does not answer as a Ray head" in dashboard
    assert "4 workers were asked for, but the cluster has 3 CPUs" in small
    assert "Version mismatch" in other and "2.0.0" in other


def test_jobs_pass_a_store_and_its_messages_on_without_the_laptop(hosts):
    script = Path(__file__).parents[1] / "cluster" / "fraud.py"
    words = ["--edges=20000", "--folder=fraud", "--installed", f"--dashboard={hosts.dashboard}"]
    done = hosts.laptop.run(sys.executable, script, *words, timeout=400)
    assert all(text in done.stdout for text in ("Updated head/market.raybp", "on 3 actors", "fraud = ")), (
        done.stderr
    )
    assert list(hosts.head.disk.glob("**/raybp-files/market.raybp")) and not list(
        hosts.laptop.disk.glob("**/market.raybp")
    )


def test_a_stored_models_parquet_comes_back_after_no_convergence(hosts, cli):
    disk = hosts.laptop.disk
    cli("generate", "ising", "--size=12", "--parts=3", "--output=grid.raybp")
    options = ["--schedule=synchronous", "--max-rounds=4", "--output=beliefs.parquet"]
    job = cli("submit", "--installed", "--detach", "--", "marginals", "grid.raybp", *options).stdout.strip()
    assert "on 3 actors" in cli("jobs", "logs", job, "--follow").stdout
    assert json.loads(cli("jobs", "status", job, "--json").stdout)["state"] == "not converged"
    cli("jobs", "fetch", job, status=3)
    assert "not empty" in cli("jobs", "fetch", job, status=2).stderr
    (logs,) = hosts.head.disk.glob("**/session_2*/logs")
    kept = [logs / "raybp-results" / f"{job}.zip", logs / f"job-driver-{job}.log"]
    assert [path.stat().st_mode & 0o777 for path in kept] == [0o600] * 2
    cli("jobs", "delete", job)
    assert not any(path.exists() for path in kept) and job not in cli("jobs", "list").stdout

    import pandas

    fetched = pandas.read_parquet(disk / "beliefs.parquet").sort_values(["variable", "state"])
    here = raybp.Engine(raybp.load(disk / "grid.raybp"), schedule="synchronous", max_rounds=4).marginals()
    expected = here.to_pandas().sort_values(["variable", "state"])
    assert_allclose(fetched["probability"], expected["probability"], atol=1e-12)


def test_cases_come_back_when_some_fail_and_names_stay_text(hosts, cli, cases):
    disk, name = hosts.laptop.disk, "a b'; $(touch x)"
    net = raybp.load(shutil.copy(cases / "farm.bif", disk / f"{name}.bif"))
    seen, asked = net.variables[:2]
    (disk / "cases.csv").write_text(f"{seen}\n{net.states(seen)[0]}\nnonsense\n")
    words = ["marginals", f"{name}.bif", asked, "--cases=cases.csv", "--format=csv", "--workers=1"]
    good, bad = csv.DictReader(cli("submit", "--installed", "--", *words, status=4).stdout.splitlines())
    expected = raybp.Engine(net).marginals(evidence={seen: net.states(seen)[0]})[asked]
    assert [float(good[f"{asked}={state}"]) for state in expected] == pytest.approx(list(expected.values()))
    assert "nonsense" in bad["error"]


def test_the_package_travels_with_more_than_100_mib_of_input(hosts, cli):
    disk = hosts.laptop.disk
    cli("generate", "ising", "--size=3", "--output=padded.raybp")
    (disk / "padded.raybp" / "notes.bin").write_bytes(os.urandom(101 * 2**20))
    (disk / "where.py").write_text("import raybp; raise ValueError(raybp.__file__)")
    done = cli("submit", "--", "logz", "padded.raybp", "--schedule=where.py", status=2)
    assert "Sent 101 MiB of 101 MiB." in done.stderr
    assert "working_dir_files" in done.stderr


PIPELINE = """
import shutil, sys, time, ray, raybp
from helper import doubled
from raybp.cluster.compat import waiting_requests
assert shutil.which("python") != sys.executable
with raybp.Cluster() as cluster:
    print("Holding.", file=sys.stderr, flush=True)
    result = raybp.Engine(raybp.load(sys.argv[1]), cluster=cluster).log_z()
    print(result.stats.actors, cluster.tasks(lambda: True).map(doubled, [(1,), (2,), (3,)]))
    while not waiting_requests()[1]:
        time.sleep(0.2)
    time.sleep(3)
open("value.txt", "w").write(open("notes/label.txt").read() + repr(result.value))
sys.exit(7)
"""


def test_a_users_script_and_a_command_share_the_hosts_and_both_finish(hosts, cli):
    disk, grid = hosts.laptop.disk, raybp.generate.ising(3)
    raybp.save(grid, disk / "shared.uai")
    (disk / "notes").mkdir()
    files = {"pipeline.py": PIPELINE, "helper.py": "def doubled(x): return 2 * x", "notes/label.txt": "Z: "}
    for name, text in files.items():
        (disk / name).write_text(text)
    words = ["--installed", "--detach", "--include=notes", "--", "python", "pipeline.py", "shared.uai"]
    first = cli("submit", *words).stdout.strip()
    wait_until(
        lambda: any(
            "Holding." in log.read_text() for log in hosts.head.disk.glob(f"ray/*/logs/*{first}.log")
        ),
        120,
        "it",
    )
    second = cli("submit", "--installed", "--", "logz", "shared.uai", "--workers=2", "--format=json")
    assert "other work holds too much of the cluster. Waiting up to 600 s" in second.stderr
    assert cli("jobs", "fetch", first, "--wait", status=7).stdout == "3 [2, 4, 6]\n"
    (written,) = (disk / first).iterdir()
    found = [float(written.read_text().removeprefix("Z: ")), json.loads(second.stdout)["log_z"]]
    assert found == pytest.approx([raybp.Engine(grid).log_z().value] * 2)


def test_a_job_is_listed_and_stopped(hosts, cli):
    raybp.save(raybp.generate.ising(3), hosts.laptop.disk / "small.uai")
    endless = ["--schedule=synchronous", "--tolerance=0", "--max-rounds=1000000000", "--workers=1"]
    job = cli("submit", "--installed", "--detach", "--", "logz", "small.uai", *endless).stdout.strip()
    wait_until(lambda: hosts.head.processes("-m raybp logz"), 120, "the job to start")
    assert "stopped" in cli("jobs", "stop", job).stdout
    assert "has no results" in cli("jobs", "fetch", job, status=1).stderr
    assert cli("jobs", "list").stdout.splitlines()[-1].split()[:2] == [job, "stopped"]
    wait_until(lambda: not any(host.processes(faults.ACTOR) for host in hosts.hosts), 60, "its actors to end")
    assert not list(hosts.head.disk.glob("raybp-job-*"))


@pytest.mark.parametrize(("fault", "last"), [("cut link", False), ("kill host", True)])
def test_a_fault_leaves_the_answer_as_it_was(hosts, fault, last):
    outcome = faults.run_trial(
        hosts, faults.Trial(fault, "synchronous", seed=1, patience=3), repairing=not last
    )
    assert outcome.error <= 1e-9 and outcome.recoveries >= 1 and outcome.resumed
