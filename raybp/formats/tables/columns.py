"""Turns Arrow columns into the text of ids and of numbers, however a program saved them."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raybp.errors import InputError
from raybp.files.paths import excerpt
from raybp.formats.tables.write import unguarded

# Not 12e3, 1,5 or 1.234, which as ids are likelier hexadecimal, coordinates and thousands.
NUMBER = re.compile(
    r"(?![1-9]\d{0,2}\.(?!000)\d{3}$)-?[0-9]+(,00?|\.[0-9]*([eE][-+]?[0-9]+)?|[eE][-+][0-9]+)?"
)

_ZERO_FRACTION = r"^(0|-?[1-9][0-9]*)(\.0*|,00?)$"
_EXPONENT = r"^-?[0-9](\.[0-9]+[eE][-+]?|[eE][-+])[0-9]+$"
_ROUNDED_BY_EXCEL = r"^[0-9]\.[0-9]{4,5}E\+(1[1-9]|[2-9][0-9])$"
_UUID_GROUPS = r"(.{8})(.{4})(.{4})(.{4})(.{12})"


def is_number(text: str) -> bool:
    try:
        float(text.replace(",", "."))
    except ValueError:
        return False
    return True


def as_text(column: Any, is_id: bool) -> Any:
    """Return a typed column as text, with null for NaN."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    column = getattr(column, "storage", column)
    if column.type == pa.binary(16):
        content = column.buffers()[1][16 * column.offset : 16 * (column.offset + len(column))]
        digits = pa.array(np.frombuffer(content.hex().lower(), "S32")).cast(pa.string())
        return pc.if_else(
            column.is_valid(), pc.replace_substring_regex(digits, _UUID_GROUPS, r"\1-\2-\3-\4-\5"), None
        )
    if pa.types.is_floating(column.type):
        largest = pc.max(pc.abs(column)).as_py() or 0
        if is_id and largest > 2 ** (np.finfo(column.type.to_pandas_dtype()).nmant + 1):
            raise _lost_digits(str(largest))
        column = pc.if_else(pc.is_nan(column), None, column)
    has_point = pa.types.is_floating(column.type) or pa.types.is_decimal(column.type)
    text = column.cast(pa.string())
    return whole_numbers(text) if is_id and has_point else text


def whole_numbers(ids: Any) -> Any:
    """Return the ids of a column of numbers, with 2.0 and 1e+05 spelled as integers."""
    if pc.all(pc.ascii_is_decimal(ids), min_count=0).as_py():
        return ids
    coded = ids.dictionary_encode()
    texts = pc.replace_substring_regex(coded.dictionary, _ZERO_FRACTION, r"\1")
    values = pc.if_else(pc.match_substring_regex(texts, _EXPONENT), texts, None).cast(pa.float64())
    rounded = pc.or_kleene(
        pc.greater(pc.abs(values), 2.0**53), pc.match_substring_regex(texts, _ROUNDED_BY_EXCEL)
    )
    for text in texts.filter(rounded)[:1].to_pylist():
        raise _lost_digits(text)
    whole = pc.if_else(pc.equal(pc.floor(values), values), values, None)
    return pc.coalesce(whole.cast(pa.int64()).cast(pa.string()), texts).take(coded.indices)


def _lost_digits(text: str) -> InputError:
    return InputError(
        f"The id {excerpt(text)} was saved as a floating-point number, which has lost its last digits. "
        "Save the ids as integers or as text."
    )


def decimal_points(numbers: Any, separator: str | None) -> Any:
    """Return text with decimal commas as decimal points, unless a mark could be for thousands."""
    if not pc.any(pc.match_substring(numbers, ",")).as_py():
        return numbers
    marks = "." if separator == ";" else ".,"  # Only a locale with decimal commas separates with semicolons.
    doubtful = pc.match_substring_regex(numbers, f"^[1-9][0-9]{{0,2}}[{marks}][0-9]{{3}}$")
    for text in numbers.filter(doubtful)[:1].to_pylist():
        raise InputError(
            f"The mark in {excerpt(text)} could be for decimals or for thousands. "
            "Write the numbers with decimal points and no other marks."
        )
    return pc.replace_substring_regex(numbers, r"^([^.,]*),([^.,]*)$", r"\1.\2")


def without_guards(texts: Any) -> Any:
    """Return cells of CSV as `unguarded` does."""
    marked = pc.starts_with(texts, "'").fill_null(False)
    restored = pa.array(map(unguarded, texts.filter(marked).to_pylist()), pa.string())
    return pc.replace_with_mask(texts, marked, restored)
