"""Hugin NET: nodes and potentials with the child fastest. Rows are weights, which are normalised."""

import itertools
import re
from collections.abc import Iterator
from functools import partial

import numpy as np

from raybp.arrays import Flags
from raybp.files.paths import AnyPath
from raybp.formats.network import Family, NetworkBuilder
from raybp.formats.statements import Statement, Statements, Syntax
from raybp.model import BayesianNetwork
from raybp.model.support import ruled_out
from raybp.model.tables import LogTable

_QUOTED = r'"(?s:[^"\\]++|\\.)*"'
_SYNTAX = Syntax("%", r"%[^\n]*", _QUOTED)
# Attributes that only lay out or label a node are passed over in runs.
_UNUSED = rf'(?:(?!(?i:state|data|model))\w+\s*=(?:[^;{{}}"%]++|{_QUOTED})*;\s*+)*(?:\s++|%[^\n]*)*'
_WORD = re.compile(rf"{_QUOTED}|[^\s,()]+")
_ESCAPE = re.compile(r'\\(["\\])')
_POTENTIAL = re.compile(r"potential\s*\(([^|]*)(?:\|(.*))?\)", re.IGNORECASE | re.DOTALL)
_INNERMOST = re.compile(r"\(([^()]*)\)")
_NODE_WORDS = ("node", "discrete", "continuous", "decision", "utility", "function", "instance")

_Attributes = dict[str, Statement]


def read(path: AnyPath, encoding: str | None) -> BayesianNetwork:
    statements = Statements(path, encoding, _SYNTAX)
    builder = NetworkBuilder(path, as_weights=True)
    potentials = []
    open_class = None
    while (head := statements.next()).end or head.text:
        words = head.text.split() or [""]
        keyword = words[0].lower()
        if head.end == ";" and (open_class or not head.text):
            continue  # An attribute of the class.
        if head.end == "}" and open_class and not head.text:
            open_class = None
        elif head.end != "{":
            raise statements.unexpected(head, "a net, node or potential block")
        elif keyword == "class" and len(words) == 2 and not builder.name:
            open_class, builder.name = head, words[1]
        elif keyword == "net":
            _read_attributes(statements, head)
        elif keyword in _NODE_WORDS and len(words) > 1:
            _add_node(builder, head, _read_attributes(statements, head))
        elif scope := _POTENTIAL.fullmatch(head.text):
            potentials.append((head, scope, _read_attributes(statements, head)))
        else:
            raise statements.unexpected(head, "a net, node or potential block, in at most one class")
    if open_class:
        raise builder.error(open_class.line, "The file ends inside the class, with no '}'.")
    unseen: list[tuple[Family, int, Flags]] = []
    for head, scope, attributes in potentials:
        children, parents = (_words(side) for side in scope.groups(""))
        if len(children) != 1:
            raise statements.unexpected(head, "'potential ( child | parents )'")
        family = builder.add_family(head.line, children[0], parents)
        set_alone = partial(_set_table, builder, family, attributes, unseen)
        if "data" in attributes and _has_whole_rows(data := attributes["data"].text, family.shape[-1]):
            builder.defer_table(family, [data.replace("(", " ").replace(")", " ")], set_alone)
        else:
            set_alone()
    network = builder.finish()
    if unseen:
        _check_empty_rows(builder, unseen)
        return network.copy()  # It is frozen again, now with its guards.
    return network


def _words(text: str) -> list[str]:
    if "\\" not in text:
        return [word[1:-1] if word[0] == '"' else word for word in _WORD.findall(text)]
    return [_ESCAPE.sub(r"\1", word[1:-1]) if word[0] == '"' else word for word in _WORD.findall(text)]


def _read_attributes(statements: Statements, head: Statement) -> _Attributes:
    attributes: _Attributes = {}
    for statement in statements.block(head, _UNUSED):
        name, equals, value = statement.text.partition("=")
        name = name.strip().lower()
        if not equals or statement.end == "{":
            raise statements.unexpected(statement, "'name = value;' or '}'")
        if name in ("states", "data") and name in attributes:
            raise statements.unexpected(statement, f"{name} only once")
        attributes[name] = Statement(statement.line, value, statement.end)
    return attributes


