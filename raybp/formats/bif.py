"""BIF: rows labelled by the parents' states, or a flat `table` with the child slowest."""

import itertools
import re
from collections.abc import Iterable, Iterator
from functools import partial
from string import ascii_letters

import numpy as np

from raybp.errors import suggest
from raybp.files.paths import AnyPath, excerpt
from raybp.formats.network import Family, NetworkBuilder
from raybp.formats.statements import Statement, Statements, Syntax, repeated
from raybp.formats.writing import belief_network, numbers_text
from raybp.model import BayesianNetwork, Model

_QUOTED = r'"[^"\n]*"'
_SYNTAX = Syntax("/", r"//[^\n]*|/\*(?s:.*?)\*/", _QUOTED)
# A property is free text, in which braces, slashes and a lone quotation mark mean nothing.
_PROPERTY = r"(?i:property)\b" + repeated(f'[^;"]++|{_QUOTED}|"')
# A block as nearly all writers spell it is taken whole. Any other is read statement by statement.
_NAMES = r'([^{}"/;|()]*+)'
_STATES, _ROWS = (f"({repeated(plain + '++|/(?![/*])')})" for plain in ('[^{}"/;]', '[^{}"/]'))
_USUAL_VARIABLE = rf"variable\s{_NAMES}\{{\s*type\s+discrete\s*\[\s*([0-9]{{1,9}})\s*\]\s*\{{{_STATES}\}}\s*;"
_USUAL_PROBABILITY = rf"probability\s*\({_NAMES}\|?{_NAMES}\)\s*\{{\s*+{_ROWS}"
_USUAL_BLOCK = re.compile(rf'\s*+()(?:{_USUAL_VARIABLE}(?:\s*property\b[^;"]*;)*\s*|{_USUAL_PROBABILITY})\}}')
_TYPE = r"(?i)type\s+discrete\s*(?:\[\s*([0-9]{1,18})\s*\])?"
_FAMILY = rf'(?s)\(((?:{_QUOTED}|[^"|])*)(?:\|(.*))?\)'
_BRACKETED = r"[(\[][^()\[\]]*[)\]]"
_NEEDS_QUOTES = re.compile(r"[\s,;|(){}\[\]]|//|/\*")
_UNWRITABLE = re.compile(r'["\n\r\0]|^$')
_NO_NAME = "unknown"


class _Probability:
    """A probability block, kept as text until every variable is known. `sides` are those of the `|` in its head.

    A usual block has only its whole `match` at first.
    """

    table: Statement | None = None
    default: Statement | None = None

    def __init__(self, head: Statement, sides: tuple[str, ...], match: re.Match[str] | None = None) -> None:
        self.head, self.sides, self.match = head, sides, match
        self.rows: list[Statement] = []


def read(path: AnyPath, encoding: str | None) -> BayesianNetwork:
    statements, builder = Statements(path, encoding, _SYNTAX), NetworkBuilder(path)
    blocks: list[_Probability] = []
    while _read_usual_block(statements, builder, blocks) or _read_block(statements, builder, blocks):
        pass
    families = [_add_family(statements, builder, block) for block in blocks]
    for family, block in zip(families, blocks, strict=True):
        set_alone = partial(_set_table, statements, builder, family, block)
        if block.match and (texts := _usual_numbers(builder, family, block.match[7])):
            builder.defer_table(family, texts, set_alone)
        else:
            set_alone()
    return builder.finish()


def _read_usual_block(statements: Statements, builder: NetworkBuilder, blocks: list[_Probability]) -> bool:
    if not (taken := statements.take(_USUAL_BLOCK)):
        return False
    line, match = taken
    _, name, count, listed, child, parents, body = match.groups()
    if count and len(states := _names(listed, int(count))) == int(count):
        builder.add_variable(line, name.strip(), states)
    elif body and not any(map(body.lower().__contains__, ("default", "property"))):
        head = Statement(line, match[0].partition("{")[0].strip(), "{")
        blocks.append(_Probability(head, (child, parents), match))
    else:
        statements.go_back(line, match)
        return False
    return True


