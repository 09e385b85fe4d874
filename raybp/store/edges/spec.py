"""Checks the description of a graph, or of a change to one, and turns it into a schema and a list of tables."""

import json
import os
import tomllib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any

import numpy as np

from raybp.arrays import Floats
from raybp.errors import InputError, UnknownNameError, suggest
from raybp.files.folder import Folder
from raybp.files.paths import AnyPath, error_in, is_uri, local_path, suffix_of
from raybp.files.reading import read_text
from raybp.formats.tables.parts import path_inside
from raybp.model import FactorGraph
from raybp.model.base import as_floats, check_entries
from raybp.model.names import name_text
from raybp.store.edges.couplings import INLINE, Labelled, in_order_of_states, matching_value, read_coupling
from raybp.store.edges.inputs import names_two_things, with_ends
from raybp.store.labels import MAX_NODE_TYPES
from raybp.store.schema import Coupling, EdgeColumns, EdgeType, NodeType, Schema

ONLY_NODES, ONLY_EDGES = "node", "edge"  # The names of types that were given none.
MAX_TYPE_STATES = 1024
_OUTCOMES = {
    "duplicates": ("merge", "keep", "error"),
    "self_loops": ("drop", "error"),
    "unknown": ("keep", "drop", "error"),
}
_COLUMN_KEYS = ("source", "target", "by", "weight", "header", "columns")
_NODE_KEYS = ("states", "priors", "default_prior")
_EDGE_KEYS = (
    "table",
    "coupling",
    "source_type",
    "target_type",
    "directed",
    "duplicates",
    "self_loops",
    *_COLUMN_KEYS,
)


@dataclass
class Changes:
    """What to read into a store. The tables go by the place of their type in the schema."""

    schema: Schema
    edges: dict[int, tuple[Any, EdgeColumns]] = field(default_factory=dict)
    priors: dict[int, Any] = field(default_factory=dict)
    encoding: str | None = None
    notes: list[str] = field(default_factory=list)


def load_spec(path: AnyPath, as_is: str = "/") -> dict[str, Any]:
    """Read a TOML or JSON file. Its paths are relative to it, unless they begin with `as_is`."""
    kind, parse = ("JSON", json.loads) if suffix_of(path) == ".json" else ("TOML", tomllib.loads)
    text = read_text(path)
    try:
        spec = parse(text)
    except (ValueError, RecursionError) as error:
        raise error_in(path, f"This is not valid {kind}. {error}.") from None
    above = Folder.around(path)[0].given

    def located(name: str) -> str:
        if is_uri(name) or name.startswith(as_is) or os.path.isabs(name := os.path.expanduser(name)):
            return name
        return (
            path_inside(above, name)
            if local_path(above) is None
            else os.path.normpath(os.path.join(above, name))
        )

    return with_paths(spec, located)


