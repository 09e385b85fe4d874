"""Runs the steps of an import or an update. The driver sees samples of the ids, and never the edges."""

import os
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np

from raybp.arrays import Longs, starts_of
from raybp.errors import SURELY_MISSPELLED, FormatError, InputError, TooLargeError
from raybp.files.paths import excerpt
from raybp.files.staging import StagedWrite
from raybp.formats.tables.chunks import ChunkedTable, TableFile
from raybp.store.edges.building import Built, Recipe, build_part
from raybp.store.edges.inputs import NODE_COLUMNS, edge_columns, prior_columns, scored_state
from raybp.store.edges.numbering import Numbered, cut_ids, number_ids
from raybp.store.edges.routing import RunOfEdges, route_edges, route_nodes
from raybp.store.edges.scratch import SCRATCH, Spill, Tasks, pieces_for
from raybp.store.edges.sorting import SortedChunk, SortedRun, sort_edges, sort_nodes
from raybp.store.edges.spec import ONLY_EDGES, ONLY_NODES, Changes, new_coupling
from raybp.store.edges.tables import is_graph, open_table
from raybp.store.manifest import Manifest
from raybp.store.model import StoredModel, is_small
from raybp.store.parts import FACTORS_PER_PART, MAX_PARTS, decode_variables
from raybp.store.saving import check_totals, commit, part_count
from raybp.store.schema import MAX_COUPLINGS, EdgeColumns
from raybp.store.workers import InProcess, workers_on