def _read_block(statements: Statements, builder: NetworkBuilder, blocks: list[_Probability]) -> bool:
    """Return False at the end of the file."""
    head = statements.next()
    if not head.text and head.end in ";":
        return bool(head.end)
    keyword, rest = _split_keyword(head.text)
    if head.end != "{" or keyword not in ("network", "variable", "probability"):
        raise statements.unexpected(head, "a network, variable or probability block")
    if keyword == "network":
        builder.name = "" if rest == _NO_NAME else rest.strip('"')
        for statement in statements.block(head, _PROPERTY):
            raise statements.unexpected(statement, "a property or the '}' that ends the network block")
    elif keyword == "variable":
        name = rest.strip('"')
        builder.add_variable(head.line, name, _read_states(statements, builder, head, name))
    else:
        match = re.fullmatch(_FAMILY, rest)
        blocks.append(
            _read_probability(statements, _Probability(head, match.groups("") if match else ("", "")))
        )
    return True


def _split_keyword(text: str) -> tuple[str, str]:
    rest = text.lstrip(ascii_letters)
    return text[: len(text) - len(rest)].lower(), rest.lstrip()


def _names(text: str, count: int | None) -> list[str]:
    """Split a list of names, into `count` if that is known and any way of reading it gives so many.

    A bare name may hold spaces if commas part the list, and commas inside brackets, as (0, 18] does.
    """
    if '"' in text:
        return [quoted or bare for quoted, bare in re.findall(r'"([^"]*)"|([^\s,"]+)', text)]
    if "," not in text:
        return _stripped([text]) if count == 1 else text.split()
    names = _stripped(text.split(","))
    if len(names) == count or (count is None and "(" not in text and "[" not in text):
        return names
    names, words = (_stripped(re.findall(f"(?:{_BRACKETED}|[^{ends}])+", text)) for ends in (",", r",\s"))
    return words if len(names) != count and len(words) == count else names


def _stripped(parts: list[str]) -> list[str]:
    return list(filter(None, map(str.strip, parts)))


def _read_states(statements: Statements, builder: NetworkBuilder, head: Statement, name: str) -> list[str]:
    states = None
    for statement in statements.block(head, _PROPERTY):
        declared = re.fullmatch(_TYPE, statement.text)
        if states is not None or declared is None or statement.end != "{":
            expected = "'type discrete [ n ] { states };'" if states is None else "a property or '}'"
            raise statements.unexpected(statement, f"{expected} in variable {name!r}")
        listed = statements.next()
        if listed.end != "}":
            raise statements.unexpected(listed, f"the states of {name!r}, parted by commas, and '}}'")
        count = int(declared[1]) if declared[1] else None
        states = _names(listed.text, count)
        if count not in (None, len(states)):
            raise builder.error(
                statement.line, f"Variable {name!r} declares {count:,} states, but lists {len(states):,}."
            )
    return states or []


def _read_probability(statements: Statements, block: _Probability) -> _Probability:
    head = block.head
    for statement in statements.block(head, _PROPERTY):
        if statement.text.startswith("(") and statement.end != "{":
            block.rows.append(statement)
            continue
        keyword, numbers = _split_keyword(statement.text)
        if keyword == "table" and not block.table and statement.end != "{":
            block.table = statement._replace(text=numbers)
        elif keyword == "default" and not block.default and statement.end != "{":
            block.default = statement._replace(text=numbers)
        else:
            raise statements.unexpected(statement, f"rows, one table or one default in {excerpt(head.text)}")
    return block


def _add_family(statements: Statements, builder: NetworkBuilder, block: _Probability) -> Family:
    before, after = [_names(side, 1 if side.strip() in builder.states else None) for side in block.sides]
    if not before or (after and len(before) > 1):
        raise statements.unexpected(block.head, "'probability ( child | parents )'")
    child, *parents = before + after
    return builder.add_family(block.head.line, child, parents, "implied" if block.default else "listed")


def _usual_numbers(builder: NetworkBuilder, family: Family, body: str) -> list[str] | None:
    """Return the text of each row in order, if a block holds just those, with labels spelled in one plain way."""
    *rows, rest = body.split(";")
    if rest.strip() or len(rows) != family.row_count:
        return None
    if not family.parents:
        return [rows[0][6:]] if rows[0].startswith("table ") else None
    parent_states = list[Iterable[str]](map(builder.states.__getitem__, family.parents))
    if _NEEDS_QUOTES.search("".join(itertools.chain(*parent_states))):
        return None  # A label could be read in another way.
    given = {label.strip(): numbers for label, _, numbers in map(str.partition, rows, itertools.repeat(")"))}
    first = next(iter(given))
    opening = "( " if first.startswith("( ") else "("
    separator = ", " if ", " in first else "," if "," in first else " "
    parent_states[0] = [opening + state for state in parent_states[0]]
    try:
        return list(map(given.__getitem__, map(separator.join, itertools.product(*parent_states))))
    except KeyError:
        return None


