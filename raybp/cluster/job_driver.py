"""A job's entry point on the cluster: unpack the request, run its command, and pack the results.

The user's arguments arrive inside the request and go to the command as a list. No shell ever sees them.
"""

import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import raybp
from raybp.cluster import parcel
from raybp.cluster.connection import connect
from raybp.errors import ClusterError, RaybpError

_NEEDED = ("msgpack", "numba", "numpy", "pyarrow", "pymetis", "rich", "typer")
_ANSWERED = (0, 3, 4)


def _receive(job: str, pieces: int, folder: Path) -> Path:
    """Unpack the request, and free the head's memory of it. Return this node's folder of logs."""
    connection = connect(os.environ["RAY_ADDRESS"], 0)
    try:
        from ray._private.worker import global_worker
        from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_get

        with tempfile.TemporaryFile() as file:
            for number in range(pieces):
                key = f"gcs://{parcel.piece_name(job, number)}"
                piece = _internal_kv_get(key)
                if piece is None:
                    raise ClusterError(
                        "Ray dropped the job's input files before it started. Submit it again."
                    )
                file.write(piece)
                _internal_kv_del(key)
            zipfile.ZipFile(file).extractall(folder)
        return Path(global_worker.node.get_logs_dir_path())
    finally:
        connection.release()


def _command(request: dict[str, Any]) -> list[str]:
    if request["version"] != raybp.__version__:
        raise ClusterError(
            f"The cluster has raybp {raybp.__version__}, but the job came from {request['version']}. "
            "Drop --installed, or install the same on both."
        )
    if missing := [name for name in _NEEDED if not importlib.util.find_spec(name)]:
        raise ClusterError(f"The cluster lacks {', '.join(missing)}. Install raybp on every node.")
    name, *rest = request["arguments"]
    options = [f"--address={os.environ['RAY_ADDRESS']}"] if request["joins_cluster"] else []
    if request["checkpoint"] is not None:  # It must outlive the job's own folder.
        folder = Path.home() / "raybp-checkpoints" / request["checkpoint"]
        options.append(f"--checkpoint={folder}")
    return [sys.executable, "-m", "raybp", name, *options, *rest]


def run(job: str, pieces: int) -> int:
    with tempfile.TemporaryDirectory(prefix="raybp-job-") as temporary:
        folder = Path(temporary)
        logs = _receive(job, pieces, folder)
        request = json.loads((folder / parcel.REQUEST).read_text())
        for option in ("", *request["outputs"]):
            (folder / parcel.OUTPUTS / option).mkdir()
        with (folder / parcel.STDOUT).open("wb") as stdout:
            environment = os.environ | {"PYTHONIOENCODING": "utf-8"}
            with subprocess.Popen(_command(request), stdout=stdout, cwd=folder, env=environment) as child:
                status = child.wait()
        if status < 0:
            raise ClusterError(f"The driver was killed by {signal.Signals(-status).name}.")
        if status in _ANSWERED:
            parcel.pack_results(folder, logs / parcel.results_name(job))
        return status


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # So that the folder is removed.
    try:
        sys.exit(run(sys.argv[1], int(sys.argv[2])))
    except (RaybpError, OSError) as error:
        sys.exit(f"Error: {error}")
