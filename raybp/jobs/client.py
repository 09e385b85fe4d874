"""Submits jobs, follows them, and fetches or deletes their results."""

import io
import json
import math
import os
import re
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import IO, Any

import raybp
from raybp.cli.console import without_uri_keys
from raybp.cli.paths import Place, check_apart
from raybp.display import size_text
from raybp.errors import ClusterError, FormatError, InputError, RunError, UnknownNameError
from raybp.files.paths import is_uri, without_secrets
from raybp.files.writing import binary_output
from raybp.jobs import archive
from raybp.jobs.dashboard import Dashboard, UnreachableError
from raybp.jobs.request import request_for
from raybp.quantities import check_number

_ANSWERED = {0: "succeeded", 3: "not converged", 4: "some cases failed"}
_POLL_SECONDS, _OUTAGE_SECONDS = 0.5, 60.0
_RAYS_OWN_LINE = re.compile(r"Running entrypoint for job |.*\tINFO \w+\.py:\d+ -- Runtime env is setting up")
_DELETE_SECONDS = 120.0
_PASSED_ON = ("RAYBP_PATIENCE", "RAYBP_WAIT", "RAYBP_STORAGE_WAIT")
_NEEDED = ["click", "msgpack", "numba", "numpy", "psutil", "pyarrow", "pymetis", "rich"]
# Sets $P to the Python that Ray's own workers run, which need not be on the PATH.
_FIND_PYTHON = (
    "P=$(cat /proc/$RAYBP_RAYLET/cmdline 2>/dev/null | tr '\\0' '\\n' "
    "| sed -n 's/^--python_worker_command=\\([^ ]*\\).*/\\1/p'); "
    '[ -x "$P" ] || P=$(command -v python || echo python3)'
)
# One line of Python that runs before the driver, which could not even be imported on a cluster that fails it.
_CLUSTER_CHECK = (
    "import sys; sys.version_info < (3, 11) and "
    'sys.exit("Error: raybp needs Python 3.11 or later, but the cluster has " + sys.version.split()[0] + "."); '
    f"from importlib.util import find_spec; missing = [n for n in {json.dumps(_NEEDED)} if not find_spec(n)]; "
    'missing and sys.exit("Error: The cluster lacks " + ", ".join(missing) + ". Install raybp on every node."); '
    f'import raybp; raybp.__version__ != "{raybp.__version__}" and '
    'sys.exit("Error: The cluster has raybp " + raybp.__version__ + '
    f'", but the job came from {raybp.__version__}. Drop --installed, or install the same on both.")'
)


@dataclass(frozen=True)
class Status:
    """How a job stands.

    state: pending, running, succeeded, not converged, some cases failed, failed or stopped.
    """

    id: str
    state: str
    command: str
    exit_status: int | None
    started: datetime
    seconds: float
    error: str | None  # Why it failed.
    is_script: bool = False

    @property
    def finished(self) -> bool:
        """Whether the job has ended, in any way."""
        return self.state not in ("pending", "running")

    @property
    def answered(self) -> bool:
        """Whether there are results to fetch. A script has them even if it failed."""
        has_run = self.is_script and self.state == "failed" and self.exit_status is not None
        return has_run or self.state in _ANSWERED.values()


@dataclass(frozen=True)
class Results:
    """What a fetch brought back."""

    exit_status: int  # 0, or as on the command line 3 or 4; or a script's own.
    text: str  # What the command printed.
    paths: list[Path]  # The files and folders that were written here.


