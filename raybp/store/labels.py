"""The names that users give variables and states, as Arrow arrays."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raybp.arrays import Ints, spans, starts_of
from raybp.model.names import name_text

Label = int | str
# Text that comes back unchanged from an int64.
INTEGER = r"^(0|-?[1-9][0-9]{0,17}|[1-8][0-9]{18}|9[01][0-9]{17})$"
_LENGTH_DIGITS = 3
MAX_ID_BYTES, MAX_NODE_TYPES = 10**_LENGTH_DIGITS - 1, 256


def label_order(label: Label) -> Any:
    """Shorter text comes first, so that user9 precedes user10 and ids that are near stay near."""
    return (len(label.encode()), label.encode()) if isinstance(label, str) else label


def sort_keys(texts: Any, node_type: int | None = None) -> Any:
    """Return text that sorts as `label_order` does, after all ids of any earlier type."""
    lengths = pc.utf8_lpad(pc.binary_length(texts).cast(pa.string()), _LENGTH_DIGITS, "0")
    return pc.binary_join_element_wise(
        *([] if node_type is None else [type_key(node_type)]), lengths, texts, ""
    )


def type_key(node_type: int) -> str:
    return f"{node_type:02x}"


def from_sort_keys(keys: Any, types: list[str] | None = None) -> Any:
    """Return the ids, or with the names of the `types`, the variables' names."""
    if types is None:
        return pc.utf8_slice_codeunits(keys, _LENGTH_DIGITS)
    ids = pc.utf8_slice_codeunits(keys, _LENGTH_DIGITS + 2)
    return pc.binary_join_element_wise(pa.array(types).take(types_of_keys(keys, len(types))), ids, ":")


def types_of_keys(keys: Any, count: int) -> np.ndarray:
    known = pa.array(map(type_key, range(count)))
    return numbers(pc.index_in(pc.utf8_slice_codeunits(keys, 0, 2), known)).astype(np.uint8)


def label_range(labels: Any) -> tuple[Label | None, Label | None]:
    if not len(labels) or pa.types.is_integer(labels.type):
        return pc.min(labels).as_py(), pc.max(labels).as_py()
    lengths = pc.binary_length(labels)
    low, high = (pick(labels.filter(pc.equal(lengths, pick(lengths)))).as_py() for pick in (pc.min, pc.max))
    return low, high


def as_labels(texts: Any, kind: str) -> Any:
    """Return text as labels of a store's kind, with null for what cannot be one."""
    if kind == "text":
        return texts
    return pc.if_else(pc.match_substring_regex(texts, INTEGER), texts, None).cast(pa.int64())


def as_name_array(variables: Any, is_name: Callable[[str], bool]) -> np.ndarray:
    """Return a name, or nested lists of names, as an array. A tuple is one name if its text `is_name`."""
    if isinstance(variables, np.ndarray):
        return variables
    if isinstance(variables, tuple) and is_name(text := name_text(variables)):
        variables = text
    if isinstance(variables, str) or not isinstance(variables, Iterable):
        return np.array(variables, object)
    return np.array(
        [as_name_array(v, is_name).tolist() if isinstance(v, tuple | list) else v for v in variables], object
    )


def labels_of(names: np.ndarray, kind: str) -> Any:
    if names.dtype.kind in "iu" and kind != "text":
        return pa.array(names.ravel().astype(np.int64))
    texts = [name if type(name) is str else name_text(name) for name in names.ravel().tolist()]
    return as_labels(pa.array(texts, pa.string()), kind)


def candidates(ranges: Sequence[tuple[Any, Any]], labels: Any) -> Iterator[int]:
    """Yield the positions of the ranges that may hold any of the labels."""
    low, high = label_range(labels.drop_null())
    if low is None or high is None:
        return
    least, most = label_order(low), label_order(high)
    for position, (first, last) in enumerate(ranges):
        if first is not None and label_order(first) <= most and least <= label_order(last):
            yield position


def numbers(column: Any) -> np.ndarray:
    return column.to_numpy(zero_copy_only=False)


def node_types(variables: Any) -> np.ndarray:
    """Return the place of each variable's type in the schema, or zeros if there is only one."""
    return (
        numbers(variables["type"]) if "type" in variables.column_names else np.zeros(len(variables), np.uint8)
    )


def states_of(variables: Any, row: int, by_type: list[list[str]] | None) -> tuple[str, ...] | None:
    """Return the state names in one row of a table of variables, if it has any."""
    if by_type:
        return tuple(by_type[variables["type"][row].as_py() if by_type[1:] else 0])
    own = variables["states"][row].as_py() if "states" in variables.column_names else None
    return tuple(own) if own else None


def state_labels(variables: Any, by_type: list[list[str]] | None, chosen: Ints | None = None) -> Any:
    """Return the name of every state of a table of variables, end to end, or of each one's `chosen` state."""
    sizes = numbers(variables["cardinality"])
    if by_type is not None:
        firsts = starts_of(list(map(len, by_type)))[node_types(variables)]
        names = pa.array([name for names in by_type for name in names], pa.string())
        return names.take(spans(firsts, sizes) if chosen is None else firsts + chosen)
    own = "states" in variables.column_names
    listed = spans(np.zeros(sizes.size, np.int64), sizes) if chosen is None or own else chosen
    indexes = pa.array(listed, pa.int64())
    if not own:
        return indexes
    lists = variables["states"].combine_chunks()
    has_names = pa.array(np.repeat(numbers(lists.is_valid()), sizes))
    every = pc.replace_with_mask(indexes.cast(pa.string()), has_names, lists.flatten())
    return every if chosen is None else every.take(starts_of(sizes)[:-1] + chosen)
