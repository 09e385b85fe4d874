"""The last step of an import: each part takes in its nodes, priors and edges. Only files that change are written."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raybp.arrays import NO_IDS, find_sorted
from raybp.files.folder import Written
from raybp.files.staging import StagedWrite
from raybp.store.edge_files import EdgeFile, Edges, by_series, decode_edges, encode_edges, joined
from raybp.store.edges.scratch import Spill
from raybp.store.labels import node_types, numbers
from raybp.store.manifest import PartEntry
from raybp.store.model import StoredModel
from raybp.store.parts import (
    PartContent,
    StoredGroup,
    decode_groups,
    describe_part,
    edge_groups,
    unnumbered,
    write_factors,
    write_variables,
)
from raybp.store.schema import Schema

_GROWTH = 2  # Each of a part's files of edges has over this many times the next one's, so there are few.


class Recipe(NamedTuple):
    schema: Schema
    integers: bool
    parts: int
    base: StoredModel | None  # The store that is being updated.


class Built(NamedTuple):
    entry: PartEntry
    edges: int  # Added.
    duplicates: dict[int, int]  # Per edge type.
    a_duplicate: dict[int, list[int]]


def build_part(
    staged: StagedWrite, part: int, start: int, sent: list[Spill], routed: list[Spill], recipe: Recipe
) -> Built:
    schema, base = recipe.schema, recipe.base
    old = base.manifest.parts[part] if base and part < base.part_count else None
    nodes = pa.concat_tables(spill.read(staged) for spill in sent).sort_by("number")
    fresh, arrived = nodes.filter(numbers(nodes["position"]) >= 0), _arrived(staged, routed)
    renames = bool(base and base.manifest.labels == "integer" and not recipe.integers)
    if old and not (len(nodes) or arrived or renames):
        return Built(old, 0, {}, {})

    variables, priors, files = _variables(fresh, recipe), list[StoredGroup](), list[EdgeFile]()
    if base and old:
        earlier = base.variables_of(part).select(variables.column_names).cast(variables.schema)
        variables = pa.concat_tables([earlier, variables])
        priors = decode_groups(base.folder.read_checked(old.factors), [series for series, _ in old.series])[0]
        files = [decode_edges(base.folder.read_checked(file)) for file in old.edges]
    if np.array_equal(numbers(variables["position"]), np.arange(start, start + len(variables))):
        variables = variables.drop_columns("position")
    priors = prior_groups(schema, start, variables, priors, nodes.filter(nodes["prior"].is_valid()))
    added, outcome = _without_duplicates(schema, arrived, files)
    edge_files = _append(staged, part, schema, files, old.edges if old else [], added)
    entry = describe_part(
        PartContent(start, variables, priors + edge_groups(schema, files)),
        recipe.parts,
        old.variables if old and not (len(fresh) or renames) else write_variables(staged, part, variables),
        old.factors if old and not len(nodes) else write_factors(staged, part, priors, {}),
        edge_files,
    )
    return Built(entry, *outcome)


def _variables(nodes: Any, recipe: Recipe) -> Any:
    sizes = np.array([node.count for node in recipe.schema.nodes], np.int32)[numbers(nodes["type"])]
    columns = {
        "cardinality": sizes,
        "name": nodes["name"].cast(pa.int64() if recipe.integers else pa.string()),
    }
    return pa.table(
        columns | {name: nodes[name] for name in ["position", "degree"] + ["type"] * recipe.schema.is_typed}
    )


def prior_groups(
    schema: Schema, start: int, variables: Any, old: list[StoredGroup], given: Any
) -> list[StoredGroup]:
    """Return a part's unary factors. A node's own prior is the one `given` now, or else its `old` one."""
    groups, types, earlier = [], node_types(variables), {each.series: each.group for each in old}
    for index, node in enumerate(schema.nodes):
        ids, rows = NO_IDS, np.empty((0, node.count))
        if given is not None:
            own = given.filter(numbers(given["type"]) == index)
            ids, rows = (
                numbers(own["number"]),
                numbers(own["prior"].combine_chunks().flatten()).reshape(-1, node.count),
            )
        if (before := earlier.get(2 * index + 1)) is not None:
            ids, firsts = np.unique(np.concatenate([ids, before.scopes[:, 0]]), return_index=True)
            rows = np.concatenate([rows, before.values])[firsts]
        if node.default_prior is not None:
            lacks = types == index
            lacks[ids - start] = False
            groups.append(
                unnumbered(2 * index, start + np.argwhere(lacks), np.array(node.default_prior), False)
            )
        groups.append(unnumbered(2 * index + 1, ids[:, None], rows, False))
    return groups


def _arrived(staged: StagedWrite, routed: list[Spill]) -> EdgeFile:
    files = []
    for spill in routed:
        packed, series, *weights = spill.arrays(staged)
        edges, order = Edges(packed, *weights), np.argsort(series, kind="stable")
        present, firsts = np.unique(series[order], return_index=True)
        files.append(dict(zip(present.tolist(), map(edges.take, np.split(order, firsts[1:])), strict=False)))
    return {series: joined(pieces).sorted() for series, pieces in by_series(files).items()}


def _without_duplicates(
    schema: Schema, arrived: EdgeFile, files: list[EdgeFile]
) -> tuple[EdgeFile, tuple[int, dict[int, int], dict[int, list[int]]]]:
    """Return what must be stored of the edges that arrived, and the fields of Built that count them."""
    kept, added, counts, examples, earlier = {}, 0, dict[int, int](), {}, by_series(files)
    for series, edges in arrived.items():
        index, repeats = schema.coupling_of(series).edge_type, edges.repeats()
        for piece in earlier.get(series, ()):
            repeats[find_sorted(piece.packed, edges.packed)[0]] = True
        if repeats.any():
            counts[index] = counts.get(index, 0) + int(repeats.sum())
            examples[index] = edges.take(np.flatnonzero(repeats)[:1]).scopes[0].tolist()
        keeps = schema.edges[index].duplicates == "keep"
        added += int((~repeats | keeps).sum())
        edges = edges if keeps else edges.take(~repeats) if edges.weights is None else edges.merged()
        if edges.packed.size:
            kept[series] = edges
    return kept, (added, counts, examples)


def _append(
    staged: StagedWrite,
    part: int,
    schema: Schema,
    files: list[EdgeFile],
    written: list[Written],
    added: EdgeFile,
) -> list[Written]:
    """Add a file to `files`, taking in the last ones while they are not much larger. Return where all are."""

    def size(file: EdgeFile) -> int:
        return sum(edges.packed.size for edges in file.values())

    if not added:
        return written
    while files and size(files[-1]) <= _GROWTH * size(added):
        added = {
            series: joined(pieces).sorted() for series, pieces in by_series([files.pop(), added]).items()
        }
        added |= {
            s: edges.merged() for s, edges in added.items() if schema.edge_type_of(s).duplicates != "keep"
        }
    file = staged.folder.write(staged.name(f"edges-{part:05}-{len(files)}.npz"), encode_edges(added))
    files.append(added)
    return [*written[: len(files) - 1], file]
