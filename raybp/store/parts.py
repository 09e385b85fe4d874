"""One part's files: its variables as Parquet, and its factors as numpy arrays."""

import io
import json
import math
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from raybp.arrays import Floats, Ints, distinct
from raybp.errors import FormatError, ModelError
from raybp.files.folder import Folder, Written
from raybp.files.staging import StagedWrite
from raybp.model import FactorGroup, FrozenModel
from raybp.model.base import MAX_STATES, check_entries
from raybp.model.factors import Sizes
from raybp.store.edge_files import EdgeFile, by_series, decode_edges, edge_tables, joined
from raybp.store.labels import label_range, node_types, numbers
from raybp.store.manifest import Manifest, PartEntry
from raybp.store.schema import Schema

FACTORS_PER_PART = 2_000_000
MAX_PARTS = 4096
_BLOCKS_IN_ALL, _LEAST_BLOCKS, _MOST_BLOCKS = 4096, 16, 1024
VARIABLES_PER_MESSAGE = 16  # In balancing, so many variables weigh as much as one message.
_DECODING_ERRORS = (ValueError, LookupError, TypeError, OSError, zipfile.BadZipFile, pa.ArrowException)


@dataclass(frozen=True, eq=False)
class StoredGroup:
    """Groups of one `series` are pieces of one group of the model. Scopes hold stored variable numbers."""

    series: int
    group: FactorGroup
    anchors: np.ndarray  # For each factor, the place of its anchor in its scope.
    numbered: bool = True  # If not, the group's ids are ignored, and the manifest numbers its factors.
    weights: Floats | None = None  # Of an imported graph's edges, whose tables already have these powers.

    @property
    def anchor_variables(self) -> Ints:
        scopes = self.group.scopes
        if not self.group.arity:
            return np.zeros(len(scopes), np.int32)
        return np.take_along_axis(scopes, self.anchors[:, None], axis=1)[:, 0]


@dataclass(frozen=True, eq=False)
class PartContent:
    """`variables` has the column cardinality, and may have position, name, states, table, type and degree."""

    start: int
    variables: Any
    groups: list[StoredGroup]
    factor_names: dict[int, str] = field(default_factory=dict)


def unnumbered(
    series: int, scopes: np.ndarray, values: np.ndarray, logarithmic: bool, anchors: Any = 0
) -> StoredGroup:
    """Return factors for the manifest to number. `values` has a table each, or only one for all."""
    values = values[None] if values.ndim == scopes.shape[1] else values
    group = FactorGroup(
        np.zeros(len(scopes), np.int32), scopes.astype(np.int32, copy=False), values, logarithmic
    )
    return StoredGroup(series, group, np.broadcast_to(anchors, len(scopes)), numbered=False)


def loads(sizes: Sizes) -> np.ndarray:
    return sizes.messages + sizes.variables / VARIABLES_PER_MESSAGE


def parquet_bytes(table: Any) -> Any:
    counting = [name for name in table.column_names if name in ("position", "table", "name", "variable")]
    counting = [name for name in counting if pa.types.is_integer(table[name].type)]
    sink = pa.BufferOutputStream()
    pq.write_table(
        table,
        sink,
        use_dictionary=[
            name for name in ("cardinality", "state", "type", "degree") if name in table.column_names
        ],
        # Statistics of strings are slow.
        write_statistics=[each.name for each in table.schema if not pa.types.is_string(each.type)],
        column_encoding=dict.fromkeys(counting, "DELTA_BINARY_PACKED"),
    )
    return sink.getvalue()


def write_part(staged: StagedWrite, index: int, count: int, content: PartContent) -> PartEntry:
    """Write part `index` of `count`."""
    variables = write_variables(staged, index, content.variables)
    factors = write_factors(staged, index, content.groups, content.factor_names)
    return describe_part(content, count, variables, factors, [])


def write_variables(staged: StagedWrite, index: int, variables: Any) -> Written:
    return staged.folder.write(staged.name(f"variables-{index:05}.parquet"), parquet_bytes(variables))


def write_factors(
    staged: StagedWrite, index: int, groups: list[StoredGroup], names: dict[int, str]
) -> Written:
    arrays: dict[str, Any] = {}
    described = []
    for number, each in enumerate(each for each in groups if len(each.group)):
        group = each.group
        arrays[f"scopes{number}"], arrays[f"values{number}"] = group.scopes, group.values
        if each.anchors.any():
            arrays[f"anchors{number}"] = each.anchors.astype(np.min_scalar_type(group.arity))
        if each.numbered:
            arrays[f"ids{number}"] = group.ids
        described.append({"logarithmic": bool(group.logarithmic), "kind": group.kind, "states": group.states})
    header = json.dumps({"groups": described, "factor_names": names}).encode()
    packed = io.BytesIO()
    np.savez(packed, header=np.frombuffer(header, np.uint8), **arrays)
    return staged.folder.write(staged.name(f"factors-{index:05}.npz"), packed.getbuffer())


