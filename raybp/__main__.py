"""The `raybp` program: the commands of raybp.cli, and those that run them as jobs."""

from typing import NoReturn

import typer

from raybp import cli


def _add_job_commands(app: typer.Typer) -> None:
    from raybp.jobs import commands

    commands.register(app)


def main() -> NoReturn:
    cli.main(_add_job_commands)


if __name__ == "__main__":
    main()
