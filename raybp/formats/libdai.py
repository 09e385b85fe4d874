"""libDAI factor graphs: integer labels, and sparse tables with the first variable fastest."""

import re
from collections.abc import Iterator

import numpy as np

from raybp.arrays import Floats, Longs, row_of_each, spans, starts_of
from raybp.files import limits
from raybp.files.paths import AnyPath
from raybp.files.reading import read_text
from raybp.formats.numeric import MAX_WHOLE, NumberFile
from raybp.formats.ragged import RaggedScopes
from raybp.formats.writing import numbers_text, scope_lists, table_texts
from raybp.model import FactorGraph, Model
from raybp.model.base import MAX_ARITY, MAX_STATES

_LABEL = re.compile(r"0|-?[1-9][0-9]{0,15}")


def read(path: AnyPath, encoding: str | None) -> FactorGraph:
    file = NumberFile(path, read_text(path, encoding))
    scopes = _read_scopes(file)
    entries, offsets = _read_tables(scopes)
    graph = FactorGraph()
    if np.array_equal(scopes.labels, np.arange(scopes.labels.size)):
        graph.add_variables(scopes.labels.size, scopes.cardinalities)
    else:
        for label, cardinality in zip(scopes.labels.tolist(), scopes.cardinalities.tolist(), strict=True):
            graph.add_variable(str(label), cardinality)
    for batch in scopes.batches(entries, offsets, last_fastest=False):
        graph.add_checked(*batch)
    return graph


def _find_factors(file: NumberFile) -> Longs:
    """Return the index at which each factor starts."""
    places = []
    for factor in range(file.count("the number of factors")):
        places.append(file.position)
        file.skip(2 * file.count(f"the scope size of factor {factor}", MAX_ARITY), "a scope")
        file.skip(2 * file.count(f"the number of entries of factor {factor}"), "a table")
    file.expect_end("the last factor")
    return np.array(places, np.int64)


def _read_scopes(file: NumberFile) -> RaggedScopes:
    places = _find_factors(file)
    arities = file.numbers[places].astype(np.int64)
    label_indices = spans(places + 1, arities)
    size_indices = spans(places + 1 + arities, arities)
    listed = file.integers_at(label_indices, "a variable's label", -MAX_WHOLE, MAX_WHOLE)
    sizes = file.integers_at(size_indices, "a variable's number of states", 1, MAX_STATES)
    labels, first, variables = np.unique(listed, return_index=True, return_inverse=True)
    cardinalities = sizes[first]
    differs = sizes != cardinalities[variables]
    if differs.any():
        at = differs.argmax()
        raise file.error(
            size_indices[at],
            f"Variable {listed[at]} has {sizes[at]} states here, but {cardinalities[variables[at]]} before.",
        )
    scopes = RaggedScopes(file, places, arities, variables, labels, cardinalities)
    scopes.check()
    return scopes


def _read_tables(scopes: RaggedScopes) -> tuple[Floats, Longs]:
    """Return all tables, dense and joined, and where each starts."""
    file = scopes.file
    heads = scopes.places + 1 + 2 * scopes.arities
    counts = file.numbers[heads].astype(np.int64)
    too_large = np.cumsum(np.clip(scopes.sizes - counts, 0, MAX_WHOLE)) > limits.MAX_IMPLIED_ENTRIES
    if too_large.any():
        factor = too_large.argmax()
        raise file.error(
            scopes.places[factor],
            f"The table of {scopes.describe(factor)} would expand to {scopes.sizes[factor]:,.15g} entries. "
            f"The limit is {limits.MAX_IMPLIED_ENTRIES:,} unlisted entries over the whole file.",
        )
    starts = starts_of(counts)
    factors = row_of_each(starts)
    pairs = heads[factors] + 1 + 2 * (np.arange(starts[-1]) - starts[factors])
    indices = file.integers_at(pairs, "the index of an entry", 0, MAX_WHOLE)
    weights = file.numbers[pairs + 1]
    scopes.check_weights(weights, lambda at: (factors[at], pairs[at] + 1))

    def refuse(at: np.integer, fault: str) -> Exception:
        return file.error(pairs[at], f"The table of {scopes.describe(factors[at])} {fault}.")

    outside = indices >= scopes.sizes[factors]
    if outside.any():
        at = outside.argmax()
        raise refuse(at, f"has {scopes.sizes[factors[at]]:,.0f} entries, so none at index {indices[at]}")
    offsets = starts_of(scopes.sizes.astype(np.int64))
    targets = offsets[factors] + indices
    order = np.argsort(targets, kind="stable")
    repeats = order[1:][np.diff(targets[order]) == 0]
    if repeats.size:
        raise refuse(repeats[0], f"lists index {indices[repeats[0]]} twice")
    entries = np.zeros(offsets[-1])
    entries[targets] = weights
    return entries, offsets


def text(model: Model) -> Iterator[str]:
    frozen = model.freeze()
    labels = _labels(model)
    cardinalities = frozen.cardinalities.tolist()
    scopes, tables = list(scope_lists(frozen)), table_texts(frozen, _sparse_text)
    # A variable exists only through its factors, so one without any gets a factor of ones.
    for variable in np.setdiff1d(np.arange(frozen.variable_count), frozen.scopes[1]).tolist():
        scopes.append([variable])
        tables.append(_sparse_text(np.ones(cardinalities[variable])))
    yield f"{len(scopes)}\n"
    for scope, table in zip(scopes, tables, strict=True):
        sizes = numbers_text([cardinalities[variable] for variable in scope])
        yield f"\n{len(scope)}\n{' '.join([labels[variable] for variable in scope])}\n{sizes}\n{table}"


def _labels(model: Model) -> list[str]:
    """Return the variables' names if all are integers, and otherwise their positions."""
    names = list(map(str, model.variables))
    if all(_LABEL.fullmatch(name) and abs(int(name)) <= MAX_WHOLE for name in names):
        return names
    return list(map(str, range(len(names))))


def _sparse_text(table: Floats) -> str:
    lines = [f"{index} {weight!r}\n" for index, weight in enumerate(table.T.ravel().tolist()) if weight]
    return f"{len(lines)}\n{''.join(lines)}"
