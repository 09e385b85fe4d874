"""The tasks of an import. Chunks of input and parts of the store talk through scratch files in the staged write.

1. Each chunk sorts its distinct ids.            2. Each part numbers the ids in its range, from all chunks.
3. Each chunk sends every edge to a part.        4. Each part merges its edges, and is written.

An edge goes to the part of its end with fewer edges, so a hub's edges are spread over all parts.
"""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raybp.arrays import Floats, Longs, starts_of
from raybp.errors import FormatError
from raybp.files.paths import excerpt
from raybp.files.staging import StagedWrite
from raybp.formats.tables.chunks import Chunk
from raybp.store.labels import INTEGER, MAX_ID_BYTES, from_sort_keys, numbers, sort_keys
from raybp.store.manifest import PartEntry
from raybp.store.parts import PartContent, unnumbered, write_part

SCRATCH = "scratch"
_SAMPLES_PER_RUN = 256


class Spill(NamedTuple):
    """A scratch file of tables end to end, of which a reader fetches only those it needs."""

    name: str
    schema: bytes
    offsets: Longs

    @classmethod
    def write(cls, staged: StagedWrite, name: str, batch: Any, starts: Any) -> "Spill":
        """Write a record batch in pieces, which begin at the rows `starts` and end at the last of them."""
        pieces = [batch[low:high].serialize() for low, high in pairwise(starts)]
        written = staged.folder.write(staged.name(f"{SCRATCH}/{name}"), b"".join(pieces))
        return cls(written.name, batch.schema.serialize().to_pybytes(), starts_of(list(map(len, pieces))))

    @classmethod
    def whole(cls, staged: StagedWrite, name: str, columns: dict[str, Any]) -> "Spill":
        batch = pa.record_batch(columns)
        return cls.write(staged, name, batch, [0, len(batch)])

    def pieces(self, first: int, last: int) -> "Spill":
        return self._replace(offsets=self.offsets[[first, last]])

    def read(self, staged: StagedWrite) -> Any:
        content = staged.folder.read(self.name, int(self.offsets[0]), int(self.offsets[-1]))
        return pa.ipc.open_stream(self.schema + content).read_all()


@dataclass(frozen=True)
class SortedRun:
    """Sorted ids, each with its number of edges or its prior. `firsts` are the ids that begin the pieces."""

    ids: Spill
    firsts: list[str]
    count: int
    integers: bool
    edges: Spill | None = None  # As places in `ids`.
    rows: int = 0
    self_loops: int = 0
    header_ids: frozenset[str] = frozenset()  # The names in its file's header that are among its ids.

    def between(self, low: str | None, high: str | None) -> Spill:
        first = 0 if low is None else max(bisect_right(self.firsts, low) - 1, 0)
        while first and self.firsts[first] == low:  # A repeated prior may begin in an earlier piece.
            first -= 1
        last = len(self.firsts) if high is None else bisect_left(self.firsts, high)
        return self.ids.pieces(first, max(last, first))


def _ranked(texts: Any, keyed: bool) -> tuple[Any, np.ndarray]:
    """Return the distinct sort keys in order, and the place of each text among them."""
    coded = texts.combine_chunks().dictionary_encode()
    keys = coded.dictionary if keyed else sort_keys(coded.dictionary)
    order = numbers(pc.sort_indices(keys))
    places = np.empty(order.size, np.int32)
    places[order] = np.arange(order.size)
    return keys.take(order), places[numbers(coded.indices)]


def _end_to_end(columns: list[Any]) -> Any:
    return pa.chunked_array([piece for column in columns for piece in column.chunks], pa.string())


def _checked_ids(chunk: Chunk, table: Any, columns: int) -> Any:
    ids = _end_to_end(table.columns[:columns])
    lengths = numbers(pc.binary_length(ids).fill_null(0))
    for wrong in np.flatnonzero((lengths == 0) | (lengths > MAX_ID_BYTES))[:1]:
        cells = table.slice(wrong % len(table), 1).to_pylist()[0].values()
        row = ",".join("NA" if cell is None else cell for cell in cells)
        if lengths[wrong]:
            fault = f"an id past the limit of {MAX_ID_BYTES} bytes"
        elif ids[wrong].is_valid:
            fault = "an empty id. Fill it in or remove the row"
        else:
            fault = (
                "a missing id, such as NA, NaN or NULL. Remove the row, or quote the id if that is its name"
            )
        raise FormatError(f"{chunk.file.shown}: The row {excerpt(row)} has {fault}.")
    return ids


