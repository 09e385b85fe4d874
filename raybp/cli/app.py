"""The list of commands, and how errors become exit statuses."""

import gc
import io
import os
import signal
import sys
import warnings
from collections.abc import Callable
from typing import Annotated

import typer

import raybp
from raybp.cli import files, jobs, queries, stores, study
from raybp.cli.console import BAD_INPUT, FAILED, INTERRUPTED, note
from raybp.cli.options import expanded
from raybp.errors import ApproximationWarning, InputError, RaybpError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Exit status: 0 answered; 1 the run failed; 2 bad input or impossible evidence; "
    "3 answered, but not converged; 4 some cases could not be answered.",
)

_COMMANDS: dict[str, dict[str, Callable[..., None]]] = {
    "Questions": {
        "marginals": queries.marginals,
        "map": queries.most_probable,
        "logz": queries.log_z,
        "joint": queries.joint,
        "effect": queries.effect,
        "sample": queries.sample,
        "plan": queries.plan,
    },
    "Models": {"convert": files.convert, "draw": files.draw, "generate": files.generate},
}
for panel, commands in _COMMANDS.items():
    for name, command in commands.items():
        app.command(name, rich_help_panel=panel)(expanded(command))
for module in (stores, study, jobs):
    module.register(app)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"raybp {raybp.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Inference in discrete graphical models, by message passing in this process or on Ray actors.

    Try: raybp marginals alarm.bif TPR -e BP=LOW --do CO=HIGH
    """


def main() -> None:
    warnings.simplefilter("ignore", ApproximationWarning)  # Each result's note is printed instead.
    signal.signal(
        signal.SIGTERM, lambda number, _: sys.exit(128 + number)
    )  # So that a private Ray is stopped.
    if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal shows what it can. Pipes and files get UTF-8.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    gc.set_threshold(100_000)  # Importing numba makes so many objects that collecting doubles its time.
    try:
        app()
    except RaybpError as error:
        note(f"Error: {error}")
        sys.exit(BAD_INPUT if isinstance(error, InputError) else FAILED)
    except MemoryError:
        note("Error: The machine ran out of memory. Set a lower --memory-limit, or use more workers.")
        sys.exit(FAILED)
    except BrokenPipeError:
        os.dup2(
            os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno()
        )  # Or Python would complain as it exits.
        sys.exit(FAILED)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    finally:
        gc.freeze()  # Spares a last collection of everything.
