"""The `raybp` program: the commands of raybp.cli, and those that run them as jobs."""

from typing import NoReturn

from raybp import cli


def main() -> NoReturn:
    cli.main({"submit": ("Jobs", "raybp.jobs.commands:submit"), "jobs": ("Jobs", "raybp.jobs.commands:JOBS")})


if __name__ == "__main__":
    main()
