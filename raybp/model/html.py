"""Tables for notebooks. All text is escaped, and the output is bounded whatever the input's size."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from itertools import islice
from numbers import Integral, Real

MAX_ROWS = 60
MAX_COLUMNS = 24
_MOST_CHARACTERS = 160
_MOST_LISTED = 8


@dataclass(frozen=True)
class Bar:
    """A table cell that shows a probability as a bar and a number."""

    probability: float


def printable(text: object, most_characters: int) -> str:
    """Return `text` on one line, with control characters spelled out and the middle cut if it is long."""
    shown = str(text)
    if len(shown) > most_characters:
        tail = most_characters // 3
        shown = shown[: most_characters - tail - 1] + "…" + shown[-tail:]
    return "".join(letter if letter.isprintable() else spelled_out(letter) for letter in shown)


def spelled_out(letter: str) -> str:
    """Return a character as its Python escape."""
    return letter.encode("unicode_escape").decode()


def listed(names: Sequence[object]) -> str:
    """Return the first few names, and how many there are if that is not all."""
    shown = ", ".join(map(str, names[:_MOST_LISTED]))
    return shown if len(names) <= _MOST_LISTED else f"{shown}, … ({len(names):,} in all)"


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
    return escape(printable(value, _MOST_CHARACTERS))