def _sorted_run(staged: StagedWrite, name: str, keys: Any, columns: dict[str, Any], **more: Any) -> SortedRun:
    firsts = np.arange(0, len(keys), -(-len(keys) // _SAMPLES_PER_RUN))
    spill = Spill.write(staged, name, pa.record_batch({"key": keys, **columns}), [*firsts, len(keys)])
    integers = pc.all(pc.match_substring_regex(from_sort_keys(keys), INTEGER)).as_py()
    return SortedRun(spill, keys.take(firsts).to_pylist(), len(keys), integers, **more)


class SortedChunk(NamedTuple):
    runs: list[SortedRun]
    skipped: int  # Lines that are no rows.
    like_header: list[SortedRun]  # Rows that equal the header. Only all the ids can tell if they are edges.


def sort_edges(staged: StagedWrite, number: int, chunk: Chunk, refuse_self_loops: bool) -> SortedChunk:
    names = [chunk.file.names[column] for column in chunk.file.picked]

    def run_of(table: Any, label: str) -> SortedRun:
        keys, places = _ranked(_checked_ids(chunk, table, 2), keyed=False)
        ends = places.reshape(2, -1)
        loops = ends[0] == ends[1]
        if refuse_self_loops and loops.any():
            node = table[0][int(loops.argmax())].as_py()
            raise FormatError(f"{chunk.file.shown}: An edge joins {excerpt(node)} to itself.")
        ends = ends[:, ~loops]
        edges = Spill.whole(staged, f"edges-{number}-{label}", {"source": ends[0], "target": ends[1]})
        degrees = {"degree": np.bincount(ends.ravel(), minlength=len(keys)).astype(np.int32)}
        met = frozenset(keys.filter(pc.is_in(keys, sort_keys(pa.array(names)))).to_pylist())
        counts = {"rows": len(table), "self_loops": int(loops.sum())}
        return _sorted_run(
            staged, f"ids-{number}-{label}", keys, degrees, edges=edges, header_ids=met, **counts
        )

    runs: list[SortedRun] = []
    skipped = repeats = 0
    for block in chunk.blocks():
        skipped, repeats = skipped + block.skipped, repeats + block.like_header
        if len(block.table):
            runs.append(run_of(block.table, str(len(runs))))
    headers = pa.table([pa.repeat(name, repeats) for name in names], names=["0", "1"])
    return SortedChunk(runs, skipped, [run_of(headers, "header")] if repeats else [])


def sort_priors(staged: StagedWrite, number: int, chunk: Chunk) -> SortedChunk:
    runs: list[SortedRun] = []
    skipped = 0
    for table, passed_over, like_header in chunk.blocks():
        skipped += passed_over + like_header
        if not len(table):
            continue
        keys = sort_keys(_checked_ids(chunk, table, 1).combine_chunks())
        try:
            weights = np.stack([numbers(column.cast(pa.float64())) for column in table.columns[1:]], axis=1)
        except pa.ArrowInvalid as error:
            raise FormatError(
                f"{chunk.file.shown}: A prior needs a number for each state. {error}."
            ) from None
        valid = (np.isfinite(weights) & (weights >= 0)).all(axis=1) & weights.any(axis=1)
        for wrong in np.flatnonzero(~valid)[:1]:
            raise FormatError(
                f"{chunk.file.shown}: The prior of {excerpt(table[0][wrong].as_py())} is {weights[wrong].tolist()}, "
                "but weights must be finite, not negative and not all zero."
            )
        order = numbers(pc.sort_indices(keys))
        columns = {str(state): weights[order, state] for state in range(weights.shape[1])}
        runs.append(_sorted_run(staged, f"priors-{number}-{len(runs)}", keys.take(order), columns))
    return SortedChunk(runs, skipped, [])


@dataclass(frozen=True)
class Numbered:
    """A part's ids. `replies` has a piece for each run of edges: each of its ids' place here, and degree."""

    count: int
    replies: Spill
    names: Spill
    priors: Spill
    prior_count: int
    unknown: int
    an_unknown: str | None


def _in_range(staged: StagedWrite, spill: Spill, low: str | None, high: str | None) -> Any:
    table = spill.read(staged)
    table = table if low is None else table.filter(pc.greater_equal(table["key"], low))
    return table if high is None else table.filter(pc.less(table["key"], high))


def number_ids(
    staged: StagedWrite,
    part: int,
    span: tuple[Any, Any],
    runs: list[Spill],
    prior_runs: list[Spill],
    keep_unknown: bool,
) -> Numbered:
    tables = [_in_range(staged, run, *span) for run in runs]
    known = pa.concat_tables(tables)
    prior_tables = [_in_range(staged, run, *span) for run in prior_runs]
    priors = pa.concat_tables(prior_tables or [known.select(["key"])[:0]])
    is_unknown = pc.invert(pc.is_in(priors["key"], known["key"])) if len(priors) else pa.array([], pa.bool_())
    unknown = from_sort_keys(priors["key"].filter(is_unknown).unique())
    priors = priors if keep_unknown else priors.filter(pc.invert(is_unknown))
    keys, places = _ranked(_end_to_end([known["key"], priors["key"]]), keyed=True)
    places, prior_places = places[: len(known)], places[len(known) :]
    degrees = np.bincount(places, numbers(known["degree"]), len(keys)).astype(np.int64)
    replies = pa.record_batch({"place": places, "degree": degrees[places]})

    with_prior, firsts, inverse = np.unique(prior_places, return_index=True, return_inverse=True)
    weights = {name: numbers(priors[name]) for name in priors.column_names[1:]}
    for column in weights.values():
        for clash in np.flatnonzero(column != column[firsts][inverse])[:1]:
            node = from_sort_keys(priors["key"])[clash].as_py()
            raise FormatError(f"The priors give {excerpt(node)} two different rows. Keep one of them.")
    return Numbered(
        len(keys),
        Spill.write(staged, f"replies-{part}", replies, starts_of(list(map(len, tables)))),
        Spill.whole(staged, f"names-{part}", {"name": from_sort_keys(keys)}),
        Spill.whole(
            staged, f"own-priors-{part}", {"place": with_prior} | {n: w[firsts] for n, w in weights.items()}
        ),
        with_prior.size,
        len(unknown),
        unknown[0].as_py() if len(unknown) else None,
    )


def route_edges(
    staged: StagedWrite, number: int, edges: Spill, replies: list[Spill], starts: Longs, symmetric: bool
) -> Spill:
    """Pack each edge as source << 32 | target << 1 | whether its anchor is the target. Write a piece per part."""
    tables = [reply.read(staged) for reply in replies]
    ids = np.concatenate(
        [numbers(table["place"]) + start for table, start in zip(tables, starts, strict=False)]
    )
    degrees = np.concatenate([numbers(table["degree"]) for table in tables])
    first, second = map(numbers, edges.read(staged).columns)
    if symmetric:  # Places are in the order of ids, so both directions of an edge become the same.
        first, second = np.minimum(first, second), np.maximum(first, second)
    at_second = degrees[second] < degrees[first]
    first, second = ids[first], ids[second]
    parts = (np.searchsorted(starts, np.where(at_second, second, first), side="right") - 1).astype(np.int16)
    packed = (first << 32 | second << 1 | at_second)[np.argsort(parts, kind="stable")]
    counts = np.bincount(parts, minlength=len(replies))
    return Spill.write(staged, f"routed-{number}", pa.record_batch({"edge": packed}), starts_of(counts))


@dataclass(frozen=True)
class Recipe:
    coupling: Floats
    default_prior: Floats | None
    integers: bool
    keeps_duplicates: bool
    parts: int


class Built(NamedTuple):
    entry: PartEntry
    edges: int
    duplicates: int
    a_duplicate: list[int] | None


def build_part(
    staged: StagedWrite, part: int, start: int, own: Numbered, routed: list[Spill], recipe: Recipe
) -> Built:
    packed = np.sort(np.concatenate([numbers(spill.read(staged)["edge"]) for spill in routed]))
    repeats = np.diff(packed, prepend=-1) == 0
    scopes = np.stack([packed >> 32, packed >> 1 & 0x7FFFFFFF], axis=1)
    kept = slice(None) if recipe.keeps_duplicates else ~repeats
    anchors = (packed[kept] & 1).astype(np.uint8)
    groups = [unnumbered(2, scopes[kept], recipe.coupling, False, anchors)]
    places, *weights = map(numbers, own.priors.read(staged).columns)
    if places.size:
        groups.append(unnumbered(1, start + places[:, None], np.stack(weights, axis=1), False))
    if recipe.default_prior is not None:
        others = np.delete(np.arange(own.count), places)
        groups.append(unnumbered(0, start + others[:, None], recipe.default_prior, False))
    names = own.names.read(staged)["name"]
    sizes = np.full(own.count, len(recipe.coupling), np.int32)
    variables = pa.table({"cardinality": sizes, "name": names.cast(pa.int64()) if recipe.integers else names})
    entry = write_part(staged, part, recipe.parts, PartContent(start, variables, groups))
    example = scopes[repeats.argmax()].tolist() if repeats.any() else None
    return Built(entry, anchors.size, int(repeats.sum()), example)