def _set_table(statements: Statements, builder: NetworkBuilder, family: Family, block: _Probability) -> None:
    if block.match:
        statements.go_back(block.head.line, block.match)
        statements.next()
        _read_probability(statements, block)
    if block.table:
        if block.rows:
            raise builder.error(block.table.line, f"{family.child} has both a flat table and labelled rows.")
        line, numbers, _ = block.table
        builder.set_table(family, builder.flat_table(family, line, numbers, child_fastest=False), line)
        return
    given = _labelled_rows(builder, family, block.rows)
    if len(given) < family.row_count and not block.default:
        missing = builder.describe_row(family, next(row for row in itertools.count() if row not in given))
        lack = f"has no row for {missing}" if missing else "is empty"
        raise builder.error(family.line, f"The table of {family.child} {lack}.")
    width = family.shape[-1]
    rows, lines = np.empty((family.row_count, width)), np.empty(family.row_count, np.int64)
    if block.default:
        lines[:] = block.default.line
        rows[:] = builder.numbers(family, block.default.line, block.default.text, width, "default row")
    if given:
        places, (own_lines, texts) = list(given), zip(*given.values(), strict=True)
        rows[places], lines[places] = builder.rows(family, own_lines, texts), own_lines
    builder.set_table(family, rows, lines)


def _labelled_rows(
    builder: NetworkBuilder, family: Family, rows: list[Statement]
) -> dict[int, tuple[int, str]]:
    """Return each row's line and numbers, by its position in the table."""
    given: dict[int, tuple[int, str]] = {}
    for line, content, _ in rows:
        row, numbers = _row_named(builder, family, line, content), content.rpartition(")")[2]
        if row in given:
            raise builder.error(
                line, f"The table of {family.child} has a second row for {builder.describe_row(family, row)}."
            )
        given[row] = line, numbers
    return given


def _row_named(builder: NetworkBuilder, family: Family, line: int, content: str) -> int:
    label, closing, _ = content[1:].rpartition(")")
    names, row = _names(label, len(family.parents)), 0
    if not closing or len(names) != len(family.parents):
        raise builder.error(
            line,
            f"The row {excerpt(content)} of {family.child} should name one state for each of "
            f"({', '.join(family.parents)}) in parentheses, and end in ';'.",
        )
    for parent, name in zip(family.parents, names, strict=True):
        if name not in (states := builder.states[parent]):
            cause = f"In the table of {family.child}, {parent} has no state {excerpt(name)}."
            raise builder.error(line, f"{cause} {suggest(name, states)}")
        row = row * len(states) + states[name]
    return row


def text(model: Model) -> Iterator[str]:
    network = belief_network(model, _UNWRITABLE, "it must be one line, not empty, with no double quotes")
    states = {name: [_spelled(state) for state in network.states(name)] for name in network.variables}
    yield f'network "{network.name}" {{\n}}\n' if network.name else f"network {_NO_NAME} {{\n}}\n"
    for name, labels in states.items():
        yield f"variable {_spelled(name)} {{\n"
        yield f"  type discrete [ {len(labels)} ] {{ {', '.join(labels)} }};\n}}\n"
    for name, labels in states.items():
        parents = network.parents(name)
        given = " | " + ", ".join(map(_spelled, parents)) if parents else ""
        yield f"probability ( {_spelled(name)}{given} ) {{\n"
        combinations = itertools.product(*(states[parent] for parent in parents))
        for combination, row in zip(combinations, network.table(name).reshape(-1, len(labels)), strict=True):
            start = f"({', '.join(combination)})" if parents else "table"
            yield f"  {start} {numbers_text(row.tolist(), ', ')};\n"
        yield "}\n"


def _spelled(name: object) -> str:
    return f'"{name}"' if _NEEDS_QUOTES.search(str(name)) else str(name)
