"""The commands that submit and follow jobs."""

import json
import sys
from dataclasses import asdict
from typing import Annotated

from click.exceptions import Exit

from raybp import jobs
from raybp.cli.app import Commands
from raybp.cli.console import BAD_INPUT, FAILED, note
from raybp.cli.options import OutputOptions, output_option
from raybp.cli.outputs import Output
from raybp.cli.parameters import argument, option
from raybp.display import printable_lines
from raybp.errors import RunError

DashboardUrl = Annotated[
    str | None,
    option(
        None,
        "The cluster's dashboard, as in http://10.0.0.5:8265. A token comes from RAY_AUTH_TOKEN.",
        metavar="URL",
        envvar="RAYBP_DASHBOARD",
    ),
]
JobId = Annotated[str, argument("As `raybp jobs list` shows it.", "JOB")]
AsJson = Annotated[bool, option(None, "Print JSON.", "--json")]


def submit(
    command: Annotated[
        list[str], argument("Any other raybp command, or python SCRIPT ARGUMENTS...", "-- COMMAND...")
    ],
    dashboard: DashboardUrl = None,
    detach: Annotated[bool, option(None, "Print the job's id and return.", "--detach", "--no-wait")] = False,
    installed: Annotated[
        bool, option(None, "Use the cluster's own raybp instead of sending this one.", "--installed")
    ] = False,
    include: Annotated[
        list[str] | None,
        option(None, "Also send this file or folder with a script. Repeat for more.", metavar="PATH"),
    ] = None,
) -> None:
    """Run a command or a script on a Ray cluster: send its files, show its progress, and bring back its results.

    Example: raybp submit --dashboard http://head:8265 -- marginals big.raybp -o marginals.parquet
    """
    job = jobs.submit(command, dashboard, installed=installed, include=include or (), tell=note)
    if detach:
        return print(job.id)
    note(f"Submitted job {job.id}.")
    try:
        for line in job.follow():
            note(line)
    except KeyboardInterrupt:
        note(f"The job goes on. See: raybp jobs status|logs|stop|fetch {job.id}")
        raise
    status = job.status()
    if not status.answered:
        if f"Error: {status.error}" not in job.logs():
            raise RunError(
                f"Job {job.id} {'was stopped.' if status.error is None else f'failed. {status.error}'}"
            )
        raise Exit(BAD_INPUT if status.exit_status == BAD_INPUT else FAILED)
    _fetch(job, None)


def list_jobs(dashboard: DashboardUrl = None, as_json: AsJson = False) -> None:
    """List the cluster's raybp jobs."""
    found = jobs.list_jobs(dashboard)
    if as_json:
        return print(json.dumps([_fields(each) for each in found]))
    _print_table(found)


def status(job: JobId, dashboard: DashboardUrl = None, as_json: AsJson = False) -> None:
    """Say how a job stands."""
    found = jobs.Job(job, dashboard).status()
    if as_json:
        return print(json.dumps(_fields(found)))
    _print_table([found])
    if found.error:
        print(printable_lines(found.error))


def logs(
    job: JobId,
    dashboard: DashboardUrl = None,
    follow: Annotated[bool, option(None, "Go on until the job ends.", "--follow", "-f")] = False,
) -> None:
    """Print a job's progress, notes and errors."""
    found = jobs.Job(job, dashboard)
    for line in found.follow() if follow else found.logs().splitlines():
        print(printable_lines(line), flush=True)


def stop(job: JobId, dashboard: DashboardUrl = None) -> None:
    """End a job. A checkpoint that it has saved stays."""
    _print_table([jobs.Job(job, dashboard).stop()])


def fetch(
    job: JobId,
    dashboard: DashboardUrl = None,
    output: Annotated[
        str | None,
        output_option("Where to put the result. Default: the job's own name for it, in this folder."),
    ] = None,
    wait: Annotated[bool, option(None, "First wait for the job to end.", "--wait")] = False,
) -> None:
    """Bring back a job's results. The exit status is the job's."""
    found = jobs.Job(job, dashboard)
    if wait:
        found.wait()
    _fetch(found, output)


def delete(job: JobId, dashboard: DashboardUrl = None) -> None:
    """Remove a finished job's results, log and record from the cluster."""
    jobs.Job(job, dashboard).delete()
    note(f"Deleted job {job}.")


def _fetch(job: "jobs.Job", output: str | None) -> None:
    results = job.fetch(output, stdout=sys.stdout.buffer)
    sys.stdout.flush()
    for path in results.paths:
        note(f"Fetched {path}.")
    raise Exit(results.exit_status)


def _fields(job: "jobs.Status") -> dict[str, object]:
    return asdict(job) | {"started": job.started.isoformat(timespec="seconds")}


def _print_table(found: list["jobs.Status"]) -> None:
    rows = ([j.id, j.state, f"{j.started:%Y-%m-%d %H:%M:%S}", round(j.seconds), j.command] for j in found)
    Output(OutputOptions()).write_rows(["job", "state", "started", "seconds", "command"], rows)


JOBS = Commands(
    {
        each.__name__.removesuffix("_jobs"): ("Commands", f"{__name__}:{each.__name__}")
        for each in (list_jobs, status, logs, stop, fetch, delete)
    },
    help="List, follow, stop, fetch and delete submitted jobs.",
)
