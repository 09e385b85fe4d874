"""Keeps a query's messages in its result, and starts a later query from them: on any model and any shards.

A kept factor is known by its variables. Messages are only a start, so one that matches nothing costs only time.
"""

import zlib
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from raybp.arrays import Floats, Ints, Longs, distinct
from raybp.errors import FormatError, InputError, StorageError
from raybp.files.folder import Folder, Written
from raybp.files.staging import StagedWrite
from raybp.methods.base import Problem
from raybp.methods.loopy.kernels import layout
from raybp.methods.loopy.kernels.matching import copy_matches
from raybp.methods.loopy.shard import LoopyShard
from raybp.methods.sharding.relay import read_in_turns
from raybp.model import FactorGroup
from raybp.model.query import Query
from raybp.runtime.shard import Mailbox, command
from raybp.store.kept_messages import CHUNKS_PER_INDEX, EVIDENCE, PRIOR, KeptFile, MessageChunk, encode_index
from raybp.store.result_files import ResultFiles

_NUMBERS_PER_CHUNK = 2**19
_STRONGEST = 100.0  # Of a log message at the start. A stronger one would take many damped rounds to undo.
_EVERYWHERE = 0, 2**31
# Odd numbers that spread a key's terms. The first is above every id, so pairs never collide, and stay in order.
_PER_VARIABLE, _PER_SERIES, _PER_REPEAT = map(np.uint64, (2**31 + 11, 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9))


def _series_starts(problem: Problem) -> Longs | None:
    store = problem.source.store
    return store.manifest.series_starts if store and store.manifest.schema else None


def _labels(ids: Ints, series_starts: Longs | None) -> Ints:
    if series_starts is None:
        return ids
    ends = np.searchsorted(series_starts, [ids.min(), ids.max()], "right")
    series = ends[:1] if ends[0] == ends[1] else np.searchsorted(series_starts, ids, "right")
    return (series - 1).astype(np.int32)


def _messages_of(shard: LoopyShard) -> Iterator[tuple[FactorGroup, Floats]]:
    """Yield each group that passes messages, with a view of these that has a row per factor."""
    host, first = shard.backend.host, 0
    for group in host.groups:
        size = len(group) * group.sizes.message_values
        yield group, host.graph.messages[first : first + size].reshape(len(group), -1)
        first += size


# Keeping.


def keep_messages(problem: Problem, count: int) -> list[KeptFile]:
    """Have the shards write their messages. One that cannot reach the folder hands the driver its files."""
    run, staged = problem.run, problem.request.output
    assert staged is not None
    run.call(command(_begin_keeping, problem.query, _series_starts(problem), staged))
    files: list[list[KeptFile]] = [[] for _ in range(count)]
    while any(written := run.call(command(_keep_next))):
        for own, (kept, relayed) in ((own, each) for own, each in zip(files, written, strict=True) if each):
            own.append(
                kept if relayed is None else kept._replace(file=staged.write_part(kept.file.name, relayed))
            )
    return [kept for own in files for kept in own]


def _begin_keeping(
    shard: LoopyShard, mail: Mailbox, query: Query, starts: Longs | None, staged: StagedWrite
) -> None:
    def files() -> Iterator[tuple[KeptFile, np.ndarray | None]]:
        in_reach = staged.is_in_reach()
        for number, (suffix, content, *anchors) in enumerate(_encoded(shard, query, starts)):
            name = staged.name(f"messages-{mail.shard}-{number}.{suffix}")
            try:
                file = staged.write_part(name, content) if in_reach else Written(name, 0, "")
            except StorageError:
                file, in_reach = Written(name, 0, ""), False
            yield KeptFile(file, *anchors), None if in_reach else np.frombuffer(content, np.uint8)

    shard.keeping = files()


def _keep_next(shard: LoopyShard, mail: Mailbox) -> tuple[KeptFile, np.ndarray | None] | None:
    return next(shard.keeping, None)


def _encoded(shard: LoopyShard, query: Query, starts: Longs | None) -> Iterator[tuple[str, Any, int, int]]:
    ids, count = shard.part.variable_ids, 0
    bits, by_id = np.zeros(ids.size, np.uint32), slice(None) if shard.part.ranks is None else shard.part.ranks

    def index() -> tuple[str, Any, int, int]:
        return "index", encode_index(ids[by_id], bits[by_id]), int(ids.min()), int(ids.max()) + 1

    for chunk, low, high in _chunks(shard, query, starts):
        if count == CHUNKS_PER_INDEX:
            yield index()
            count = bits[:] = 0
        bits[chunk.scopes] |= np.uint32(1 << count)
        count += 1
        yield "npz", chunk._replace(scopes=ids[chunk.scopes].astype(np.int32, copy=False)).encode(), low, high
    if count:
        yield index()


