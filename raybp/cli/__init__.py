"""The command line. Results go to standard output; progress and notes go to standard error."""

from raybp.cli.app import app, main

__all__ = ["app", "main"]
