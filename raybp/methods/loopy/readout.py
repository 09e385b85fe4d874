"""Commands that read more than beliefs off a loopy shard's messages: an assignment, and factor beliefs."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from raybp import tuning
from raybp.arrays import NO_IDS, Flags, Ints, along, find_sorted
from raybp.limits import check_limits
from raybp.methods.loopy.kernels import reading
from raybp.methods.loopy.shard import LoopyShard
from raybp.model.query import Query
from raybp.results.tables import TableGroup
from raybp.runtime.shard import Mailbox, Steps


class Decoder:
    """Gives a shard's variables their best states after max-sum, each given the neighbours decided before it."""

    def __init__(self, shard: LoopyShard, query: Query, clear: Ints | None) -> None:
        self._backend, self._state, self._shared = (
            shard.backend,
            shard.backend.layout,
            shard.boundary.variables,
        )
        self.decided, self._clear = np.full(shard.part.cardinalities.size, -1, np.int32), clear
        self.hurried = False  # Whether time ran out, so that some variables took their best states alone.
        found, local = find_sorted(shard.part.variable_ids, query.fixed)
        self.decided[local] = query.states[found]

    @cached_property
    def distances(self) -> Ints:
        return np.full(self.decided.size, -1, np.int32)

    @cached_property
    def _order(self) -> Ints:
        return np.empty(self.decided.size, np.int32)

    @cached_property
    def _clear_and_doubted(self) -> tuple[Ints, Flags]:
        clear = np.full(self.decided.size, -1, np.int32) if self._clear is None else self._clear
        doubted, state = np.zeros(clear.size, np.bool_), self._state
        if self._shared.size:  # Their other factors are out of sight.
            clear[self._shared] = -1
            reading.doubt_around(state.graph, self._shared, *state.messages_by_variable, doubted)
        return clear, doubted

    def decide_from(self, mail: Mailbox, sources: Any) -> Steps[None]:
        """Decide, breadth first, every variable that the sources lead to. None stands for all."""
        state = self._state
        yield 0.0  # Finding the order takes a while, so hear first whether there is time.
        if mail.interrupted:
            reached = np.arange(self.decided.size, dtype=np.int32)
        elif sources is None:
            reached = state.incidence.breadth_first_order
        else:
            reached = state.incidence.reach(sources, self.distances, self._order)
        if not reached.size or (
            not mail.interrupted and (yield from self._backend.decide_at_once(reached, self.decided))
        ):
            return
        left, scores = reached[self.decided[reached] < 0], np.empty(state.part.cardinalities.max(initial=1))
        deciding = self._backend.host.graph._replace(decided=self.decided)
        while left.size:
            yield 0.0
            some, self.hurried = left[: tuning.VARIABLES_DECODED_PER_STEP], self.hurried or mail.interrupted
            listed = (np.empty(0, np.int64), NO_IDS) if self.hurried else state.messages_by_variable
            left = left[
                reading.decode(deciding, some, *listed, *self._clear_and_doubted, self.hurried, scores) :
            ]
            state.raise_any_error()


def begin_decoding(shard: LoopyShard, mail: Mailbox, query: Query) -> Steps[None]:
    shard.found = NO_IDS
    yield 0.0
    shard.decoder = Decoder(
        shard, query, None if mail.interrupted else (yield from shard.backend.clear_states())
    )


def decode_turn(shard: LoopyShard, mail: Mailbox, turn_of: int, roots: int) -> Steps[tuple[bool, int]]:
    """Let one shard decide all that its decided variables lead to, and begin anew at up to `roots` others.

    Return whether a peer's decisions give this shard more to go on from, and how many are undecided here.
    """
    decoder: Decoder = shard.decoder
    decided, part, shared = decoder.decided, shard.part, shard.boundary.variables
    if mail.shard == turn_of:
        yield from decoder.decide_from(mail, shared[decided[shared] >= 0])
        yield from decoder.decide_from(mail, shared[decided[shared] < 0][:roots])
        if (decided[shared] >= 0).all():  # What is left touches no other shard.
            yield from decoder.decide_from(
                mail, np.arange(decided.size, dtype=np.int32) if shared.size else None
            )
    for phase, outgoing, incoming in (("up", part.homes, part.mirrors), ("down", part.mirrors, part.homes)):
        going = {peer: decided[own] for peer, own in outgoing.items()}
        heard = yield from mail.exchange(phase, 0, going, incoming)
        for peer, states in heard.items():
            decided[incoming[peer]] = np.maximum(decided[incoming[peer]], states)
    undecided = int(np.count_nonzero(decided < 0))
    return bool(undecided and ((decided[shared] >= 0) & (decoder.distances[shared] < 0)).any()), undecided


def end_decoding(shard: LoopyShard, mail: Mailbox, query: Query) -> Steps[tuple[float, bool]]:
    """Leave the states in `found`. Return this shard's terms of their log score, and whether it had to hurry."""
    shard.found, hurried, shard.decoder = shard.decoder.decided, shard.decoder.hurried, None
    return (yield from shard.backend.log_score(query, shard.found)), hurried


def factor_beliefs(
    shard: LoopyShard, mail: Mailbox, query: Query, wanted: Ints | None, held: float
) -> Steps[list[TableGroup]]:
    """Return the beliefs of the wanted factors here: each table times its variables' messages to it, normalised.

    held: the bytes that the shard already takes.
    """
    part, state, found = shard.part, shard.backend.host, list[TableGroup]()
    chosen = [
        np.arange(len(g)) if wanted is None else np.flatnonzero(np.isin(g.ids, wanted)) for g in part.groups
    ]
    sizes = (math.prod(map(float, group.shape)) for group in part.groups)
    entries = sum(rows.size * size for rows, size in zip(chosen, sizes, strict=True))
    check_limits(
        "The beliefs of these factors",
        held + 40 * entries,
        remedy="Raise the limit, or ask about fewer factors.",
    )
    numbers = np.cumsum([group.arity > 1 for group in part.groups]) - 1  # Among groups with messages.
    for group, rows, number in zip(part.groups, chosen, numbers, strict=True):
        if not rows.size:
            continue
        some, shape = group.take(rows), (rows.size, *group.shape)
        if group.arity < 2:
            beliefs = shard.found[part.states_of(some.scopes.ravel())] if group.arity else np.ones(shape)
        else:
            cavities = np.empty((rows[-1] + 1 - rows[0], sum(group.shape)))
            reading.read_cavities(state.graph, number, rows[0], cavities.reshape(-1))
            logs = np.where(np.isin(some.ids, query.masked)[:, None], 0.0, some.log_rows()).reshape(shape)
            by_position = np.split(cavities[rows - rows[0]], np.cumsum(group.shape[:-1]), axis=1)
            for axis, cavity in enumerate(by_position):
                logs += along(cavity, axis, group.arity)
            beliefs = logs.reshape(rows.size, -1)
            np.exp(beliefs - beliefs.max(axis=1, keepdims=True), out=beliefs)
            beliefs /= beliefs.sum(axis=1, keepdims=True)
        found.append(TableGroup(some.ids, part.variable_ids[some.scopes], beliefs.reshape(shape)))
        yield float(rows.size)
    return found
