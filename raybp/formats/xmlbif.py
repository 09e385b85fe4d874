"""XMLBIF. In 0.3 (DEFINITION, OUTCOME) the child is fastest; before it (PROBABILITY, VALUE), slowest."""

import re
from collections.abc import Iterator
from html import escape

from raybp.files.paths import AnyPath
from raybp.formats.network import Family, NetworkBuilder
from raybp.formats.writing import belief_network, numbers_text
from raybp.formats.xmltree import Element, parse_xml
from raybp.model import BayesianNetwork, Model

_UNWRITABLE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|^\s|\s$|^$")


def read(path: AnyPath, encoding: str | None) -> BayesianNetwork:
    network = parse_xml(path, encoding, "bif").one("network", "The file")
    builder = NetworkBuilder(path)
    builder.name = next((name.text for name in network.all("name")), "")
    early = bool(network.all("probability"))
    state_tag, table_tag = ("value", "probability") if early else ("outcome", "definition")
    _refuse_mixed_dialects(builder, network, ("outcome", "definition") if early else ("value",))
    for variable in network.all("variable"):
        name = variable.one("name", "A variable").text
        for kind in [variable.attributes.get("type", "nature"), *(tag.text for tag in variable.all("type"))]:
            if kind.lower() not in ("nature", "chance", "discrete"):
                raise builder.unsupported(variable.line, name, kind)
        builder.add_variable(variable.line, name, [state.text for state in variable.all(state_tag)])
    for definition in network.all(table_tag):
        family = _add_family(builder, definition)
        table = definition.one("table", f"The definition of {family.child}")
        builder.set_flat_table(family, table.line, table.text, child_fastest=not early)
    return builder.finish()


def _refuse_mixed_dialects(builder: NetworkBuilder, network: Element, foreign_tags: tuple[str, ...]) -> None:
    for parent in [network, *network.all("variable")]:
        for element in parent.children:
            if element.tag in foreign_tags:
                raise builder.error(
                    element.line,
                    "The file mixes XMLBIF 0.3 (OUTCOME, DEFINITION) with the pre-0.3 dialect "
                    "(VALUE, PROBABILITY), so the order of its tables is unknown.",
                )


def _add_family(builder: NetworkBuilder, definition: Element) -> Family:
    child = definition.one("for", "A definition").text
    for element in definition.children:
        if element.tag not in ("for", "given", "table", "property"):
            raise builder.error(
                element.line,
                f"The definition of {child} has <{element.tag}>. Only FOR, GIVEN and TABLE are supported.",
            )
    return builder.add_family(definition.line, child, [given.text for given in definition.all("given")])


def text(model: Model) -> Iterator[str]:
    network = belief_network(
        model, _UNWRITABLE, "it must not be empty, hold control characters, or start or end with a space"
    )
    yield '<?xml version="1.0" encoding="UTF-8"?>\n<BIF VERSION="0.3">\n<NETWORK>\n'
    yield _element("NAME", network.name)
    for name in network.variables:
        yield '<VARIABLE TYPE="nature">\n' + _element("NAME", name)
        yield from (_element("OUTCOME", state) for state in network.states(name))
        yield "</VARIABLE>\n"
    for name in network.variables:
        yield "<DEFINITION>\n" + _element("FOR", name)
        yield from (_element("GIVEN", parent) for parent in network.parents(name))
        yield _element("TABLE", numbers_text(network.table(name).ravel().tolist())) + "</DEFINITION>\n"
    yield "</NETWORK>\n</BIF>\n"


def _element(tag: str, content: object) -> str:
    return f"  <{tag}>{escape(str(content), quote=False)}</{tag}>\n"
