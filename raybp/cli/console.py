"""Notes, progress and exit statuses. Users' names are printed as text, never as markup or control codes."""

import logging
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from raybp.display import printable_lines
from raybp.files.paths import without_secrets
from raybp.limits import COMPILING_LOG

if TYPE_CHECKING:
    from raybp.results.stats import Progress

FAILED, BAD_INPUT, NOT_CONVERGED, SOME_CASES_FAILED, INTERRUPTED = 1, 2, 3, 4, 130

_QUIET_SECONDS = 2.0
_SECONDS_BETWEEN_LINES = 5.0
_COMPILING = "Compiling kernels for this kind of query. Later runs on this machine will skip this."
_COMPILING_OWN = (
    "Compiling kernels. Those of raybp are kept, but a schedule's own priority compiles on every run."
)
_URI = re.compile(r"""(?<!\S)\S*:/\S*[^\s'".,:;)]""")


def without_uri_keys(text: str) -> str:
    """Return a message with the keys and options of every URI in it left out."""
    return _URI.sub(lambda uri: without_secrets(uri[0]), text)


def note(text: str) -> None:
    """Print a line on standard error."""
    clear = "\r\x1b[K" if sys.stderr.isatty() else ""
    print(clear + printable_lines(without_uri_keys(text)), file=sys.stderr)


def _describe(progress: "Progress") -> str:
    if progress.fraction is not None:
        return f"{progress.method}: {progress.fraction:.0%} after {progress.seconds:.0f} s"
    state = f"round {progress.rounds:,.0f}, residual {progress.residual:.2g}"
    return f"{progress.method}: {state} after {progress.seconds:.0f} s"


@contextmanager
def progress_line(
    describe: Callable[[Any], str] = _describe, schedules: str | None = None
) -> Iterator[Callable[["Progress"], None]]:
    """Yield a callback that, once a run has proved long, keeps one line up to date or logs a line now and then.

    While kernels compile there is no progress to show, so a note says that instead. It depends on the `schedules`.
    """
    has_own = ":" in (schedules or "") or ".py" in (schedules or "")
    live, due, shown, told = sys.stderr.isatty(), time.monotonic() + _QUIET_SECONDS, False, False

    def compiling(_: logging.LogRecord) -> bool:
        nonlocal due, told
        if not told:
            note(_COMPILING_OWN if has_own else _COMPILING)
        due, told = time.monotonic() + _QUIET_SECONDS, True
        return False

    def show(progress: "Progress") -> None:
        nonlocal due, shown, told
        if time.monotonic() >= due and progress.fraction != 1.0:
            due, shown, told = time.monotonic() + (0.1 if live else _SECONDS_BETWEEN_LINES), True, False
            print(
                "\r\x1b[K" * live + describe(progress), end="" if live else "\n", file=sys.stderr, flush=True
            )

    show.occasional = True  # type: ignore[attr-defined]  # Many rounds may pass between calls.
    COMPILING_LOG.setLevel(logging.INFO)
    COMPILING_LOG.addFilter(compiling)
    try:
        yield show
    finally:
        COMPILING_LOG.removeFilter(compiling)
        COMPILING_LOG.setLevel(logging.NOTSET)
        if shown and live:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
