"""Which columns of an import's tables hold the edges and the priors."""

import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain

from raybp.errors import InputError
from raybp.formats.tables.chunks import Columns, TableFile
from raybp.formats.tables.columns import NUMBER, is_number
from raybp.formats.tables.sniff import Expected, IsKnown, named_columns, plain_name
from raybp.store.schema import EdgeColumns, NodeType

_ENDS = [
    (first + suffix, second + suffix)
    for first, second in (("source", "target"), ("src", "dst"), ("from", "to"), ("source", "destination"))
    for suffix in ("", "id", "node", "nodeid")
] + [("node1", "node2"), ("id1", "id2"), ("u", "v"), ("0", "1")]
_ID_NAMES = ("id", "node", "nodeid", "variable", "name")


def _among(names: Iterable[str]) -> IsKnown:
    known = set(map(plain_name, names))
    return lambda cell: plain_name(cell) in known


def names_two_things(given: EdgeColumns) -> bool:
    """Whether the columns of an edge's ends have names of their own, as user and product have."""
    return given.source is not None and not named_columns([given.source, str(given.target)], *_ENDS)


def with_ends(given: EdgeColumns) -> EdgeColumns:
    """Check the settings. Among the `names` of a file without a header, find the ends."""
    source, target, more = given.source, given.target, [given.by, given.weight]
    if (source is None) != (target is None) or (source is not None and source == target):
        raise InputError("Name two different columns as source and target, or neither.")
    if not (given.header or given.names) and any([source, *more]):
        raise InputError(
            "Without a header, name the columns in order: --columns source,target,rating, or columns=[...]."
        )
    if not given.names or source is not None:
        return given
    ends = named_columns(given.names, *_ENDS) or [
        at for at, name in enumerate(given.names) if name not in more
    ]
    if len(ends) != 2:
        raise InputError(f"Say which of the columns {', '.join(given.names)} are the source and the target.")
    return replace(given, source=given.names[ends[0]], target=given.names[ends[1]])


def edge_columns(given: EdgeColumns, is_update: bool) -> Columns:
    """The columns are the two ends, then any `by`, then any weight.

    An update inherits the import's settings, but its table may have a header that the import's lacked.
    """
    source, target, header = given.source, given.target, given.header and not given.names
    more = [name for name in (given.by, given.weight) if name is not None]
    choices = _ENDS if source is None or target is None else [(source, target)]
    is_known = _among([*(name for name in chain(*choices) if source or not name.isdigit()), *more])
    heeds_names = bool(header or given.names or is_update)

    def by_name(names: list[str]) -> list[int] | None:
        ends, others = named_columns(names, *choices), [named_columns(names, [name]) for name in more]
        return None if ends is None or None in others else [*ends, *chain(*filter(None, others))]

    def in_order(width: int) -> list[int] | None:
        if given.names:
            return by_name(given.names) if len(given.names) == width else None
        return None if more or width < 2 else [0, 1]

    def in_header(names: list[str]) -> list[int] | None:
        return (
            by_name(names) if header or (heeds_names and any(map(is_known, names))) else in_order(len(names))
        )

    def is_data(cells: list[str]) -> bool:
        if header:
            return len(cells) > 1 and all(map(NUMBER.fullmatch, cells[:2]))
        return len(cells) > 1 and not (heeds_names and named_columns(cells, *_ENDS[:-1], *choices[:1]))

    needed = ", ".join(map(repr, [source or "source", target or "target", *more]))
    advice = f"It needs the columns {needed}."
    if given.names:
        advice += f" Without a header, it needs {len(given.names)}: {', '.join(given.names)}."
    elif source is None and not more:
        advice += (
            " Name others with --source and --target, or add --no-header (header=False) if the first two "
            "columns are the ends and there is no header."
        )
    else:
        advice += " If it has no header, name its columns in order with --columns (columns=[...])."
    expected = Expected(is_known, is_data if source is None or not header else None, not header, advice)
    return Columns(expected, in_header, in_order, ids=2 + (given.by is not None))


