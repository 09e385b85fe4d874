"""Commands that read more than beliefs off a loopy shard's messages: an assignment, and factor beliefs."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from raybp.arrays import NO_IDS, Ints, along
from raybp.limits import check_limits
from raybp.methods.loopy.backends.decoding import Decoder
from raybp.methods.loopy.kernels import reading
from raybp.methods.loopy.shard import LoopyShard
from raybp.model.query import Query
from raybp.results.table_groups import TableGroup
from raybp.runtime.shard import Mailbox, Steps


class Decoding:
    """The states decided on a shard after max-sum, and the order in which the others follow."""

    def __init__(self, shard: LoopyShard, query: Query, decoder: Decoder) -> None:
        self.decoder, self._state = decoder, shard.backend.layout
        self.decided = np.full(shard.part.cardinalities.size, -1, np.int32)
        found, local = shard.part.find(query.fixed)
        self.decided[local] = query.states[found]

    @cached_property
    def distances(self) -> Ints:
        return np.full(self.decided.size, -1, np.int32)

    @cached_property
    def _order(self) -> Ints:
        return np.empty(self.decided.size, np.int32)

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
        if reached.size:
            yield from self.decoder.decide(mail, reached, self.decided)


def begin_decoding(shard: LoopyShard, mail: Mailbox, query: Query) -> Steps[None]:
    shard.found = NO_IDS
    yield 0.0
    decoder = yield from shard.backend.decoder(shard.boundary.variables, mail.interrupted)
    shard.decoding = Decoding(shard, query, decoder)


def decode_turn(shard: LoopyShard, mail: Mailbox, turn_of: int, roots: int) -> Steps[tuple[bool, int]]:
    """Let one shard decide all that its decided variables lead to, and begin anew at up to `roots` others.

    Return whether a peer's decisions give this shard more to go on from, and how many are undecided here.
    """
    decoding: Decoding = shard.decoding
    decided, part, shared = decoding.decided, shard.part, shard.boundary.variables
    if mail.shard == turn_of and not shared.size:
        yield from decoding.decide_from(mail, None)
        return False, 0
    if mail.shard == turn_of:
        yield from decoding.decide_from(mail, shared[decided[shared] >= 0])
        yield from decoding.decide_from(mail, shared[decided[shared] < 0][:roots])
        if (decided[shared] >= 0).all():  # What is left touches no other shard.
            yield from decoding.decide_from(mail, np.arange(decided.size, dtype=np.int32))
    for phase, outgoing, incoming in (("up", part.homes, part.mirrors), ("down", part.mirrors, part.homes)):
        going = {peer: decided[own] for peer, own in outgoing.items()}
        heard = yield from mail.exchange(phase, 0, going, incoming)
        for peer, states in heard.items():
            decided[incoming[peer]] = np.maximum(decided[incoming[peer]], states)
    undecided = int(np.count_nonzero(decided < 0))
    return bool(undecided and ((decided[shared] >= 0) & (decoding.distances[shared] < 0)).any()), undecided


def end_decoding(shard: LoopyShard, mail: Mailbox, query: Query) -> Steps[tuple[float, bool]]:
    """Leave the states in `found`. Return this shard's terms of their log score, and whether it had to hurry."""
    shard.found, hurried, shard.decoding = shard.decoding.decided, shard.decoding.decoder.hurried, None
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
