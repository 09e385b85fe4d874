"""GeNIe XDSL: cpt, deterministic and noisy-MAX nodes. Tables have the child fastest."""

import numpy as np

from raybp.arrays import Floats
from raybp.errors import suggest
from raybp.files.paths import AnyPath, excerpt
from raybp.formats.network import Family, NetworkBuilder, TableForm, first_improper_row
from raybp.formats.table_order import PYAGRUM_REFUSAL, depends_on_parent_order
from raybp.formats.xmltree import Element, parse_xml
from raybp.model import BayesianNetwork
from raybp.model.base import without_rounding_negatives
from raybp.model.kinds.noisy import NoisyMin

# For each tag of a node: the element that holds its values, and the form of its table.
_NODES: dict[str, tuple[str, TableForm]] = {
    "cpt": ("probabilities", "listed"),
    "deterministic": ("resultingstates", "implied"),
    "noisymax": ("parameters", "kind"),
}


def read(path: AnyPath, encoding: str | None) -> BayesianNetwork:
    root = parse_xml(path, encoding, "smile")
    builder = NetworkBuilder(path)
    builder.name = root.attributes.get("id", "")
    for dynamic in root.all("dynamic"):
        raise builder.error(dynamic.line, "Dynamic networks are not supported. Unroll the network in GeNIe.")
    nodes = root.one("nodes", "The file").children
    for node in nodes:
        if node.tag not in _NODES:
            raise builder.unsupported(node.line, _id(node), node.tag)
        builder.add_variable(node.line, _id(node), [_id(state) for state in node.all("state")])
    families = [
        builder.add_family(node.line, _id(node), _parents(node), _NODES[node.tag][1]) for node in nodes
    ]
    for node, family in zip(nodes, families, strict=True):
        content = node.one(_NODES[node.tag][0], f"Node {family.child!r}")
        if node.tag == "noisymax":
            _set_noisy_max(builder, family, node, content)
        elif node.tag == "deterministic":
            builder.set_table(family, _deterministic(builder, family, content), content.line)
        else:
            builder.set_flat_table(family, content.line, content.text, child_fastest=True)
    if writer := _agrum_mark(root):
        for node, family in zip(nodes, families, strict=True):
            if node.tag == "cpt" and depends_on_parent_order(builder.network.table(family.child)):
                remedy = PYAGRUM_REFUSAL.format(mark="the app attribute")
                raise builder.error(writer.line, f"The table of {family.child} is in doubt. {remedy}")
    return builder.finish()


def _agrum_mark(root: Element) -> Element | None:
    writers = (writer for extensions in root.all("extensions") for writer in extensions.all("genie"))
    return next((writer for writer in writers if "agrum" in writer.attributes.get("app", "").lower()), None)


def _id(element: Element) -> str:
    return element.attributes.get("id", "")


def _parents(node: Element) -> list[str]:
    return [name for parents in node.all("parents") for name in parents.text.split()]


def _deterministic(builder: NetworkBuilder, family: Family, content: Element) -> Floats:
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


def _set_noisy_max(builder: NetworkBuilder, family: Family, node: Element, content: Element) -> None:
    """Set a noisy-MAX node. GeNIe lists the strongest state first, so the lowest state proposed wins."""
    *sizes, width = family.shape
    count = (sum(sizes) + 1) * width
    effects = builder.numbers(family, content.line, content.text, count, "parameter list").reshape(-1, width)
    if (improper := first_improper_row(effects)) is not None:
        raise builder.error(
            content.line,
            f"Row {improper + 1} in the noisy-MAX parameters of {family.child} is not a distribution: "
            f"{excerpt(' '.join(map(str, effects[improper].tolist())))}.",
        )
    *blocks, leak = np.split(without_rounding_negatives(effects), np.cumsum(sizes, dtype=np.int64))
    orders = _strengths(builder, family, node)
    kind = NoisyMin([block[np.argsort(order)] for block, order in zip(blocks, orders, strict=True)], leak[0])
    table: Floats | NoisyMin = kind
    if family.is_small:
        table = np.exp(kind.log_tables(kind.rows(family.shape)[None], family.shape)[0])
    builder.network.add_table(family.child, table, family.parents)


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
