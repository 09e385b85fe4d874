"""Reads a coupling: weights by the source's state and the target's, as an array, a DataFrame, a file or text."""

import os
import re
from collections.abc import Iterable
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raybp.arrays import Floats
from raybp.errors import FormatError, InputError
from raybp.files.folder import Folder
from raybp.files.paths import excerpt
from raybp.files.reading import open_bytes
from raybp.formats.tables.columns import decimal_points, is_number
from raybp.formats.tables.delimited import Lines
from raybp.formats.tables.sniff import Expected, sniff
from raybp.model.base import as_floats, check_entries
from raybp.model.names import fold
from raybp.store.schema import NodeType

_MOST_LINES = 2_000
INLINE = re.compile(r"[-+0-9.eE\s,]+(;[-+0-9.eE\s,]+)+;?")


class Labelled(NamedTuple):
    """A coupling, with any names that its rows and its columns have."""

    table: Floats
    rows: list[str] | None
    columns: list[str] | None


def read_coupling(given: Any, what: str, extra_rows: int, encoding: str | None) -> Labelled:
    """extra_rows: how many more states the source has than the target."""
    rows = columns = None
    if isinstance(given, str) and INLINE.fullmatch(given):
        given = [re.split(r"\s*,\s*|\s+", row.strip()) for row in given.strip("; ").split(";")]
    elif isinstance(given, str | os.PathLike):
        given, rows, columns = _coupling_file(given, extra_rows, encoding)
    elif hasattr(given, "columns") and hasattr(given, "index"):
        rows, columns = (
            list(axis) if all(isinstance(name, str) for name in axis) else None
            for axis in (given.index, given.columns)
        )
    table = as_floats(given, what)
    if table.ndim != 2:
        raise InputError(f"{what} needs rows and columns, but has the shape {table.shape}.")
    check_entries(table, False, what)
    if not table.any():
        raise InputError(f"{what} is all zeros.")
    return Labelled(table, rows, columns)


def in_order_of_states(coupling: Labelled, source: NodeType, target: NodeType, what: str) -> Floats:
    table, rows, columns = coupling
    if source is target:
        rows, columns = rows or columns, columns or rows
    if table.shape != (source.count, target.count):
        need = f"needs {source.count} rows, for the states of {source.name!r}, "
        need += f"and {target.count} columns, for those of {target.name!r}"
        need = f"must be square, with a row for each of {source.count} states" if source is target else need
        raise InputError(f"{what} {need}, but has the shape {table.shape}.")
    return table[np.ix_(_order(rows, source, what), _order(columns, target, what))]


def _order(names: list[str] | None, node: NodeType, what: str) -> list[int]:
    states = node.states or list(map(str, range(node.count)))
    if names is None:
        return list(range(node.count))
    if sorted(names) != sorted(states):
        spellings = {fold(state): state for state in states}
        names = [spellings.get(fold(name), name) for name in names]
    if sorted(names) != sorted(states):
        raise InputError(f"{what} names the states {names}, but they are {states}.")
    return list(map(names.index, states))


def matching_value(text: str, known: Iterable[str | None]) -> str | None:
    """Return the value of `by` that a cell means: the same text, or else the only one alike in case or number."""
    values = [value for value in known if value is not None]
    if text in values:
        return text

    def plain(value: str) -> object:
        return float(value.replace(",", ".")) if is_number(value) and len(value) < 16 else fold(value)

    alike = [value for value in values if plain(value) == plain(text)]
    return alike[0] if len(alike) == 1 else None


def _coupling_file(
    path: Any, extra_rows: int, encoding: str | None
) -> tuple[Any, list[str] | None, list[str] | None]:
    """Read a file with a row per state. A header and a first column may name the states."""
    folder, name = Folder.around(path)
    shown = folder.label(name)
    if not folder.has(name):
        raise FormatError(f"{shown}: There is no such file. Give a CSV file, or rows as in '3,1;1,3'.")
    with open_bytes(path) as stream:
        lines = list(islice(Lines(path, stream, encoding), _MOST_LINES))
    layout = sniff(path, lines, Expected(lambda _: False, is_data=lambda _: True, headerless=True))
    rows = [[text for text in map(str.strip, cells) if text] for _, cells in layout.rows] if layout else []
    if not (layout and (found := _last_rectangle(rows, extra_rows))):
        need = (
            "a row for each state of the source and a column for each of the target"
            if extra_rows
            else "as many rows of numbers as columns"
        )
        raise FormatError(
            f"{shown}: A coupling table needs {need}, and may have a header of state names.{_odd_row(rows)}"
        )
    header, labels, body = found
    try:
        cells = decimal_points(pa.array(chain(*body)), layout.separator)
    except InputError as error:
        raise FormatError(f"{shown}: {error}") from None
    numbered = header == list(map(str, range(len(body[0]))))
    return (
        np.reshape(cells.to_pylist(), (len(body), -1)).tolist(),
        labels,
        None if numbered and not labels else header,
    )


def _odd_row(rows: list[list[str]]) -> str:
    """Quote the last row that is shorter than another or has text among its numbers, below the first."""
    odd = [row for row in rows[1:] if len(row) < max(map(len, rows)) or not all(map(is_number, row[1:]))]
    return f" See the row {excerpt(','.join(odd[-1]))}." if odd else ""


def _last_rectangle(
    rows: list[list[str]], extra_rows: int
) -> tuple[list[str] | None, list[str] | None, list[list[str]]] | None:
    """Return any header, any labels of the rows, and the rectangle of numbers that ends a table."""
    labelled = not is_number(rows[-1][0])
    count = len(rows[-1]) - labelled
    # Numbers label rows under an empty corner.
    if len(rows) == count + extra_rows and len(rows[0]) == count - 1:
        labelled, count = True, count - 1
    height = count + extra_rows
    above, body = rows[:-height], rows[-height:]
    if min(count, height) < 2 or len(body) < height:
        return None
    if not all(len(row) == count + labelled and all(map(is_number, row[labelled:])) for row in body):
        return None
    header = above[-1][-count:] if above and len(above[-1]) in (count, count + 1) else None
    if header and all(map(is_number, header)) and not labelled and header != list(map(str, range(count))):
        return None
    if any(all(map(is_number, row)) for row in above[: -1 if header else None]):
        return None
    return header, [row[0] for row in body] if labelled else None, [row[labelled:] for row in body]
