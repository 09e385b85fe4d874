"""The table of commands, and how errors become exit statuses."""

import errno
import gc
import io
import os
import pkgutil
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable
from typing import Annotated, NoReturn

import typer

import raybp
from raybp.cli.console import BAD_INPUT, FAILED, INTERRUPTED, note
from raybp.cli.options import expanded
from raybp.errors import ApproximationWarning, InputError, RaybpError
from raybp.files.paths import hide_secrets

# Each command's heading in the help, and its function. Its module is imported only if needed.
_COMMANDS = {
    "marginals": ("Questions", "queries:marginals"),
    "map": ("Questions", "queries:most_probable"),
    "logz": ("Questions", "queries:log_z"),
    "joint": ("Questions", "queries:joint"),
    "effect": ("Questions", "queries:effect"),
    "counterfactual": ("Questions", "queries:counterfactual"),
    "sample": ("Questions", "queries:sample"),
    "plan": ("Questions", "queries:plan"),
    "fit": ("Models", "fit:fit"),
    "convert": ("Models", "files:convert"),
    "draw": ("Models", "files:draw"),
    "generate": ("Models", "files:generate"),
    "import-edges": ("Graphs", "graphs:import_edges"),
    "import-graph": ("Graphs", "graphs:import_graph"),
    "update": ("Graphs", "graphs:update"),
    "explain": ("Graphs", "graphs:explain"),
    "study": ("Schedules", "study:study"),
}


def make_app(names: Iterable[str] = _COMMANDS, listed_only: bool = False) -> typer.Typer:
    """Return a typer application with these commands. By default it has all but those for jobs.

    listed_only: leave out their options, which are slow to build. The help can then list them, but none can run.
    """
    app = typer.Typer(
        callback=_root,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
        epilog="Exit status: 0 answered; 1 the run failed; 2 bad input or impossible evidence; "
        "3 answered, but not converged; 4 some cases could not be answered.",
    )
    for name in names:
        panel, place = _COMMANDS[name]
        command = pkgutil.resolve_name(f"raybp.cli.{place}")
        runnable = (lambda: None) if listed_only else expanded(command)
        app.command(name, help=command.__doc__, rich_help_panel=panel)(runnable)
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"raybp {raybp.__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Inference in discrete graphical models, by message passing in this process or on Ray actors.

    Try: raybp marginals alarm.bif TPR -e BP=LOW --do CO=HIGH
    """


def main(add_commands: Callable[[typer.Typer], None] = lambda _: None) -> NoReturn:
    """Run the command in sys.argv, and exit with its status.

    add_commands: adds further commands. It is not called if one of this package's own is named.
    """
    warnings.simplefilter("ignore", ApproximationWarning)  # Each result's note is printed instead.
    # Unwinding on SIGTERM stops a private Ray.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal shows what it can. Pipes and files get UTF-8.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    gc.set_threshold(100_000)  # Importing numba makes so many objects that collecting doubles its time.
    if sys.argv[1:] and sys.argv[1] in _COMMANDS:
        app = make_app([sys.argv[1]])
    else:
        app = make_app(listed_only=_COMMANDS.keys().isdisjoint(sys.argv))
        add_commands(app)
    try:
        status = app(standalone_mode=False)  # Typer would print a usage error with any key that it quotes.
        sys.stdout.flush()
        sys.exit(status or 0)
    except typer.TyperException as error:
        if not error.format_message():  # No command was named, and the help has been printed.
            sys.exit(BAD_INPUT)
        command = getattr(getattr(error, "ctx", None), "command_path", "raybp")
        _fail(f"{error.format_message()}\nSee: {command} --help", BAD_INPUT)
    except RaybpError as error:
        _fail(str(error), BAD_INPUT if isinstance(error, InputError) else FAILED)
    except MemoryError:
        _fail("The machine ran out of memory. Set a lower --memory-limit, or use more workers.")
    except OSError as error:
        _discard_unwritten_output()
        if isinstance(error, BrokenPipeError):  # The reader has left, as `head` does.
            sys.exit(FAILED)
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        _fail(f"The output could not be written. {error.strerror}." if full else str(error))
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except Exception:
        _fail(f"raybp failed unexpectedly.\n{traceback.format_exc().rstrip()}")
    finally:
        gc.freeze()  # Spares a last collection of everything.


def _fail(message: str, status: int = FAILED) -> NoReturn:
    """Print an error without the keys of any URI on the command line, and exit."""
    for word in sys.argv[1:]:
        message = hide_secrets(message, word)
    note(f"Error: {message}")
    sys.exit(status)


def _discard_unwritten_output() -> None:
    """Empty standard output's buffer, or Python would try to write it again, and complain, as it exits."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
