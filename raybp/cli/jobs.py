"""The commands that submit and follow jobs."""

import typer


def register(app: typer.Typer) -> None:
    """Add this module's commands."""
