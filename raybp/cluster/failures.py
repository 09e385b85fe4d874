"""What goes wrong on Ray's workers, as raybp's own errors."""

from collections.abc import Iterable

from ray.exceptions import RayError, RayTaskError, RuntimeEnvSetupError

from raybp.errors import ActorLostError, ClusterError, Contradiction, RaybpError
from raybp.version import __version__


def translate_error(error: BaseException, worker: str = "shard") -> BaseException:
    """Return the error to raise in place of one from Ray. `worker` is "shard" or "task"."""
    if not isinstance(error, RayError):
        return error
    cause = error.cause if isinstance(error, RayTaskError) else error
    if isinstance(cause, RaybpError | Contradiction | MemoryError):
        return cause
    if "No module named" in str(error) or isinstance(cause, RuntimeEnvSetupError):
        return ClusterError(
            f"A worker lacks a package that raybp needs ({_last_line(error)}). Install raybp on every node."
        )
    if isinstance(cause, RayError) and worker == "shard":
        return ActorLostError(f"An actor was lost ({type(cause).__name__}).")
    return ClusterError(f"A {worker} failed ({type(cause).__name__}): {_last_line(cause)}")


def check_versions(versions: Iterable[str]) -> None:
    """Raise ClusterError unless the workers that reported these versions have the driver's raybp."""
    for version in set(versions) - {__version__}:
        raise ClusterError(
            f"A worker has raybp {version}, but this is {__version__}. Install the same everywhere."
        )


def _last_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[-1][:300] if lines else type(error).__name__
