"""Tables of evidence: a row for each observed variable, with its state."""

import os
from dataclasses import dataclass, replace
from itertools import compress
from numbers import Real
from typing import Any

import numpy as np

from raybp.errors import FormatError
from raybp.files.paths import AnyPath, is_uri, suffix_of
from raybp.formats.tables.cells import cell_list, coded
from raybp.formats.tables.read import open_table
from raybp.formats.tables.sniff import named_columns, plain_name
from raybp.model.names import is_blank, name_text

_HEADERS = [(first, second) for second in ("state", "label") for first in ("variable", "id", "node")]
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".xlsx", ".xlsm", ".xls", ".xlsb", ".ods", ".parquet")


@dataclass(frozen=True)
class EvidenceTable:
    """The rows that give a state. Names are not yet matched to any model."""

    variables: list[str]
    cells: list[Any]  # Those that give states: text, or a DataFrame's or Parquet file's numbers and booleans.
    codes: np.ndarray  # The position of each row's state among the cells.
    lines: np.ndarray
    has_blanks: bool  # Whether some row names a variable but no state.
    shown: str  # The path without secrets, or "The table of evidence".
    unit: str  # What `lines` count: "line" or "row".

    def where(self, position: int) -> str:
        """Return the place of an entry for a message, as in "seen.csv, line 3"."""
        return f"{self.shown}, {self.unit} {self.lines[position]}"

    def only(self, kept: np.ndarray) -> "EvidenceTable":
        variables = list(compress(self.variables, kept))
        return replace(self, variables=variables, codes=self.codes[kept], lines=self.lines[kept])


def is_evidence_table(path: AnyPath) -> bool:
    """Whether a path names a table or a folder of parts, and not a UAI evidence file."""
    if suffix_of(path) in _TABLE_SUFFIXES or os.path.isdir(path):
        return True
    if not is_uri(path):
        return False
    from raybp.files.folder import Folder

    return not Folder(path).has("")


def read_evidence_table(source: Any, encoding: str | None = None, typed: bool = False) -> EvidenceTable:
    """Read a DataFrame, or a CSV, xlsx or Parquet file or folder, with the columns variable and state.

    The first may also be called id or node, and the second label. Other columns are ignored, and so is a row with a
    blank state. typed: variables are named TYPE:ID, so a column `type` completes a column `id`.
    """
    known = {name for header in _HEADERS for name in header}
    with open_table(source, lambda cell: plain_name(cell) in known, encoding) as table:
        shown, unit = table.shown or "The table of evidence", table.unit.lower()
        picked = named_columns(list(map(str, table.header)), *_HEADERS)
        if picked is None:
            raise FormatError(
                f"{shown} needs the columns variable and state, not {table.header!r:.200}. "
                "For a row per case, use --cases."
            )
        types = (
            typed
            and plain_name(str(table.header[picked[0]])) != "variable"
            and named_columns(list(map(str, table.header)), ["type"])
        )
        variables, cells, has_blanks = list[str](), dict[tuple[type, Any], int](), False
        codes, lines = [np.empty(0, np.intp)], [np.empty(0, np.intp)]
        for numbers, columns in table.blocks:
            names, (states, own) = _texts(cell_list(columns[picked[0]]), unit), coded(columns[picked[1]])
            if types:
                names = [
                    name and f"{kind}:{name}"
                    for kind, name in zip(_texts(cell_list(columns[types[0]]), unit), names, strict=True)
                ]
            states = [
                each if isinstance(each, Real | np.bool_) else _texts([each], unit)[0] for each in states
            ]
            places = [
                -1 if is_blank(each) else cells.setdefault((type(each), each), len(cells)) for each in states
            ]
            own = np.array(places)[own]
            line = np.arange(numbers.start, numbers.stop) if isinstance(numbers, range) else np.array(numbers)
            if not (given := own >= 0).all():
                has_blanks = has_blanks or any(map(str.strip, compress(names, ~given)))
                names, own, line = list(compress(names, given.tolist())), own[given], line[given]
            if not all(map(str.strip, names)):
                wrong = line[list(map(str.strip, names)).index("")]
                raise FormatError(f"{shown}, {unit} {wrong}: The row has a state, but names no variable.")
            variables += names
            codes.append(own)
            lines.append(line)
    distinct = [cell for _, cell in cells]
    return EvidenceTable(
        variables, distinct, np.concatenate(codes), np.concatenate(lines), has_blanks, shown, unit
    )


def _texts(cells: list[Any], unit: str) -> list[str]:
    """Return cells as names. A blank one is empty, or has only spaces."""
    if unit == "line":  # Text files and sheets have only text, and only they are padded.
        return list(map(str.strip, cells))
    types = set(map(type, cells))
    if types <= {str, int}:
        return list(map(str, cells)) if int in types else cells
    return ["" if is_blank(cell) else name_text(cell) for cell in cells]
