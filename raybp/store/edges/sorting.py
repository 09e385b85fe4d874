"""The first step of an import: each chunk of a table checks its rows, and sorts its distinct ids."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raybp.arrays import Floats, Ints, inverse
from raybp.errors import FormatError, suggest
from raybp.files.paths import excerpt
from raybp.files.staging import StagedWrite
from raybp.formats.tables.chunks import Chunk
from raybp.store.edges.couplings import matching_value
from raybp.store.edges.inputs import scored_state
from raybp.store.edges.scratch import Spill
from raybp.store.labels import INTEGER, MAX_ID_BYTES, from_sort_keys, numbers, sort_keys
from raybp.store.schema import MAX_COUPLINGS, Schema

MAX_WEIGHT = 1e80  # Any sum of these, times the log of a float, is a valid log weight.
AS_SOURCE, AS_TARGET = 1, 2
_SAMPLES_PER_RUN = 256
_DECIMAL = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf(inity)?|nan)$"


@dataclass(frozen=True)
class SortedRun:
    """Sorted ids, each with its number of edges or its prior. `firsts` are the ids that begin the pieces."""

    ids: Spill
    firsts: list[str]
    count: int
    a_text_id: str | None  # One that is no integer, as none is in a graph with types.
    edges: Spill | None = None  # Their ends, as places in `ids`; and any place in `values`, and weight.
    edge_type: int = 0
    values: list[str | None] = field(default_factory=list)  # Of `by`, or just None.
    reversed: list[str | None] = field(default_factory=list)  # Those of them that have a negative weight.
    rows: int = 0
    self_loops: int = 0
    header_ids: frozenset[str] = frozenset()  # The names in its file's header that are among its ids.

    def between(self, low: str | None, high: str | None) -> Spill:
        first = 0 if low is None else max(bisect_right(self.firsts, low) - 1, 0)
        while first and self.firsts[first] == low:  # A repeated prior may begin in an earlier piece.
            first -= 1
        last = len(self.firsts) if high is None else bisect_left(self.firsts, high)
        return self.ids.piece(first, max(last, first))


class SortedChunk(NamedTuple):
    runs: list[SortedRun]
    skipped: int  # Lines that are no rows.
    like_header: list[SortedRun]  # Rows that equal the header. Only all the ids can tell if they are edges.


class _Rows(NamedTuple):
    """A block of a chunk, which has so many rows `before` it."""

    chunk: Chunk
    before: int
    table: Any

    def refuse(self, row: int, fault: str) -> NoReturn:
        file, cells = self.chunk.file, self.table.slice(row, 1).to_pylist()[0].values()
        earlier = (each for each in file.chunks() if each.start < self.chunk.start)
        number = sum(len(block.table) for each in earlier for block in each.blocks()) + self.before + row + 1
        text = ",".join("NA" if cell is None else cell for cell in cells)
        raise FormatError(f"{file.shown}, data row {number}: The row {excerpt(text)} {fault}.")

    def ids(self, column: int) -> Any:
        ids = self.table[column].combine_chunks()
        lengths = numbers(pc.binary_length(ids).fill_null(0))
        for wrong in np.flatnonzero((lengths == 0) | (lengths > MAX_ID_BYTES))[:1]:
            if lengths[wrong]:
                self.refuse(wrong, f"has an id past the limit of {MAX_ID_BYTES} bytes")
            if ids[wrong].is_valid:
                self.refuse(wrong, "has an empty id. Fill it in or remove the row")
            self.refuse(
                wrong,
                "has a missing id, such as NA, NaN or NULL. Remove the row, or quote the id if that is its name",
            )
        return ids

    def floats(self, column: int, purpose: str) -> Floats:
        cells = self.table[column]
        try:
            return numbers(cells.cast(pa.float64()))
        except pa.ArrowInvalid:
            wrong = pc.index(pc.match_substring_regex(cells, _DECIMAL), False).as_py()
            self.refuse(wrong, f"needs a number {purpose}, not {excerpt(cells[wrong].as_py())}")


def ranked(keys: Any) -> tuple[Any, Ints]:
    """Return the distinct keys in order, and the place of each among them."""
    coded = keys.dictionary_encode()
    return _in_order(coded.dictionary, coded.indices)


def _in_order(keys: Any, indices: Any) -> tuple[Any, Ints]:
    order = numbers(pc.sort_indices(keys))
    return keys.take(order), inverse(order.astype(np.int32))[numbers(indices)]


def _ranked_ids(ids: Any, node_type: int | None) -> tuple[Any, Ints]:
    coded = ids.dictionary_encode()
    return _in_order(sort_keys(coded.dictionary, node_type), coded.indices)


def _ranked_ends(ends: list[Any], types: list[int | None]) -> tuple[Any, Ints]:
    if types[0] == types[1]:
        keys, places = _ranked_ids(pa.concat_arrays(ends), types[0])
        return keys, places.reshape(2, -1)
    sides = list(map(_ranked_ids, ends, types))
    earlier, later = sides if (types[0] or 0) < (types[1] or 0) else sides[::-1]
    later[1][:] += len(earlier[0])
    return pa.concat_arrays([earlier[0], later[0]]), np.stack([places for _, places in sides])


def _sorted_run(
    staged: StagedWrite, name: str, schema: Schema, columns: dict[str, Any], **more: Any
) -> SortedRun:
    keys = columns["key"]
    firsts = np.arange(0, len(keys), -(-len(keys) // _SAMPLES_PER_RUN))
    spill = Spill.write(staged, name, columns, [*firsts, len(keys)])
    ids = keys if schema.is_typed else from_sort_keys(keys)
    row = 0 if schema.is_typed else pc.index(pc.match_substring_regex(ids, INTEGER), False).as_py()
    return SortedRun(
        spill, keys.take(firsts).to_pylist(), len(keys), None if row < 0 else ids[row].as_py(), **more
    )


def _values_of_by(rows: _Rows, schema: Schema, edge_type: int) -> tuple[list[str | None], Ints]:
    """Return the values in the column `by`, as the couplings spell them, and each row's place among these."""
    coded, kind = rows.table[2].fill_null("").combine_chunks().dictionary_encode(), schema.edges[edge_type]
    codes, known = numbers(coded.indices), list(schema.couplings_of(edge_type))
    column, values = repr(schema.columns[edge_type].by), list[str | None]()
    for code, text in enumerate(coded.dictionary[: MAX_COUPLINGS + 1].to_pylist()):
        values.append(matching_value(text, known) or (text if kind.is_open else None))
        if not text:
            rows.refuse(int(np.argmax(codes == code)), f"has no value of {column}")
        if code == MAX_COUPLINGS:
            rows.refuse(
                int(np.argmax(codes == code)), f"takes {column} past the limit of {MAX_COUPLINGS:,} values"
            )
        if values[-1] is None:
            fault = f"has {column} = {excerpt(text)}, for which the edges {kind.name!r} have no coupling"
            rows.refuse(int(np.argmax(codes == code)), f"{fault}. {suggest(text, known)}".removesuffix("."))
    return values, codes


