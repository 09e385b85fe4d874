"""Run raybp commands as Ray jobs, and bring back their results. No file system need be shared.

Each function takes the address of the cluster's dashboard, by default RAYBP_DASHBOARD. If the cluster wants
a token, it comes from RAY_AUTH_TOKEN, the file RAY_AUTH_TOKEN_PATH or ~/.ray/auth_token.
"""

from raybp.jobs.client import Job, Results, Status, list_jobs, submit

__all__ = ["Job", "Results", "Status", "list_jobs", "submit"]
