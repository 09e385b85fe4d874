"""Run raybp commands as Ray jobs, and bring back their results. No file system need be shared.

Each function takes the address of the cluster's dashboard, by default RAYBP_DASHBOARD. If the cluster wants
a token, it comes from RAY_AUTH_TOKEN, the file RAY_AUTH_TOKEN_PATH or ~/.ray/auth_token.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raybp.jobs.client import Job, Results, Status, list_jobs, submit

__all__ = ["Job", "Results", "Status", "list_jobs", "submit"]


def __getattr__(name: str) -> Any:
    """Load the client on first use, since the help and a job's driver import this package without it."""
    if name not in __all__:
        raise AttributeError(f"module 'raybp.jobs' has no attribute {name!r}")
    return getattr(importlib.import_module("raybp.jobs.client"), name)


def __dir__() -> list[str]:
    return __all__
