"""Writes stores: the steps that every writer shares, and saving a model from memory."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from raybp.arrays import Ints
from raybp.errors import TooLargeError
from raybp.files.folder import Folder
from raybp.files.paths import AnyPath
from raybp.files.staging import StagedWrite, staged_write
from raybp.model import BayesianNetwork, FactorGroup, FrozenModel, Model
from raybp.model.base import MAX_VARIABLES
from raybp.quantities import check_count
from raybp.store.manifest import KINDS, MAX_FACTORS, STORE, Manifest, PartEntry
from raybp.store.model import StoredModel, is_small
from raybp.store.parts import (
    FACTORS_PER_PART,
    MAX_PARTS,
    PartContent,
    StoredGroup,
    variable_columns,
    write_part,
)

_BYTES_PER_PART = 64 * 2**20
_TRIAL_RANGES, _TOLERABLE_CUT, _CLUSTERS = 16, 0.1, 64


def new_store(location: AnyPath) -> AbstractContextManager[StagedWrite]:
    return staged_write(Folder(location), STORE)


def commit(staged: StagedWrite, manifest: Manifest) -> StoredModel:
    check_totals(manifest.totals.variables, manifest.totals.factors)
    staged.commit(manifest.to_json(), manifest.files)
    return StoredModel(staged.folder.given)


def check_totals(variables: int, factors: int) -> None:
    if variables > MAX_VARIABLES or factors > MAX_FACTORS:
        raise TooLargeError(
            f"This model would have {variables:,} variables and {factors:,} factors, but a store holds at "
            f"most {MAX_VARIABLES:,} of each."
        )


def part_count(asked: int | None, factors: float, size: float = 0.0) -> int:
    if asked is not None:
        check_count("parts", asked, 1, MAX_PARTS)
    return asked or min(max(math.ceil(max(factors / FACTORS_PER_PART, size / _BYTES_PER_PART)), 1), MAX_PARTS)


def save_model(model: Model | StoredModel, location: AnyPath, parts: int | None = None) -> StoredModel:
    if isinstance(model, StoredModel):
        return _copy(model, location) if parts is None else save_model(model.read(), location, parts)
    frozen = model.freeze()
    size = sum(group.values.nbytes + group.scopes.nbytes for group in frozen.groups)
    count = min(part_count(parts, frozen.factor_count, size), max(frozen.variable_count, 1))
    tied = isinstance(model, BayesianNetwork) and model.has_ties
    if isinstance(model, BayesianNetwork) and tied:
        frozen = replace(frozen, groups=_series_of(model, count))
    with new_store(location) as staged:
        order = None if is_small(frozen.factor_count, size) else _locality_order(frozen)
        variables = variable_columns(frozen)
        entries = [
            write_part(staged, index, count, content)
            for index, content in enumerate(_contents(frozen, variables, order, count))
        ]
        kind = next(name for name, known in KINDS.items() if isinstance(model, known))
        labels = "text" if "name" in variables.column_names else "position"
        return commit(
            staged,
            Manifest(
                kind, str(model.name), labels, None, "states" in variables.column_names, entries, tied=tied
            ),
        )


def _series_of(network: BayesianNetwork, parts: int) -> tuple[FactorGroup, ...]:
    """Return groups that are read back with a shared table exactly if their variables are tied."""
    series, others = network.tied_and_other_groups()
    for group in others:
        # Equal tables that each landed in a part of their own would look like one.
        if len(group) <= parts and (group.values == group.values[0]).all():
            series += [group.take(slice(row, row + 1)) for row in range(len(group))]
        else:
            series.append(group)
    return tuple(series)


def _copy(model: StoredModel, location: AnyPath) -> StoredModel:
    with new_store(location) as staged:
        entries = [copy_part(staged, model, part) for part in range(model.part_count)]
        return commit(staged, replace(model.manifest, parts=entries))


def copy_part(staged: StagedWrite, model: StoredModel, part: int) -> PartEntry:
    entry = model.manifest.parts[part]
    variables, factors, *edges = (
        staged.folder.write(staged.name(file.name.rpartition("/")[2]), model.folder.read_checked(file))
        for file in entry.files
    )
    return replace(entry, variables=variables, factors=factors, edges=edges)


def _locality_order(model: FrozenModel) -> Ints | None:
    """Return an order in which ranges cut few factors, or None if the model's own order is one."""
    width = math.ceil(model.variable_count / _TRIAL_RANGES)
    ranges = [group.scopes // width for group in model.groups if group.arity > 1]
    cut = sum(np.count_nonzero((each != each[:, :1]).any(axis=1)) for each in ranges)
    if cut <= _TOLERABLE_CUT * sum(map(len, ranges)):
        return None
    from raybp.graph.partition import cut_graph

    return np.argsort(cut_graph(model, _CLUSTERS, 0).homes, kind="stable").astype(np.int32)


def _contents(model: FrozenModel, variables: Any, order: Ints | None, count: int) -> Iterator[PartContent]:
    """A factor is anchored at its variable with the fewest factors, which spreads a hub's over all parts."""
    total = model.variable_count
    degrees, number_of = np.zeros(total, np.int64), np.arange(total, dtype=np.int32)
    for group in model.groups:
        np.add.at(degrees, group.scopes.ravel(), 1)
    if order is not None:
        number_of[order] = np.arange(total)
        variables = variables.take(order).append_column("position", pa.array(order))
    stored, weights = [], np.ones(max(total, 1))
    for series, group in enumerate(model.groups):
        anchors = degrees[group.scopes].argmin(axis=1) if group.arity else np.zeros(len(group), np.int64)
        each = StoredGroup(series, replace(group, scopes=number_of[group.scopes]), anchors)
        at = each.anchor_variables
        rows = np.argsort(at, kind="stable")
        stored.append((each, rows, at[rows]))
        np.add.at(weights, at, float(1 + group.arity + (0 if group.shared else group.values[0].size)))
    ends = np.searchsorted(np.cumsum(weights), np.arange(1, count) * weights.sum() / count) + 1
    for start, end in pairwise([0, *np.minimum(ends, weights.size).tolist(), weights.size]):
        groups = []
        for each, rows, at in stored:
            own = np.sort(rows[slice(*np.searchsorted(at, np.array([start, end], np.int32)))])
            groups.append(StoredGroup(each.series, each.group.take(own), each.anchors[own]))
        ids = (factor for each in groups for factor in each.group.ids.tolist()) if model.factor_names else ()
        names = {factor: model.factor_names[factor] for factor in ids if factor in model.factor_names}
        yield PartContent(min(start, total), variables.slice(start, end - start), groups, names)
