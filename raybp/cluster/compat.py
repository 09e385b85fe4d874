"""Every use of Ray's private names. pyproject.toml admits only versions of Ray on which these were tested.

All the hooks are looked up before Ray starts. If one is missing, nothing starts: without them a private Ray
would listen on the network and query cloud metadata addresses.
"""

import contextlib
import pkgutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from raybp.errors import ClusterError

HOOKS = {
    "start_dashboard": "ray._private.node:Node.start_api_server",
    "start_autoscaler": "ray._private.node:Node.start_monitor",
    "logs_folder": "ray._private.node:Node.get_logs_dir_path",
    "worker": "ray._private.worker:global_worker",
    "print_logs": "ray._private.worker:print_worker_logs",
    "open_channel": "ray._private.grpc_utils:init_grpc_channel",
    "read_flag": "ray._private.ray_constants:env_bool",
    "not_linux": "ray._private.ray_constants:IS_WINDOWS_OR_OSX",
    "listen_on_network": "ray._private.ray_constants:ENABLE_RAY_CLUSTER",
    "follow_uv": "ray._private.ray_constants:RAY_ENABLE_UV_RUN_RUNTIME_ENV",
    "no_native_stack": "ray._private.ray_constants:RAY_DISABLE_FAILURE_SIGNAL_HANDLER",
    "read_config": "ray._raylet:Config.initialize",
    "token_loader": "ray._raylet:AuthenticationTokenLoader.instance",
    "draining_nodes": "ray._private.state:state.get_draining_nodes",
    "free_resources": "ray._private.state:available_resources_per_node",
    "cluster_state": "ray._raylet:InnerGcsClient.get_cluster_resource_state",
    "cluster_state_reply": "ray.core.generated.autoscaler_pb2:GetClusterResourceStateReply",
    "jobs": "ray._raylet:InnerGcsClient.get_all_job_info",
    "is_head": "ray._private.node:Node.is_head",
    "get_value": "ray.experimental.internal_kv:_internal_kv_get",
    "delete_value": "ray.experimental.internal_kv:_internal_kv_del",
}
_ASK_SECONDS = 5
_REPORTED_BY_US = ("A worker died or was killed", "The node with node id")


def import_ray() -> Any:
    """Return the ray module, or raise ClusterError."""
    try:
        import ray
    except ImportError as error:
        raise ClusterError(f"Ray could not be imported: {error}") from error
    return ray


def check_hooks() -> None:
    """Raise ClusterError unless the installed Ray has every private name that raybp uses."""
    for name in HOOKS:
        _get(name)


def reread_settings() -> None:
    """Make Ray read its settings from the environment again. It does so only once, when it is imported."""
    flag = _get("read_flag")
    _set("listen_on_network", flag("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", not _get("not_linux")))
    _set("follow_uv", flag("RAY_ENABLE_UV_RUN_RUNTIME_ENV", True))
    _set("no_native_stack", flag("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", False))
    _get("read_config")("")
    _get("token_loader")().reset_cache()


def init_private(folder: str, **options: Any) -> None:
    """Start a local Ray whose files lie in `folder`, without its dashboard and autoscaler processes."""

    def skip(*_: Any, **__: Any) -> None:
        pass

    # The dashboard process queries cloud metadata even when it serves no dashboard. The autoscaler is only slow.
    with _replaced("start_dashboard", skip), _replaced("start_autoscaler", skip):
        import_ray().init(address="local", include_dashboard=False, _temp_dir=folder, **options)


def logs_on_stderr() -> contextlib.AbstractContextManager[None]:
    """Move Ray's warnings and its workers' output from standard output, where results go, to standard error."""
    show = _get("print_logs")

    def on_stderr(batch: dict[str, Any], _: object, ignore_prefix: bool = False) -> None:
        lines = [line for line in batch["lines"] if not line.startswith(_REPORTED_BY_US)]
        show(batch | {"lines": lines}, sys.stderr, ignore_prefix)

    return _replaced("print_logs", on_stderr)


def ask_head(address: str, seconds: float) -> None:
    """Make one call to a Ray head with this process's token. Raises grpc.RpcError or AuthenticationError."""
    with _get("open_channel")(address, [("grpc.enable_http_proxy", 0)]) as channel:
        channel.unary_unary("/ray.rpc.NodeInfoGcsService/GetClusterId")(b"", timeout=seconds)


def draining_nodes() -> set[str]:
    """Return the ids of the nodes that have had notice, as of preemption. Ray still lists them as alive."""
    return set(_get("draining_nodes")())


def free_resources() -> dict[str, dict[str, float]]:
    """Return what nobody has reserved on each node."""
    return dict(_get("free_resources")())


def waiting_requests() -> tuple[list[dict[str, float]], list[dict[str, float]]]:
    """Return the resources that tasks and actors are waiting for, and those that placement groups are."""
    reply = _get("worker").gcs_client.get_cluster_resource_state(_ASK_SECONDS)
    state = _get("cluster_state_reply").FromString(reply).cluster_resource_state
    tasks = [each.request for each in state.pending_resource_requests]
    bundles = [each for group in state.pending_gang_resource_requests for each in group.requests]
    return [dict(each.resources_bundle) for each in tasks], [dict(each.resources_bundle) for each in bundles]


def job_has_tasks() -> bool:
    """Return whether this job's driver has tasks that have not ended, or actors that have not started."""
    job = import_ray().get_runtime_context().get_job_id()
    found = _get("worker").gcs_client.get_all_job_info(job_or_submission_id=job, timeout=_ASK_SECONDS)
    return any(each.is_running_tasks for each in found.values())


def started_here() -> bool:
    """Return whether this process's own ray.init() started the cluster, which no node is then likely to join."""
    return bool(_get("is_head")(_get("worker").node))


def take_package(name: str) -> bytes | None:
    """Return a package that was uploaded through the dashboard, and free the head's memory of it."""
    content: bytes | None = _get("get_value")(f"gcs://{name}")
    _get("delete_value")(f"gcs://{name}")
    return content


def logs_folder() -> Path:
    """Return this node's folder of Ray logs, whose files the dashboard serves."""
    return Path(_get("logs_folder")(_get("worker").node))


def _get(hook: str) -> Any:
    version = import_ray().__version__
    try:
        return pkgutil.resolve_name(HOOKS[hook])
    except (ImportError, AttributeError):
        raise ClusterError(
            f"Ray {version} lacks {HOOKS[hook]}, which raybp needs to run Ray safely. "
            "Reinstall raybp with pip, which picks a version of Ray that it supports."
        ) from None


def _set(hook: str, value: Any) -> Any:
    """Give one of Ray's names a new value, and return the old one."""
    before, (module, _, path) = _get(hook), HOOKS[hook].partition(":")
    owner, _, name = path.rpartition(".")
    setattr(pkgutil.resolve_name(f"{module}:{owner}"), name, value)
    return before


@contextlib.contextmanager
def _replaced(hook: str, value: Any) -> Iterator[None]:
    before = _set(hook, value)
    try:
        yield
    finally:
        _set(hook, before)