def describe_part(
    content: PartContent, count: int, variables: Written, factors: Written, edges: list[Written]
) -> PartEntry:
    """Return the manifest's entry for one of `count` parts, whose content is in these files."""
    groups = [each for each in content.groups if len(each.group)]
    start, end = content.start, content.start + len(content.variables)
    outside = [g.group.scopes[(g.group.scopes < start) | (g.group.scopes >= end)] for g in groups]
    most_blocks = min(max(_BLOCKS_IN_ALL // count, _LEAST_BLOCKS), _MOST_BLOCKS)
    return PartEntry(
        variables,
        factors,
        _blocks(replace(content, groups=groups), most_blocks),
        [[each.series, len(each.group)] for each in groups],
        sorted({str(each.group.kind) for each in groups} - {"table"}),
        distinct(outside).size,
        sum(each.group.values.size for each in groups if each.group.shared),
        *label_range(_completed(content.variables, start)["label"]),
        edges,
    )


def edge_groups(schema: Schema, files: list[EdgeFile]) -> list[StoredGroup]:
    """Return the factors in a part's files of edges. A later file may add to the weight of an earlier edge."""
    groups = []
    for series, pieces in by_series(files).items():
        edges, kind = joined(pieces), schema.edge_type_of(series)
        if kind.weighted and kind.duplicates == "merge" and len(pieces) > 1:
            edges = edges.sorted().merged()
        tables = edge_tables(schema.coupling_of(series).table, edges.weights)
        groups.append(
            replace(unnumbered(series, edges.scopes, *tables, edges.anchors), weights=edges.weights)
        )
    return groups


def _blocks(content: PartContent, most: int) -> list[list[int]]:
    """Cut a part into runs of variables of about equal load, and measure each."""
    states = numbers(content.variables["cardinality"])
    count = max(states.size, 1)
    anchored = [each.anchor_variables - content.start for each in content.groups]
    load = np.full(count, 1 / VARIABLES_PER_MESSAGE)
    for each, anchors in zip(content.groups, anchored, strict=True):
        if each.group.arity > 1:
            np.add.at(load, anchors, float(each.group.arity))
    block_of = ((np.cumsum(load) - load) * (most / load.sum())).astype(np.int32)
    sizes = np.zeros((most, len(Sizes._fields)))
    sizes[:, 0] = np.bincount(block_of[: states.size], minlength=most)
    sizes[:, 1] = np.bincount(block_of[: states.size], states, most)
    for each, anchors in zip(content.groups, anchored, strict=True):
        sizes += np.outer(np.bincount(block_of[anchors], minlength=most), each.group.sizes)
    return sizes[(sizes[:, 0] > 0) | (np.arange(most) == 0)].astype(np.int64).tolist()


def variable_columns(model: FrozenModel) -> Any:
    """Return what a store keeps of a model's variables."""
    columns = {"cardinality": pa.array(model.cardinalities)}
    if model.names.any_given:
        every = range(model.variable_count)
        names = [name if isinstance(name, str) else None for name in map(model.names.variable, every)]
        states = [None if isinstance(own, range) else own for own in map(model.states, every)]
        if any(names):
            columns["name"] = pa.array(names, pa.string())
        if any(states):
            columns["states"] = pa.array(states, pa.list_(pa.string()))
    if model.table_of is not None:
        columns["table"] = pa.array(model.table_of)
    return pa.table(columns)


def variables_table(model: FrozenModel) -> Any:
    """Return the variables of a model in memory, as `StoredModel.all_variables` gives those of its store."""
    return _completed(variable_columns(model), 0)


def _completed(variables: Any, start: int) -> Any:
    """Add the columns that need no storing: each variable's stored number, its position and its label."""
    stored_numbers = np.arange(start, start + len(variables), dtype=np.int32)
    has_positions = "position" in variables.column_names  # Parts may differ in that, and must be joined.
    positions = variables["position"] if has_positions else pa.array(stored_numbers)
    variables = variables.drop_columns(["position"] * has_positions)
    variables = variables.append_column("number", pa.array(stored_numbers)).append_column(
        "position", positions
    )
    if "name" not in variables.column_names:
        return variables.append_column("label", variables["position"].cast(pa.int64()))
    names = variables["name"]
    if names.null_count:
        names = pc.coalesce(names, variables["position"].cast(names.type))
    return variables.append_column("label", names)


@contextmanager
def _decoding(folder: Folder, name: str) -> Iterator[None]:
    """A file with the right checksum may still come from a faulty writer, and kernels check no bounds."""
    try:
        yield
    except _DECODING_ERRORS as error:
        raise FormatError(f"{folder.label(name)}: The part is not valid: {error}") from None


def decode_variables(folder: Folder, manifest: Manifest, part: int, content: Any) -> Any:
    with _decoding(folder, manifest.parts[part].variables.name):
        table = pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False)
        sizes = numbers(table["cardinality"])
        if sizes.size != manifest.starts[part + 1] - manifest.starts[part] or sizes.dtype != np.int32:
            raise ModelError("its variables are not those that the manifest lists.")
        if ((sizes < 1) | (sizes > MAX_STATES)).any():
            raise ModelError("a variable has no states, or too many.")
        counts = np.array([node.count for node in manifest.schema.nodes]) if manifest.schema else None
        if counts is not None and (counts[node_types(table)] != sizes).any():
            raise ModelError("a variable has other states than its type.")
        return _completed(table, int(manifest.starts[part])).combine_chunks()


def decode_factors(
    folder: Folder, manifest: Manifest, part: int, contents: Sequence[Any]
) -> tuple[list[StoredGroup], dict[int, str]]:
    """Return a part's factors and their names. contents: its file of factors, and then those of its edges."""
    entry = manifest.parts[part]
    with _decoding(folder, entry.factors.name):
        groups, names = decode_groups(contents[0], [series for series, _ in entry.series])
        groups += (
            edge_groups(manifest.schema, list(map(decode_edges, contents[1:]))) if manifest.schema else []
        )
        listed = zip(groups, entry.series, manifest.first_ids[part], strict=True)
        for number, (each, (_, count), first) in enumerate(listed):
            if not each.numbered:
                groups[number] = replace(
                    each, group=replace(each.group, ids=np.arange(first, first + count, dtype=np.int32))
                )
            _check_group(groups[number].group, count, manifest.totals.variables)
        return groups, names


def decode_groups(content: Any, series: list[int]) -> tuple[list[StoredGroup], dict[int, str]]:
    """Undo `write_factors`."""
    groups = []
    with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
        header = json.loads(arrays["header"].tobytes())
        for number, described in enumerate(header["groups"]):
            ids, scopes = arrays.get(f"ids{number}"), np.ascontiguousarray(arrays[f"scopes{number}"])
            group = FactorGroup(
                np.zeros(len(scopes), np.int32) if ids is None else ids,
                scopes,
                np.ascontiguousarray(arrays[f"values{number}"]),
                bool(described["logarithmic"]),
                described["kind"],
                described["states"] and tuple(described["states"]),
            )
            anchors = arrays.get(f"anchors{number}", np.zeros(len(scopes), np.uint8))
            groups.append(StoredGroup(series[number], group, anchors, numbered=ids is not None))
    return groups, {int(factor): name for factor, name in header["factor_names"].items()}


def _check_group(group: FactorGroup, count: int, variables: int) -> None:
    scopes, values = group.scopes, group.values
    if (
        (group.ids.dtype, scopes.dtype, values.dtype) != (np.int32, np.int32, np.float64)
        or (group.ids.shape, scopes.shape) != ((count,), (count, len(group.shape)))
        or len(values) not in (1, count)
        or not math.prod(group.shape)
    ):
        raise ModelError("its arrays do not fit each other.")
    if scopes.size and not 0 <= scopes.min() <= scopes.max() < variables:
        raise ModelError("a factor is on a variable that does not exist.")
    if group.kind == "table":
        check_entries(values, group.logarithmic, "a table")


def check_shapes(folder: Folder, groups: list[FactorGroup], cardinalities: Ints) -> None:
    alike = {int(cardinalities[0])} if cardinalities.size and not np.ptp(cardinalities) else set()
    for group in groups:
        if set(group.shape) != alike and (cardinalities[group.scopes] != group.shape).any():
            raise FormatError(f"{folder.shown}: The store is not valid: a table does not fit its variables.")


def join_series(pieces: list[FactorGroup]) -> FactorGroup:
    """Return the pieces of a series as one group, which shares a table if they all have the same."""
    first = pieces[0]
    if len(pieces) == 1:
        return first
    values = first.values
    if not all(piece.shared and np.array_equal(piece.values, values) for piece in pieces):
        values = np.concatenate([np.broadcast_to(p.values, (len(p), *values.shape[1:])) for p in pieces])
    ids, scopes = np.concatenate([p.ids for p in pieces]), np.concatenate([p.scopes for p in pieces])
    return replace(first, ids=ids, scopes=scopes, values=values)
