"""Reads and writes model files, in the format that a name or suffix gives.

A format's module has `read(path, encoding)`, and `text(model)` if the format can be written.
"""

import os
from collections.abc import Iterator
from importlib import import_module
from typing import NamedTuple

from raybp.errors import ModelError, suggest
from raybp.files.paths import AnyPath, compression_of, error_in, suffix_of
from raybp.model import Model


class Format(NamedTuple):
    title: str
    module: str
    suffixes: tuple[str, ...]
    writable: bool = True


STORE_SUFFIX = ".raybp"
FORMATS = {
    "bif": Format("BIF", "raybp.formats.bif", (".bif",)),
    "xmlbif": Format("XMLBIF", "raybp.formats.xmlbif", (".xmlbif", ".bifxml", ".xbif", ".xml")),
    "net": Format("Hugin NET", "raybp.formats.hugin", (".net", ".hugin"), writable=False),
    "xdsl": Format("GeNIe XDSL", "raybp.formats.xdsl", (".xdsl",), writable=False),
    "uai": Format("UAI", "raybp.formats.uai", (".uai",)),
    "fg": Format("libDAI", "raybp.formats.libdai", (".fg",)),
}
_BY_SUFFIX = {suffix: known for known in FORMATS.values() for suffix in known.suffixes}


def is_store(path: AnyPath, format: str | None = None) -> bool:
    return _suffix(path, format) == STORE_SUFFIX and not compression_of(path)


def check_store_name(path: AnyPath) -> None:
    if not is_store(path):
        raise error_in(path, "The name of a stored model ends in .raybp.")


def load(path: AnyPath, format: str | None = None, *, encoding: str | None = None) -> Model:
    """Read a model file. `raybp.load` also opens stores."""
    if os.path.isdir(path):
        raise error_in(path, "This is a directory, not a model file.")
    try:
        model: Model = import_module(_choose(path, format).module).read(path, encoding)
    except ModelError as error:
        raise error_in(path, error) from None
    return model


def save(model: Model, path: AnyPath, format: str | None = None) -> None:
    """Write a model file atomically. `raybp.save` also writes stores."""
    from raybp.files.writing import text_output

    chosen = writable_format(path, format)
    with text_output(path) as stream:
        stream.writelines(model_text(model, path, chosen))


def model_text(model: Model, path: AnyPath, chosen: Format) -> Iterator[str]:
    """Yield the text of a model's file, or refuse what the format cannot hold."""
    try:
        yield from import_module(chosen.module).text(model)
    except ModelError as error:
        raise error_in(path, f"Cannot write this model as {chosen.title}. {error}") from None


def writable_format(path: AnyPath, format: str | None) -> Format:
    chosen = _choose(path, format)
    if not chosen.writable:
        others = ", ".join(name for name, known in FORMATS.items() if known.writable)
        raise error_in(path, f"{chosen.title} can be read but not written. Choose from {others}, raybp.")
    return chosen


def _suffix(path: AnyPath, format: str | None) -> str:
    return suffix_of(path) if format is None else "." + str(format).lower().lstrip(".")


def _choose(path: AnyPath, format: str | None) -> Format:
    suffix = _suffix(path, format)
    if suffix == STORE_SUFFIX:
        raise error_in(path, "A store is a folder, and cannot be compressed.")
    if suffix in _BY_SUFFIX:
        return _BY_SUFFIX[suffix]
    if format is not None:
        raise error_in(path, f"There is no format {format!r}. {suggest(format, [*FORMATS, 'raybp'])}")
    suffixes = ", ".join([*(known.suffixes[0] for known in FORMATS.values()), STORE_SUFFIX])
    raise error_in(
        path, f"The name does not tell the format. End it in one of {suffixes}, or name the format."
    )