def _add_node(builder: NetworkBuilder, head: Statement, attributes: _Attributes) -> None:
    *kind, name = head.text.partition(":")[0].split()
    if [word.lower() for word in kind] not in (["node"], ["discrete", "node"]):
        raise builder.unsupported(head.line, name, " ".join(kind))
    if "states" not in attributes:
        raise builder.error(head.line, f"Node {name!r} has no states.")
    line, listed, _ = attributes["states"]
    if "=" in listed and "=" in re.sub(_QUOTED, "", listed).partition(")")[2]:
        raise builder.error(line, f"The states of {name!r} do not end in ';'.")
    states = _words(listed)
    if not any(states):
        # Numbered and interval nodes leave their labels empty.
        values = _words(attributes["state_values"].text) if "state_values" in attributes else []
        if len(values) == len(states) + 1:
            values = [f"{low} - {high}" for low, high in itertools.pairwise(values)]
        states = values if len(values) == len(states) else list(map(str, range(len(states))))
    builder.add_variable(head.line, name, states)


def _group_sizes(data: str) -> Iterator[int]:
    """Count the numbers in each of the innermost parentheses."""
    return map(len, map(str.split, _INNERMOST.findall(data.replace(",", " "))))


def _has_whole_rows(data: str, width: int) -> bool:
    return data.count("(") == data.count(")") and not any(size % width for size in set(_group_sizes(data)))


def _set_table(
    builder: NetworkBuilder, family: Family, attributes: _Attributes, unseen: list[tuple[Family, int, Flags]]
) -> None:
    """Set a table from its rows of weights. Rows that are all zeros are made uniform, and added to `unseen`."""
    if "data" not in attributes:
        hint = " Expressions are not supported: save it with its table." if "model_data" in attributes else ""
        raise builder.error(family.line, f"The potential of {family.child} has no data.{hint}")
    line, data, _ = attributes["data"]
    if data.count("(") != data.count(")"):
        raise builder.error(line, f"The parentheses in the data of {family.child} do not match.")
    weights = builder.flat_table(family, line, data.replace("(", " ").replace(")", " "), child_fastest=True)
    for count in _group_sizes(data):
        if count % family.shape[-1]:
            raise builder.error(
                line, f"A row of {family.child} has {count} numbers, but needs {family.shape[-1]}."
            )
    empty = np.count_nonzero(weights, axis=1) == 0
    weights[empty] = 1
    with np.errstate(over="ignore", invalid="ignore"):
        totals = weights.sum(axis=1, keepdims=True)
    if np.isfinite(weights).all() and np.isinf(totals).any():
        raise builder.error(line, f"{_weights_of(builder, family, np.isinf(totals))} sum to inf.")
    # A row that cannot be normalised is left for the model to name its wrong entry.
    builder.set_table(family, weights / np.where((totals > 0) & (totals < np.inf), totals, 1), line)
    if empty.any():
        unseen.append((family, line, empty))


def _check_empty_rows(builder: NetworkBuilder, unseen: list[tuple[Family, int, Flags]]) -> None:
    """Refuse a row of zero counts unless its parents' states cannot occur, so that its filling is unused."""
    network = builder.network
    empty_rows = {family.child: empty.reshape(*family.shape[:-1], 1) for family, _, empty in unseen}
    zeros: dict[int, LogTable] = {}
    for factor in network.factors():
        # Empty rows count as zeros here. The first that can occur is still found, and proofs are shorter.
        is_zero = (factor.table == 0) | empty_rows.get(str(factor.scope[-1]), False)
        if is_zero.any():
            scope = tuple(map(network.id_of, factor.scope))
            zeros[scope[-1]] = scope, np.where(is_zero, -np.inf, 0.0)
    for family, line, empty in unseen:
        parents, wanted = tuple(map(network.id_of, family.parents)), empty.reshape(family.shape[:-1])
        needed = wanted & ~ruled_out(parents, zeros, network.cardinalities, wanted)
        if needed.any():
            raise builder.error(
                line,
                f"{_weights_of(builder, family, needed)} sum to 0, and the other tables were not found to rule "
                "that case out. Give the row weights, such as a count of 1 for each state.",
            )
        ancestors = [variable for variable in parents if variable in zeros]
        while ancestors:
            if (variable := ancestors.pop()) not in network.guards:
                network.guards[variable] = family.child
                ancestors += [parent for parent in zeros[variable][0] if parent in zeros]


def _weights_of(builder: NetworkBuilder, family: Family, rows: Flags) -> str:
    given = f" for {builder.describe_row(family, int(rows.argmax()))}" if family.parents else ""
    return f"The weights of {family.child}{given}"
