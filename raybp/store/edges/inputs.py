"""What an import is given: which columns hold the edges and the priors, and the coupling table."""

import os
import re
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa

from raybp.arrays import Floats
from raybp.errors import FormatError, InputError
from raybp.files.folder import Folder
from raybp.files.reading import open_bytes
from raybp.formats.tables.chunks import Columns
from raybp.formats.tables.columns import NUMBER, decimal_points
from raybp.formats.tables.delimited import Lines
from raybp.formats.tables.sniff import Expected, IsKnown, named_columns, plain_name, sniff
from raybp.model import FactorGraph
from raybp.model.base import as_floats, check_entries
from raybp.model.names import fold, is_blank, name_text

_ENDS = [
    (first + suffix, second + suffix)
    for first, second in (("source", "target"), ("src", "dst"), ("from", "to"), ("source", "destination"))
    for suffix in ("", "id", "node", "nodeid")
] + [("node1", "node2"), ("id1", "id2"), ("u", "v")]
_ID_NAMES = ("id", "node", "nodeid", "variable", "name")
_MOST_COUPLING_LINES = 2_000
_INLINE = re.compile(r"[-+0-9.eE\s,]+(;[-+0-9.eE\s,]+)+;?")


def _is_number(text: str) -> bool:
    try:
        float(text.replace(",", "."))
    except ValueError:
        return False
    return True


def edge_columns(source: str | None, target: str | None, header: bool) -> Columns:
    if (source is None) != (target is None) or (source is not None and (source == target or not header)):
        raise InputError("Name two different columns as source and target, or neither. Names need a header.")
    if source is not None and target is not None:
        ends = (str(source), str(target))
        expected = Expected(_among(ends), advice=f"It needs the columns {source!r} and {target!r}.")
        return Columns(expected, lambda names: named_columns(names, ends), ids=2)

    def is_data(cells: list[str]) -> bool:
        return len(cells) > 1 and (not header or all(map(NUMBER.fullmatch, cells[:2])))

    def in_header(names: list[str]) -> list[int] | None:
        if not header:
            return [0, 1] if len(names) > 1 else None
        return named_columns(names, *_ENDS, ("0", "1"))

    advice = (
        "It needs the columns source and target. Name others with --source and --target, or add --no-header "
        "(header=False) if the first two columns are the ends and there is no header."
    )
    return Columns(Expected(_among(chain(*_ENDS)), is_data, not header, advice), in_header, ids=2)


def prior_columns(count: int, states: list[str] | None) -> Columns:
    """Columns go by the states' names. If the states have none, they follow the id in order."""

    def in_header(cells: list[str]) -> list[int] | None:
        filled = [column for column, cell in enumerate(cells) if cell]
        ids = named_columns(cells, *((name,) for name in _ID_NAMES))
        weights = named_columns(cells, states or list(map(str, range(count))))
        if states is None and [cells[column] for column in filled] == list(map(str, range(count + 1))):
            return filled  # pandas numbered the columns.
        if not (ids or cells[0]) and len(filled) == count:  # The ids are pandas' index or R's row names.
            return [0, *(weights or filled)] if weights or states is None else None
        if weights is not None and all(_is_number(cells[column]) for column in weights) and not ids:
            return None
        others = [column for column in filled if column not in (weights or ids or filled[:1])]
        if weights is not None:
            return [*(ids if ids and ids[0] in others else others[:1]), *weights] if others else None
        if states is None and len(others) == count and not any(_is_number(cells[c]) for c in others):
            return [*(ids or filled[:1]), *others]
        return None

    def is_data(cells: list[str]) -> bool:
        return len(cells) == count + 1 and all(map(_is_number, cells[1:])) and in_header(cells) is None

    wanted = f"the columns {', '.join(states)}" if states else f"{count} columns of weights"
    advice = f"Priors need a header that names a column of ids, then {wanted}."
    expected = Expected(_among([*_ID_NAMES, *(states or ())]), is_data, advice=advice)
    return Columns(expected, in_header, ids=1, numbers=count)


def _among(names: Iterable[str]) -> IsKnown:
    known = set(map(plain_name, names))
    return lambda cell: plain_name(cell) in known


