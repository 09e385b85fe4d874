"""A private Ray under its own settings, on a sealed host that has a second network interface."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from rigging import rig, wait_until

pytestmark = pytest.mark.skipif(rig.obstacle() is not None, reason=str(rig.obstacle()))

QUERY = """
import sys, raybp
def hold(progress):
    print("running", flush=True)
    {hold}
cluster = raybp.Cluster(1)
raybp.Engine(raybp.generate.ising(3), method="bp", cluster=cluster, callback=hold).marginals()
"""
WAITING = QUERY.format(hold="sys.stdin.read()")

INTRUDER = """
import os, sys, raybp
for token in (None, "0" * 64):
    os.environ.update({"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token} if token else {})
    try:
        raybp.Cluster(address=sys.argv[1])
    except raybp.ClusterError as error:
        print(repr(str(error)))
"""

# As in a Ray job that asks for a private Ray, on a cluster that keeps its state in Redis.
# Nothing listens on port 1 of the sealed host.
IN_A_JOB = """
import os, threading, raybp
os.environ.update(
    RAY_ADDRESS="127.0.0.1:1",
    RAY_REDIS_ADDRESS="127.0.0.1:1",
    RAY_JOB_CONFIG_JSON_ENV_VAR='{"runtime_env": {"working_dir": "gcs://_ray_pkg_gone.zip"}, "metadata": {}}',
    RAY_RUNTIME_ENV_HOOK="no.such.hook",
    RAY_AUTH_TOKEN="the-users-own",
)
def settings():
    return {name: value for name, value in os.environ.items() if name.startswith("RAY_")}
import ray
try:
    raybp.Cluster(1)
except raybp.ClusterError as error:
    print(error)
before = settings()
with raybp.Cluster(1, address="local") as cluster:
    assert raybp.Engine(raybp.generate.ising(3), cluster=cluster).marginals().stats.actors == 1
    assert settings() == before  # So a dashboard, or a child process, gets the user's token and not the private one.

    # Closing it from another thread ends a query, which must not then start a Ray of the default kind.
    endless = {"schedule": "synchronous", "tolerance": 0, "max_rounds": 10**9}
    closer = threading.Thread(target=cluster.close)
    engine = raybp.Engine(
        raybp.generate.ising(3), cluster=cluster, callback=lambda _: closer.ident or closer.start(), **endless
    )
    try:
        engine.marginals()
    except raybp.ClusterError as error:
        print(error)
    closer.join()
    assert not ray.is_initialized()
"""

USERS_OWN = """
import ray, raybp
ray.init(num_cpus=2, include_dashboard=False)
session = ray.get_runtime_context().get_job_id()
with raybp.Cluster() as cluster:
    engine = raybp.Engine(raybp.generate.ising(3), cluster=cluster)
    result = engine.marginals()
    assert (cluster.is_private, result.stats.actors) == (False, 2)
assert ray.is_initialized() and ray.get_runtime_context().get_job_id() == session
assert ray.get(ray.put(7)) == 7
try:
    raybp.Cluster(3)
except raybp.ClusterError as error:  # No node will join this Ray, so there is nothing to wait for.
    assert int(str(error).partition("has 2 CPUs, after a wait of ")[2].split()[0]) < 30
try:
    engine.marginals()
except raybp.ClusterError as error:
    print(error)
ray.shutdown()
assert abs(result[0][0] - raybp.Engine(raybp.generate.ising(3)).marginals()[0][0]) < 1e-12
"""


@pytest.fixture
def host():
    """Its home folder stops Ray's metadata query. Every other setting is left to raybp."""
    with tempfile.TemporaryDirectory(prefix="rig", dir="/tmp") as root:
        box = rig.Host(
            "alone", 1, Path(root), {k: v for k, v in os.environ.items() if not k.startswith("RAY_")}
        )
        box.quiet = {
            name: box.environment.pop(name) for name in list(box.environment) if name.startswith("RAY_")
        }
        try:
            link = f"ip link add eth0 type veth peer name far; ip address add {box.ip}/24 dev eth0"
            box.check("sh", "-ec", f"{link}; ip link set eth0 up; ip link set far up")
            yield box
        finally:
            box.close()


def start(host, script):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    # A shell makes its background jobs, and so their children, ignore Ctrl-C.
    as_at_a_terminal = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    return host.start(sys.executable, "-c", as_at_a_terminal + script + "# the driver", **pipes)


def signal_driver(host, number):
    (driver,) = [each for each in host.processes("# the driver") if each.cmdline()[0] == sys.executable]
    driver.send_signal(number)


def left_behind(host):
    return [" ".join(each.cmdline())[:80] for each in host.processes()] + list(host.disk.glob("ray*/"))


def check_sealed(host):
    """Return the address of the Ray head."""
    listeners = [line.split()[3] for line in host.check("ss", "-Hltn").splitlines()]
    assert len(listeners) > 3
    assert {each.rpartition(":")[0] for each in listeners} <= {"127.0.0.1", "[::ffff:127.0.0.1]", "[::1]"}
    assert not host.processes("dashboard/dashboard.py") and not host.processes("ray-dashboard")
    (head,) = host.processes("gcs/gcs_server")
    for process in (head, *host.processes("raylet/raylet")):
        settings = process.environ()
        assert settings["RAY_AUTH_MODE"] == "token" and len(settings["RAY_AUTH_TOKEN"]) == 64
        assert (settings["RAY_USAGE_STATS_ENABLED"], settings["RAY_USAGE_STATS_REPORT_URL"]) == ("0", "none")
    assert not host.processes(settings["RAY_AUTH_TOKEN"]) and not (host.disk / ".ray" / "auth_token").exists()
    (line,) = [line for line in host.check("ss", "-Hltnp").splitlines() if '"gcs_server"' in line]
    return f"127.0.0.1:{line.split()[3].rpartition(':')[2]}"


def test_it_is_sealed_needs_its_token_and_ends_with_ctrl_c(host):
    driver = start(host, WAITING)
    assert driver.stdout.readline() == "running\n"
    refusals = host.run(
        sys.executable, "-c", INTRUDER, check_sealed(host), env=host.quiet
    ).stdout.splitlines()
    assert len(refusals) == 2 and all("RAY_AUTH_TOKEN" in each for each in refusals)
    signal_driver(host, signal.SIGINT)
    driver.wait(60)
    assert not left_behind(host)
    assert "KeyboardInterrupt" in driver.communicate()[1]


def test_it_is_sealed_when_ray_was_imported_first_and_ends_with_sigterm(host):
    driver = start(host, "import ray" + WAITING)
    assert driver.stdout.readline() == "running\n"
    check_sealed(host)
    signal_driver(host, signal.SIGTERM)
    driver.communicate(timeout=60)
    wait_until(lambda: not left_behind(host), 60, "Ray's processes and folder to go")


def test_nothing_is_left_after_ctrl_c_twice_during_the_start(host):
    driver = start(host, WAITING)
    for process in ("gcs/gcs_server", "raylet/raylet"):
        wait_until(lambda process=process: host.processes(process), 60, process)
        signal_driver(host, signal.SIGINT)
    assert driver.communicate(timeout=60)[0] == ""
    assert not left_behind(host)


def test_nothing_is_left_after_a_kill_during_the_start(host):
    driver = start(host, WAITING)
    wait_until(
        lambda: len(host.processes("_worker.py")) > 1, 60, "a worker, besides the raylet that names it"
    )
    signal_driver(host, signal.SIGKILL)
    driver.communicate(timeout=60)
    wait_until(lambda: not left_behind(host), 30, "Ray's processes and folder to go")


def test_nothing_is_left_after_an_error_and_ray_prints_nothing_among_results(host):
    script = QUERY.format(hold="hold.calls = getattr(hold, 'calls', 0) + 1; 1 / (2 - hold.calls); input()")
    driver = start(host, script)
    assert driver.stdout.readline() == "running\n"
    assert host.signal(signal.SIGKILL, "ray::ShardActor") == 1
    printed, errors = driver.communicate("\n", timeout=120)
    assert printed == "running\n"
    assert "Recovering" in errors and "ZeroDivisionError" in errors
    assert not left_behind(host)


def test_the_users_environment_neither_steers_it_nor_receives_its_token(host):
    done = host.run(sys.executable, "-c", IN_A_JOB)
    assert done.returncode == 0, done.stderr
    joining, closing = done.stdout.splitlines()
    assert "No Ray cluster answers at 127.0.0.1:1" in joining and "closed" in closing
    assert not left_behind(host)


def test_a_users_own_ray_is_used_and_left_alone(host):
    done = host.run(
        sys.executable, "-c", USERS_OWN, env=host.quiet | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    )
    assert (done.returncode, done.stdout) == (0, "This cluster has been closed.\n"), done.stderr