class Job:
    """A job on a cluster. It runs on whether or not this object, or this machine, stays."""

    def __init__(self, id: str, dashboard: str | Dashboard | None = None) -> None:
        if not isinstance(id, str) or not re.fullmatch(r"[\w-]+", id, re.ASCII):
            raise InputError(
                f"{without_secrets(str(id))!r:.80} is not a job's id. `raybp jobs list` shows them."
            )
        self.id = id
        self._dashboard = dashboard if isinstance(dashboard, Dashboard) else Dashboard(dashboard)
        self._destinations: dict[str, Path] | None = None

    def __repr__(self) -> str:
        return f"<Job {self.id} at {self._dashboard.url}>"

    def status(self) -> Status:
        """Return how the job stands now."""
        return _status(self._dashboard, self._details())

    def logs(self) -> str:
        """Return the job's progress, notes and errors so far."""
        lines = self._dashboard.redacted(self._ask("GET", "/logs")["logs"]).splitlines(keepends=True)
        return "".join(without_uri_keys(line) for line in lines if not _RAYS_OWN_LINE.match(line))

    def follow(self) -> Iterator[str]:
        """Yield the log line by line until the job has ended."""
        seen = 0
        for status in self._statuses():
            log = _with_retries(self.logs)
            end = len(log) if status.finished else log.rfind("\n") + 1
            yield from log[seen:end].splitlines()
            seen = max(seen, end)

    def wait(self, timeout: float | None = None) -> Status:
        """Return the status once the job has ended, or when `timeout` seconds have passed."""
        check_number("timeout", timeout, "0 seconds or more", lambda x: x >= 0, optional=True)
        start = time.monotonic()
        limit = math.inf if timeout is None else timeout
        return next(each for each in self._statuses() if each.finished or time.monotonic() - start >= limit)

    def stop(self) -> Status:
        """End the job. A checkpoint that it has saved stays."""
        self._details()
        self._ask("POST", "/stop")
        return self.wait(_OUTAGE_SECONDS)

    def fetch(
        self, output: str | os.PathLike[str] | None = None, *, stdout: IO[bytes] | None = None
    ) -> Results:
        """Write the job's --output and --trace here, and return what it printed, or copy that to `stdout`.

        They go where the command said if this object submitted it, and otherwise into the current folder.
        output: another place for the --output, or for what was printed if there was none.
        """
        if output is not None and is_uri(output):
            raise InputError(
                "Results are fetched to a local path. For a URI, give it to the job as --output."
            )
        details = self._details()
        status = _status(self._dashboard, details)
        if not status.answered or status.exit_status is None:
            kind = InputError if status.exit_status == 2 else RunError
            raise kind(
                f"Job {self.id} has no results. Its state is {status.state}. {status.error or ''}".strip()
            )
        names = json.loads(details["metadata"]["outputs"])
        places = self._destinations or {option: Path(Path(name).name) for option, name in names.items()}
        places = places | ({} if output is None else {"output": Path(output)})
        check_apart(
            [Place("the job's input", path) for path in json.loads(details["metadata"].get("inputs", "[]"))],
            [Place(f"--{option}", str(path)) for option, path in places.items()],
        )
        for path in places.values():
            archive.check_destination(path)
        printed = io.BytesIO()
        with tempfile.TemporaryFile() as file:
            self._download(details["driver_node_id"], file)
            if output is None or "output" in names:
                paths = archive.unpack_results(file, places, stdout or printed)
            else:
                with binary_output(output) as stream:
                    paths = [Path(output), *archive.unpack_results(file, places, stream)]
        return Results(status.exit_status, printed.getvalue().decode(), paths)

    def delete(self) -> None:
        """Remove a finished job's results, log and record from the cluster.

        Its checkpoint stays, and so does whatever it wrote to a URI.
        """
        details = self._details()
        if not _status(self._dashboard, details).finished:
            raise InputError(f"Job {self.id} has not ended. Stop it first: raybp jobs stop {self.id}")
        if node := details.get("driver_node_id"):
            self._delete_files(node)
        self._ask("DELETE", "")

    def _delete_files(self, node: str) -> None:
        """Run a second job on the node that holds the files, since Ray's API cannot remove them."""
        cleaner = Job(_new_id(), self._dashboard)
        place = {"ray.io/node-id": node}
        _start(self._dashboard, cleaner.id, f"delete {self.id}", entrypoint_label_selector=place)
        deadline = time.monotonic() + _DELETE_SECONDS
        while (details := cleaner._ask("GET", ""))["status"] in ("PENDING", "RUNNING"):
            if time.monotonic() > deadline:
                cleaner._ask("POST", "/stop")
                raise ClusterError(f"The node that holds the results of job {self.id} does not answer.")
            time.sleep(_POLL_SECONDS)
        cleaner._ask("DELETE", "")
        if details["status"] != "SUCCEEDED":
            raise ClusterError(
                f"The results of job {self.id} could not be removed. {_cause(self._dashboard, details)}"
            )

    def _download(self, node: str, file: IO[bytes]) -> None:
        try:
            self._dashboard.download(node, archive.results_name(self.id), file)
        except ClusterError as error:
            raise ClusterError(f"The results of job {self.id} could not be fetched. {error}") from None
        except OSError as error:
            raise FormatError(
                f"{tempfile.gettempdir()}: Cannot hold the results. {error.strerror}."
            ) from None

    def _statuses(self) -> Iterator[Status]:
        while not (status := _with_retries(self.status)).finished:
            yield status
            time.sleep(_POLL_SECONDS)
        yield status

    def _details(self) -> dict[str, Any]:
        details = self._ask("GET", "")
        if not _is_ours(details):
            raise UnknownNameError(f"Job {self.id} was not submitted by raybp. Use `ray job` for it.")
        return details

    def _ask(self, method: str, path: str) -> Any:
        answer = self._dashboard.json(method, f"/api/jobs/{self.id}{path}")
        if answer is None:
            raise UnknownNameError(
                f"There is no job {self.id} at {self._dashboard.url}. `raybp jobs list` shows them."
            )
        return answer


