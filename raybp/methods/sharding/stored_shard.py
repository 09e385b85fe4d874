"""Commands by which a shard reads its own parts of a store, and writes its own results."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np

from raybp.arrays import Floats, Ints, distinct, find_sorted, starts_of, take_rows
from raybp.errors import FormatError, StorageError
from raybp.files.staging import StagedWrite
from raybp.methods.sharding.compact import CompactGroup, CompactPart
from raybp.methods.sharding.shard import GraphShard
from raybp.model import FactorGroup
from raybp.quantities import give_back_memory
from raybp.request.stored import Overlay
from raybp.runtime.shard import Mailbox, Steps
from raybp.store.edge_files import edge_tables
from raybp.store.labels import node_types, numbers
from raybp.store.model import StoredModel
from raybp.store.parts import check_shapes, decode_factors, decode_variables, join_series, unnumbered
from raybp.store.result_files import ResultPart, encode_piece


@dataclass(eq=False)
class StoredPart:
    """Travels to a worker with only the store's place, and which range of its variables is whose."""

    store: StoredModel
    bounds: list[int]
    shard: int
    threads: int
    kinds: dict[str, str]  # KindNames, which carry their classes to workers that have not imported them.
    takes_overlays: bool = False  # If so, `types` and `weights` are kept.
    overlay: Overlay | None = None
    types: list[np.ndarray] = field(default_factory=list)  # Of the variables at home, part by part.
    weights: dict[int, list[Floats]] = field(default_factory=lambda: defaultdict(list))  # By series.
    series: list[int] = field(default_factory=list)  # Of each of the shard's groups. An overlay's come after.
    variable_files: dict[int, bytes] = field(default_factory=dict)  # Kept as stored, which is compact.
    sizes: list[Ints] = field(default_factory=list)
    pieces: dict[int, list[FactorGroup]] = field(default_factory=lambda: defaultdict(list))  # By series.
    # By series, for each piece that passes messages: its factors, and the range in which they are anchored.
    extents: dict[int, list[tuple[int, int, int]]] = field(default_factory=lambda: defaultdict(list))

    @property
    def passing_extents(self) -> list[list[tuple[int, int, int]]]:
        return [self.extents[series] for series in sorted(self.extents)]

    @property
    def range(self) -> list[int]:
        return self.bounds[self.shard : self.shard + 2]

    def weights_of(self, series: int) -> Floats | None:
        return self.weights[series][0] if series in self.weights else None

    def variables(self, part: int) -> Any:
        """Return those of a part's variables that are at home here."""
        manifest, (low, high) = self.store.manifest, self.range
        table = decode_variables(self.store.folder, manifest, part, self.variable_files[part])
        start = int(manifest.starts[part])
        return table[max(low - start, 0) : high - start]


def read(shard: GraphShard, mail: Mailbox, part: int, relayed: list[np.ndarray] | None) -> bool:
    """Take in a part. Return False if it cannot be read from here, so that the driver relays it."""
    stored: StoredPart = shard.origin
    folder, manifest, (low, high) = stored.store.folder, stored.store.manifest, stored.range
    entry = manifest.parts[part]
    try:
        variables, *factors = relayed or map(folder.read_checked, entry.files)
    except (FormatError, StorageError):
        return False
    stored.variable_files[part] = bytes(variables)
    at_home = stored.variables(part)
    stored.sizes.append(numbers(at_home["cardinality"]).copy())
    stored.types += [node_types(at_home).astype(np.uint8)] if stored.takes_overlays else []
    del at_home
    whole = low <= manifest.starts[part] and manifest.starts[part + 1] <= high
    for each in decode_factors(folder, manifest, part, factors)[0]:
        group = replace(each.group, kind=stored.kinds.get(each.group.kind, each.group.kind))
        rows: Any = slice(None)
        if not whole:
            anchors = each.anchor_variables
            group = group.take(rows := np.flatnonzero((anchors >= low) & (anchors < high)))
        if len(group):
            stored.pieces[each.series].append(group)
        if stored.takes_overlays and each.weights is not None:
            stored.weights[each.series].append(each.weights[rows])
        if len(group) and group.arity > 1:
            first, end = manifest.starts[part : part + 2].tolist()
            stored.extents[each.series].append((len(group), max(low, first), min(high, end)))
    give_back_memory()
    return True


