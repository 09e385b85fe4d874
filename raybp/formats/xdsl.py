"""GeNIe XDSL: cpt, deterministic and noisy-MAX nodes, each expanded to a table with the child fastest."""

import numpy as np

from raybp.arrays import Floats
from raybp.errors import suggest
from raybp.files.paths import AnyPath, excerpt
from raybp.formats.network import Family, NetworkBuilder, first_improper_row
from raybp.formats.xmltree import Element, parse_xml
from raybp.model import BayesianNetwork


def read(path: AnyPath, encoding: str | None) -> BayesianNetwork:
    root = parse_xml(path, encoding, "smile")
    builder = NetworkBuilder(path)
    builder.network.name = root.attributes.get("id", "")
    for dynamic in root.all("dynamic"):
        raise builder.error(dynamic.line, "Dynamic networks are not supported. Unroll the network in GeNIe.")
    nodes = root.one("nodes", "The file").children
    for node in nodes:
        if node.tag not in _EXPANSIONS:
            raise builder.unsupported(node.line, _id(node), node.tag)
        builder.add_variable(node.line, _id(node), [_id(state) for state in node.all("state")])
    families = [
        builder.add_family(node.line, _id(node), _parents(node), implied=node.tag != "cpt") for node in nodes
    ]
    for node, family in zip(nodes, families, strict=True):
        tag, expand = _EXPANSIONS[node.tag]
        content = node.one(tag, f"Node {family.child!r}")
        builder.set_table(family, expand(builder, family, node, content), content.line)
    return builder.finish()


def _id(element: Element) -> str:
    return element.attributes.get("id", "")


def _parents(node: Element) -> list[str]:
    return [name for parents in node.all("parents") for name in parents.text.split()]


def _plain(builder: NetworkBuilder, family: Family, node: Element, content: Element) -> Floats:
    return builder.flat_table(family, content.line, content.text, child_fastest=True)


def _deterministic(builder: NetworkBuilder, family: Family, node: Element, content: Element) -> Floats:
    states, results = builder.states[family.child], content.text.split()
    if len(results) != family.row_count:
        raise builder.error(
            content.line,
            f"{family.child} has {len(results):,} resulting states, but needs {family.row_count:,}.",
        )
    for result in results:
        if result not in states:
            raise builder.error(
                content.line, f"{family.child} has no state {excerpt(result)}. {suggest(result, states)}"
            )
    rows = np.zeros((len(results), len(states)))
    rows[np.arange(len(results)), [states[result] for result in results]] = 1
    return rows


def _noisy_max(builder: NetworkBuilder, family: Family, node: Element, content: Element) -> Floats:
    """P(child >= k) is the product of that quantity over the leak and the row that each parent selects."""
    *sizes, width = family.shape
    count = (sum(sizes) + 1) * width
    effects = builder.numbers(family, content.line, content.text, count, "parameter list").reshape(-1, width)
    if (improper := first_improper_row(effects)) is not None:
        raise builder.error(
            content.line,
            f"Row {improper + 1} in the noisy-MAX parameters of {family.child} is not a distribution: "
            f"{excerpt(' '.join(map(str, effects[improper].tolist())))}.",
        )
    effects /= effects.sum(axis=1, keepdims=True)
    *blocks, rows = np.split(effects, np.cumsum(sizes, dtype=np.int64))
    for block, order in zip(blocks, _strengths(builder, family, node), strict=True):
        rows = _strongest(rows[:, None], block[np.argsort(order)]).reshape(-1, width)
    return rows


def _strengths(builder: NetworkBuilder, family: Family, node: Element) -> list[Floats]:
    """Return, for each parent, the state that each of its rows of parameters belongs to."""
    if not family.parents:
        return []
    sizes = family.shape[:-1]
    element = node.one("strengths", f"Node {family.child!r}")
    listed = builder.numbers(family, element.line, element.text, sum(sizes), "strength list")
    orders = np.split(listed, np.cumsum(sizes)[:-1])
    for parent, order in zip(family.parents, orders, strict=True):
        if not np.array_equal(np.sort(order), np.arange(order.size)):
            raise builder.error(
                element.line,
                f"The strengths of {family.child} must list each state of {parent} once, from 0.",
            )
    return orders


def _strongest(first: Floats, second: Floats) -> Floats:
    """Return the distribution of the lower of two independent states, without cancelling tiny values."""
    return first * (second + _above(second)) + _above(first) * second


def _above(rows: Floats) -> Floats:
    """Return P(state > k) for each k."""
    above = np.zeros_like(rows)
    above[..., :-1] = np.cumsum(rows[..., :0:-1], axis=-1)[..., ::-1]
    return above


_EXPANSIONS = {
    "cpt": ("probabilities", _plain),
    "deterministic": ("resultingstates", _deterministic),
    "noisymax": ("parameters", _noisy_max),
}