def read_coupling(
    coupling: Any, states: Sequence[object] | None, encoding: str | None
) -> tuple[Floats, list[str] | None]:
    """Return the table, with the source's state first, and the states' names if they have any."""
    names: list[str] | None = None
    if isinstance(coupling, str) and _INLINE.fullmatch(coupling):
        coupling = [re.split(r"\s*,\s*|\s+", row.strip()) for row in coupling.strip("; ").split(";")]
    elif isinstance(coupling, str | os.PathLike):
        coupling, names = _coupling_file(coupling, encoding)
    elif hasattr(coupling, "columns") and all(isinstance(name, str) for name in coupling.columns):
        names = list(coupling.columns)
        coupling = coupling.loc[names] if set(coupling.index) == set(names) else coupling
    table = as_floats(coupling, "The coupling table")
    if table.ndim != 2 or table.shape[0] != table.shape[1] or len(table) < 2:
        raise InputError(
            f"The coupling table must be square, with 2 states or more, not of shape {table.shape}."
        )
    check_entries(table, False, "The coupling table")
    if not table.any():
        raise InputError("The coupling table is all zeros.")
    if states is not None:
        given = list(map(str, states.split(",") if isinstance(states, str) else states))
        given = [name.strip() for name in given]
        if names is not None and sorted(names) != sorted(given):
            spellings = {fold(name): name for name in given}
            names = [spellings.get(fold(name), name) for name in names]
        if len(given) != len(table) or (names is not None and sorted(names) != sorted(given)):
            raise InputError(f"The states are {given}, but the coupling table has {names or len(table)}.")
        order = [(names or given).index(name) for name in given]
        table, names = table[np.ix_(order, order)], given
    if names is not None:
        FactorGraph().add_variable("Each node", names)  # Refuses a name that comes twice.
    return table, None if names == list(map(str, range(len(table)))) else names


def _coupling_file(path: Any, encoding: str | None) -> tuple[Any, list[str] | None]:
    """Read a file with a row per state. A header and a first column may name the states."""
    folder, name = Folder.around(path)
    shown = folder.label(name)
    if not folder.has(name):
        raise FormatError(f"{shown}: There is no such file. Give a CSV file, or rows as in '3,1;1,3'.")
    with open_bytes(path) as stream:
        lines = list(islice(Lines(path, stream, encoding), _MOST_COUPLING_LINES))
    layout = sniff(path, lines, Expected(_among(()), is_data=lambda _: True, headerless=True))
    rows = [[text for text in map(str.strip, cells) if text] for _, cells in layout.rows] if layout else []
    if not (layout and (square := _square(rows))):
        raise FormatError(
            f"{shown}: A coupling table needs as many rows of numbers as columns, and may have a header "
            "of state names."
        )
    header, body = square
    if len(body[0]) > len(body):
        by_label = {fold(row[0]): row[1:] for row in body}
        header = header or [row[0] for row in body]
        if sorted(by_label) != sorted(map(fold, header)):
            raise FormatError(f"{shown}: The rows and the columns name different states.")
        body = [by_label[fold(state)] for state in header]
    try:
        cells = decimal_points(pa.array(chain(*body)), layout.separator)
    except InputError as error:
        raise FormatError(f"{shown}: {error}") from None
    return np.reshape(cells.to_pylist(), (len(body), -1)).tolist(), header


def _square(rows: list[list[str]]) -> tuple[list[str] | None, list[list[str]]] | None:
    """Return the header, if any, and the rows of the square of numbers that ends a table. Each may have a label."""
    labelled = not _is_number(rows[-1][0])
    count = len(rows[-1]) - labelled
    if len(rows) == count and len(rows[0]) == count - 1:  # Under an empty corner, numbers label the rows.
        labelled, count = True, count - 1
    above, body = rows[:-count], rows[-count:]
    if count < 2 or len(body) < count:
        return None
    if not all(len(row) == count + labelled and all(map(_is_number, row[labelled:])) for row in body):
        return None
    header = above[-1][-count:] if above and len(above[-1]) in (count, count + 1) else None
    if header and all(map(_is_number, header)) and not labelled and header != list(map(str, range(count))):
        return None
    if any(all(map(_is_number, row)) for row in above[: -1 if header else None]):
        return None
    return header, body


def table_of(given: Any, what: str) -> Any:
    """Return a DataFrame, a dict of columns or another table in memory as an Arrow table."""
    try:
        if not (hasattr(given, "iloc") or isinstance(given, dict)):
            return pa.table(given)
        names, columns = zip(*given.items(), strict=True)
        return pa.table(list(map(_array_of, columns)), names=list(map(str, names)))
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise InputError(
            f"{what} must be a file, a folder, a DataFrame or a dict of columns: {error}"
        ) from None


def _array_of(cells: Any) -> Any:
    try:
        return cells if isinstance(cells, pa.Array | pa.ChunkedArray) else pa.array(cells, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # Mixed types, or objects such as UUIDs.
        return pa.array([None if is_blank(cell) else name_text(cell) for cell in cells], pa.string())
