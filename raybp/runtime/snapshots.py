"""When an iterative run saves its messages, and where: in the checkpoint folder, or else on the actors themselves."""

import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from raybp import tuning
from raybp.model.fingerprints import digest
from raybp.runtime.checkpoint import FORMAT_VERSION, CheckpointFile
from raybp.runtime.run import LOG, Run
from raybp.runtime.runner import SnapshotStore, pieces_of
from raybp.runtime.shard import ResumableShard, command

Counters = dict[str, Any]  # The driver's side of a snapshot, as JSON can hold it.


class Snapshots:
    """`describe` returns all that decides the messages. Limits on time and rounds may change between runs."""

    def __init__(self, run: Run, describe: Callable[[], dict[str, Any]], message_count: int) -> None:
        self._run, self._describe, runner = run, describe, run.shards.runner
        self._store = runner if run.shards.placement and isinstance(runner, SnapshotStore) else None
        self._began = self._last = time.monotonic()
        self._cost = message_count / tuning.SAVED_MESSAGES_PER_SECOND
        self._on_disk = False

    @property
    def due(self) -> bool:
        if self._store is None and self._run.options.checkpoint is None:
            return False
        now = time.monotonic()
        pause = min((now - self._began) * tuning.SNAPSHOT_SHARE, tuning.MOST_SNAPSHOT_SECONDS)
        affordable = self._cost / tuning.SNAPSHOT_SHARE
        return now - self._last >= max(tuning.LEAST_SNAPSHOT_SECONDS, pause, affordable)

    def resume(self) -> Counters | None:
        """Put saved messages into the shards, if there are any, and return the counters saved with them."""
        run = self._run
        if self._file:
            counters = self._read(self._file)
        elif self._store and run.snapshot and run.snapshot[0] == self._identity and self._store.recall():
            counters = run.snapshot[1]
        else:
            return None
        if counters is not None:
            run.call(command(ResumableShard.resume))
        return counters

    def save(self, counters: Counters) -> None:
        run, start, sizes = self._run, time.monotonic(), self._sizes
        if self._file:
            commands = (command(ResumableShard.read_messages, *piece) for piece in pieces_of(sizes))
            pieces = map(run.call_untraced, commands)
            self._file.write({"identity": self._identity, "sizes": sizes, "counters": counters}, pieces)
            self._on_disk = saved = True
        else:
            saved = self._store is not None and self._store.keep(sizes)
        if saved:
            run.snapshot, run.losses_in_a_row = (self._identity, counters), 0
        self._last = time.monotonic()
        self._cost = self._last - start
        LOG.debug("Saved round %d in %.3f s.", counters["rounds"], self._cost)

    def save_last(self, counters: Counters, cut_short: bool) -> None:
        """Leave a checkpoint from which a later run goes on, or has the answer at once."""
        share = (time.monotonic() - self._began) * tuning.SNAPSHOT_SHARE
        cheap = self._cost <= max(tuning.SECONDS_UNNOTICED, share)
        wanted = self._on_disk and (cheap or not counters["converged"])
        if self._file and (cut_short or wanted):
            self.save(counters)

    @cached_property
    def _layout(self) -> list[tuple[int, int]]:
        return self._run.call_untraced(command(ResumableShard.identify))

    @property
    def _sizes(self) -> list[int]:
        return [size for size, _ in self._layout]

    @cached_property
    def _identity(self) -> dict[str, Any]:
        return self._describe() | {
            "number of workers": self._run.shards.count,
            "partition": digest(self._layout),
        }

    @cached_property
    def _file(self) -> CheckpointFile | None:
        """An engine's first query owns the folder. Later ones that prove long get a folder within it."""
        shards, folder = self._run.shards, self._run.options.checkpoint
        if folder is None:
            return None
        name = digest(self._identity)
        shards.checkpoint_owner = shards.checkpoint_owner or name
        return CheckpointFile(Path(folder) if self._is_first else Path(folder, f"query-{name[:16]}"))

    @property
    def _is_first(self) -> bool:
        return self._run.shards.checkpoint_owner == digest(self._identity)

    def _read(self, checkpoint: CheckpointFile) -> Counters | None:
        file = checkpoint.open()
        if file is None:
            if self._is_first:  # Claims the folder, and finds out now if it cannot be written.
                checkpoint.write({"identity": self._identity, "sizes": [], "counters": None}, [])
                self._on_disk = True
            return None
        with file:
            header = checkpoint.read_header(file)
            self._check_identity(checkpoint, header["identity"])
            counters = header["counters"]
            if counters and counters["rounds"] > self._run.options.max_rounds:
                raise checkpoint.refusal(
                    f"is at round {counters['rounds']:,}, past the limit of {self._run.options.max_rounds:,}",
                    "To go on from it, raise max_rounds. ",
                )
            for offset, shards in checkpoint.read_pieces(file, header["sizes"]):
                writes = [command(ResumableShard.write_messages, offset, own) for own in shards]
                self._run.call_untraced(writes)
            if counters and header["version"] < FORMAT_VERSION:
                self._run.call_untraced(command(ResumableShard.migrate, header["version"]))
        self._on_disk = True
        return counters

    def _check_identity(self, checkpoint: CheckpointFile, saved: dict[str, Any]) -> None:
        for name, value in self._identity.items():
            if saved.get(name) != value:
                if self._is_first:
                    self._run.shards.checkpoint_owner = None
                is_digest = isinstance(value, str) and len(value) >= 32
                detail = "" if is_digest else f" ({_shown(saved.get(name))}, not {_shown(value)})"
                raise checkpoint.refusal(f"was made with another {name}{detail}")


def _shown(setting: Any) -> str:
    return "the default" if setting is None else str(setting)
