"""The command line. Results go to standard output; progress and notes go to standard error."""

from raybp.cli.app import main, make_app

__all__ = ["main", "make_app"]