def _chunks(shard: LoopyShard, query: Query, starts: Longs | None) -> Iterator[tuple[MessageChunk, int, int]]:
    """Yield chunks whose scopes are local, each with the range of variables in which it is anchored."""
    part = shard.part

    def pieces(
        group: FactorGroup, extents: Any
    ) -> Iterator[tuple[np.ndarray | slice, FactorGroup, int, int]]:
        first, step = 0, max(_NUMBERS_PER_CHUNK // sum(group.shape) * 2, 1)
        for count, low, high in extents or [(len(group), *_EVERYWHERE)]:
            for at in range(first, first + count, step):
                rows: Any = slice(at, min(at + step, first + count))
                if query.masked.size:
                    rows = at + np.flatnonzero(~np.isin(group.take(rows).ids, query.masked))
                if len(piece := group.take(rows)):
                    yield rows, piece, low, high
            first += count

    extents = shard.origin.passing_extents if shard.origin else []
    for (group, messages), own in zip_longest(_messages_of(shard), extents):
        for rows, piece, low, high in pieces(group, own):
            logs = messages[rows].copy()
            layout.to_logs(logs.reshape(-1))
            yield (
                MessageChunk(np.array(group.shape, np.int32), piece.scopes, _labels(piece.ids, starts), logs),
                low,
                high,
            )
    for group in (group for group in part.groups if group.arity == 1):
        for _, piece, *_ in pieces(group, None):
            yield _unary(piece.scopes, PRIOR, piece.log_rows()), 0, 0
    observed = part.at_home(distinct([query.fixed, query.weighted]))[1]
    if observed.size:
        logs = np.zeros(part.state_count)
        for columns, values in part.terms_of(query):
            logs[columns] += values
        for size in np.unique(sizes := part.cardinalities[observed]):
            own = observed[sizes == size]
            yield _unary(own[:, None], EVIDENCE, logs[part.states_of(own)].reshape(-1, size)), 0, 0


def _unary(scopes: np.ndarray, label: int, logs: Floats) -> MessageChunk:
    shape = np.array(logs.shape[1:], np.int32)
    return MessageChunk(shape, scopes, np.array([label], np.int32), np.diff(logs) if shape[0] == 2 else logs)


# Starting from what was kept.


class _Start(NamedTuple):
    folder: Folder
    ids: Ints | None  # Of each of the result's variables in this model, or -1. None: they are the same.
    series_starts: Longs | None  # Only if both are imported graphs.
    log_bound: float


def warm_start(problem: Problem, location: str, log_bound: float) -> str:
    """Put the messages of the result that the options name in the shards. Return what identifies them."""
    run, source, result = problem.run, problem.source, ResultFiles.open(location)
    kept, ids = result.kept("A warm start"), None
    if source.numbering is None or source.numbering != result.summary["numbering"]:
        ids = np.concatenate(
            [source.ids_of_labels(result.labels(piece)) for piece in range(len(result.files))]
        )
        if ids.max(initial=-1) < 0:
            raise InputError(
                f"{result.folder.shown} has none of this model's variables, so it is no warm start."
            )
    starts = _series_starts(problem) if result.summary["series"] else None
    ranges = run.call(command(_begin_starting, _Start(result.folder, ids, starts, log_bound)))
    chunks = [each for each in kept if not each.is_index and each.low < each.high]
    wanted = [
        [c.file for c in chunks if ids is not None or (c.low < high and low < c.high)] for low, high in ranges
    ]
    read_in_turns(run, _start_from, wanted, result.folder, lambda file: [file])
    run.call(command(_end_starting))
    return f"{zlib.crc32(''.join(each.file.sha256 for each in kept).encode()):08x}"


def _keys(scopes: Ints, series: Ints | None) -> np.ndarray:
    """Return a number for each factor, from its variables, its series and how many of the same come just before."""
    keys = scopes[:, 0].astype(np.uint64)
    for column in scopes.T[1:]:
        keys *= _PER_VARIABLE
        np.add(keys, column, out=keys, dtype=np.uint64, casting="unsafe")
    if series is not None:
        keys += series.astype(np.uint64) * _PER_SERIES
    repeats = np.flatnonzero(keys[1:] == keys[:-1]) + 1
    places = np.arange(repeats.size)
    runs = np.maximum.accumulate(np.where(np.diff(repeats, prepend=-1) > 1, places, 0))
    keys[repeats] += (1 + places - runs).astype(np.uint64) * _PER_REPEAT
    return keys


def _begin_starting(shard: LoopyShard, mail: Mailbox, start: _Start) -> tuple[int, int]:
    """Sort the factors here by their keys. Return the range of variables in which they are anchored."""
    ids, groups = shard.part.variable_ids, []
    for group, messages in _messages_of(shard):
        series = None if start.series_starts is None else _labels(group.ids, start.series_starts)
        keys = _keys(ids[group.scopes], series)
        order = np.argsort(keys, kind="stable")  # It is quick on runs that are sorted already.
        groups.append((list(group.shape), series, keys[order], order, messages))
    shard.starting = start, groups
    return tuple(shard.origin.range) if shard.origin else _EVERYWHERE


def _start_from(shard: LoopyShard, mail: Mailbox, file: Written, relayed: list[np.ndarray] | None) -> bool:
    """Take in a chunk. Return False if it cannot be read from here."""
    start, groups = shard.starting
    try:
        content = start.folder.read_checked(file) if relayed is None else relayed[0]
    except (FormatError, StorageError):
        return False
    chunk = MessageChunk.decode(content, start.folder.label(file.name))
    scopes = chunk.scopes if start.ids is None else start.ids.take(chunk.scopes, mode="clip")
    keys = _keys(scopes, None if start.series_starts is None else chunk.labels)
    bound = min(start.log_bound, _STRONGEST)
    # A zero of the earlier query may not hold for this one.
    values = np.clip(np.broadcast_to(chunk.logs, (keys.size, chunk.logs.shape[1])), -bound, bound, order="C")
    np.copyto(values, 0.0, where=~np.isfinite(chunk.logs))
    if not shard.backend.layout.maximise:
        layout.to_weights(values.reshape(-1))
    for shape, series, known, order, messages in groups:
        is_other = (
            series is not None and series.size == chunk.labels.size == 1 and series[0] != chunk.labels[0]
        )
        if shape == chunk.shape.tolist() and not is_other:
            copy_matches(known, order, keys, values.reshape(-1), messages.reshape(-1))
    return True


def _end_starting(shard: LoopyShard, mail: Mailbox) -> Any:
    shard.starting = None
    return shard.resume(mail)