def _weights(rows: _Rows, schema: Schema, edge_type: int, values: list[str | None], codes: Any) -> Floats:
    weights, couplings = rows.floats(-1, "as its weight"), schema.couplings_of(edge_type)
    for wrong in np.flatnonzero(~(np.abs(weights) <= MAX_WEIGHT))[:1]:
        rows.refuse(wrong, f"needs a weight that is a number between -{MAX_WEIGHT:g} and {MAX_WEIGHT:g}")
    has_zeros = np.array([value in couplings and not couplings[value].table.all() for value in values])
    for wrong in np.flatnonzero((weights < 0) & has_zeros[codes])[:1]:
        rows.refuse(wrong, "has a negative weight, but its coupling has a zero, which has no negative power")
    return weights


def sort_edges(
    staged: StagedWrite, number: int, chunk: Chunk, schema: Schema, edge_type: int, tracks_ends: bool
) -> SortedChunk:
    """tracks_ends: note for each id whether it is a source, and whether a target."""
    kind, names = schema.edges[edge_type], [chunk.file.names[column] for column in chunk.file.picked]
    types = [end if schema.is_typed else None for end in (kind.source, kind.target)]

    def run_of(rows: _Rows, label: str) -> SortedRun:
        keys, ends = _ranked_ends([rows.ids(0), rows.ids(1)], types)
        loops = ends[0] == ends[1]
        if kind.self_loops == "error" and loops.any():
            rows.refuse(row := int(loops.argmax()), f"joins {excerpt(rows.table[0][row].as_py())} to itself")
        columns: dict[str, Any] = {"source": ends[0], "target": ends[1]}
        values: list[str | None] = [None]
        codes, negative = np.zeros(loops.size, np.int32), []
        if kind.has_by:
            values, codes = _values_of_by(rows, schema, edge_type)
            columns["value"] = codes
        if kind.weighted:
            columns["weight"] = weights = _weights(rows, schema, edge_type, values, codes)
            negative = [values[code] for code in np.flatnonzero(np.bincount(codes[weights < 0]))]
        roles = np.zeros(len(keys), np.uint8)
        if tracks_ends:
            roles[ends[0]] = AS_SOURCE
            roles[ends[1]] |= AS_TARGET
        if loops.any():
            columns, ends = {name: cells[~loops] for name, cells in columns.items()}, ends[:, ~loops]
        degrees = np.bincount(ends.ravel(), minlength=len(keys)).astype(np.int32)
        header = pa.concat_arrays(
            [sort_keys(pa.array([name]), own) for name, own in zip(names, types, strict=False)]
        )
        return _sorted_run(
            staged,
            f"ids-{number}-{label}",
            schema,
            {"key": keys, "degree": degrees, "roles": roles},
            edges=Spill.write(staged, f"edges-{number}-{label}", columns),
            edge_type=edge_type,
            values=values,
            reversed=negative,
            rows=loops.size,
            self_loops=int(loops.sum()),
            header_ids=frozenset(keys.filter(pc.is_in(keys, header)).to_pylist()),
        )

    runs: list[SortedRun] = []
    skipped = repeats = 0
    for block in chunk.blocks():
        skipped, repeats = skipped + block.skipped, repeats + block.like_header
        if len(block.table):
            runs.append(run_of(_Rows(chunk, sum(run.rows for run in runs), block.table), str(len(runs))))
    if not repeats or len(names) > 2:
        return SortedChunk(runs, skipped + repeats, [])
    headers = pa.table([pa.repeat(name, repeats) for name in names], names=["0", "1"])
    return SortedChunk(runs, skipped, [run_of(_Rows(chunk, 0, headers), "header")])


