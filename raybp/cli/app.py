"""The table of commands, and how errors become exit statuses."""

import atexit
import errno
import gc
import io
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any, NoReturn

import click

import raybp
from raybp.cli.console import BAD_INPUT, FAILED, INTERRUPTED, note
from raybp.cli.parameters import Command, write_sections
from raybp.errors import ApproximationWarning, InputError, RaybpError, suggest
from raybp.files.paths import hide_secrets
from raybp.threads import interrupted_tasks

_OBJECTS_BETWEEN_COLLECTIONS = 300_000  # More than the imports of a small command make.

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
    "chart": ("Schedules", "study:chart"),
}


class Commands(click.Group):
    """A table of commands, each with its heading in the help and the name of its function or its own table."""

    def __init__(self, table: Mapping[str, tuple[str, str]], **settings: Any) -> None:
        super().__init__(
            context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120}, **settings
        )
        self._table = table

    def run(self, arguments: list[str]) -> int:
        """Return the exit status. click's own `main` would print a usage error with any key that it quotes."""
        try:
            with self.make_context("raybp", arguments) as context:
                self.invoke(context)
        except click.exceptions.Exit as ended:
            return ended.exit_code
        except KeyboardInterrupt:
            return INTERRUPTED
        return 0

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self._table)

    def get_command(self, ctx: click.Context, name: str) -> Any:
        if name not in self._table:
            ctx.fail(f"No such command {name!r}. {suggest(name, self._table)}")
        module, _, attribute = self._table[name][1].partition(":")
        found = getattr(import_module(module), attribute)
        return found if isinstance(found, click.Command) else Command(name, found)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        summaries = (self.get_command(ctx, name).help.partition("\n\n")[0] for name in self._table)
        pairs = zip(self._table.items(), summaries, strict=True)
        write_sections(formatter, ((heading, (name, text)) for (name, (heading, _)), text in pairs))


def make_app(more: Mapping[str, tuple[str, str]] | None = None) -> Commands:
    """Return this package's commands, and any more."""
    table = {name: (heading, f"raybp.cli.{place}") for name, (heading, place) in _COMMANDS.items()}
    app = Commands(
        {**table, **(more or {})},
        help="Inference in discrete graphical models, by message passing in this process or on Ray actors.\n\n"
        "Try: raybp marginals alarm.bif TPR -e BP=LOW --do CO=HIGH",
        epilog="Exit status: 0 answered; 1 the run failed; 2 bad input or impossible evidence; "
        "3 answered, but not converged; 4 some cases could not be answered.",
    )
    return click.version_option(raybp.__version__, message="raybp %(version)s", help="Print the version.")(
        app
    )


def main(more: Mapping[str, tuple[str, str]] | None = None) -> NoReturn:
    """Run the command in sys.argv, and exit with its status."""
    statuses: list[object] = []
    atexit.register(_exit_at_once, statuses)  # Now, so that the command's own clean-ups run before it.
    try:
        _run(more)
    except SystemExit as ending:
        statuses.append(ending.code)
        raise


def _exit_at_once(statuses: list[object]) -> None:
    """After a signal, do not wait for a kernel that is still compiling."""
    if statuses and isinstance(status := statuses[0], int) and status > 128 and interrupted_tasks():
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(status)


def _run(more: Mapping[str, tuple[str, str]] | None) -> NoReturn:
    warnings.simplefilter("ignore", ApproximationWarning)  # Each result's note is printed instead.
    # Unwinding on SIGTERM stops a private Ray.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal shows what it can. Pipes and files get UTF-8.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    # numpy's BLAS would start a thread per core, which raybp has no use for.
    if "OMP_NUM_THREADS" not in os.environ:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        status = make_app(more).run(sys.argv[1:])
        sys.stdout.flush()
        sys.exit(status)
    except click.exceptions.NoArgsIsHelpError as error:
        print(error.format_message())
        sys.exit(BAD_INPUT)
    except click.UsageError as error:
        _fail(
            f"{error.format_message()}\nSee: {error.ctx.command_path if error.ctx else 'raybp'} --help",
            BAD_INPUT,
        )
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
