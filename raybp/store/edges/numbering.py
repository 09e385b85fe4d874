"""The second step of an import: each range of ids is gathered from all chunks, and its nodes are numbered."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raybp.arrays import Ints, Longs, starts_of
from raybp.errors import FormatError
from raybp.files.paths import excerpt
from raybp.files.staging import StagedWrite
from raybp.store.edges.scratch import Spill
from raybp.store.edges.sorting import AS_SOURCE, AS_TARGET, SortedRun, ranked
from raybp.store.labels import as_labels, from_sort_keys, numbers, types_of_keys
from raybp.store.model import StoredModel
from raybp.store.schema import Schema

Span = tuple[str | None, str | None]
PRIOR = pa.large_list(pa.float64())
_TOTAL = r"^([^:]*:)?(Grand [Tt]otal|GRAND TOTAL|Totals?|TOTALS?):?$"  # As a spreadsheet labels its last row.


def cut_ids(runs: list[SortedRun], parts: int) -> list[Span]:
    """Cut the ids into ranges that each hold about as many of the runs' entries."""
    samples = sorted((key, run.count / len(run.firsts)) for run in runs for key in run.firsts)
    if not samples:
        return []
    before = np.cumsum([weight for _, weight in samples])
    chosen = np.searchsorted(before, np.arange(1, parts) * before[-1] / parts, side="right").tolist()
    splitters = sorted({samples[min(at, len(samples) - 1)][0] for at in chosen} - {samples[0][0]})
    return list(pairwise([None, *splitters, None]))


@dataclass(frozen=True)
class Numbered:
    """The nodes of a range, of which `count` are new.

    nodes: each one's name, type, degree, any prior, and its `number` if it is in the store already, or else -1.
    places: a piece for each run of edges, with each of its ids' place among the nodes, and degree.
    """

    count: int
    nodes: Spill
    places: Spill
    place_starts: Longs
    priors: Longs  # Per node type: the priors whose id is in an edge, or in the store.
    unknown: Longs  # Per node type: the others.
    an_unknown: dict[int, str]
    at_both_ends: int
    one_at_both_ends: str | None


def _in_range(staged: StagedWrite, spill: Spill, low: str | None, high: str | None) -> Any:
    table = spill.read(staged)
    table = table if low is None else table.filter(pc.greater_equal(table["key"], low))
    return table if high is None else table.filter(pc.less(table["key"], high))


def _column(tables: list[Any], name: str, kind: Any) -> Any:
    return pa.concat_arrays(
        [pa.array([], kind), *(piece for table in tables for piece in table[name].chunks)]
    )


def _one_prior_each(priors: Any, places: Ints, names: Any) -> Any:
    """Return a prior or a null for each name, given the place of each of the `priors`."""
    rows = np.full(len(names), -1)
    rows[places] = np.arange(places.size)
    repeated = np.flatnonzero(rows[places] != np.arange(places.size))
    first, second = priors.take(repeated), priors.take(rows[places[repeated]])
    for clash in np.flatnonzero(numbers(first.flatten()) != numbers(second.flatten()))[:1]:
        name = names[places[repeated[pc.list_parent_indices(first)[clash].as_py()]]].as_py()
        raise FormatError(f"The priors give {excerpt(name)} two different rows. Keep one of them.")
    return priors.take(pa.array(rows, mask=rows < 0))


def number_ids(
    staged: StagedWrite,
    index: int,
    span: Span,
    runs: list[Spill],
    prior_runs: list[Spill],
    schema: Schema,
    base: StoredModel | None,
) -> Numbered:
    linked, with_prior = ([_in_range(staged, run, *span) for run in each] for each in (runs, prior_runs))
    keys, places = ranked(_column(linked + with_prior, "key", pa.string()))
    sizes, type_names = starts_of(list(map(len, linked))), [node.name for node in schema.nodes]
    places, prior_places = np.split(places, sizes[-1:])
    names = from_sort_keys(keys, type_names if schema.is_typed else None)
    types = types_of_keys(keys, len(type_names)) if schema.is_typed else np.zeros(len(keys), np.uint8)
    degrees = np.bincount(places, numbers(_column(linked, "degree", pa.int32())), len(keys))
    degrees, stored = np.minimum(degrees, 2**31 - 1).astype(np.int32), np.full(len(keys), -1, np.int32)
    if base is not None:
        rows, missing = base.rows_with("label", as_labels(names, base.manifest.labels))
        found = np.delete(np.arange(len(keys)), missing)
        # A node keeps its first degree, so that an edge that comes again goes to the same part.
        stored[found], degrees[found] = numbers(rows["number"]), numbers(rows["degree"])
    is_known, roles = stored >= 0, numbers(_column(linked, "roles", pa.uint8()))
    is_known[places] = True
    at_both_ends = np.ones(len(keys), np.bool_)
    for role in (AS_SOURCE, AS_TARGET):
        at_both_ends &= np.bincount(places[roles & role > 0], minlength=len(keys)) > 0

    priors = _one_prior_each(_column(with_prior, "prior", PRIOR), prior_places, names)
    kept = is_known | (schema.unknown == "keep")
    nodes = pa.record_batch(
        {"name": names, "type": types, "degree": degrees, "number": stored, "prior": priors}
    )
    replies = {"place": (np.cumsum(kept, dtype=np.int32) - 1)[places], "degree": degrees[places]}
    unknown = np.flatnonzero(~is_known)
    if unknown.size and schema.unknown == "keep":
        for total in (
            names.take(unknown).filter(pc.match_substring_regex(names.take(unknown), _TOTAL)).to_pylist()
        ):
            raise FormatError(
                f"The priors have a row for {excerpt(total)}, which is in no edge, and seems to sum up the others. "
                "Remove it, or drop all such priors with --unknown drop (unknown='drop')."
            )
    examples = unknown[np.unique(types[unknown], return_index=True)[1]].tolist()
    return Numbered(
        int((kept & (stored < 0)).sum()),
        Spill.write(staged, f"numbered-{index}", nodes if kept.all() else nodes.filter(kept)),
        Spill.write(staged, f"places-{index}", replies, sizes),
        sizes,
        np.bincount(types[is_known & numbers(priors.is_valid())], minlength=len(type_names)),
        np.bincount(types[unknown], minlength=len(type_names)),
        {int(types[each]): names[each].as_py() for each in examples},
        int(at_both_ends.sum()),
        names[int(at_both_ends.argmax())].as_py() if at_both_ends.any() else None,
    )
