"""What an engine keeps between queries: its shards, and the plans that it has made."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from raybp.errors import TooLargeError
from raybp.quantities import core_count, free_memory
from raybp.runtime.local import LocalRunner
from raybp.runtime.observer import Observer
from raybp.runtime.options import Options
from raybp.runtime.runner import Placement, Runner

Value = TypeVar("Value")

_NOTHING = object()


class Cache:
    """Keeps the values of each kind that were used last. It only spares making them again, so threads may share it."""

    def __init__(self) -> None:
        self._kinds: dict[str, dict[Hashable, Any]] = defaultdict(dict)

    def get(self, kind: str, key: Hashable, make: Callable[[], Value], kept: int = 4) -> Value:
        values = self._kinds[kind]
        found: Any = values.pop(key, _NOTHING)
        value = values[key] = make() if found is _NOTHING else found
        for old in list(values)[:-kept] if len(values) > kept else ():
            values.pop(old, None)
        return value

    def forget(self, kind: str, key: Hashable) -> None:
        self._kinds[kind].pop(key, None)


class ShardGroup:
    """The shards of one engine, wherever they are. They hold one message graph at a time."""

    def __init__(self, options: Options, placement: Placement | None) -> None:
        if placement and options.device != "cpu":
            placement = placement.on_device(options.device)
        self.options, self.placement, self.cache = options, placement, Cache()
        self.runner: Runner = placement.runner() if placement else LocalRunner()
        self.count = self.closings = 0
        self.loaded: tuple[type, Hashable] | None = None  # What the shards hold, if that is whole and sound.
        self.tables: object = None  # The model whose numbers they hold.
        self.own_shard: tuple[object, Any] = None, None  # A model, and a shard that the driver calls itself.
        self.verdicts: tuple[object, dict[str, Any]] = None, {}  # A kind of problem, and the methods for it.
        # The last command of `Run.prepare`, and its results.
        self.prepared: tuple[Any, list[Any]] | None = None
        self.checkpoint_owner: str | None = None  # The query that has the checkpoint folder.
        self.warned: set[str] = set()
        self.holder: int | None = None  # The thread whose run is under way.
        self._process, self._memory_limit, self._cores = os.getpid(), options.memory_limit, options.threads
        # What every run starts from. With no trace and no callback there is nothing to observe.
        self.simulated = bool(placement and placement.simulated)
        self.seconds_allowed = options.time_limit or math.inf
        self.idle_observer = None if options.trace or options.callback else Observer(options, self.simulated)

    @property
    def workers(self) -> int:
        return self.placement.workers if self.placement else 1

    def threads(self, shards: int) -> int:
        """Return the threads that each of so many shards gets."""
        if self.placement:
            return self.options.threads or self.placement.threads_per_shard(shards)
        self._cores = self._cores or core_count()
        return max(1, self._cores // shards)

    @property
    def memory_limit(self) -> int:
        """Bytes per worker. Measured once, so that this engine's own shards do not count against it."""
        if self._memory_limit is None:
            free = self.placement.memory_per_shard(self.workers) if self.placement else free_memory()
            self._memory_limit = free // 2
        return self._memory_limit

    def check_room_for_actors(self, nodes: int, kind: str) -> None:
        assert self.placement is not None
        most = self.placement.most_shards() + self.count
        if nodes > most:
            raise TooLargeError(
                f"An actor per {kind} needs {nodes:,} actors, but the cluster's memory holds about {most:,}. "
                "Drop actor_per_node (--actor-per-node) to run one actor per worker instead."
            )

    def close(self) -> None:
        """Free the shards. A forked child leaves them to its parent, whose actors they may be."""
        if os.getpid() == self._process:
            self.loaded, self.tables, self.count, self.closings = None, None, 0, self.closings + 1
            self.own_shard = None, None
            self.runner.close()
