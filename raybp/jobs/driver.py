"""A job's entry point on the cluster: unpack the request, run its command, and pack the results.

The user's arguments arrive inside the request and go to the command as a list. No shell ever sees them.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from raybp.cluster import compat
from raybp.cluster.connection import connect
from raybp.errors import ClusterError, RaybpError
from raybp.jobs import archive
from raybp.jobs.scripts import collect_written, stamps_of

_ANSWERED = (0, 3, 4)


@contextlib.contextmanager
def _connected() -> Iterator[None]:
    connection = connect(os.environ["RAY_ADDRESS"], 0)
    try:
        yield
    finally:
        connection.release()


def _log_name(job: str) -> str:
    return f"job-driver-{job}.log"


def _receive(job: str, pieces: int, folder: Path) -> None:
    """Unpack the request into `folder`."""
    with tempfile.TemporaryFile() as file:
        for number in range(pieces):
            piece = compat.take_package(archive.piece_name(job, number))
            if piece is None:
                raise ClusterError("Ray dropped the job's input files before it started. Submit it again.")
            file.write(piece)
        zipfile.ZipFile(file).extractall(folder)


def _command(request: dict[str, Any]) -> list[str]:
    name, *rest = request["arguments"]
    if request["is_script"]:
        return [sys.executable, "--", name, *rest]
    options = [f"--address={os.environ['RAY_ADDRESS']}"] if request["joins_cluster"] else []
    if request["checkpoint"] is not None:  # It must outlive the job's own folder.
        root = Path.home() / "raybp-checkpoints"
        if not os.path.isabs(request["checkpoint"]):
            root.mkdir(mode=0o700, exist_ok=True)
        options.append(f"--checkpoint={root / request['checkpoint']}")
    return [sys.executable, "-m", "raybp", name, *options, *rest]


def run(job: str, pieces: int) -> int:
    """Run a job whose request was uploaded in so many pieces. Return its command's exit status."""
    with tempfile.TemporaryDirectory(prefix="raybp-job-") as temporary:
        folder = Path(temporary)
        with _connected():
            logs = compat.logs_folder()
            with contextlib.suppress(OSError):  # Notes and errors may quote the user's data.
                (logs / _log_name(job)).chmod(0o600)
            _receive(job, pieces, folder)
        request = json.loads((folder / archive.REQUEST).read_text())
        for option in ("", *request["outputs"]):
            (folder / archive.OUTPUTS / option).mkdir()
        if request["uses_head_files"]:  # They outlive the job's own folder.
            (kept := Path.home() / "raybp-files").mkdir(mode=0o700, exist_ok=True)
            (folder / archive.HEAD_FILES).symlink_to(kept)
        is_script = request["is_script"]
        work = folder / archive.WORK if is_script else folder
        before = stamps_of(work) if is_script else {}
        with (folder / archive.STDOUT).open("wb") as stdout:
            environment = os.environ | {"PYTHONIOENCODING": "utf-8"}
            # A stopped job does not wait for its command, as Ray could kill it before its folder is removed.
            status = subprocess.Popen(_command(request), stdout=stdout, cwd=work, env=environment).wait()
        if status < 0:
            print(f"Error: The driver was killed by {signal.Signals(-status).name}.", file=sys.stderr)
            status = 1
        if is_script:  # What it wrote before it failed is kept too.
            collect_written(work, before, folder / archive.OUTPUTS / "output" / job)
        if is_script or status in _ANSWERED:
            archive.pack_results(folder, logs / archive.results_name(job))
        return status


def delete(job: str) -> None:
    """Remove a job's results and log from this node."""
    with _connected():
        for name in (archive.results_name(job), _log_name(job)):
            (compat.logs_folder() / name).unlink(missing_ok=True)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # So that the folder is removed.
    try:
        if sys.argv[1] == "delete":
            delete(sys.argv[2])
        else:
            sys.exit(run(sys.argv[2], int(sys.argv[3])))
    except (RaybpError, OSError) as error:
        sys.exit(f"Error: {error}")
