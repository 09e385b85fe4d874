"""Loopy propagation on a store that no process holds whole: the driver's side."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import numpy as np

from raybp.arrays import Floats
from raybp.display import size_text
from raybp.errors import RunError, TooLargeError
from raybp.files.drafts import Draft
from raybp.methods.fixed_point import Propagation
from raybp.methods.loopy.shard import Beliefs
from raybp.methods.tasks import Answer, Task
from raybp.model.kind import KindName, find_kind
from raybp.model.query import Query
from raybp.runtime.run import Run, Session
from raybp.schedules import find_schedule, name_of
from raybp.store.model import StoredModel
from raybp.store.program import ASSEMBLED, EMPTY, StoredPart
from raybp.store.result_files import Piece
from raybp.store.sharding import MAX_MESSAGES, Sharding

IN_PARTS = "A stored model this large is never held in one process, which an exact method would need."
_MOST_DECODING_WAVES = 64


@dataclass(frozen=True, eq=False)
class StoredTask(Task):
    draft: Draft | None = None  # Where the shards write.


@dataclass(frozen=True, eq=False)
class StoredAnswer(Answer):
    pieces: list[Piece] = field(default_factory=list)


class _StoredPropagation(Propagation):
    """Beliefs stay on the shards. Synchronous rounds stand in for a schedule whose queues would not fit."""

    has_room_for: Callable[[str], bool]

    def _adapt(self) -> None:
        assert self._adaptive is not None
        name, damping = self._adaptive.setting.schedule, self._adaptive.setting.damping
        name = name if self.has_room_for(name) else "synchronous"
        self._use(find_schedule(name), damping)

    def _joined(self, shards: list[Beliefs]) -> Floats:
        return np.empty(0)


class StoredSolver:
    def __init__(self, session: Session, model: StoredModel) -> None:
        self._session, self._model = session, model
        self.sharding = Sharding.of(model.manifest, session.workers)
        self._key = object()

    def memory(self, task: Task, schedule: str | None = None) -> float:
        named = self._session.options.loopy_schedule
        schedule = schedule or ("synchronous" if named is None else name_of(named))
        return self.sharding.memory(schedule, task.kind == "map")

    def obstacle(self, task: Task) -> str | None:
        """Return why the task cannot run, if it cannot."""
        needed, limit = self.memory(task), self._session.memory_limit
        fullest = int(self.sharding.sizes.messages.max())
        if fullest > MAX_MESSAGES:
            return f"A worker would hold {fullest:,} messages, past the limit of {MAX_MESSAGES:,}. Use more workers."
        if needed <= limit:
            return None
        enough = math.ceil(self.sharding.count * needed / limit)
        return (
            f"Loopy propagation on {self._model.folder.shown} needs {size_text(needed)} per worker, but the memory "
            f"limit is {size_text(limit)}. Raise the limit, or use at least {enough:,} workers with this much each."
        )

    def solve(self, run: Run, query: Query, task: Task) -> tuple[Answer, str | None]:
        if obstacle := self.obstacle(task):
            raise TooLargeError(obstacle)
        self._load(run)
        propagation = _StoredPropagation(run, query, None, task.kind == "map", False)
        propagation.has_room_for = lambda schedule: self.memory(task, schedule) <= self._session.memory_limit
        propagation.converge(bool(run.options.warm_start))
        log_total = propagation.finish()[1]
        if run.trace:
            run.trace.updates_by_variable = None
        if task.kind == "map":
            log_total = self._decode(run, query)
        pieces = self._write(run, task.draft, task.ids) if isinstance(task, StoredTask) and task.draft else []
        run.command("release")
        answer = StoredAnswer(log_total, False, propagation.converged, propagation.stats(), pieces=pieces)
        return answer, IN_PARTS if run.options.method == "auto" else None

    def _turns(self) -> list[tuple[int | None, ...]]:
        """Return a part for each shard, turn by turn, so that no command takes long or returns much."""
        return list(zip_longest(*map(self.sharding.parts_of, range(self.sharding.count))))

    def _alone(self, run: Run, shard: int, name: str, *arguments: Any, own: tuple[Any, ...]) -> Any:
        each = [own if other == shard else (None,) * len(own) for other in range(self.sharding.count)]
        return run.command(name, *arguments, each=each)[shard]

    def _load(self, run: Run) -> None:
        session, model, count = self._session, self._model, self.sharding.count

        def empty_shards() -> list[StoredPart]:
            bounds, threads = self.sharding.bounds.tolist(), session.threads(count)
            used = {name for part in model.manifest.parts for name in part.kinds}
            kinds: dict[str, str] = {name: KindName.of(find_kind(name)) for name in used}
            return [StoredPart(model, bounds, shard, threads, kinds) for shard in range(count)]

        session.load(self._key, empty_shards)
        stages = set(run.command("stage"))
        if stages == {ASSEMBLED}:
            return
        if stages != {EMPTY}:  # An earlier load was cut short.
            self._key = object()
            session.load(self._key, empty_shards)
        for parts in self._turns():
            done = run.command("read", each=[(part, None) for part in parts])
            for shard, part in enumerate(parts):
                if part is not None and not done[shard]:
                    entry = model.manifest.parts[part]
                    files = map(model.folder.read_checked, (entry.variables, entry.factors))
                    self._alone(
                        run, shard, "read", own=(part, tuple(np.frombuffer(f, np.uint8) for f in files))
                    )
        run.command("assemble")

    def _decode(self, run: Run, query: Query) -> float:
        """Shards decide in turn, outwards from what is decided, so that ties give one consistent assignment."""
        run.command("begin_decoding")
        count, roots, turns = self.sharding.count, 1, 0
        going_on, undecided = (False,) * count, (1,) * count
        while any(undecided):
            hurried = turns >= _MOST_DECODING_WAVES * count
            if any(going_on) and not hurried:
                shard, fresh = next(s % count for s in range(turns, turns + count) if going_on[s % count]), 0
            else:
                shard, fresh = next(s for s in range(count) if undecided[s]), 2**31 if hurried else roots
                roots *= 2
            going_on, undecided = zip(*run.command("decode_turn", shard, fresh), strict=True)
            turns += 1
        log_score = sum(run.command("score", query)) + query.log_constant
        if log_score == -np.inf:
            raise RunError(
                "Max-sum on this graph ended at an assignment of probability zero, so there is no answer. "
                "Try more damping or another schedule."
            )
        return log_score

    def _write(self, run: Run, draft: Draft, wanted: np.ndarray | None) -> list[Piece]:
        """A shard that cannot reach the folder hands its files to the driver, one at a time."""
        in_reach, pieces = run.command("reaches", draft), []
        for parts in self._turns():
            each = [(part if reaches else None, False) for part, reaches in zip(parts, in_reach, strict=True)]
            pieces += [written[0] for written in run.command("write", draft, wanted, each=each) if written]
            for shard, part in enumerate(parts):
                if part is not None and not in_reach[shard]:
                    relayed = self._alone(run, shard, "write", draft, wanted, own=(part, True))
                    pieces += [relayed[0].written_to(draft, relayed[1])] if relayed else []
        return pieces
