"""A Ray head and workers as separate hosts on this machine, sealed from every other network. Needs root.

    sudo python cluster/rig.py --workers 2 --delay 5 -- raybp submit -- marginals alarm.bif

Each host has its own network, process, mount and name spaces, and its own disk. A further host, the laptop,
runs no Ray. No host has a route off the rig's bridge. The namespaces have no names to clash with another
rig's, and all that runs in them ends with this process.
"""

import argparse
import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import psutil

SUBNET = "192.0.2"  # Reserved for documentation, so no real host has one of these addresses.
TOOLS = ("unshare", "nsenter", "ip", "nft")
DELAY_TOOLS = ("vde_switch", "wirefilter")
_START_SECONDS = 180
_RAY = Path(sys.executable).with_name("ray")
_AS_A_SERVICE = {"PATH": "/usr/bin:/bin"}  # As under systemd, Ray's own Python is not on the PATH.
_DRAIN = """
import sys, time, ray
from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION as PREEMPTION
head = ray._raylet.GcsClient(sys.argv[1])
for node in head.get_all_node_info().values():
    if node.node_manager_address == sys.argv[2] and node.state == node.ALIVE:
        assert head.drain_node(node.node_id.hex(), PREEMPTION, "", int(time.time() + 600) * 1000)[0]
"""
_INIT = (
    "import signal, sys; signal.signal(signal.SIGCHLD, signal.SIG_IGN); print(flush=True); sys.stdin.read()"
)
_CUTS = """
table inet rig {
    set cut { type ipv4_addr; }
    chain in { type filter hook input priority 0; ip saddr @cut drop; }
}
"""


def obstacle(tools: tuple[str, ...] = TOOLS) -> str | None:
    """Return why no rig can run here, or None."""
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        return f"The rig needs {', '.join(missing)}. cluster/README.md lists the packages."
    if subprocess.run(
        ["unshare", "--net", "--pid", "--fork", "--mount-proc", "true"], capture_output=True
    ).returncode:
        return "The rig needs root, to make namespaces."
    return None


def quiet_ray(home: Path) -> dict[str, str]:
    """Return the environment in which Ray reports nothing and asks no cloud for metadata."""
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")  # Ray skips the query when it finds this.
    return {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "none",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    }


def wait_until(condition: Callable[[], Any], seconds: float, what: str) -> Any:
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds} s for {what}.")
        time.sleep(0.1)
    return found