def submit(
    arguments: Sequence[Any],
    dashboard: str | None = None,
    *,
    installed: bool = False,
    include: Sequence[str | os.PathLike[str]] = (),
    tell: Callable[[str], object] = lambda _: None,
) -> Job:
    """Start a command, given as a list of words, on all of a cluster's nodes. Its input files go with it.

    The words may also be "python", a script and its arguments. The files that it writes are fetched into a
    folder named after the job.
    include: further files and folders that a script opens, within the current folder.
    installed: use the raybp that is installed on the cluster, instead of sending this one.
    tell: is given a line on each step of the upload.
    """
    request = request_for(arguments, [include] if isinstance(include, str | os.PathLike) else include)
    server, name = Dashboard(dashboard), _new_id()
    if request.is_script:
        request.outputs["output"] = Path(name)
    for text in request.notes:
        tell(text)
    pieces = _send_request(server, name, request, tell)
    names = {option: os.path.basename(os.path.abspath(path)) for option, path in request.outputs.items()}
    metadata = {
        "raybp": raybp.__version__,
        "command": request.shown,
        "outputs": json.dumps(names),
        "inputs": json.dumps(
            [os.path.realpath(path) for path in request.inputs.values() if not request.is_script]
        ),
    } | ({"script": "yes"} if request.is_script else {})
    _start(server, name, f"run {name} {pieces}", installed, request.modules, metadata=metadata)
    job = Job(name, server)
    job._destinations = {option: path.absolute() for option, path in request.outputs.items()}
    return job


def list_jobs(dashboard: str | None = None) -> list[Status]:
    """Return the cluster's raybp jobs, oldest first."""
    server = Dashboard(dashboard)
    jobs = [_status(server, each) for each in server.json("GET", "/api/jobs/") or () if _is_ours(each)]
    return sorted(jobs, key=lambda job: job.started)


def _new_id() -> str:
    return f"raybp-{secrets.token_hex(5)}"


