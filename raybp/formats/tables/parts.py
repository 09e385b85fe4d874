"""Lists the files of a table that lies in a folder, as Spark, Hive, DuckDB and Delta Lake write one."""

import json
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote, unquote

from raybp.errors import FormatError
from raybp.files.paths import AnyPath, error_in, is_uri

if TYPE_CHECKING:
    from raybp.files.folder import Folder

_DELTA_LOG = "_delta_log"
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class Part(NamedTuple):
    path: str
    partition: dict[str, str]  # Columns that the file lacks, with their value in all of its rows.


def table_parts(location: AnyPath) -> list[Part]:
    """Return a file as its only part, or a folder's parts in order."""
    path = os.fspath(location)
    if not (is_uri(path) or os.path.isdir(path)):
        return [Part(path, {})]
    from raybp.files.folder import Folder

    folder = Folder(path)
    if folder.has(""):
        return [Part(path, {})]
    found = list(_delta_files(folder) if _DELTA_LOG in folder.entries() else _files(folder, "", {}))
    if not found:
        raise error_in(path, "There is no such file, or it is an empty folder.")
    return [Part(path_inside(path, name), partition) for name, partition in found]


def path_inside(folder: str, name: str) -> str:
    """Return the path or URI of a file in a folder. A URI's options stay at its end."""
    if not is_uri(folder):
        return os.path.join(folder, name)
    above, mark, options = folder.partition("?")
    return f"{above.rstrip('/')}/{quote(name, '/=')}{mark}{options}"


def _files(folder: "Folder", inside: str, partition: dict[str, str]) -> Iterator[Part]:
    for name, entry in sorted(folder.entries(inside.rstrip("/")).items()):
        column, is_partition, value = name.partition("=")
        if name in (".hoodie", _DELTA_LOG):
            raise _export_instead(folder, f"{inside}{name} marks a table that keeps its removed rows")
        if name.startswith(".") or (name.startswith("_") and not is_partition):
            continue
        if entry.is_file:
            if entry.size:
                yield Part(inside + name, partition)
        elif is_partition:
            value = "" if value == _HIVE_NULL else unquote(value)
            yield from _files(folder, f"{inside}{name}/", partition | {unquote(column): value})
        else:
            raise FormatError(
                f"{folder.label(inside + name)}: A folder within the table's folder is read only if it is named "
                "COLUMN=VALUE. List each of them."
            )


def _delta_files(folder: "Folder") -> Iterator[Part]:
    """Yield the files of the latest version. The folder also holds those that earlier versions removed."""
    live: dict[str, Any] = {}
    try:
        for action in _delta_actions(folder):
            if removed := action.get("remove"):
                if not live.get(removed["path"], {}).get("deletionVector") or removed.get("deletionVector"):
                    live.pop(removed["path"], None)
            elif added := action.get("add"):
                live[added["path"]] = added
        for name, added in sorted(live.items()):
            if added.get("deletionVector") or is_uri(name) or ".." in unquote(name).split("/"):
                raise _export_instead(folder, "This Delta table has deletion vectors, or files elsewhere")
            values = dict(added.get("partitionValues") or {})
            yield Part(unquote(name), {column: value or "" for column, value in values.items()})
    except FormatError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, OSError):
        raise _export_instead(folder, "The log of this Delta table is damaged") from None


def _delta_actions(folder: "Folder") -> Iterator[dict[str, Any]]:
    """Yield the actions of the latest checkpoint, and of each commit after it."""
    import pyarrow.parquet

    names = sorted(folder.entries(_DELTA_LOG))
    first = 0
    for name in [name for name in names if re.fullmatch(r"\d{20}\.checkpoint\.parquet", name)][-1:]:
        content = pyarrow.BufferReader(folder.read(f"{_DELTA_LOG}/{name}"))
        yield from pyarrow.parquet.ParquetFile(content).read(["add"]).to_pylist()
        first = int(name[:20]) + 1
    commits = [name for name in names if re.fullmatch(r"\d{20}\.json", name) and int(name[:20]) >= first]
    for version, name in enumerate(commits, first):
        if int(name[:20]) != version:
            raise _export_instead(folder, f"The log of this Delta table lacks version {version}")
        yield from map(json.loads, filter(bytes.strip, folder.read(f"{_DELTA_LOG}/{name}").splitlines()))


def _export_instead(folder: "Folder", cause: str) -> FormatError:
    return FormatError(f"{folder.shown}: {cause}. Export its rows as plain Parquet or CSV.")
