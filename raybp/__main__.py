"""The `raybp` program: the commands of raybp.cli, and those that run them as jobs."""

from raybp import cli
from raybp.jobs import commands

commands.register(cli.app)
main = cli.main

if __name__ == "__main__":
    main()
