"""Shards read their own files. Where one cannot reach them, the driver relays them, one shard at a time."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from raybp.files.folder import Folder, Written
from raybp.runtime.run import Run
from raybp.runtime.shard import Command, Mailbox, Result, command


def read_in_turns(
    run: Run,
    read: Callable[..., bool],
    items: Sequence[Sequence[Any]],
    folder: Folder,
    files_of: Callable[[Any], list[Written]],
) -> None:
    """Have each shard take in its items, one a turn, so that no command takes long.

    read(shard, mail, item, relayed): is given None for `relayed`, and returns False if it needs the files' contents.
    """
    for turn in zip_longest(*items):
        done = run.call([command(_idle) if item is None else command(read, item, None) for item in turn])
        for shard in (shard for shard, was_read in enumerate(done) if not was_read):
            contents = [np.frombuffer(folder.read_checked(file), np.uint8) for file in files_of(turn[shard])]
            call_alone(run, shard, command(read, turn[shard], contents))


def call_alone(run: Run, shard: int, own: Command[Result]) -> Result:
    idle: Any = command(_idle)
    return run.call([own if other == shard else idle for other in range(run.shards.count)])[shard]


def _idle(shard: Any, mail: Mailbox) -> bool:
    return True