class Box:
    """A set of namespaces, held open by a process that ends when this one does."""

    def __init__(self, environment: dict[str, str]) -> None:
        self.environment, self.folder = environment, Path("/")
        spaces = ["--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
        self._holder = subprocess.Popen(
            ["unshare", *spaces, sys.executable, "-ISc", _INIT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        assert self._holder.stdout is not None
        self._holder.stdout.readline()
        self.pid = psutil.Process(self._holder.pid).children()[0].pid
        self.check("ip", "link", "set", "lo", "up")

    def start(self, *command: object, env: dict[str, str] | None = None, **options: Any) -> subprocess.Popen:
        enter = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--pid", "--mount"]
        return subprocess.Popen(
            [*enter, "env", f"--chdir={options.pop('cwd', self.folder)}", *map(str, command)],
            env=self.environment | (env or {}),
            text=True,
            **options,
        )

    def run(
        self, *command: object, timeout: float = _START_SECONDS, **options: Any
    ) -> subprocess.CompletedProcess:
        # Files, not pipes: a daemon that the command leaves behind would hold a pipe open.
        with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
            process = self.start(*command, stdin=subprocess.DEVNULL, stdout=out, stderr=err, **options)
            status = process.wait(timeout)
            out.seek(0)
            err.seek(0)
            return subprocess.CompletedProcess(command, status, out.read(), err.read())

    def check(self, *command: object) -> str:
        done = self.run(*command)
        if done.returncode:
            raise RuntimeError(f"{' '.join(map(str, command))} failed: {done.stdout}{done.stderr}")
        return done.stdout

    def processes(self, containing: str = "") -> list[psutil.Process]:
        """Return the live processes in this box whose command line contains some text."""
        space, found = os.readlink(f"/proc/{self.pid}/ns/pid"), []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                inside = process.pid != self.pid and os.readlink(f"/proc/{process.pid}/ns/pid") == space
                if inside and process.cmdline() and containing in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def signal(self, number: int, containing: str = "") -> int:
        """Signal those processes, and return how many there were."""
        processes = self.processes(containing)
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)
        return len(processes)

    def close(self) -> None:
        self._holder.communicate()


class Host(Box):
    """Seen from inside, its disk is at `folder`, the same path on every host. From outside it is at `disk`."""

    def __init__(self, name: str, number: int, root: Path, environment: dict[str, str]) -> None:
        self.name, self.link, self.ip, self.disk = name, f"link{number}", f"{SUBNET}.{number}", root / name
        self.disk.mkdir()
        super().__init__(environment | quiet_ray(self.disk) | {"HOME": str(root), "TMPDIR": str(root)})
        (self.disk / "hosts").write_text(f"127.0.0.1 localhost\n{self.ip} {name}\n")
        (self.disk / "rules").write_text(_CUTS)
        self.check(
            "sh",
            "-ec",
            'hostname "$1"; nft -f "$2/rules"; mount --bind "$2/hosts" /etc/hosts; mount --bind "$2" "$3"',
            *("sh", name, self.disk, root),
        )
        self.folder = root

    def kill(self) -> None:
        """End all that runs on the host, with no chance to say goodbye."""
        wait_until(lambda: not self.signal(signal.SIGKILL), 30, f"{self.name} to die")


class Rig:
    def __init__(self, workers: int = 2, cpus: int = 1, dashboard: bool = True) -> None:
        self._cpus, self._serves_jobs = cpus, dashboard
        self.token = secrets.token_hex(32)
        self.address, self.dashboard = f"{SUBNET}.1:6379", f"http://{SUBNET}.1:8265"
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("RAY_") and not name.lower().endswith("_proxy")
        }
        self._environment = inherited | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "RAY_worker_niceness": "0",  # Or other work on this machine would starve every host at once.
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self.token,
            "RAYBP_DASHBOARD": self.dashboard,
        }
        with contextlib.ExitStack() as stack:
            # Short, because Ray's socket paths lie below it and may have only 107 bytes.
            self._root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rig", dir="/tmp")))
            self._switch = Box(self._environment)
            stack.callback(self._switch.close)
            self._switch.check("sh", "-ec", "ip link add lan type bridge; ip link set lan up")
            names = ["head", *(f"worker{i}" for i in range(1, workers + 1)), "laptop"]
            *self.hosts, self.laptop = [self._add(name, i, stack) for i, name in enumerate(names, 1)]
            self.head, *self.workers = self.hosts
            self.start_ray(self.head)
            self.start_ray(*self.workers)
            self._undo = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._undo.close()

    def start_ray(self, *hosts: Host, tries: int = 3) -> None:
        """Start Ray on hosts that are new, or have been killed."""
        starting = []
        for host in hosts:
            options = [f"--node-ip-address={host.ip}", f"--num-cpus={self._cpus}", "--num-gpus=0"]
            options += ["--object-store-memory=300000000", "--disable-usage-stats"]
            if host is self.head:
                options += ["--head", "--dashboard-host", host.ip, f"--include-dashboard={self._serves_jobs}"]
            else:
                options += ["--address", self.address]
            with (host.disk / "ray.log").open("w") as log:
                starting.append(
                    host.start(_RAY, "start", *options, env=_AS_A_SERVICE, stdout=log, stderr=log)
                )
        for host, process in zip(hosts, starting, strict=True):
            if not process.wait(_START_SECONDS):
                continue
            if tries == 1:
                raise RuntimeError(f"Ray did not start on {host.name}: {(host.disk / 'ray.log').read_text()}")
            host.kill()  # Ray allows a node 30 s to come up, which a busy machine can miss.
            self.start_ray(host, tries=tries - 1)

    def cut(self, host: Host, *others: Host) -> None:
        """Drop all packets between a host and some others, by default all."""
        for other in others or [each for each in (*self.hosts, self.laptop) if each is not host]:
            host.check("nft", f"add element inet rig cut {{ {other.ip} }}")
            other.check("nft", f"add element inet rig cut {{ {host.ip} }}")

    def drain(self, host: Host) -> None:
        """Give a host ten minutes' notice of preemption."""
        self.head.check(sys.executable, "-c", _DRAIN, self.address, host.ip)

    def heal(self) -> None:
        """Undo every cut."""
        for host in (*self.hosts, self.laptop):
            host.check("nft", "flush set inet rig cut")

    def delay(self, host: Host, milliseconds: float, jitter: float = 0.0) -> None:
        """Delay each packet to and from a host, from now on. Call this once a host."""
        script = """
            for end in a b; do ip tuntap add "$1$end" mode tap; ip link set "$1$end" up; done
            ip link add "$1-slow" type bridge; ip link set "$1-slow" up
            vde_switch --daemon --hub --tap "$1a" --sock "$2"
            setsid -f sh -c 'sleep infinity | wirefilter -v "$0" -d "$1"' "$2:tap://$1b" "$3"
            ip link set "$1a" master "$1-slow"; ip link set "$1b" master lan; ip link set "$1" master "$1-slow"
        """
        self._switch.check(
            "sh", "-ec", script, "sh", host.link, self._root / host.link, f"{milliseconds}+{jitter}"
        )

    def _add(self, role: str, number: int, stack: contextlib.ExitStack) -> Host:
        host = Host(f"{self._root.name.replace('_', '0')}-{role}", number, self._root, self._environment)
        stack.callback(host.close)
        pair = [
            "ip",
            "link",
            "add",
            host.link,
            "type",
            "veth",
            "peer",
            "name",
            "eth0",
            "netns",
            str(host.pid),
        ]
        subprocess.run(["nsenter", f"--target={self._switch.pid}", "--net", *pair], check=True)
        self._switch.check("ip", "link", "set", host.link, "master", "lan", "up")
        host.check("sh", "-ec", f"ip address add {host.ip}/24 dev eth0; ip link set eth0 up")
        return host


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--workers", type=int, default=2, help="hosts besides the head (default: 2)")
    parser.add_argument("--cpus", type=int, default=1, help="per host (default: 1)")
    parser.add_argument("--delay", type=float, default=0, help="milliseconds each way on every worker's link")
    parser.add_argument("command", nargs="*", help="run on the laptop, in this folder (default: a shell)")
    given = parser.parse_args()
    if reason := obstacle(TOOLS + DELAY_TOOLS * bool(given.delay)):
        sys.exit(reason)
    with Rig(given.workers, given.cpus) as rig:
        for worker in rig.workers if given.delay else ():
            rig.delay(worker, given.delay)
        print(f"{len(rig.hosts)} hosts are up. RAYBP_DASHBOARD is {rig.dashboard}.", file=sys.stderr)
        status = rig.laptop.start(*given.command or ["bash"], cwd=Path.cwd()).wait()
    sys.exit(status)


if __name__ == "__main__":
    main()
