"""What an import is given: which columns hold the edges and the priors, and the coupling table."""

import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from raybp.arrays import Floats
from raybp.errors import FormatError, InputError
from raybp.files.folder import Folder
from raybp.model import FactorGraph
from raybp.model.base import as_floats, check_entries
from raybp.model.names import fold
from raybp.store.tables import Columns, named, opening_rows

_ENDS = [
    (first + suffix, second + suffix)
    for first, second in (("source", "target"), ("src", "dst"), ("from", "to"), ("source", "destination"))
    for suffix in ("", "id", "node", "nodeid")
] + [("node1", "node2"), ("id1", "id2"), ("u", "v")]
_ID_NAMES = ("id", "node", "nodeid", "variable", "name")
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

    def in_data(cells: list[str]) -> list[int] | None:
        numbered = source is None and all(cell.lstrip("-").isdigit() for cell in cells[:2])
        return [0, 1] if len(cells) > 1 and (numbered or not header) else None

    if source is not None and target is not None:
        return Columns(named((source, target)), in_data, f"It needs the columns {source!r} and {target!r}.")
    return Columns(
        named(*_ENDS) if header else lambda cells: [0, 1] if len(cells) > 1 else None,
        in_data,
        "It needs the columns source and target. Name others with --source and --target, or add --no-header "
        "if the first two columns are the ends and there is no header.",
    )


def prior_columns(count: int, states: list[str] | None) -> Columns:
    """Columns go by the states' names. If the states have none, they follow the id in order."""
    by_name = named(states or list(map(str, range(count))))

    def in_header(cells: list[str]) -> list[int] | None:
        filled = [column for column, cell in enumerate(cells) if cell]
        ids = named(*((name,) for name in _ID_NAMES))(cells)
        weights = by_name(cells)
        if weights is not None and all(_is_number(cells[column]) for column in weights) and not ids:
            return None
        others = [column for column in filled if column not in (weights or ids or filled[:1])]
        if weights is not None:
            return [*(ids if ids and ids[0] in others else others[:1]), *weights] if others else None
        if states is None and len(others) == count and not any(_is_number(cells[c]) for c in others):
            return [*(ids or filled[:1]), *others]
        return None

    def in_data(cells: list[str]) -> list[int] | None:
        is_data = len(cells) == count + 1 and all(map(_is_number, cells[1:])) and in_header(cells) is None
        return list(range(count + 1)) if is_data else None

    wanted = f"the columns {', '.join(states)}" if states else f"{count} columns of weights"
    return Columns(in_header, in_data, f"Priors need a column of ids, then {wanted}.")


def read_coupling(coupling: Any, states: Sequence[object] | None) -> tuple[Floats, list[str] | None]:
    """Return the table, with the source's state first, and the states' names if they have any."""
    names: list[str] | None = None
    if isinstance(coupling, str) and _INLINE.fullmatch(coupling):
        coupling = [re.split(r"\s*,\s*|\s+", row.strip()) for row in coupling.strip("; ").split(";")]
    elif isinstance(coupling, str | os.PathLike):
        coupling, names = _coupling_file(coupling)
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
        if len(given) != len(table) or (names is not None and sorted(names) != sorted(given)):
            raise InputError(f"The states are {given}, but the coupling table has {names or len(table)}.")
        order = [(names or given).index(name) for name in given]
        table, names = table[np.ix_(order, order)], given
    if names is not None:
        FactorGraph().add_variable("Each node", names)  # Refuses a name that comes twice.
    return table, None if names == list(map(str, range(len(table)))) else names


def _coupling_file(path: Any) -> tuple[list[list[str]], list[str] | None]:
    """The file has a row per state. A header and a first column may name the states."""
    folder, name = Folder.around(path)
    if not folder.has(name):
        raise FormatError(
            f"{folder.label(name)}: There is no such file. Give a CSV file, or rows as in '3,1;1,3'."
        )
    for found in filter(None, opening_rows(folder, name).values()):
        rows = [[cell for cell in cells if cell] for *_, cells in found]
        labelled = not _is_number(rows[-1][0])
        count = len(rows[-1]) - labelled
        if len(rows) == count and len(rows[0]) == count - 1:  # Under an empty corner, numbers label the rows.
            labelled, count = True, count - 1
        above, body = rows[:-count], rows[-count:]
        if (
            count < 2
            or len(body) < count
            or not all(_is_number(cell) for row in body for cell in row[labelled:])
        ):
            continue
        header = above[-1][-count:] if above and len(above[-1]) in (count, count + 1) else None
        if (
            header
            and all(map(_is_number, header))
            and not labelled
            and header != list(map(str, range(count)))
        ):
            break
        if any(all(map(_is_number, row)) for row in above[: -1 if header else None]):
            break
        if labelled:
            by_label = {fold(row[0]): row[1:] for row in body}
            header = header or [row[0] for row in body]
            if sorted(by_label) != sorted(map(fold, header)):
                raise FormatError(f"{folder.label(name)}: The rows and the columns name different states.")
            body = [by_label[fold(state)] for state in header]
        return body, header
    raise FormatError(
        f"{folder.label(name)}: A coupling table needs as many rows of numbers as columns, and may have a header "
        "of state names."
    )
