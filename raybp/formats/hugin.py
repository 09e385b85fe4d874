"""Hugin NET: nodes and potentials with the child fastest. Rows are weights, which are normalised."""

import itertools
import re

import numpy as np

from raybp.arrays import Floats
from raybp.files.paths import AnyPath
from raybp.formats.network import Family, NetworkBuilder
from raybp.formats.statements import Statement, Statements
from raybp.model import BayesianNetwork

_COMMENT = r"%[^\n]*"
_QUOTED = r'"(?s:[^"\\]|\\.)*"'
_WORD = re.compile(rf"{_QUOTED}|[^\s,()]+")
_ESCAPE = re.compile(r'\\(["\\])')
_POTENTIAL = re.compile(r"potential\s*\(([^|]*)(?:\|(.*))?\)", re.IGNORECASE | re.DOTALL)
_INNERMOST = re.compile(r"\(([^()]*)\)")
_NODE_WORDS = ("node", "discrete", "continuous", "decision", "utility", "function", "instance")

_Attributes = dict[str, Statement]


def read(path: AnyPath, encoding: str | None) -> BayesianNetwork:
    statements = Statements(path, encoding, "%", _COMMENT, _QUOTED)
    builder = NetworkBuilder(path)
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
        elif keyword == "class" and len(words) == 2 and not builder.network.name:
            open_class, builder.network.name = head, words[1]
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
    for head, scope, attributes in potentials:
        children, parents = (_words(side) for side in scope.groups(""))
        if len(children) != 1:
            raise statements.unexpected(head, "'potential ( child | parents )'")
        _set_table(builder, builder.add_family(head.line, children[0], parents), attributes)
    return builder.finish()


def _words(text: str) -> list[str]:
    return [_ESCAPE.sub(r"\1", word[1:-1]) if word[0] == '"' else word for word in _WORD.findall(text)]


def _read_attributes(statements: Statements, head: Statement) -> _Attributes:
    attributes: _Attributes = {}
    for statement in statements.block(head):
        name, equals, value = statement.text.partition("=")
        name = name.strip().lower()
        if not equals or statement.end == "{":
            raise statements.unexpected(statement, "'name = value;' or '}'")
        if name in ("states", "data") and name in attributes:
            raise statements.unexpected(statement, f"{name} only once")
        attributes[name] = statement._replace(text=value)
    return attributes


def _add_node(builder: NetworkBuilder, head: Statement, attributes: _Attributes) -> None:
    *kind, name = head.text.partition(":")[0].split()
    if [word.lower() for word in kind] not in (["node"], ["discrete", "node"]):
        raise builder.unsupported(head.line, name, " ".join(kind))
    if "states" not in attributes:
        raise builder.error(head.line, f"Node {name!r} has no states.")
    line, listed, _ = attributes["states"]
    if "=" in re.sub(_QUOTED, "", listed).partition(")")[2]:
        raise builder.error(line, f"The states of {name!r} do not end in ';'.")
    states = _words(listed)
    if not any(states):
        # Numbered and interval nodes leave their labels empty.
        values = _words(attributes["state_values"].text) if "state_values" in attributes else []
        if len(values) == len(states) + 1:
            values = [f"{low} - {high}" for low, high in itertools.pairwise(values)]
        states = values if len(values) == len(states) else list(map(str, range(len(states))))
    builder.add_variable(head.line, name, states)


def _set_table(builder: NetworkBuilder, family: Family, attributes: _Attributes) -> None:
    if "data" not in attributes:
        hint = " Expressions are not supported: save it with its table." if "model_data" in attributes else ""
        raise builder.error(family.line, f"The potential of {family.child} has no data.{hint}")
    line, data, _ = attributes["data"]
    if data.count("(") != data.count(")"):
        raise builder.error(line, f"The parentheses in the data of {family.child} do not match.")
    weights = builder.flat_table(family, line, data.replace("(", " ").replace(")", " "), child_fastest=True)
    for group in _INNERMOST.findall(data):
        if (count := len(group.replace(",", " ").split())) % family.shape[-1]:
            raise builder.error(
                line, f"A row of {family.child} has {count} numbers, but needs {family.shape[-1]}."
            )
    builder.set_table(family, _normalised(builder, family, line, weights), line)


def _normalised(builder: NetworkBuilder, family: Family, line: int, weights: Floats) -> Floats:
    if not (np.isfinite(weights) & (weights >= 0)).all():
        return weights  # The model names the entry.
    with np.errstate(over="ignore"):
        totals = weights.sum(axis=1, keepdims=True)
    unusable = (totals == 0) | np.isinf(totals)
    if unusable.any():
        row = int(unusable.argmax())
        given = f" for {builder.describe_row(family, row)}" if family.parents else ""
        raise builder.error(line, f"The weights of {family.child}{given} sum to {totals[row, 0]:g}.")
    return weights / totals
