"""This process's one connection to Ray: to a private local Ray, to an existing cluster, or the user's own.

Left alone, ray.init() listens on the machine's routable address and queries cloud metadata addresses.
A private Ray does neither, ignores Ray's environment variables, and needs a token that only this process
and Ray's own processes know.
"""

import atexit
import contextlib
import logging
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from raybp.cluster import compat
from raybp.errors import ClusterError, InputError

_CONNECT_SECONDS = 5.0
_JOIN_SECONDS = 60.0
_LONGEST_TEMPORARY_ROOT = 24  # Ray's socket paths, which lie below it, may have 107 bytes.
_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "none",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # It would print a native stack on a plain SIGTERM.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, Ray would upload the folder and rebuild the environment.
}
_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    # Ray frees results once a second, so the next ones would go to fresh pages, which triples the time to fetch them.
    "RAY_free_objects_period_milliseconds": "0",
    "RAY_worker_niceness": "0",  # At Ray's 15, actors starve on a busy machine and look frozen.
}
# The only RAY_ variables that reach a private Ray. Others could point it at a Redis server, a job's packages or a port.
_INHERITED = (
    "RAY_memory_monitor_refresh_ms",
    "RAY_memory_usage_threshold",
    "RAY_OBJECT_STORE_ALLOW_SLOW_STORAGE",
)

_lock = threading.RLock()
_current: "Connection | None" = None


class Connection:
    """The link to Ray that all open Clusters share. It ends when the last of them releases it."""

    def __init__(self, address: str | None, owned: bool) -> None:
        self.address = address
        self.private = owned and address is None
        self._owned, self._users, self._process = owned, 0, os.getpid()
        self._undo = contextlib.ExitStack()

    def release(self) -> None:
        """Give up one use of the connection."""
        with _lock:
            self._users -= 1
            if not self._users:
                self._end()

    def check_process(self) -> None:
        if self._process != os.getpid():
            raise ClusterError(
                "This process was forked from one that uses Ray, whose connection does not survive a fork. Start "
                "processes with the 'spawn' method, or answer here without a cluster."
            )

    def _end(self) -> None:
        global _current
        if _current is self and self._process == os.getpid():
            _current = None
            atexit.unregister(self._end)
            with _without_interrupts():
                self._undo.close()

    def _start(self, cpus: int) -> None:
        compat.check_hooks()
        undo, folder = self._undo, None
        undo.callback(compat.reread_settings)
        if self.private:
            short = len(tempfile.gettempdir()) <= _LONGEST_TEMPORARY_ROOT or os.name == "nt"
            folder = os.path.realpath(tempfile.mkdtemp(prefix="raybp-", dir=None if short else "/tmp"))
            undo.callback(shutil.rmtree, folder, ignore_errors=True)
            undo.enter_context(_reaper(folder))
        else:
            compat.reread_settings()
            _check_reachable(str(self.address))
        undo.enter_context(compat.logs_on_stderr())
        thread = _RayInitThread(self.address, folder, cpus)
        undo.callback(thread.stop)
        thread.start_ray()


def job_address() -> str | None:
    """Return the cluster of the Ray job that runs this program, unless the program has a Ray already."""
    _check_process()
    in_job = users_setting("RAY_JOB_CONFIG_JSON_ENV_VAR") and not is_initialized()
    return (users_setting("RAY_ADDRESS") or "auto") if in_job else None


def connect(address: str | None, cpus: int) -> Connection:
    """Return the connection, making it if need be. With no address, start a private Ray with `cpus` CPUs."""
    global _current
    _check_process()
    _refuse_ray_client((users_setting("RAY_ADDRESS") if address == "auto" else address) or "")
    with _lock:
        if _current is not None and not (_current._owned or is_initialized()):
            _current = None  # The user has shut down the Ray that they had started.
        if _current is None:
            users_own = is_initialized()
            known = sys.modules["ray"].get_runtime_context().gcs_address if users_own else address
            connection = _current = Connection(known, owned=not users_own)
            if not users_own:
                try:
                    connection._start(cpus)
                except BaseException:
                    connection._end()
                    raise
                atexit.register(connection._end)  # Registered after Ray's own handler, so that it runs first.
        if address not in (None, "auto") and _resolved(address) != _resolved(_current.address):
            present = _current.address or "a private local Ray"
            raise ClusterError(
                f"This process is already connected to {present}, and Ray allows only one connection."
            )
        _current._users += 1
        return _current


def users_setting(name: str) -> str:
    """Return an environment variable as the user set it, and never as a starting private Ray has it."""
    with _lock:
        return os.environ.get(name, "")


def _check_process() -> None:
    """Refuse a forked child, in which any call to Ray would hang."""
    if _current is not None:
        _current.check_process()


