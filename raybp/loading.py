"""Loads and saves any model, by choosing between a model file and a store."""

import os
from collections import deque
from typing import Any

from raybp import formats
from raybp.errors import ModelError
from raybp.files.paths import AnyPath, error_in, is_uri, suffix_of
from raybp.formats.registry import is_store, model_text, writable_format
from raybp.model import Model


def load(path: AnyPath, format: str | None = None, *, encoding: str | None = None) -> Model | Any:
    """Read a BayesianNetwork, MarkovNetwork or FactorGraph from a file or URI, which may be compressed.

    For NAME.raybp, return a StoredModel, which reads parts as they are needed.
    For a result's folder, return the Marginals or the Assignment, which does too.
    format: "raybp" or a key of raybp.formats.FORMATS. By default the suffix decides.
    encoding: that of a text file, such as "cp1252". By default UTF-8, or what an XML file declares.
    """
    if format is None and (os.path.isdir(path) or (is_uri(path) and suffix_of(path) in ("", ".parquet"))):
        from raybp.store.result_files import is_result

        if is_result(path):
            from raybp.results.reopened import reopen

            return reopen(path)
    return load_model(path, format, encoding=encoding)


def load_model(path: AnyPath, format: str | None = None, *, encoding: str | None = None) -> Model | Any:
    if not is_store(path, format):
        return formats.load(path, format, encoding=encoding)
    from raybp.store.model import StoredModel

    return StoredModel(path)


def check_savable(model: Model, path: AnyPath) -> None:
    """Refuse now what `save` would: a place that cannot be written, or a model that the format cannot hold."""
    from raybp.files.writing import check_local_place

    if not is_store(path):
        deque(model_text(model, path, writable_format(path, None)), 0)
        check_local_place(path)


def save(model: Model | Any, path: AnyPath, format: str | None = None, *, parts: int | None = None) -> None:
    """Write a model atomically to a file or URI. What the format cannot hold is refused.

    A name that ends in .gz, .xz or .bz2 is compressed.
    parts: how many a NAME.raybp store is cut into. By default its size decides.
    """
    if not isinstance(model, Model):
        from raybp.store.model import StoredModel

        if not isinstance(model, StoredModel):
            raise ModelError(
                f"save takes a model and then a path, but was given {type(model).__name__} first."
            )
    if is_store(path, format):
        from raybp.store.saving import save_model

        save_model(model, path, parts)
        return
    if parts is not None:
        raise error_in(path, "Only a NAME.raybp store has parts.")
    writable_format(path, format)  # Refuses a wrong name before a whole store is read.
    formats.save(model if isinstance(model, Model) else model.read(), path, format)
