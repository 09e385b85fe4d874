"""Paths and URIs: what they point to, and how messages show them."""

import os
import re
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from raybp.errors import FormatError

AnyPath = str | os.PathLike[str]
COMPRESSIONS = {".gz": "gzip", ".xz": "xz", ".bz2": "bzip2"}

# A pathlib.Path folds :// to :/, which is taken for a URI only after a known scheme or before a key.
_SCHEME = r"(?i)([a-z][a-z0-9+.-]+)://|\b(s3a?|gc?s|abfss?|hdfs|viewfs|https?|file|\w\w+(?=:/[^/]*:.*@)):/"
# A secret may hold any character, so KEY:SECRET@ reaches to the last @.
_CREDENTIALS = r"(?s)[^/?:]*:.*@|[^/?]*@"


def error_in(path: AnyPath, cause: object) -> FormatError:
    return FormatError(f"{without_secrets(path)}: {cause}")


def error_at(path: AnyPath, line: int, cause: object) -> FormatError:
    return FormatError(f"{without_secrets(path)}, line {line}: {cause}")


def excerpt(text: str) -> str:
    """Return a piece of a file, quoted and short enough for a message."""
    text = " ".join(text.strip()[:200].split())
    return repr(text if len(text) <= 60 else text[:57] + "...")


def is_uri(path: AnyPath) -> bool:
    return ":/" in (text := os.fspath(path)) and re.match(_SCHEME, text) is not None


def _split(path: AnyPath) -> tuple[str, str, str, str]:
    """Split a URI into s3://, KEY:SECRET@, bucket/name and its options. A plain path is the third alone."""
    text = os.fspath(path)
    if ":/" not in text or not (scheme := re.search(_SCHEME, text)):
        return "", "", text, ""
    start, rest = text[: scheme.end()], text[scheme.end() :]
    if scheme[2] and not scheme.start():
        start, rest = start + "/", "/" + rest if scheme[2].lower() == "file" else rest
    credentials = found[0] if (found := re.match(_CREDENTIALS, rest)) else ""
    # The last @ may lie in an option, so all is secret.
    if re.search(r"[@/].*\?.*=", credentials, re.DOTALL):
        return start, rest, "...", ""
    place, _, options = rest[len(credentials) :].partition("?")
    return start, credentials, place, options


def without_secrets(path: AnyPath) -> str:
    """Return a path as messages show it: a URI without its keys and options."""
    start, _, place, _ = _split(path)
    return start + place


def cause_of(error: BaseException, path: AnyPath) -> str:
    """Return what went wrong with `path`, with no full stop and none of a URI's keys or options."""
    if code := getattr(error, "errno", None):
        return os.strerror(code)
    return hide_secrets(str(error), path).strip().rstrip(".")


def hide_secrets(text: str, path: AnyPath) -> str:
    """Return a message without the keys and options of the URI `path`, whether it quotes all of it or a part."""
    start, credentials, place, options = _split(path)
    text = text.replace(f"{start}{credentials}{place}?{options}".removesuffix("?"), start + place)
    secrets = {*re.split("[:@,=]", credentials), *(each.split("=", 1)[-1] for each in options.split("&"))}
    for secret in sorted({*secrets, *map(unquote, secrets)} - {""}, key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
    return text


def local_path(path: AnyPath) -> str | None:
    """Return the path on this machine that a path or file:// URI names, or None for any other URI."""
    if not is_uri(path):
        return os.fspath(path)
    start, _, place, _ = _split(path)
    place = place.removeprefix("localhost")
    return unquote(place) if start.lower() == "file://" and place.startswith("/") else None


def filesystem_of(path: AnyPath) -> tuple[Any, str]:
    """Return the file system that holds a path or URI, and the path within it."""
    from pyarrow import ArrowException, fs

    if (local := local_path(path)) is not None:
        return fs.LocalFileSystem(), os.path.abspath(local)
    start, credentials, place, options = _split(path)
    refusal = f"{start}{place}: Cannot open this location."
    if re.search("[/?#@]", credentials[:-1]):
        raise FormatError(
            f"{refusal} In a key, name or option, write / as %2F, ? as %3F, # as %23 and @ as %40."
        )
    from raybp.files.remote import RemoteSystem

    uri, server = f"{start}{credentials}{place}?{options}".removesuffix("?"), place.partition("/")[0]
    try:
        system = RemoteSystem(uri, start + place, f"{start}{server}?{options}", partial(cause_of, path=path))
    except (ArrowException, OSError, ValueError, ImportError) as error:
        raise FormatError(f"{refusal} {cause_of(error, path)}.") from None
    return system, system.root.rstrip("/")


def _stem_and_suffix(path: AnyPath) -> tuple[str, str]:
    return os.path.splitext(without_secrets(path).lower().removesuffix("/.").rstrip("/" + os.sep))


def compression_of(path: AnyPath) -> str | None:
    """Return "gzip", "xz" or "bzip2" if the name ends in .gz, .xz or .bz2."""
    return COMPRESSIONS.get(_stem_and_suffix(path)[1])


def suffix_of(path: AnyPath) -> str:
    """Return the suffix in lower case, looking under a final .gz, .xz or .bz2."""
    stem, suffix = _stem_and_suffix(path)
    return os.path.splitext(stem)[1] if suffix in COMPRESSIONS else suffix


def same_file(first: AnyPath, second: AnyPath) -> bool:
    """Whether two paths or URIs name one file or folder, which need not exist. Links are followed."""
    return _identities(first)[0] == _identities(second)[0]


def lies_within(path: AnyPath, other: AnyPath) -> bool:
    """Whether `path` is the same file or folder as `other`, or lies somewhere inside it."""
    return _identities(other)[0] in _identities(path)


def _identities(path: AnyPath) -> list[object]:
    """Return what identifies a place, and then each folder above it."""
    if (local := local_path(path)) is None:
        start, _, place, _ = _split(path)
        scheme, inner = start.lower().replace("gcs:", "gs:"), Path(os.path.normpath(unquote(place)))
        return [(scheme, each) for each in (inner, *inner.parents)]
    real = Path(os.path.realpath(local))
    return [_inode(local) or real, *(_inode(each) or each for each in real.parents)]


def _inode(path: AnyPath) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino
