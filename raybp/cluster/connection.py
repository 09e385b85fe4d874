"""This process's one connection to Ray: to a private local Ray, to an existing cluster, or the user's own.

Left alone, ray.init() listens on the machine's routable address and queries cloud metadata addresses.
A private Ray does neither, and needs a token that only this process and its children know.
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
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

import psutil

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
    "RAY_worker_niceness": "0",  # At Ray's 15, actors starve on a busy machine and look frozen.
}

_REPORTED_BY_US = ("A worker died or was killed", "The node with node id")

_lock = threading.RLock()
_current: "Connection | None" = None


class Connection:
    """Shared by all open Clusters, and ended with the last."""

    def __init__(self, address: str | None, owned: bool) -> None:
        self.address = address
        self.private = owned and address is None
        self._owned, self._users, self._process = owned, 0, os.getpid()
        self._undo = contextlib.ExitStack()

    def release(self) -> None:
        with _lock:
            self._users -= 1
            if not self._users:
                self._end()

    def _end(self) -> None:
        global _current
        if _current is self and self._process == os.getpid():
            _current = None
            atexit.unregister(self._end)
            with _without_interrupts():
                self._undo.close()

    def _start(self, cpus: int) -> None:
        undo = self._undo
        settings = _QUIET | (_PRIVATE | {"RAY_AUTH_TOKEN": secrets.token_hex(32)} if self.private else {})
        import_ray()
        undo.callback(_reread_settings)
        undo.enter_context(_environment(settings))
        _reread_settings()
        options: dict[str, Any] = {"address": self.address, "logging_level": logging.ERROR}
        if self.private:
            short = len(tempfile.gettempdir()) <= _LONGEST_TEMPORARY_ROOT or os.name == "nt"
            folder = os.path.realpath(tempfile.mkdtemp(prefix="raybp-", dir=None if short else "/tmp"))
            undo.callback(shutil.rmtree, folder, ignore_errors=True)
            undo.enter_context(_janitor(folder))
            options |= {
                "address": "local",
                "num_cpus": cpus,
                "num_gpus": 0,
                "include_dashboard": False,
                "_temp_dir": folder,
            }
        else:
            _check_reachable(str(self.address))
        undo.enter_context(_ray_logs_on_stderr())
        keeper = _Keeper(options, self.private)
        undo.callback(keeper.stop)
        keeper.start_ray()


def connect(address: str | None, cpus: int) -> Connection:
    global _current
    with _lock:
        if _current is not None and not (_current._owned or sys.modules["ray"].is_initialized()):
            _current = None  # The user has shut down the Ray that they had started.
        if _current is None:
            users_own = "ray" in sys.modules and sys.modules["ray"].is_initialized()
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


def import_ray() -> Any:
    try:
        import ray
    except ImportError as error:
        raise ClusterError(f"Ray could not be imported: {error}") from error
    return ray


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
    _check_welcome(address)


def _check_welcome(address: str) -> None:
    import grpc
    from ray._private.grpc_utils import init_grpc_channel
    from ray.exceptions import AuthenticationError

    with init_grpc_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            channel.unary_unary("/ray.rpc.NodeInfoGcsService/GetClusterId")(b"", timeout=_JOIN_SECONDS / 2)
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
def _environment(settings: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextlib.contextmanager
def _janitor(folder: str) -> Iterator[None]:
    """Have Ray cleared away even if a signal ends this process before it can tidy up."""
    with subprocess.Popen(
        [sys.executable, "-P", Path(__file__).with_name("janitor.py"), folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as janitor:
        try:
            yield
        finally:
            janitor.kill()


def _ray_logs_on_stderr() -> contextlib.AbstractContextManager[Any]:
    """Ray prints its warnings and its workers' output on standard output, where results go."""
    from ray._private import worker

    show: Any = worker.print_worker_logs

    def on_stderr(batch: dict[str, Any], _: object, ignore_prefix: bool = False) -> None:
        lines = [line for line in batch["lines"] if not line.startswith(_REPORTED_BY_US)]
        show(batch | {"lines": lines}, sys.stderr, ignore_prefix)

    return mock.patch.object(worker, "print_worker_logs", on_stderr)


def _reread_settings() -> None:
    """Ray reads these from the environment once, when it is imported."""
    from ray._private import ray_constants
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    several_machines = not ray_constants.IS_WINDOWS_OR_OSX
    ray_constants.ENABLE_RAY_CLUSTER = ray_constants.env_bool(
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", several_machines
    )
    ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = ray_constants.env_bool(
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV", True
    )
    ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER = ray_constants.env_bool(
        "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", False
    )
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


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


class _Keeper:
    """Calls ray.init() on a thread of its own and keeps that thread alive.

    A local Ray dies with the thread that started it. On the main thread, init would also replace the
    SIGTERM handler, and Ctrl-C could cut it short between starting a process and recording it.
    """

    def __init__(self, options: dict[str, Any], private: bool) -> None:
        self._options, self._private = options, private
        self._started, self._stopping = threading.Event(), threading.Event()
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._keep, name="raybp-ray", daemon=True)

    def start_ray(self) -> None:
        self._thread.start()
        if not self._started.wait(None if self._private else _JOIN_SECONDS):
            raise ClusterError(
                f"{self._options['address']} accepts connections, but does not answer as a Ray head."
            )
        if self._error is not None:
            action = "start" if self._private else f"join {self._options['address']}"
            raise ClusterError(
                f"Ray could not {action}: {str(self._error).strip() or type(self._error).__name__}"
            ) from self._error

    def stop(self) -> None:
        if self._thread.ident and self._started.wait(None if self._private else 0):
            processes = self._processes() if self._private else []
            import_ray().shutdown()
            for process in processes:  # Workers and agents would otherwise outlive their raylet by seconds.
                with contextlib.suppress(psutil.Error):
                    process.kill()
            psutil.wait_procs([process for process in processes if _is_running(process)], timeout=1)
        self._stopping.set()

    def _keep(self) -> None:
        from ray._private.node import Node

        # The dashboard process is the one that queries cloud metadata, even when it serves no dashboard.
        # The monitor is the autoscaler's, and would only slow the start.
        skipped = mock.patch.multiple(Node, start_api_server=mock.DEFAULT, start_monitor=mock.DEFAULT)
        with skipped if self._private else contextlib.nullcontext():
            try:
                import_ray().init(**self._options)
            except BaseException as error:
                self._error = error
        self._started.set()
        self._stopping.wait()

    def _processes(self) -> list[psutil.Process]:
        """Return the children that were given this Ray's own folder, and their descendants."""
        found = []
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.Error):
                if any(self._options["_temp_dir"] in argument for argument in child.cmdline()):
                    found += [child, *child.children(recursive=True)]
        return found


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