def _start(
    server: Dashboard,
    job: str,
    arguments: str,
    installed: bool = False,
    modules: dict[str, Path] | None = None,
    **fields: Any,
) -> None:
    """Submit a Ray job that runs raybp.jobs.driver. `arguments` reach a shell, so they hold no text of the user's."""
    settings = {key: os.environ[key] for key in _PASSED_ON if key in os.environ}
    # Ray hides this variable from a job, but fills it in here.
    settings["RAYBP_RAYLET"] = "${RAY_RAYLET_PID}"
    environment: dict[str, Any] = {"env_vars": settings}
    if not installed:
        environment["working_dir"], settings["RAYBP_SENT"] = _send_code(server, archive.own_files()), "1"
    if modules:
        environment["py_modules"] = [_send_code(server, modules)]
    entrypoint = (
        f"""{_FIND_PYTHON}; "$P" -c '{_CLUSTER_CHECK}' && exec "$P" -m raybp.jobs.driver {arguments}"""
    )
    submission = {"submission_id": job, "entrypoint": entrypoint, "runtime_env": environment}
    if server.json("POST", "/api/jobs/", json=submission | fields) is None:
        raise ClusterError(f"{server.url} does not take jobs.")


def _send_code(server: Dashboard, files: dict[str, Path]) -> str:
    package, content = archive.package(files)
    if not _hold(server, package):
        server.request("PUT", f"/api/packages/gcs/{package}", data=content)
    return f"gcs://{package}"


def _send_request(
    server: Dashboard, job: str, request: archive.JobRequest, tell: Callable[[str], object]
) -> int:
    names: list[str] = []
    with tempfile.TemporaryFile() as file:
        archive.pack_request(request, file)
        size = file.tell()
        file.seek(0)
        for piece in iter(partial(file.read, archive.PIECE_BYTES), b""):
            names.append(archive.piece_name(job, len(names)))
            for name in names:
                _hold(server, name)
            server.request("PUT", f"/api/packages/gcs/{names[-1]}", data=piece)
            if size > archive.PIECE_BYTES:
                tell(f"Sent {size_text(file.tell())} of {size_text(size)}.")
    return len(names)


def _hold(server: Dashboard, package: str) -> bool:
    """Return whether the cluster has a package. Asking also makes Ray keep it for ten more minutes."""
    return server.request("GET", f"/api/packages/gcs/{package}") is not None


def _with_retries(call: Callable[[], Any]) -> Any:
    deadline = time.monotonic() + _OUTAGE_SECONDS
    while True:
        try:
            return call()
        except UnreachableError as error:
            if time.monotonic() > deadline:
                raise UnreachableError(f"{error} The job may still be running.") from None
            time.sleep(4 * _POLL_SECONDS)


def _is_ours(details: dict[str, Any]) -> bool:
    return details.get("type") == "SUBMISSION" and "raybp" in (details.get("metadata") or {})


def _status(server: Dashboard, details: dict[str, Any]) -> Status:
    state, code = details["status"].lower(), details.get("driver_exit_code")
    is_script = "script" in details["metadata"]
    if state == "failed" and not is_script:  # To Ray, 3 and 4 are failures.
        state = _ANSWERED.get(code or 1, state)
    start, end = details["start_time"] / 1000, (details.get("end_time") or 0) / 1000
    return Status(
        details["submission_id"],
        state,
        details["metadata"]["command"],
        code,
        datetime.fromtimestamp(start).astimezone(),
        max((end or time.time()) - start, 0.0),
        _cause(server, details) if state == "failed" else None,
        is_script,
    )


def _cause(server: Dashboard, details: dict[str, Any]) -> str:
    """Return why a job failed: raybp's last error message, or else the last line of Ray's."""
    lines = server.redacted(details.get("message") or "").strip().splitlines() or ["Ray gives no cause."]
    error = next((line for line in reversed(lines) if line.startswith("Error: ")), lines[-1])
    return without_uri_keys(error.removeprefix("Error: "))
