"""Tables of evidence: a row for each observed variable, with its state."""

import os
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from raybp.errors import FormatError
from raybp.files.paths import AnyPath, is_uri, suffix_of
from raybp.formats.tables.read import open_table
from raybp.formats.tables.sniff import named_columns, plain_name
from raybp.model.names import is_blank, name_text

_HEADERS = (("variable", "state"), ("id", "state"), ("node", "state"))
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".xlsx", ".xlsm", ".xls", ".xlsb", ".ods", ".parquet")


@dataclass(frozen=True)
class EvidenceTable:
    """The rows that give a state. Names are not yet matched to any model."""

    variables: list[str]
    states: list[Any]  # Text, or a DataFrame's or Parquet file's own numbers and booleans.
    lines: list[int]
    shown: str  # The path without secrets, or "The table of evidence".
    blank_lines: list[int]  # Those that name a variable but no state.
    unit: str  # What `lines` count: "line" or "row".

    def where(self, position: int) -> str:
        """Return the place of an entry for a message, as in "seen.csv, line 3"."""
        return f"{self.shown}, {self.unit} {self.lines[position]}"


def is_evidence_table(path: AnyPath) -> bool:
    """Whether a path names a table or a folder of parts, and not a UAI evidence file."""
    if suffix_of(path) in _TABLE_SUFFIXES or os.path.isdir(path):
        return True
    if not is_uri(path):
        return False
    from raybp.files.folder import Folder

    return not Folder(path).has("")


def read_evidence_table(source: Any, encoding: str | None = None) -> EvidenceTable:
    """Read a DataFrame, or a CSV, xlsx or Parquet file or folder, with the columns variable and state.

    The first may also be called id or node. Other columns are ignored, and so is a row with a blank state.
    """
    known = {name for header in _HEADERS for name in header}
    with open_table(source, lambda cell: plain_name(cell) in known, encoding) as table:
        found = EvidenceTable([], [], [], table.shown or "The table of evidence", [], table.unit.lower())
        columns = named_columns(list(map(str, table.header)), *_HEADERS)
        if columns is None:
            raise FormatError(
                f"{found.shown} needs the columns variable and state, not {table.header!r:.200}. "
                "For a row per case, use --cases."
            )
        for line, cells in table.rows:
            variable, state = cells[columns[0]], cells[columns[1]]
            if not is_blank(state):
                found.lines.append(line)
                if is_blank(variable):
                    raise FormatError(f"{found.where(-1)}: The row has a state, but names no variable.")
                found.variables.append(_text(variable, table.unit))
                found.states.append(state if isinstance(state, Real | np.bool_) else _text(state, table.unit))
            elif not is_blank(variable):
                found.blank_lines.append(line)
    return found


def _text(cell: Any, unit: str) -> str:
    if not isinstance(cell, str):
        return name_text(cell)
    return cell.strip() if unit == "Line" else cell  # Only text files and sheets are padded.
