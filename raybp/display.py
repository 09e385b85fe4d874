"""Names, numbers and tables as they are shown in messages, terminals and notebooks.

Users' text stays text: control characters are spelled out, and HTML is escaped.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from numbers import Integral, Real

MAX_ROWS = 60
MAX_COLUMNS = 24
_MOST_CHARACTERS = 160
_MOST_LISTED = 8
_ROWS_MEASURED = 400


@dataclass(frozen=True)
class Bar:
    """A table cell that shows a probability as a bar and a number."""

    probability: float


def printable(text: object, most_characters: int | None = None) -> str:
    """Return `text` on one line, with control characters spelled out and the middle cut if it is long."""
    shown = str(text)
    if most_characters is not None and len(shown) > most_characters:
        tail = most_characters // 3
        shown = shown[: most_characters - tail - 1] + "…" + shown[-tail:]
    return "".join(letter if letter.isprintable() else spelled_out(letter) for letter in shown)


def printable_lines(text: object) -> str:
    """Return `text` with its line breaks, and every other control character spelled out."""
    return "\n".join(map(printable, str(text).split("\n")))


def spelled_out(letter: str) -> str:
    """Return a character as its Python escape."""
    return letter.encode("unicode_escape").decode()


def listed(names: Sequence[object]) -> str:
    """Return the first few names, and how many there are if that is not all."""
    shown = ", ".join(map(str, names[:_MOST_LISTED]))
    return shown if len(names) <= _MOST_LISTED else f"{shown}, … ({len(names):,} in all)"


def size_text(size: float) -> str:
    """Return a number of bytes to three digits, such as 1.5 GiB."""
    for unit in ("bytes", "KiB", "MiB", "GiB", "TiB"):
        if size < 1000 or unit == "TiB":
            break
        size /= 1024
    return f"{size:.3g} {unit}"


def duration_text(seconds: float) -> str:
    """Return an estimated time, which is too rough to show below 0.1 s."""
    for unit, length in (("years", 31_557_600), ("days", 86_400), ("hours", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.3g} {unit}"
    return f"{seconds:.3g} s" if seconds >= 0.1 else "under 0.1 s"


def seconds_text(seconds: float | None) -> str:
    """Return a measured time, down to nanoseconds, or a dash for none."""
    if seconds is None:
        return "-"
    for unit, size in (("ns", 1e-9), ("µs", 1e-6), ("ms", 1e-3)):
        if 0 < seconds < size * 999.5:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds:.3g} s" if seconds < 999 else f"{seconds:,.0f} s"


def count_text(count: float | None) -> str:
    """Return a count to three digits, such as 1.5 M, or a dash for none."""
    if count is None:
        return "-"
    for unit, size in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= size * 0.9995:
            return f"{count / size:.3g} {unit}"
    return f"{count:.3g}"


def text_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    """Yield a table's lines. The first few hundred rows set the columns' widths, so any number can stream."""
    from rich.cells import cell_len

    rest = iter(rows)
    first = [header, *islice(rest, _ROWS_MEASURED)]
    widths = [max(map(cell_len, column)) for column in zip(*first, strict=True)]
    for row in chain(first, rest):
        padded = (cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        yield "  ".join(padded).rstrip()


def html_table(
    caption: str, header: Sequence[object], rows: Iterable[Sequence[object]], total_rows: int
) -> str:
    """Return an HTML table. Only the first MAX_ROWS of `rows` are read, so pass a generator."""
    body = [_row("td", row) for row in islice(rows, MAX_ROWS)]
    if total_rows > len(body):
        body.append(_row("td", [f"… {total_rows - len(body):,} more"]))
    # Jupyter and MathJax leave dollar signs alone under these classes.
    return (
        '<table class="raybp tex2jax_ignore mathjax_ignore">'
        f'<caption style="caption-side:top;text-align:left;white-space:nowrap">{_text(caption)}</caption>'
        f"<thead>{_row('th', header)}</thead><tbody>{''.join(body)}</tbody></table>"
    )


def _row(tag: str, cells: Sequence[object]) -> str:
    shown = cells if len(cells) <= MAX_COLUMNS else [*cells[:MAX_COLUMNS], "…"]
    return "<tr>" + "".join(f'<{tag} style="text-align:left">{_cell(c)}</{tag}>' for c in shown) + "</tr>"


def _cell(value: object) -> str:
    if isinstance(value, Bar):
        percent = 100 * min(1.0, max(0.0, value.probability))
        return (
            '<span style="display:inline-block;width:8em;margin-right:0.6em;background:#8883">'
            f'<span style="display:block;height:0.8em;width:{percent:.1f}%;background:#4c86c6"></span>'
            f"</span>{value.probability:.4g}"
        )
    if isinstance(value, Real) and not isinstance(value, Integral):
        return f"{float(value):.6g}"
    return _text(value)


def _text(value: object) -> str:
    from html import escape

    return escape(printable(value, _MOST_CHARACTERS))
