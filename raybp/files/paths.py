"""Paths and URIs, and how messages show them."""

import os
import re
from pathlib import Path

from raybp.errors import FormatError

AnyPath = str | os.PathLike[str]


def error_at(path: AnyPath, line: int, cause: object) -> FormatError:
    return FormatError(f"{path}, line {line}: {cause}")


def excerpt(text: str) -> str:
    """Return a piece of a file, quoted and short enough for a message."""
    text = " ".join(text.strip()[:200].split())
    return repr(text if len(text) <= 60 else text[:57] + "...")


def is_uri(path: AnyPath) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", os.fspath(path)) is not None


def without_secrets(path: AnyPath) -> str:
    """Return a path as messages show it: a URI without its keys and options."""
    text = os.fspath(path)
    return re.sub(r"://[^?]*@", "://", text).partition("?")[0] if is_uri(text) else text


def suffix_of(path: AnyPath) -> str:
    """Return the suffix in lower case, looking under a final .gz."""
    path = without_secrets(path)
    return Path(Path(path).name.lower().removesuffix(".gz")).suffix


def named_gzip(path: AnyPath) -> bool:
    return Path(path).suffix.lower() == ".gz"