@dataclass(frozen=True)
class ImportReport:
    """What became of the rows. `notes` says in words whatever was merged, dropped or passed over.

    `rows` is `edges` + `self_loops` + `duplicates`, or without the last where duplicates are kept as edges.
    `skipped` counts the other lines under the header that are not empty. `nodes` are those that are new.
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


class Import:
    """Reads tables into a staged write: as a new store, or on top of the `base` that lies there."""

    def __init__(self, staged: StagedWrite, changes: Changes, base: StoredModel | None, cluster: Any) -> None:
        self.staged, self.changes, self.schema, self.base = staged, changes, changes.schema, base
        self.notes = list(changes.notes)
        staged.folder.make(staged.name(SCRATCH))
        self.edges = {index: self._open_edges(index, *given) for index, given in changes.edges.items()}
        self.priors = {index: self._open_priors(index, given) for index, given in changes.priors.items()}
        self.loners = [
            each for index, (given, _) in changes.edges.items() for each in self._open_loners(index, given)
        ]
        tables = [*self.edges.values(), *self.priors.values()]
        workers = workers_on(
            cluster, partial(_in_reach, staged, [file for each in tables for file in each.files])
        )
        self.tasks = Tasks(staged, workers)
        given = [columns.names for _, columns in changes.edges.values()]
        for table, names in zip_longest(tables, given):
            if table.files and table.ignored:
                first = table.files[0]
                known = dict(zip(first.names, names, strict=False)) if names and not first.header else {}
                ignored = ", ".join(known.get(name, name) for name in table.ignored)
                self.notes.append(f"Columns of {table.shown} that were not read: {ignored}.")
        if cluster is not None and isinstance(workers, InProcess):
            self.notes.append(
                "No worker could reach both the input and the output, so this process did all the work."
            )

    def run(self, parts: int | None) -> ImportReport:
        base, tasks = self.base, self.tasks
        runs, skipped = self._sort_edges()
        id_runs = runs + self._sort_nodes(self.loners)[0]
        prior_runs = self._sort_priors()
        rows = sum(run.rows for run in runs)
        size = rows + sum(run.count for run in prior_runs)
        spans = cut_ids(id_runs + prior_runs, part_count(parts, size))
        within = [[[run.between(*span) for run in each] for each in (id_runs, prior_runs)] for span in spans]
        numbered: list[Numbered] = tasks.map(
            number_ids, [(span, *own, self.schema, base) for span, own in zip(spans, within, strict=True)]
        )
        self._check_ids(numbered)
        first = base.variable_count if base else 0
        ranges = first + starts_of([each.count for each in numbered])
        check_totals(int(ranges[-1]), 0)

        order, starts = None, self._starts(ranges)
        if not base and not is_small(max(size, int(ranges[-1])), 0):
            from raybp.store.edges.ordering import locality_order

            provisional = self._with_numbers(runs, [each.places for each in numbered], ranges)
            order, starts = locality_order(tasks, provisional, ranges, rows) or (order, starts)
        sending = [
            (own, int(ranges[at]), order and order.piece(at), starts) for at, own in enumerate(numbered)
        ]
        sent = tasks.map(route_nodes, sending)
        final = self._with_numbers(runs, [replies for _, replies in sent], np.zeros_like(ranges))
        routed = tasks.map(route_edges, [(run, starts) for run in final])

        named = id_runs + (prior_runs if self.schema.unknown == "keep" else [])
        text_id = next((run.a_text_id for run in named if run.a_text_id), None)
        integers = not text_id and (not base or base.manifest.labels == "integer")
        if text_id and base and base.manifest.labels == "integer":
            self.notes.append(
                f"All ids are text from now on, since {excerpt(text_id)} is no integer. Integers in a numpy array "
                "now mean positions, not ids."
            )
        recipe = Recipe(self.schema, integers, starts.size - 1, base)
        building = [
            (start, pieces_for(part, (own for own, _ in sent)), pieces_for(part, routed), recipe)
            for part, start in enumerate(starts[:-1].tolist())
        ]
        built: list[Built] = tasks.map(build_part, building) if spans else []
        manifest = self._manifest(built, integers)
        repeats = self._check_duplicates(built, manifest)
        self.staged.folder.remove(self.staged.name(SCRATCH))
        commit(self.staged, manifest)

        loops, unknown = (
            sum(run.self_loops for run in runs),
            sum(int(each.unknown.sum()) for each in numbered),
        )
        self.notes += [f"Self-loops dropped: {loops:,}."] * bool(loops)
        priors = sum(int(each.priors.sum()) for each in numbered) + unknown * (self.schema.unknown == "keep")
        added = sum(each.edges for each in built), int(ranges[-1]) - first
        return ImportReport(rows, *added, priors, repeats, loops, unknown, skipped, self.notes)

    def _edge_title(self, index: int) -> str:
        return "edges" + f" {self.schema.edges[index].name!r}" * (self.schema.edges[index].name != ONLY_EDGES)

    def _prior_title(self, index: int) -> str:
        return "priors" + f" of {self.schema.nodes[index].name!r}" * (
            self.schema.nodes[index].name != ONLY_NODES
        )

    def _open_edges(self, index: int, given: Any, columns: EdgeColumns) -> ChunkedTable:
        kind, couplings = self.schema.edges[index], self.schema.couplings_of(index).values()
        if (
            is_graph(given)
            and not given.is_directed()
            and (kind.directed or not all(c.symmetric for c in couplings))
        ):
            raise InputError(
                f"The {self._edge_title(index)} have a source and a target, which an undirected graph does not "
                "tell apart. Give a DiGraph, or a table."
            )
        more = [name for name in (columns.by, columns.weight) if name is not None]
        names = [columns.source or "source", columns.target or "target", *dict.fromkeys(more)]
        if is_graph(given):
            columns = replace(columns, header=True, names=None)
        return open_table(
            self.staged,
            self._edge_title(index),
            given,
            edge_columns(columns, self.base is not None),
            [names, columns.names or names],
            self.changes.encoding,
        )

    def _open_priors(self, index: int, given: Any) -> ChunkedTable:
        node, what = self.schema.nodes[index], self._prior_title(index)
        states = node.states or list(map(str, range(node.count)))
        table = open_table(
            self.staged,
            what,
            given,
            prior_columns(node),
            [["id", *states], ["id", "score"]],
            self.changes.encoding,
        )
        for file in table.files[:1]:
            if (scored := scored_state(file, node)) is not None:
                column = file.names[file.picked[1]]
                self.notes.append(
                    f"The {what} are a score, {column!r}, read as the probability of {states[scored]!r}."
                )
        return table

    def _open_loners(self, index: int, given: Any) -> list[tuple[int, ChunkedTable]]:
        """A networkx graph may have nodes that are in no edge."""
        kind = self.schema.edges[index]
        loners = [node for node, degree in given.degree if not degree] if is_graph(given) else []
        if loners and kind.source != kind.target:
            self.notes.append(
                f"Nodes in none of the {self._edge_title(index)}, left out for lack of a type: {len(loners):,}."
            )
        elif loners:
            return [(kind.source, open_table(self.staged, "nodes", {"id": loners}, NODE_COLUMNS, [], None))]
        return []

    def _sort_edges(self) -> tuple[list[SortedRun], int]:
        """Return the runs of edges, and the number of lines that are none."""
        tasks = [
            (chunk, self.schema, index, self.schema.columns[index].doubtful)
            for index, table in self.edges.items()
            for chunk in table.chunks()
        ]
        chunks: list[SortedChunk] = self.tasks.map(sort_edges, tasks)
        runs = [run for chunk in chunks for run in chunk.runs]
        # A row that equals the header is an edge if another edge has one of its ends. Otherwise files were joined.
        linked = {name for run in runs for name in run.header_ids}
        doubtful = [run for chunk in chunks for run in chunk.like_header]
        runs += [run for run in doubtful if run.header_ids & linked]
        skipped = sum(run.rows for run in doubtful if not run.header_ids & linked) + sum(
            c.skipped for c in chunks
        )
        for index in sorted(self.edges.keys() - {run.edge_type for run in runs}):
            if not (runs or self.base):
                raise FormatError(f"{self.edges[index].shown}: The table has no edges.")
            self.notes.append(f"The table of {self._edge_title(index)} has no rows.")
        for index in (index for index in self.edges if self.schema.edges[index].is_open and not self.base):
            self.notes.append(
                f"The {self._edge_title(index)} have no coupling, so they have no effect until one is set."
            )
        self._note_skipped("edges", skipped)
        self._complete_couplings(runs)
        return runs, skipped

    def _complete_couplings(self, runs: list[SortedRun]) -> None:
        """Add those that were left out, and mark those that have edges of negative weight."""
        known = {(each.edge_type, each.value) for each in self.schema.couplings}
        found = {(run.edge_type, value) for run in runs for value in run.values}
        if len(known | found) > MAX_COUPLINGS:
            raise TooLargeError(f"{len(known | found):,} couplings are past the limit of {MAX_COUPLINGS:,}.")
        couplings = self.schema.couplings + [new_coupling(self.schema, *key) for key in sorted(found - known)]
        negative = {(run.edge_type, value) for run in runs for value in run.reversed}
        couplings = [
            replace(c, reversed=True) if (c.edge_type, c.value) in negative else c for c in couplings
        ]
        self.schema = replace(self.schema, couplings=couplings)

    def _sort_nodes(self, tables: Any) -> tuple[list[SortedRun], list[SortedChunk]]:
        chunks = self.tasks.map(
            sort_nodes, [(chunk, self.schema, index) for index, table in tables for chunk in table.chunks()]
        )
        return [run for chunk in chunks for run in chunk.runs], chunks

    def _sort_priors(self) -> list[SortedRun]:
        runs, chunks = self._sort_nodes(self.priors.items())
        self._note_skipped("priors", sum(chunk.skipped for chunk in chunks))
        return runs

    def _note_skipped(self, what: str, count: int) -> None:
        if count:
            self.notes.append(
                f"Lines of the {what} that are comments, repeated headers or without any id: {count:,}."
            )

    def _check_ids(self, numbered: list[Numbered]) -> None:
        """Refuse or note priors whose id is in no edge, and note ids that may have been merged by mistake."""
        for index in self.priors:
            matched, count = (
                sum(int(getattr(each, name)[index]) for each in numbered) for name in ("priors", "unknown")
            )
            example = next(
                (excerpt(each.an_unknown[index]) for each in numbered if index in each.an_unknown), ""
            )
            if count and (
                self.schema.unknown == "error" or not (matched or (self.base and count < SURELY_MISSPELLED))
            ):
                share = f"{count:,} of the priors' ids are" if matched else "All of the priors' ids are"
                raise FormatError(
                    f"{self.priors[index].shown}: {share} in no edge, such as {example}. "
                    "Ids must be spelled alike in both tables."
                )
            if count:
                fate = "kept as nodes on their own" if self.schema.unknown == "keep" else "dropped"
                self.notes.append(f"Priors of ids in no edge, such as {example}, {fate}: {count:,}.")
            elif not matched:
                self.notes.append(f"The table of {self._prior_title(index)} has no rows.")
        if count := sum(each.at_both_ends for each in numbered):
            example = next(excerpt(each.one_at_both_ends) for each in numbered if each.one_at_both_ends)
            columns = next(
                own for index, (_, own) in self.changes.edges.items() if self.schema.columns[index].doubtful
            )
            self.notes.append(
                f"Ids in both {columns.source!r} and {columns.target!r}, such as {example}, each merged into one "
                f"node: {count:,}. If these columns hold different kinds of thing, give each its own node type "
                "with import-graph (import_graph)."
            )

    def _starts(self, ranges: Longs) -> Longs:
        """Return where each part begins. An update's new nodes get parts of their own, unless the last has room."""
        if not self.base:
            return ranges
        old, last = self.base.manifest.starts, self.base.manifest.parts[-1]
        has_room = sum(count for _, count in last.series) + ranges[-1] - ranges[0] < FACTORS_PER_PART / 4
        if has_room or old.size + ranges.size > MAX_PARTS:
            return np.append(old[:-1], ranges[-1])
        return np.append(old, np.unique(ranges)[1:])

    def _with_numbers(self, runs: list[SortedRun], replies: list[Spill], offsets: Longs) -> list[RunOfEdges]:
        couplings, found = self.schema.couplings, []
        places = {(each.edge_type, each.value): place for place, each in enumerate(couplings)}
        for number, run in enumerate(runs):
            own = np.array([places[run.edge_type, value] for value in run.values], np.int16)
            symmetric = np.array([couplings[place].symmetric for place in own])
            assert run.edges is not None
            found.append(
                RunOfEdges(
                    run.edges,
                    pieces_for(number, replies),
                    offsets,
                    own + self.schema.first_edge_series,
                    symmetric,
                )
            )
        return found

    def _manifest(self, built: list[Built], integers: bool) -> Manifest:
        labels, entries = "integer" if integers else "text", [each.entry for each in built]
        if self.base:
            old = self.base.manifest
            return replace(
                old, labels=labels, parts=entries or old.parts, schema=self.schema, imported_as=old.lineage
            )
        name = os.path.basename(self.staged.folder.path()).removesuffix(".raybp")
        states = None if self.schema.is_typed else self.schema.nodes[0].states
        return Manifest(
            "MarkovNetwork", name, labels, states, self.schema.is_typed or bool(states), entries, self.schema
        )

    def _check_duplicates(self, built: list[Built], manifest: Manifest) -> int:
        counts = sum((Counter(each.duplicates) for each in built), Counter[int]())
        for index, count in sorted(counts.items()):
            kind = self.schema.edges[index]
            if kind.duplicates == "error":
                pair = next(each.a_duplicate[index] for each in built if index in each.a_duplicate)
                ends = " and ".join(excerpt(self._name_of(manifest, end)) for end in pair)
                raise FormatError(
                    f"{self.edges[index].shown}: The edge between {ends} is repeated ({count:,} repeats in all)."
                )
            fate = (
                "kept, as a factor each"
                if kind.duplicates == "keep"
                else "merged" + ", with their weights added" * kind.weighted
            )
            self.notes.append(f"Repeated {self._edge_title(index)} {fate}: {count:,}.")
        return counts.total()

    def _name_of(self, manifest: Manifest, variable: int) -> str:
        folder, part = self.staged.folder, int(np.searchsorted(manifest.starts, variable, side="right")) - 1
        variables = decode_variables(
            folder, manifest, part, folder.read_checked(manifest.parts[part].variables)
        )
        return str(variables["label"][variable - manifest.starts[part]].as_py())


def _in_reach(staged: StagedWrite, files: list[TableFile]) -> bool:
    return staged.is_in_reach() and all(file.is_in_reach() for file in files)
