"""Chooses a format by name or suffix. A format's module has `read(path)`, and `text(model)` if it writes."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from raybp.errors import FormatError, ModelError, suggest
from raybp.formats.files import AnyPath, suffix_of, text_output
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
}
_BY_SUFFIX = {suffix: known for known in FORMATS.values() for suffix in known.suffixes}


def load(path: AnyPath, format: str | None = None) -> Model:
    """Read a BayesianNetwork, MarkovNetwork or FactorGraph from a file, which may be gzipped.

    format: a key of FORMATS. By default the suffix decides.
    """
    path = Path(path)
    if path.is_dir():
        raise FormatError(f"{path}: This is a directory, not a model file.")
    model: Model = import_module(_choose(path, format).module).read(path)
    return model


def save(model: Model, path: AnyPath, format: str | None = None) -> None:
    """Write a model atomically, gzipped if the name ends in .gz. What a format cannot hold is refused."""
    if not isinstance(model, Model):
        raise ModelError(f"save takes a model and then a path, but was given {type(model).__name__} first.")
    chosen = _choose(Path(path), format)
    if not chosen.writable:
        others = ", ".join(name for name, known in FORMATS.items() if known.writable)
        raise FormatError(f"{path}: {chosen.title} can be read but not written. Choose from {others}.")
    with text_output(path) as stream:
        try:
            stream.writelines(import_module(chosen.module).text(model))
        except ModelError as error:
            raise FormatError(f"{path}: Cannot write this model as {chosen.title}. {error}") from None


def _choose(path: Path, format: str | None) -> Format:
    suffix = suffix_of(path) if format is None else "." + str(format).lower().lstrip(".")
    if suffix in _BY_SUFFIX:
        return _BY_SUFFIX[suffix]
    if format is not None:
        raise FormatError(f"{path}: There is no format {format!r}. {suggest(format, FORMATS)}")
    raise FormatError(
        f"{path}: The name does not tell the format. End it in one of "
        f"{', '.join(known.suffixes[0] for known in FORMATS.values())}, or name the format."
    )