def with_paths(spec: dict[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    """Return a spec from TOML with each of its paths changed."""

    def changed(value: Any, is_path: bool) -> Any:
        if isinstance(value, dict):
            return {
                key: changed(each, is_path or (key in ("table", "priors", "coupling") and not _is_type(each)))
                for key, each in value.items()
            }
        if isinstance(value, list):
            return [changed(each, is_path and isinstance(each, str)) for each in value]
        return change(value) if is_path and isinstance(value, str) and not INLINE.fullmatch(value) else value

    return changed(spec, False)


def _is_type(value: Any) -> bool:
    return isinstance(value, Mapping) and bool({"table", "states"} & set(value))


def _checked(given: Any, known: Iterable[str], what: str) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise InputError(f"{what} must be a dict, not {given!r:.80}.")
    for key in given:
        if key not in known:
            raise UnknownNameError(f"{what} has no setting {key!r}. {suggest(key, known)}")
    settings = {key: value for key, value in given.items() if value is not None}
    for key, value in settings.items():
        if key in _OUTCOMES and not (isinstance(value, str) and value in _OUTCOMES[key]):
            raise UnknownNameError(f"{what}: {key} cannot be {value!r}. {suggest(value, _OUTCOMES[key])}")
        if key in ("header", "directed") and not isinstance(value, bool | np.bool_):
            raise InputError(f"{what}: {key} must be true or false, not {value!r:.80}.")
    return settings


def _types(given: Any, keys: tuple[str, ...], only: str) -> dict[str, dict[str, Any]]:
    """Return the settings of each node type or edge type. A single type needs no name."""
    if not isinstance(given, Mapping):
        raise InputError(f"The spec's {only}s must be a dict of {only} types, not {given!r:.80}.")
    if not given or any(key in keys and not _is_type(value) for key, value in given.items()):
        given = {only: given}
    for name in given:
        if not isinstance(name, str) or not name.strip() or (only == ONLY_NODES and ":" in name):
            raise InputError(f"The name of a type must be text, for nodes without a colon, not {name!r}.")
    return {name: _checked(each, keys, f"The {only} type {name!r}") for name, each in given.items()}


def _listed(given: Any, what: str) -> list[str]:
    if isinstance(given, set | frozenset | Mapping) or not isinstance(given, Iterable):
        raise InputError(f"{what} must be a list, not {given!r:.80}.")
    return [name_text(name).strip() for name in (given.split(",") if isinstance(given, str) else given)]


def _edge_columns(settings: dict[str, Any], what: str) -> EdgeColumns:
    named: dict[str, Any] = {key: name_text(settings[key]) for key in _COLUMN_KEYS[:4] if key in settings}
    names = _listed(settings["columns"], f"The columns of {what}") if "columns" in settings else None
    return with_ends(EdgeColumns(**named, header=bool(settings.get("header", True)), names=names))


def coupling_title(edge: str, value: str | None) -> str:
    return (
        "The coupling table"
        + f" of {edge!r}" * (edge != ONLY_EDGES)
        + f" for {value!r}" * (value is not None)
    )


def _read_couplings(
    given: Any, kind: EdgeType, extra_rows: int, encoding: str | None
) -> dict[str | None, Labelled]:
    if isinstance(given, Mapping) != kind.has_by:
        need = (
            "a dict, with a table for each value of its column `by`"
            if kind.has_by
            else "one table, or else name a column as `by`"
        )
        raise InputError(f"{coupling_title(kind.name, None)} must be {need}.")
    tables: dict[str | None, Any] = (
        {name_text(value): each for value, each in given.items()} if kind.has_by else {None: given}
    )
    return {
        value: read_coupling(each, coupling_title(kind.name, value), extra_rows, encoding)
        for value, each in tables.items()
    }


def _states(given: Any, what: str) -> tuple[int, list[str] | None]:
    names = None if isinstance(given, int | np.integer) else _listed(given, f"The states of {what}")
    count = int(given) if names is None else len(names)
    if not 2 <= count <= MAX_TYPE_STATES:
        raise InputError(f"Each {what} needs from 2 states to {MAX_TYPE_STATES:,}, not {count:,}.")
    FactorGraph().add_variable(what, names or count)  # Refuses a name that comes twice.
    return count, None if names == list(map(str, range(count))) else names


def _default_prior(given: Any, name: str, count: int, states: list[str] | None) -> list[float] | None:
    if given is None:
        return None
    what = "The default prior" + f" of {name!r}" * (name != ONLY_NODES)
    if hasattr(given, "items") and type(getattr(given, "index", None)).__name__ != "RangeIndex":
        by_state, states = (
            {name_text(state): weight for state, weight in given.items()},
            states or list(map(str, range(count))),
        )
        if by_state.keys() != set(states):
            raise InputError(f"{what} names the states {list(by_state)}, but they are {states}.")
        given = list(map(by_state.get, states))
    weights = as_floats(given.split(",") if isinstance(given, str) else given, what)
    check_entries(weights, False, what)
    if weights.shape != (count,) or not weights.any():
        raise InputError(f"{what} needs a weight for each of the {count} states, not all zero.")
    return weights.tolist()


def _place(name: Any, known: list[str], what: str) -> int:
    if name not in known:
        raise UnknownNameError(f"There is no {what} {name!r}. {suggest(name, known)}")
    return known.index(name)


def _edge_type(name: str, settings: dict[str, Any], nodes: list[str]) -> EdgeType:
    if "table" not in settings:
        raise InputError(f"The edge type {name!r} needs a table." if settings else "The spec has no edges.")
    ends = [settings.get(key, None if nodes[1:] else nodes[0]) for key in ("source_type", "target_type")]
    if None in ends:
        raise InputError(f"The edge type {name!r} needs a source_type and a target_type, from {nodes}.")
    source, target = (_place(end, nodes, "node type") for end in ends)
    directed = bool(settings.get("directed")) or source != target
    outcomes = {key: settings[key] for key in ("duplicates", "self_loops") if key in settings}
    return EdgeType(
        name,
        source,
        target,
        "by" in settings,
        "weight" in settings,
        directed,
        "coupling" not in settings,
        **outcomes,
    )


def new_coupling(schema: Schema, index: int, value: str | None, table: Floats | None = None) -> Coupling:
    """Without a table, it is all ones."""
    kind = schema.edges[index]
    table = (
        np.ones((schema.nodes[kind.source].count, schema.nodes[kind.target].count))
        if table is None
        else table
    )
    return Coupling(index, value, table.tolist(), not kind.directed and np.array_equal(table, table.T))


def _with_couplings(schema: Schema, index: int, given: dict[str | None, Labelled]) -> Schema:
    """Return a schema in which an edge type has these couplings, in place of any for the same values."""
    kind, couplings, old = schema.edges[index], list(schema.couplings), schema.couplings_of(index)
    for value, labelled in given.items():
        value = value and (matching_value(value, old) or value)
        what = coupling_title(kind.name, value)
        table = in_order_of_states(labelled, schema.nodes[kind.source], schema.nodes[kind.target], what)
        if (before := old.get(value)) is None:
            couplings.append(new_coupling(schema, index, value, table))
        elif before.symmetric and not np.array_equal(table, table.T):
            raise InputError(
                f"{what} must be symmetric, because these edges were stored without their direction. "
                "Import them again with this coupling, or with directed = true."
            )
        elif before.reversed and not table.all():
            raise InputError(
                f"{what} has a zero, which has no negative power, but some of its edges have negative weights."
            )
        else:
            couplings[couplings.index(before)] = replace(before, rows=table.tolist())
    return replace(schema, couplings=couplings)


def read_spec(spec: Any) -> Changes:
    """A spec that has been read already is returned as it is."""
    if isinstance(spec, Changes):
        return spec
    spec = load_spec(spec) if isinstance(spec, str | os.PathLike) else spec
    spec = _checked(spec, ("nodes", "edges", "unknown", "encoding"), "The spec")
    nodes = _types(spec.get("nodes", {}), _NODE_KEYS, ONLY_NODES)
    edges, encoding = _types(spec.get("edges", {}), _EDGE_KEYS, ONLY_EDGES), spec.get("encoding")
    if len(nodes) > MAX_NODE_TYPES:
        raise InputError(f"{len(nodes):,} node types are past the limit of {MAX_NODE_TYPES}.")
    names = list(nodes)
    kinds = [_edge_type(name, settings, names) for name, settings in edges.items()]
    states = {
        index: _states(nodes[name]["states"], name)
        for index, name in enumerate(names)
        if "states" in nodes[name]
    }
    couplings = []
    for kind, settings in zip(kinds, edges.values(), strict=True):
        extra_rows = (
            states[kind.source][0] - states[kind.target][0]
            if {kind.source, kind.target} <= states.keys()
            else 0
        )
        couplings.append(
            {} if kind.is_open else _read_couplings(settings["coupling"], kind, extra_rows, encoding)
        )
        # A type without states has those of its first coupling.
        for table, rows, columns in couplings[-1].values():
            own = (
                [rows or table.shape[0], columns or table.shape[1]]
                if kind.source != kind.target
                else [columns or rows or len(table)]
            )
            for end, found in zip((kind.source, kind.target), own, strict=False):
                states[end] = states.get(end) or _states(found, names[end])
    for index in set(range(len(names))).difference(states):
        raise InputError(f"The node type {names[index]!r} needs its states.")
    node_types = [
        NodeType(name, *states[index], _default_prior(nodes[name].get("default_prior"), name, *states[index]))
        for index, name in enumerate(names)
    ]
    columns_of = [_edge_columns(settings, repr(name)) for name, settings in edges.items()]
    columns_of = [
        replace(own, doubtful="source_type" not in settings and names_two_things(own))
        for own, settings in zip(columns_of, edges.values(), strict=True)
    ]
    schema = Schema(node_types, kinds, [], columns_of, spec.get("unknown", "keep"))
    for index, kind in enumerate(kinds):
        schema = _with_couplings(schema, index, couplings[index])
        schema.couplings.extend(
            [new_coupling(schema, index, None)] if kind.is_open and not kind.has_by else []
        )
    listed = list(enumerate(edges.values()))
    return Changes(
        schema,
        {index: (settings["table"], columns_of[index]) for index, settings in listed},
        {index: settings["priors"] for index, settings in enumerate(nodes.values()) if "priors" in settings},
        encoding,
    )


def _by_type(given: Any, names: list[str], what: str) -> dict[int, Any]:
    """Return what an update gives for each type. Where there is only one type, its name may be left out."""
    if given is None:
        return {}
    if len(names) == 1 and not (isinstance(given, Mapping) and set(given) <= set(names)):
        is_misnamed = (
            isinstance(given, Mapping)
            and len(given) == 1
            and isinstance(next(iter(given)), str)
            and what == "node type"
        )
        return {_place(next(iter(given)), names, what) if is_misnamed else 0: given}
    if not isinstance(given, Mapping):
        raise InputError(
            f"This graph has several {what}s, so say which is meant: {{{names[0]!r}: ...}}, or {names[0]}=FILE."
        )
    return {_place(name, names, what): each for name, each in given.items()}


def _are_settings(given: Mapping[str, Any]) -> bool:
    """Whether this is not itself a table that happens to have a column named table."""
    return all(isinstance(given[key], str | bool | int) for key in given.keys() - {"table", "columns"})


def read_update(schema: Schema, edges: Any, priors: Any, couplings: Any, encoding: str | None) -> Changes:
    edge_names, before = [kind.name for kind in schema.edges], schema.couplings
    for index, given in _by_type(couplings, edge_names, "edge type").items():
        kind = schema.edges[index]
        extra_rows = schema.nodes[kind.source].count - schema.nodes[kind.target].count
        schema = _with_couplings(schema, index, _read_couplings(given, kind, extra_rows, encoding))
    changes = Changes(
        schema, {}, _by_type(priors, [node.name for node in schema.nodes], "node type"), encoding
    )
    for old, new in zip_longest(before, schema.couplings):
        fate = "is new: no earlier edge has that value" if old is None else "was replaced"
        changes.notes += [f"{coupling_title(edge_names[new.edge_type], new.value)} {fate}."] * (old != new)
    for index, given in _by_type(edges, edge_names, "edge type").items():
        columns, what = schema.columns[index], f"The edge type {edge_names[index]!r}"
        if isinstance(given, Mapping) and "table" in given and _are_settings(given):
            settings = _checked(given, ("table", *_COLUMN_KEYS), what)
            kept = {key: value for key in ("by", "weight") if (value := getattr(columns, key)) is not None}
            for key in {"by", "weight"}.intersection(settings).difference(kept):
                raise InputError(f"{what} was imported without {key!r}, so an update cannot have it.")
            given, columns = given["table"], _edge_columns(kept | settings, repr(edge_names[index]))
        changes.edges[index] = given, columns
    return changes