def _id_column(cells: list[str]) -> list[int] | None:
    """Return the column with a usual name for ids, or else the only one like user_id."""
    alike = [column for column, cell in enumerate(cells) if re.search(r"[\W_](id|ID)$|[a-z]I[dD]$", cell)]
    return named_columns(cells, *((name,) for name in _ID_NAMES)) or (alike if len(alike) == 1 else None)


def prior_columns(node: NodeType) -> Columns:
    """Weights go by the states' names. If the states have none, they follow the id in order.

    A table of two columns has a score, for a node of two states.
    """
    count, states = node.count, node.states

    def weights_in(cells: list[str]) -> list[int] | None:
        filled = [column for column, cell in enumerate(cells) if cell]
        ids = _id_column(cells)
        weights = named_columns(cells, states or list(map(str, range(count))))
        if states is None and [cells[column] for column in filled] == list(map(str, range(count + 1))):
            return filled  # pandas numbered the columns.
        if not (ids or cells[0]) and len(filled) == count:  # The ids are pandas' index or R's row names.
            return [0, *(weights or filled)] if weights or states is None else None
        if weights is not None and all(is_number(cells[column]) for column in weights) and not ids:
            return None
        others = [column for column in filled if column not in (weights or ids or filled[:1])]
        if weights is not None:
            return [*(ids if ids and ids[0] in others else others[:1]), *weights] if others else None
        if count == 2 and named_columns(cells, ["score"]):
            return None
        if states is None and len(others) == count and not any(is_number(cells[c]) for c in others):
            return [*(ids or filled[:1]), *others]
        return None

    def score_in(cells: list[str]) -> list[int] | None:
        filled = [column for column, cell in enumerate(cells) if cell]
        ids = _id_column(cells)
        if count != 2 or (not ids and named_columns(cells, states or ("0", "1"))):
            return None
        ids = ids or ([0] if len(filled) == 1 and filled != [0] else filled[:1])
        others = [column for column in filled if column not in ids]
        others = others if len(others) == 1 else named_columns(cells, ["score"]) or []
        is_named = len(others) == 1 and (
            not is_number(cells[others[0]]) or not cells[ids[0]] or plain_name(cells[ids[0]]) in _ID_NAMES
        )
        return [*ids, *others] if is_named else None

    def in_header(cells: list[str]) -> list[int] | None:
        return weights_in(cells) or score_in(cells)

    def in_order(width: int) -> list[int] | None:
        return list(range(width)) if width == count + 1 or width == count == 2 else None

    def is_data(cells: list[str]) -> bool:
        return bool(in_order(len(cells))) and all(map(is_number, cells[1:])) and in_header(cells) is None

    wanted = f"the columns {', '.join(states)}" if states else f"{count} columns of weights"
    advice = (
        f"Priors need a header that names a column of ids, then {wanted}{', or one score' * (count == 2)}."
    )
    expected = Expected(_among([*_ID_NAMES, *(states or ()), "score"]), is_data, advice=advice)
    return Columns(expected, in_header, in_order, ids=1)


def scored_state(file: TableFile, node: NodeType) -> int | None:
    """Return the state whose probability a file of scores gives: the one that it names, or else the second."""
    if len(file.picked) > 2:
        return None
    column = _words(file.names[file.picked[1]])
    named = [index for index, state in enumerate(node.states or ()) if _words(state) <= column]
    if not named:
        return 1
    states = [_words(state) for state in node.states or ()]
    index = max(named, key=lambda index: len(states[index]))
    return index ^ bool((column - states[index]) & {"no", "non", "not"})


def _words(name: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).casefold())) or {name}


NODE_COLUMNS = Columns(Expected(_among(_ID_NAMES)), lambda _: [0], lambda _: [0], ids=1)