def is_initialized() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def _refuse_ray_client(address: str) -> None:
    if address.startswith("ray://") or (
        "ray" in sys.modules and sys.modules["ray"].util.client.ray.is_connected()
    ):
        raise InputError(
            "raybp does not run through Ray Client (ray://): its driver must be on one of the cluster's nodes. Run "
            "this program there as a job: raybp submit --dashboard http://HEAD:8265 -- python SCRIPT.py"
        )


def _resolved(address: str | None) -> str | None:
    return address and address.replace("localhost:", "127.0.0.1:")


def _check_reachable(address: str) -> None:
    """Ray would retry for minutes if nobody answers there, or the token is wrong."""
    if address == "auto":
        return
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port or "://" in address:
        raise InputError(
            f"A cluster's address is the head's HOST:PORT, as in 10.0.0.5:6379, or 'auto'; not {address!r}."
        )
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except OSError as error:
        raise ClusterError(f"No Ray cluster answers at {address}: {error.strerror or error}.") from None
    _check_auth(address)


def _check_auth(address: str) -> None:
    import grpc
    from ray.exceptions import AuthenticationError

    try:
        compat.ask_head(address, _JOIN_SECONDS / 2)
    except (grpc.RpcError, AuthenticationError) as error:
        if isinstance(error, grpc.RpcError) and error.code() != grpc.StatusCode.UNAUTHENTICATED:
            raise ClusterError(
                f"{address} accepts connections, but does not answer as a Ray head. Its port is usually 6379."
            ) from None
        raise ClusterError(
            f"The Ray cluster at {address} refused this process's token, or its lack of one. Set "
            "RAY_AUTH_MODE as it is on the cluster and, if that is 'token', put its token in RAY_AUTH_TOKEN."
        ) from None


@contextlib.contextmanager
def _ray_environment(private: bool) -> Iterator[None]:
    """Set the environment in which Ray starts, and restore the user's afterwards."""
    settings: dict[str, str | None] = dict(_QUIET)
    if private:
        hidden = [name for name in os.environ if name.startswith("RAY_") and name not in _INHERITED]
        settings = dict.fromkeys(hidden) | settings | _PRIVATE | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
    before = {name: os.environ.get(name) for name in settings}
    try:
        _update_environment(settings)
        compat.reread_settings()
        yield
    finally:
        _update_environment(before)


def _update_environment(settings: dict[str, str | None]) -> None:
    for name, value in settings.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextlib.contextmanager
def _reaper(folder: str) -> Iterator[None]:
    """Run a process that ends Ray and removes its folder if this one is killed before it can."""
    with subprocess.Popen(
        [sys.executable, "-P", Path(__file__).with_name("reaper.py"), folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as reaper:
        try:
            yield
        finally:
            reaper.kill()


@contextlib.contextmanager
def _without_interrupts() -> Iterator[None]:
    """A second Ctrl-C must not leave Ray half stopped."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is None:
        yield
        return
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


class _RayInitThread:
    """Calls ray.init() on a thread of its own and keeps that thread alive.

    A local Ray dies with the thread that started it. On the main thread, init would also replace the
    SIGTERM handler, and Ctrl-C could cut it short between starting a process and recording it.
    """

    def __init__(self, address: str | None, folder: str | None, cpus: int) -> None:
        """folder: where a private Ray keeps its files, or None to join the cluster at `address`."""
        self._address, self._folder, self._cpus = address, folder, cpus
        self._started, self._stopping = threading.Event(), threading.Event()
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._run, name="raybp-ray", daemon=True)

    def start_ray(self) -> None:
        """Start or join Ray, and wait until that is done."""
        self._thread.start()
        if not self._started.wait(None if self._folder else _JOIN_SECONDS):
            raise ClusterError(f"{self._address} accepts connections, but does not answer as a Ray head.")
        if self._error is not None:
            action = "start" if self._folder else f"join {self._address}"
            raise ClusterError(
                f"Ray could not {action}: {str(self._error).strip() or type(self._error).__name__}"
            ) from self._error

    def stop(self) -> None:
        """Shut Ray down, and let the thread end."""
        if self._thread.ident and self._started.wait(None if self._folder else 0):
            processes = self._processes() if self._folder else []
            compat.import_ray().shutdown()
            for process in processes:  # Workers and agents would otherwise outlive their raylet by seconds.
                with contextlib.suppress(psutil.Error):
                    process.kill()
            psutil.wait_procs([process for process in processes if _is_running(process)], timeout=1)
        self._stopping.set()

    def _run(self) -> None:
        try:
            with _ray_environment(private=self._folder is not None):
                if self._folder:
                    compat.init_private(self._folder, num_cpus=self._cpus, logging_level=logging.ERROR)
                else:
                    compat.import_ray().init(self._address, logging_level=logging.ERROR)
        except BaseException as error:
            self._error = error
        self._started.set()
        self._stopping.wait()

    def _processes(self) -> list[psutil.Process]:
        """Return the children that were given this Ray's own folder, and their descendants."""
        found = []
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.Error):
                if any(str(self._folder) in argument for argument in child.cmdline()):
                    found += [child, *child.children(recursive=True)]
        return found


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
