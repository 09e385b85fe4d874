"""From what the user knows of a belief network to the network that fitting starts from."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from raybp.display import listed
from raybp.errors import FormatError, InputError, ModelError, TooLargeError, suggest
from raybp.formats.evidence import is_evidence_table
from raybp.formats.registry import is_store
from raybp.formats.tables.cells import cell_list
from raybp.formats.tables.read import MISSING, open_table
from raybp.formats.tables.sniff import named_columns, plain_name
from raybp.learning.cases import CaseTable, Notes
from raybp.learning.states import found_states
from raybp.loading import load_model
from raybp.model import BayesianNetwork, FactorGroup, Model, Name
from raybp.model.base import MAX_ARITY, as_name_list
from raybp.model.names import is_blank, name_text

MAX_TABLE_ENTRIES = 2**26  # Of all the tables that are made for a graph.
_HEADERS = ("parent", "child"), ("from", "to"), ("source", "target")
_FORMS = "a BayesianNetwork, a list of (parent, child) pairs or a DiGraph"

Parents = dict[str, list[str]]


def read_structure(path: Any, encoding: str | None) -> Any:
    """Return the model in a file or store, or the (parent, child) pairs in a table."""
    is_table = not is_store(path) and is_evidence_table(path)
    return _pairs_in(path, encoding) if is_table else load_model(path, encoding=encoding)


def _pairs_in(source: Any, encoding: str | None) -> list[tuple[Any, Any]]:
    known = {name for header in _HEADERS for name in header}
    with open_table(source, lambda cell: plain_name(cell) in known, encoding) as table:
        columns = named_columns(list(map(str, table.header)), *_HEADERS)
        if columns is None:
            raise FormatError(
                f"{table.shown or 'The structure'} needs the columns parent and child, not {table.header!r:.200}. "
                "The structure comes first, and then the cases."
            )
        cells = ([cell_list(block.columns[at]) for at in columns] for block in table.blocks)
        return [
            (_name_in(parent), _name_in(child))
            for parents, children in cells
            for parent, child in zip(parents, children, strict=True)
        ]


def _name_in(cell: Any) -> Any:
    return cell if not isinstance(cell, str) else None if cell.strip() in MISSING else cell.strip()


def starting_network(
    structure: Any, table: CaseTable, hidden: Any, tied: Any, notes: Notes
) -> tuple[BayesianNetwork, list[int]]:
    """Return a complete network, and the ids of the variables that the user says are hidden.

    A table that the structure does not give is uniform. The `tied` variables share the table of the first.
    """
    declared = dict(hidden) if isinstance(hidden, Mapping) else dict.fromkeys(as_name_list(hidden))
    ties = _checked_ties(tied)
    if isinstance(structure, BayesianNetwork):
        net = structure.copy()
        for name in (name for name, states in declared.items() if states is not None):
            raise InputError(f"The network has the states of {name}, so give hidden only its name.")
        has_table = np.zeros(net.variable_count, np.bool_)
        for group in net.groups:
            has_table[group.scopes[:, -1]] = True
        for variable in np.flatnonzero(~has_table).tolist():
            _add_uniform(net, [variable])
    elif isinstance(structure, Model):
        raise InputError(
            f"Only a belief network is fitted to cases, and this is a {type(structure).__name__}. "
            f"Give {_FORMS}."
        )
    else:
        parents, states = _graph_of(structure, table.encoding)
        net = _network_on(parents, table, declared, states, ties, notes)
    if not net.variable_count:
        raise InputError("The structure has no variables.")
    net.freeze()
    return _with_ties(net, ties), list(map(net.id_of, declared))


def _checked_ties(tied: Any) -> list[list[Name]]:
    ties = list(tied) if isinstance(tied, Iterable) and not isinstance(tied, str) else [tied]
    if any(isinstance(tie, str) or not isinstance(tie, Iterable) for tie in ties):
        raise InputError(f"tied must be lists of variables, such as [['Y1', 'Y2']], not {tied!r:.80}.")
    return [tie for tie in map(list, ties) if tie]


def _graph_of(structure: Any, encoding: str | None) -> tuple[Parents, dict[str, Any]]:
    """Return each variable's parents in the order given, and the states that a DiGraph's nodes carry."""
    parents, states = Parents(), {}
    if hasattr(structure, "is_directed"):
        if not structure.is_directed():
            raise InputError(f"The graph has no directions. Give {_FORMS}.")
        states = {name_text(node): own for node, own in structure.nodes(data="states") if own is not None}
        parents = {name_text(node): [] for node in structure}
        structure = [(parent, child) for child in structure for parent in structure.predecessors(child)]
    elif hasattr(structure, "itertuples"):
        structure = _pairs_in(structure, encoding)
    if isinstance(structure, Mapping | str) or not isinstance(structure, Iterable):
        raise InputError(f"The structure must be {_FORMS}, not {structure!r:.80}.")
    # A set's order changes with the hash seed.
    for pair in sorted(structure, key=repr) if isinstance(structure, set | frozenset) else structure:
        if isinstance(pair, str) or not isinstance(pair, Sequence | np.ndarray) or len(pair) != 2:
            raise InputError(f"The structure must be {_FORMS}, but it holds {pair!r:.80}.")
        names = [name_text(end) for end in pair if not is_blank(end)]
        if names and is_blank(pair[1]):
            raise InputError(
                f"The parent {names[0]!r} has no child. A variable with no edge is a child with no parent."
            )
        for name in names:
            parents.setdefault(name, [])
        if len(names) == 2 and names[0] == names[1]:
            raise ModelError(f"The network has a cycle: {names[0]} -> {names[0]}.")
        if len(names) == 2 and names[0] not in parents[names[1]]:
            parents[names[1]].append(names[0])
    return parents, states


def _network_on(
    parents: Parents,
    table: CaseTable,
    hidden: dict[Any, Any],
    graph_states: dict[str, Any],
    ties: list[list[Name]],
    notes: Notes,
) -> BayesianNetwork:
    """Return a network with uniform tables, whose states come from the cases."""
    for child in (child for child, own in parents.items() if len(own) >= MAX_ARITY):
        raise TooLargeError(
            f"{child} has {len(parents[child]):,} parents, but a table takes {MAX_ARITY - 1}."
        )
    # With one state each, this costs nothing, and shows a cycle before any case is read.
    outline = _uniform_network(parents, dict.fromkeys(parents, 1))
    model, names = outline.freeze(), list(parents)
    given = {outline.id_of(name): states for name, states in hidden.items()}
    pools = _state_pools(outline, ties)
    found, read, skipped = found_states(model, table, pools, notes)
    found = {pools[v]: graph_states[name] for v, name in enumerate(names) if name in graph_states} | found
    found |= {pools[variable]: states for variable, states in given.items() if states is not None}
    for variable in (variable for variable, pool in enumerate(pools) if pool not in found):
        name = names[variable]
        problem = f"The column {name!r} has no values" if variable in read else f"There is no column {name!r}"
        near = f" {suggest(name, skipped)}" if skipped and variable not in read else ""
        raise InputError(
            f"{problem}, so its states are not known.{near} If {name} is hidden, say how many states it has, "
            f"as in hidden={{{name!r}: 2}} (--hidden {name}=2)."
        )
    return _uniform_network(parents, {name: found[pool] for name, pool in zip(names, pools, strict=True)})


def _uniform_network(parents: Parents, states: dict[str, Any]) -> BayesianNetwork:
    net = BayesianNetwork()
    for name, own in states.items():
        net.add_variable(name, own)
    scopes = [[net.id_of(name) for name in (*own, child)] for child, own in parents.items()]
    sizes = [math.prod(net.cardinalities[scope].tolist()) for scope in scopes]
    if sum(sizes) > MAX_TABLE_ENTRIES:
        child = list(parents)[sizes.index(max(sizes))]
        raise TooLargeError(
            f"The table of {child} would have {max(sizes):,} entries, and the limit for all tables is "
            f"{MAX_TABLE_ENTRIES:,}. Give it fewer parents or states, or start from a network with a NoisyMax there."
        )
    for scope in scopes:
        _add_uniform(net, scope)
    return net


def _add_uniform(net: BayesianNetwork, scope: list[int]) -> None:
    shape = net.cardinalities[np.array(scope)].tolist()
    net.add_tables(np.array([scope]), np.full(shape, 1 / shape[-1]))


def _state_pools(net: BayesianNetwork, ties: list[list[Name]]) -> list[int]:
    """Return a number for each variable, which is the same for those that lie on one axis of a tied table."""
    leaders = list(range(net.variable_count))

    def leader(variable: int) -> int:
        while leaders[variable] != variable:
            leaders[variable] = variable = leaders[leaders[variable]]
        return variable

    for tie in ties:
        first, *others = ([net.id_of(each) for each in (*net.parents(name), name)] for name in tie)
        for scope in (scope for scope in others if len(scope) == len(first)):
            for one, other in zip(first, scope, strict=True):
                leaders[leader(other)] = leader(one)
    return list(map(leader, range(net.variable_count)))


def _with_ties(net: BayesianNetwork, ties: list[list[Name]]) -> BayesianNetwork:
    if not ties:
        return net
    model, tie_of = net.freeze(), np.full(net.variable_count, -1)
    members: dict[int, FactorGroup] = {}
    for number, tie in enumerate(ties):
        for name in tie:
            if tie_of[variable := net.id_of(name)] not in (-1, number):
                raise InputError(f"{name} is in two of the tied lists. Join them into one.")
            tie_of[variable] = number
    groups: list[FactorGroup] = []
    for group in net.groups:
        numbers = tie_of[group.scopes[:, -1]]
        groups.append(group.take(np.flatnonzero(numbers < 0)))
        for row in np.flatnonzero(numbers >= 0).tolist():
            members[group.scopes[row, -1]] = group.take(slice(row, row + 1))
    for tie in ties:
        own = [members[variable] for variable in dict.fromkeys(map(net.id_of, tie))]
        forms = [(each.kind, [list(model.states(v)) for v in each.scopes[0].tolist()]) for each in own]
        if any(form != forms[0] for form in forms):
            raise ModelError(
                f"The tables of {listed(tie)} cannot be tied: they need the same kind, the same number of parents, "
                "and the same states for the variable and for each parent in turn."
            )
        groups.append(replace(own[0], scopes=np.concatenate([each.scopes for each in own])))
    other = BayesianNetwork.from_groups(net.name, model.names.copy(), net.cardinalities, groups, {})
    other.guards = dict(net.guards)
    return other
