"""From a list of edges to a stored model. The driver sees samples of the ids, and never the edges."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from raybp.arrays import Floats, Longs, starts_of
from raybp.errors import FormatError, InputError, UnknownNameError, suggest
from raybp.files.paths import AnyPath, excerpt
from raybp.files.staging import StagedWrite
from raybp.formats.registry import check_store_name
from raybp.formats.tables.chunks import ChunkedTable, Columns, TableFile, open_chunked
from raybp.formats.tables.parts import path_inside
from raybp.model.base import as_floats, check_entries
from raybp.store.edges import shuffle
from raybp.store.edges.inputs import edge_columns, prior_columns, read_coupling, table_of
from raybp.store.edges.shuffle import Numbered, Recipe, SortedChunk, SortedRun, Spill
from raybp.store.manifest import Manifest
from raybp.store.model import StoredModel
from raybp.store.parts import parquet_bytes
from raybp.store.saving import check_totals, commit, new_store, part_count
from raybp.store.workers import InProcess, workers_on

_OUTCOMES = {
    "duplicates": ("merge", "keep", "error"),
    "self_loops": ("drop", "error"),
    "unknown": ("keep", "drop", "error"),
}


@dataclass(frozen=True)
class ImportReport:
    """What became of the rows. `notes` says in words whatever was merged, dropped or passed over.

    `rows` is `edges` + `self_loops` + `duplicates`, or without the last where duplicates are kept as edges.
    `skipped` counts the other lines under the header that are not empty.
    """

    rows: int
    edges: int
    nodes: int
    priors: int
    duplicates: int
    self_loops: int
    unknown: int
    skipped: int
    notes: list[str]


class ImportedModel(StoredModel):
    report: ImportReport


def import_edges(
    edges: Any,
    output: AnyPath,
    *,
    coupling: Any,
    priors: Any = None,
    states: Sequence[object] | None = None,
    default_prior: Sequence[float] | str | None = None,
    source: str | None = None,
    target: str | None = None,
    header: bool = True,
    encoding: str | None = None,
    duplicates: str = "merge",
    self_loops: str = "drop",
    unknown: str = "keep",
    parts: int | None = None,
    cluster: Any = None,
) -> ImportedModel:
    """Store a Markov network with a variable per id and a factor per edge, and return it with its `report`.

    edges, priors: a CSV or Parquet file, a folder or list of such, or a DataFrame. Ids are any text or integers.
    priors has an id and a weight per state. default_prior: the weights of the other nodes (default: equal).
    coupling: weights by the source's state and the target's, as an array, a CSV file or text like "3,1;1,3".
    states: their names, if the coupling table has none. source, target: the columns of an edge's ends.
    header: False if the edges have none. encoding: of all the CSV files (default: UTF-8).
    duplicates: "merge" into one factor, "keep" as a factor each, or "error". self_loops: "drop" or "error".
    unknown: for a prior whose id is in no edge, "keep" as a node on its own, "drop" or "error".
    cluster: runs the work as Ray tasks. The store is the same with or without one.
    """
    for name, chosen in {"duplicates": duplicates, "self_loops": self_loops, "unknown": unknown}.items():
        if chosen not in _OUTCOMES[name]:
            raise UnknownNameError(f"{name} cannot be {chosen!r}. {suggest(chosen, _OUTCOMES[name])}")
    check_store_name(output)
    table, names = read_coupling(coupling, states, encoding)
    usual = _default_prior(default_prior, len(table))
    part_count(parts, 0)
    with new_store(output) as staged:
        staged.folder.make(staged.name(shuffle.SCRATCH))
        sources = [_opened(staged, "edges", edges, edge_columns(source, target, header), encoding)]
        if priors is not None:
            sources.append(_opened(staged, "priors", priors, prior_columns(len(table), names), encoding))
        workers = workers_on(cluster, partial(_in_reach, staged, [f for each in sources for f in each.files]))

        def run_tasks(function: Any, arguments: Iterable[tuple[Any, ...]]) -> list[Any]:
            """Each task takes the staged write and its own number first."""
            return workers.map(function, [(staged, number, *each) for number, each in enumerate(arguments)])

        edge_tasks = [(chunk, self_loops == "error") for chunk in sources[0].chunks()]
        runs, skipped = _edge_runs(run_tasks(shuffle.sort_edges, edge_tasks))
        if not runs:
            raise FormatError(f"{sources[0].shown}: The table has no edges.")
        prior_chunks = run_tasks(shuffle.sort_priors, zip(sources[1].chunks())) if sources[1:] else []
        prior_runs = [run for chunk in prior_chunks for run in chunk.runs]
        rows = sum(run.rows for run in runs)
        spans = _spans(runs + prior_runs, part_count(parts, rows + sum(run.count for run in prior_runs)))
        numbering = [
            (span, _within(span, runs), _within(span, prior_runs), unknown == "keep") for span in spans
        ]
        numbered: list[Numbered] = run_tasks(shuffle.number_ids, numbering)
        starts = starts_of([each.count for each in numbered])
        check_totals(int(starts[-1]), 0)
        unknown_ids = _check_unknown(numbered, unknown)

        symmetric = np.array_equal(table, table.T)
        routing = [
            (run.edges, [each.replies.pieces(number, number + 1) for each in numbered], starts, symmetric)
            for number, run in enumerate(runs)
        ]
        routed = run_tasks(shuffle.route_edges, routing)
        integers = all(run.integers for run in runs + (prior_runs if unknown == "keep" else []))
        recipe = Recipe(table, usual, integers, duplicates == "keep", len(spans))
        building = [
            (int(starts[part]), own, [each.pieces(part, part + 1) for each in routed], recipe)
            for part, own in enumerate(numbered)
        ]
        built = run_tasks(shuffle.build_part, building)
        repeats, loops = sum(each.duplicates for each in built), sum(run.self_loops for run in runs)
        if repeats and duplicates == "error":
            pair = next(each.a_duplicate for each in built if each.a_duplicate)
            ends = " and ".join(excerpt(_name_of(staged, numbered, starts, end)) for end in pair)
            raise FormatError(
                f"{sources[0].shown}: The edge between {ends} is repeated ({repeats:,} repeats in all)."
            )
        staged.folder.remove(staged.name(shuffle.SCRATCH))
        name = os.path.basename(staged.folder.path()).removesuffix(".raybp")
        labels = "integer" if integers else "text"
        entries = [each.entry for each in built]
        commit(staged, Manifest("MarkovNetwork", name, labels, names, names is not None, entries))

    example = next((excerpt(each.an_unknown) for each in numbered if each.an_unknown), "")
    fate = "kept as nodes on their own" if unknown == "keep" else "dropped"
    notes = {
        f"Repeated edges {'kept, as a factor each' if duplicates == 'keep' else 'merged'}: {repeats:,}.": repeats,
        "The table of priors has no rows.": priors is not None and not prior_runs,
        f"Self-loops dropped: {loops:,}.": loops,
        **{
            f"Lines of the {what} that are comments, repeated headers or without any id: {count:,}.": count
            for what, count in (("edges", skipped), ("priors", sum(chunk.skipped for chunk in prior_chunks)))
        },
        f"Priors of ids in no edge, such as {example}, {fate}: {unknown_ids:,}.": unknown_ids,
        **{
            f"Columns of {each.shown} that were not read: {', '.join(each.ignored)}.": each.ignored
            for each in sources
        },
        "No worker could reach both the input and the output, so this process did all the work.": (
            cluster is not None and isinstance(workers, InProcess)
        ),
    }
    model = ImportedModel(output)
    model.report = ImportReport(
        rows=rows,
        edges=sum(each.edges for each in built),
        nodes=model.variable_count,
        priors=sum(each.prior_count for each in numbered),
        duplicates=repeats,
        self_loops=loops,
        unknown=unknown_ids,
        skipped=skipped,
        notes=[text for text, applies in notes.items() if applies],
    )
    return model


def _default_prior(given: Any, count: int) -> Floats | None:
    if given is None:
        return None
    weights = as_floats(given.split(",") if isinstance(given, str) else given, "The default prior")
    check_entries(weights, False, "The default prior")
    if weights.shape != (count,) or not weights.any():
        raise InputError(f"The default prior needs a weight for each of the {count} states, not all zero.")
    return weights


def _opened(
    staged: StagedWrite, what: str, given: Any, columns: Columns, encoding: str | None
) -> ChunkedTable:
    """Open the edges or priors. A table in memory is written beside the store, where the tasks can read it."""
    paths = given if isinstance(given, list | tuple) else [given]
    if all(isinstance(path, str | os.PathLike) for path in paths):
        return open_chunked(paths, columns, encoding)
    table = table_of(given, what)
    if columns.in_header(table.column_names) is None:
        raise InputError(
            f"The table of {what} has the columns {table.column_names}. {columns.expected.advice}"
        )
    written = staged.folder.write(staged.name(f"{shuffle.SCRATCH}/{what}.parquet"), parquet_bytes(table))
    (file,) = open_chunked([path_inside(staged.folder.given, written.name)], columns).files
    return ChunkedTable(f"the {what}", [replace(file, shown=f"The table of {what}")])


def _edge_runs(chunks: list[SortedChunk]) -> tuple[list[SortedRun], int]:
    """Return the runs of edges, and the number of lines that are none.

    A row that equals the header is an edge if another edge has one of its ends. Otherwise files were joined.
    """
    runs = [run for chunk in chunks for run in chunk.runs]
    linked = {name for run in runs for name in run.header_ids}
    doubtful = [run for chunk in chunks for run in chunk.like_header]
    headers = sum(run.rows for run in doubtful if not run.header_ids & linked)
    edges = runs + [run for run in doubtful if run.header_ids & linked]
    return edges, headers + sum(chunk.skipped for chunk in chunks)


def _in_reach(staged: StagedWrite, files: list[TableFile]) -> bool:
    return staged.is_in_reach() and all(file.is_in_reach() for file in files)


def _spans(runs: list[SortedRun], parts: int) -> list[tuple[str | None, str | None]]:
    """Cut the ids into ranges that each hold about as many of the runs' entries."""
    samples = sorted((key, run.count / len(run.firsts)) for run in runs for key in run.firsts)
    before = np.cumsum([weight for _, weight in samples])
    chosen = np.searchsorted(before, np.arange(1, parts) * before[-1] / parts, side="right").tolist()
    splitters = sorted({samples[min(at, len(samples) - 1)][0] for at in chosen} - {samples[0][0]})
    return list(pairwise([None, *splitters, None]))


def _within(span: tuple[str | None, str | None], runs: list[SortedRun]) -> list[Spill]:
    return [run.between(*span) for run in runs]


def _check_unknown(numbered: list[Numbered], outcome: str) -> int:
    """Return how many priors have an id that is in no edge."""
    count = sum(each.unknown for each in numbered)
    matched = sum(each.prior_count for each in numbered) - (count if outcome == "keep" else 0)
    if count and (outcome == "error" or not matched):
        example = next(excerpt(each.an_unknown) for each in numbered if each.an_unknown)
        share = f"{count:,} of the priors' ids are" if matched else "All of the priors' ids are"
        raise FormatError(f"{share} in no edge, such as {example}. Ids must be spelled alike in both tables.")
    return count


def _name_of(staged: StagedWrite, numbered: list[Numbered], starts: Longs, variable: int) -> str:
    part = int(np.searchsorted(starts, variable, side="right")) - 1
    return numbered[part].names.read(staged)["name"][variable - starts[part]].as_py()