def assemble(shard: GraphShard, mail: Mailbox) -> Steps[None]:
    """Turn stored numbers into local ids, and tell each peer which of its variables are mirrored here."""
    stored: StoredPart = shard.origin
    low, high = stored.range
    pieces = [piece for series in stored.pieces.values() for piece in series]
    mirrored = distinct([p.scopes[(p.scopes < low) | (p.scopes >= high)] for p in pieces])
    first = int(np.searchsorted(mirrored, low))  # Mirrors lie on both sides of the variables at home.
    ids = np.concatenate([mirrored[:first], np.arange(low, high, dtype=np.int32), mirrored[first:]])
    local = np.arange(mirrored.size, dtype=np.int32)
    local[first:] += high - low
    for scopes in (piece.scopes for piece in pieces):
        outside = (scopes < low) | (scopes >= high)
        foreign = local[np.searchsorted(mirrored, scopes[outside])]
        scopes += first - low
        scopes[outside] = foreign
        yield 0.0
    pieces.clear()
    stored.series = sorted(stored.pieces)
    stored.weights = {series: [np.concatenate(own)] for series, own in stored.weights.items()}
    groups: list[FactorGroup] = [
        CompactGroup(**vars(join_series(stored.pieces.pop(series)))) for series in stored.series
    ]
    is_home, sizes = np.zeros(ids.size, np.bool_), np.zeros(ids.size, np.int32)
    is_home[first : first + high - low] = True
    sizes[is_home], stored.sizes = np.concatenate(stored.sizes), []

    peers = [peer for peer in range(len(stored.bounds) - 1) if peer != mail.shard]
    edges = np.searchsorted(mirrored, stored.bounds)
    homes = {peer: local[edges[peer] : edges[peer + 1]] for peer in peers}
    heard = yield from mail.exchange("mirrored", 0, {peer: ids[own] for peer, own in homes.items()}, peers)
    mirrors = {peer: heard[peer] + np.int32(first - low) for peer in peers if heard[peer].size}
    homes = {peer: variables for peer, variables in homes.items() if variables.size}
    told = yield from mail.exchange("sizes", 0, {peer: sizes[own] for peer, own in mirrors.items()}, homes)
    for peer, own in homes.items():
        sizes[own] = told[peer]
    check_shapes(stored.store.folder, groups, sizes)
    sizes = sizes if np.ptp(sizes) else np.broadcast_to(sizes[0], sizes.size)
    shard.part = CompactPart(ids, sizes, is_home, groups, homes, mirrors, stored.threads)
    give_back_memory()


def lay_over(shard: GraphShard, mail: Mailbox, overlay: Overlay) -> None:
    """Give the edges the overlay's couplings, and each node its type's field as one more unary factor."""
    stored: StoredPart = shard.origin
    if stored.overlay and all(map(np.array_equal, chain(*overlay), chain(*stored.overlay))):
        return
    schema, part, stored.overlay = stored.store.manifest.schema, shard.part, overlay
    assert schema is not None and isinstance(part, CompactPart)
    groups = part.groups[: len(stored.series)]
    for at, series in enumerate(stored.series):
        if series >= schema.first_edge_series:
            coupling = overlay.couplings[series - schema.first_edge_series]
            values, logarithmic = edge_tables(coupling, stored.weights_of(series))
            groups[at] = replace(groups[at], values=values, logarithmic=logarithmic)
    types = np.concatenate(stored.types)
    for index, logs in enumerate(overlay.log_fields):
        if logs.any() and (nodes := part.home.start + np.argwhere(types == index)).size:
            groups.append(unnumbered(0, nodes, logs, True).group)
    shard.set_tables(mail, groups)


def reaches(shard: GraphShard, mail: Mailbox, staged: StagedWrite) -> bool:
    return staged.is_in_reach()


def write(
    shard: GraphShard, mail: Mailbox, staged: StagedWrite, wanted: Ints | None, part: int | None, relay: bool
) -> tuple[ResultPart, Any] | None:
    """Write the results for a part's variables. With `relay`, or if that fails, return the bytes for the driver."""
    stored: StoredPart = shard.origin
    if part is None:
        return None
    variables = stored.variables(part)
    rows = np.arange(len(variables))
    assert isinstance(shard.part, CompactPart)
    first = shard.part.home.start + variables["number"][0].as_py() - stored.range[0]
    if wanted is not None:
        rows = find_sorted(wanted, numbers(variables["number"]))[0]
        variables = variables.take(rows)
    if not rows.size:
        return None
    end = first + int(rows[-1]) + 1
    values = shard.found_between(first, end)
    if rows.size < end - first:
        starts = starts_of(shard.part.cardinalities[first:end])
        values = values[rows] if values.dtype == np.int32 else take_rows(starts, values, rows)[1]
    piece, content = encode_piece(variables, values, stored.store.manifest)
    del variables, values, rows
    give_back_memory()
    if not relay:
        with suppress(StorageError):
            return piece.written_to(staged, content), None
    return piece, np.frombuffer(content, np.uint8)


def release(shard: GraphShard, mail: Mailbox) -> None:
    shard.release(mail)
    give_back_memory()