def _priors(rows: _Rows, schema: Schema, node_type: int) -> Floats:
    width, node = rows.table.num_columns, schema.nodes[node_type]
    weights = np.stack([rows.floats(column, "for each state") for column in range(1, width)], axis=1)
    if (scored := scored_state(rows.chunk.file, node)) is not None:
        for wrong in np.flatnonzero(~((weights >= 0) & (weights <= 1)))[:1]:
            rows.refuse(wrong, "needs a score from 0 to 1, or else a weight for each state")
        return np.hstack([1 - weights, weights] if scored else [weights, 1 - weights])
    valid = (np.isfinite(weights) & (weights >= 0)).all(axis=1) & weights.any(axis=1)
    for wrong in np.flatnonzero(~valid)[:1]:
        node_id = excerpt(rows.table[0][wrong].as_py())
        rows.refuse(
            wrong, f"cannot be the prior of {node_id}: weights must be finite, not negative and not all zero"
        )
    return weights


def sort_nodes(staged: StagedWrite, number: int, chunk: Chunk, schema: Schema, node_type: int) -> SortedChunk:
    """Sort a table of priors, or one that only lists nodes."""
    runs: list[SortedRun] = []
    skipped = 0
    for table, passed_over, like_header in chunk.blocks():
        skipped += passed_over + like_header
        if not len(table):
            continue
        rows = _Rows(chunk, sum(run.count for run in runs), table)
        keys = sort_keys(rows.ids(0), node_type if schema.is_typed else None)
        order = numbers(pc.sort_indices(keys))
        columns = {"key": keys.take(order)}
        if table.num_columns > 1:
            weights = _priors(rows, schema, node_type)[order]
            starts = np.arange(len(keys) + 1) * weights.shape[1]
            columns["prior"] = pa.LargeListArray.from_arrays(starts, weights.ravel())
        else:
            columns |= {"degree": np.zeros(len(keys), np.int32), "roles": np.zeros(len(keys), np.uint8)}
        runs.append(_sorted_run(staged, f"nodes-{table.num_columns}-{number}-{len(runs)}", schema, columns))
    return SortedChunk(runs, skipped, [])
