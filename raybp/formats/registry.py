"""Chooses a format by name or suffix. A format's module has `read(path)`, and `text(model)` if it writes."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from raybp.errors import FormatError, ModelError, suggest
from raybp.files.paths import AnyPath, is_uri, suffix_of, without_secrets
from raybp.files.writing import text_output
from raybp.model import Model


@dataclass(frozen=True)
class Format:
    title: str
    module: str
    suffixes: tuple[str, ...]
    writable: bool = True


FORMATS = {
    "bif": Format("BIF", "raybp.formats.bif", (".bif",)),
    "xmlbif": Format("XMLBIF", "raybp.formats.xmlbif", (".xmlbif", ".bifxml", ".xbif", ".xml")),
    "net": Format("Hugin NET", "raybp.formats.hugin", (".net", ".hugin"), writable=False),
    "xdsl": Format("GeNIe XDSL", "raybp.formats.xdsl", (".xdsl",), writable=False),
    "uai": Format("UAI", "raybp.formats.uai", (".uai",)),
    "fg": Format("libDAI", "raybp.formats.libdai", (".fg",)),
    "raybp": Format("a raybp store", "raybp.store", (".raybp",)),
}
_BY_SUFFIX = {suffix: known for known in FORMATS.values() for suffix in known.suffixes}


def is_store(path: AnyPath, format: str | None = None) -> bool:
    return _suffix(path, format) == ".raybp" and not without_secrets(path).lower().endswith(".gz")


def check_store_name(path: AnyPath) -> None:
    if not is_store(path):
        raise FormatError(f"{without_secrets(path)}: The name of a stored model ends in .raybp.")


def load(path: AnyPath, format: str | None = None) -> Model | Any:
    """Read a BayesianNetwork, MarkovNetwork or FactorGraph from a file, which may be gzipped.

    For NAME.raybp, a folder or an object-store URI, return a StoredModel, which reads parts as they are needed.
    format: a key of FORMATS. By default the suffix decides.
    """
    if is_store(path, format):
        from raybp.store.model import StoredModel

        return StoredModel(path)
    _refuse_uri(path)
    path = Path(path)
    if path.is_dir():
        raise FormatError(f"{path}: This is a directory, not a model file.")
    model: Model = import_module(_choose(path, format).module).read(path)
    return model


def save(model: Model | Any, path: AnyPath, format: str | None = None, *, parts: int | None = None) -> None:
    """Write a model atomically, gzipped if the name ends in .gz. What a format cannot hold is refused.

    parts: how many a NAME.raybp store is cut into. By default its size decides.
    """
    if not isinstance(model, Model) and not hasattr(model, "manifest"):
        raise ModelError(f"save takes a model and then a path, but was given {type(model).__name__} first.")
    if is_store(path, format):
        from raybp.store.saving import save_model

        save_model(model, path, parts)
        return
    _refuse_uri(path)
    if parts is not None:
        raise FormatError(f"{path}: Only a NAME.raybp store has parts.")
    chosen = _choose(Path(path), format)
    if not chosen.writable:
        others = ", ".join(name for name, known in FORMATS.items() if known.writable)
        raise FormatError(f"{path}: {chosen.title} can be read but not written. Choose from {others}.")
    if not isinstance(model, Model):
        model = model.read()
    with text_output(path) as stream:
        try:
            stream.writelines(import_module(chosen.module).text(model))
        except ModelError as error:
            raise FormatError(f"{path}: Cannot write this model as {chosen.title}. {error}") from None


def _refuse_uri(path: AnyPath) -> None:
    if is_uri(path):
        raise FormatError(
            f"{without_secrets(path)}: Only a NAME.raybp store can be at a URI. Use a local file."
        )


def _suffix(path: AnyPath, format: str | None) -> str:
    return suffix_of(path) if format is None else "." + str(format).lower().lstrip(".")


def _choose(path: Path, format: str | None) -> Format:
    suffix = _suffix(path, format)
    if suffix == ".raybp":
        raise FormatError(f"{path}: A store is a folder, and cannot be gzipped.")
    if suffix in _BY_SUFFIX:
        return _BY_SUFFIX[suffix]
    if format is not None:
        raise FormatError(f"{path}: There is no format {format!r}. {suggest(format, FORMATS)}")
    raise FormatError(
        f"{path}: The name does not tell the format. End it in one of "
        f"{', '.join(known.suffixes[0] for known in FORMATS.values())}, or name the format."
    )
