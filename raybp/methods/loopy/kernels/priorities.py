"""Inner loops of the schedules that follow where messages are still moving.

Each fills `updated` with the messages it stores, stops when that is full or all has settled, and returns
how many it stored and the largest residual among them.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raybp._numba.addresses import call_priority
from raybp._numba.compiling import by_reference, compact_helper, helper, inlined, kernel
from raybp._numba.lanes import prefetch
from raybp.arrays import Flags, Floats, Ints, Longs, ReadInts, ReadLongs
from raybp.methods.loopy.kernels.beliefs import slots_of
from raybp.methods.loopy.kernels.graph import DONE, Graph, site_of, step_is_over
from raybp.methods.loopy.kernels.visits import NEVER, residual_at, visit, visit_message

# A float's top bits are its exponent and three of its mantissa: eight buckets an octave, up to 4.
_BUCKET_SHIFT = 49
BUCKETS = (1025 << 3) + 8
NOWHERE, _TOUCHED = -1, -2
_HUB_DEGREE, _HUB_PATIENCE = 64, 16
_WORD = 8
_MOST_MESSAGES_PER_UPDATE = 24  # In a region that is fetched whole.
_PREVIOUS, _FOLLOWING, NODE_FIELDS = range(3)
_REGION, _PLACE, _FLOOR, _TURN_LEFT, _LOWEST, HAS_NAN, CURSOR_FIELDS = range(7)
_MOST_FETCHED = MOST_WAITING = 16
_u = np.uint64


@by_reference
class Neighbours(NamedTuple):
    """The messages into each variable."""

    starts: Longs
    messages: Ints


@by_reference
class ActiveSet(NamedTuple):
    due: Flags  # At each factor's first message; padded to whole words.
    last_change: Ints  # Per variable: the sweep in which it last changed.
    firsts: Ints  # The first message of the factor of each entry of Neighbours.messages.
    cursor: Longs  # The next message, and the sweep's number.


@by_reference
class Queue(NamedTuple):
    """Messages in buckets by residual, first in first out within one, so every operation is O(1).

    Each region, a range of variables, has its own buckets. Regions take turns, in which each updates what is within
    `slack` buckets of the largest residual anywhere. A large graph is then worked on where the cache has it.
    """

    region_shift: int
    slack: int
    priority: int  # The address of a user's priority(residual, sent), or 0 for the residual itself,
    sent: Longs  # and then each message's updates.
    regions: Ints  # Those from which this caller takes messages, in order.
    cursor: Longs
    # The two neighbours of each message, and then of each bucket, in a ring of a bucket and its messages. A message
    # that is not queued is a ring by itself, so no operation has a case to mispredict.
    nodes: NDArray[np.uint32]
    # Messages about to be requeued. Their residuals are computed together, since a store to a bucket that is not
    # yet known would hold up the next one's loads.
    waiting: Longs
    residuals: Floats
    top: Longs  # Per region: no bucket above this has a message.
    seen: Flags  # At a factor's first message: whether this pass over the touched variables has requeued it.
    owed: Ints  # Per hub: updates since the residuals that depend on it were recomputed.


@by_reference
class Splash(NamedTuple):
    """The messages that lead towards the root of one splash, and a stamp per variable reached."""

    inward: Ints
    stamps: Longs
    count: Longs


@inlined
def _activate(active: ActiveSet, near: Neighbours, variable: int, skipped: int) -> None:
    for i in range(near.starts[variable], near.starts[variable + 1]):
        if active.firsts[i] != skipped:
            active.due[active.firsts[i]] = True


@kernel
def sweep_active(
    graph: Graph,
    near: Neighbours,
    active: ActiveSet,
    touched: ReadInts,
    damping: float,
    least: float,
    budget: int,
    updated: Ints,
) -> tuple[int, float]:
    """Sweep in memory order over the factors next to a variable that has changed."""
    for variable in touched:
        _activate(active, near, variable, -1)
    words = active.due.view(np.int64)
    message, count, largest, skipped = active.cursor[0], 0, 0.0, 0
    graph.work[DONE] = 0
    while skipped <= active.due.size and not (count and step_is_over(graph)):
        if message >= graph.targets.size:
            message = 0
            active.cursor[1] += 1
        if not active.due[message]:
            step = _WORD - message % _WORD if words[message // _WORD] == 0 else 1
            message, skipped = message + step, skipped + step
            continue
        site = site_of(graph, message)
        if count and count + site.arity > budget:  # `updated` has room for one factor, however large.
            break
        visit(graph, site, 0, site.arity, damping, least, least)
        active.due[message], skipped = False, 0
        for position in range(site.arity):
            residual = residual_at(graph, position)
            if residual < least:
                continue
            variable = graph.targets[message + position]
            updated[count], largest = message + position, max(largest, residual)
            count += 1
            active.due[message] |= damping * residual >= least
            # A hub wakes its factors once a sweep. The convergence check catches what that misses.
            is_hub = near.starts[variable + 1] - near.starts[variable] > _HUB_DEGREE
            if not is_hub or active.last_change[variable] != active.cursor[1]:
                active.last_change[variable] = active.cursor[1]
                _activate(active, near, variable, -1 if is_hub else message)
        message += site.arity
    active.cursor[0] = message
    return count, largest


@inlined
def _field(queue: Queue, node: int, field: int) -> int:
    return np.int64(queue.nodes[_u(NODE_FIELDS * node + field)])


@inlined
def _is_alone(queue: Queue, node: int) -> bool:
    return _field(queue, node, _FOLLOWING) == node


@inlined
def _bucket(graph: Graph, region: int, rank: int) -> int:
    return graph.targets.size + region * BUCKETS + rank


@inlined
def _join(queue: Queue, before: int, after: int) -> None:
    queue.nodes[_u(NODE_FIELDS * before + _FOLLOWING)] = after
    queue.nodes[_u(NODE_FIELDS * after + _PREVIOUS)] = before


@inlined
def _rank_of(queue: Queue, priority: float) -> int:
    """A priority may have either sign. Sizes count from 2**-128 to 2**128, which keeps the buckets close together."""
    bits = int(np.float64(abs(priority)).view(np.int64) >> _BUCKET_SHIFT)
    size = min(max(bits - (895 << 3), 0), 256 << 3)
    rank = (256 << 3) + (size if priority > 0.0 else -size)
    queue.cursor[_LOWEST] = min(queue.cursor[_LOWEST], rank)
    queue.cursor[HAS_NAN] |= priority != priority
    return rank


@inlined
def _requeue(graph: Graph, queue: Queue, message: int, residual: float, least: float) -> None:
    region = graph.targets[_u(message)] >> queue.region_shift
    rank = np.float64(residual).view(np.int64) >> _BUCKET_SHIFT
    if queue.priority and residual >= least:
        rank = _rank_of(queue, call_priority(queue.priority, residual, queue.sent[_u(message)]))
    _join(queue, _field(queue, message, _PREVIOUS), _field(queue, message, _FOLLOWING))
    queue.nodes[_u(NODE_FIELDS * message + _PREVIOUS)] = message
    ring = _bucket(graph, region, rank) if residual >= least else message
    _join(queue, _field(queue, ring, _PREVIOUS), message)
    _join(queue, message, ring)
    queue.top[_u(region)] = max(queue.top[_u(region)], rank if residual >= least else -1)


@inlined
def _prefetch_around(graph: Graph, near: Neighbours, queue: Queue, variable: int) -> None:
    first = near.starts[_u(variable)]
    for i in range(first, min(near.starts[_u(variable + 1)], first + _MOST_FETCHED)):
        site = site_of(graph, np.int64(near.messages[_u(i)]))
        prefetch(queue.nodes, NODE_FIELDS * site.first)
        prefetch(graph.slots, site.first)
        prefetch(graph.tables, site.table)
        prefetch(graph.messages, site.value)


@inlined
def _requeue_waiting(graph: Graph, queue: Queue, count: int, least: float) -> int:
    for i in range(count):
        _requeue(graph, queue, queue.waiting[_u(i)], queue.residuals[_u(i)], least)
    return 0


@compact_helper
def _requeue_dependents(
    graph: Graph, near: Neighbours, queue: Queue, variable: int, cause: int, least: float
) -> None:
    count = 0
    for i in range(near.starts[_u(variable)], near.starts[_u(variable + 1)]):
        incoming = np.int64(near.messages[_u(i)])
        if incoming == cause:
            continue
        site = site_of(graph, incoming)
        if site.arity == 2:
            other = 2 * site.first + 1 - incoming
            queue.waiting[_u(count)] = other
            queue.residuals[_u(count)] = visit_message(graph, site, other, 0.0, least, NEVER)
            count += 1
            if count == MOST_WAITING:
                count = _requeue_waiting(graph, queue, count, least)
        elif cause != _TOUCHED or not queue.seen[site.first]:
            queue.seen[site.first] = cause == _TOUCHED
            visit(graph, site, 0, site.arity, 0.0, least, NEVER)
            for position in range(site.arity):
                if site.first + position != incoming or cause == _TOUCHED:
                    _requeue(graph, queue, site.first + position, residual_at(graph, position), least)
    _requeue_waiting(graph, queue, count, least)


@helper
def _grow_splash(graph: Graph, near: Neighbours, queue: Queue, splash: Splash, message: int) -> int:
    """List, breadth first from the message's target, factors that have a message still moving."""
    splash.count[0] += 1
    stamp, size = splash.count[0], 1
    splash.inward[0] = message
    for head in range(splash.inward.size):
        if head == size:
            break
        site = site_of(graph, np.int64(splash.inward[head]))
        for end in range(site.first, site.first + site.arity):
            variable = graph.targets[end]
            if splash.stamps[variable] == stamp:
                continue
            splash.stamps[variable] = stamp
            start = near.starts[variable]
            for incoming in near.messages[start : min(near.starts[variable + 1], start + _HUB_DEGREE)]:
                other, joins, moving = site_of(graph, np.int64(incoming)), incoming != end, False
                for sibling in range(other.first, other.first + other.arity):
                    joins &= sibling == incoming or splash.stamps[graph.targets[sibling]] != stamp
                    moving |= not _is_alone(queue, sibling)
                    if not joins:
                        break
                if joins and moving and size < splash.inward.size:
                    splash.inward[size] = incoming
                    size += 1
    return size


@inlined
def _top_of(graph: Graph, queue: Queue, region: int) -> int:
    rank = queue.top[_u(region)]
    while rank >= 0 and _is_alone(queue, _bucket(graph, region, rank)):
        rank = rank - 1 if rank > queue.cursor[_LOWEST] else -1
    queue.top[_u(region)] = rank
    return rank


@compact_helper
def _next_turn(graph: Graph, near: Neighbours, queue: Queue, hubs: ReadInts, least: float) -> bool:
    """Move on to the next region that has work. Return False if none has."""
    cursor = queue.cursor
    # A region that oscillates must not keep the others waiting for ever.
    cursor[_TURN_LEFT] = 8 << queue.region_shift
    for place in range(cursor[_PLACE] + 1, queue.regions.size):
        if _top_of(graph, queue, np.int64(queue.regions[place])) >= cursor[_FLOOR]:
            cursor[_PLACE], cursor[_REGION] = place, queue.regions[place]
            return True
    for _ in range(2):
        highest = -1
        for region in queue.regions:
            highest = max(highest, _top_of(graph, queue, np.int64(region)))
        if highest >= 0:
            cursor[_FLOOR], cursor[_PLACE] = max(highest - queue.slack, 0), 0
            while queue.top[queue.regions[cursor[_PLACE]]] < cursor[_FLOOR]:
                cursor[_PLACE] += 1
            cursor[_REGION] = queue.regions[cursor[_PLACE]]
            return True
        for hub in hubs:
            if queue.owed[hub]:
                queue.owed[hub] = 0
                _requeue_dependents(graph, near, queue, hub, np.int64(NOWHERE), least)
    return False


@inlined
def _prefetch_region(graph: Graph, near: Neighbours, queue: Queue, last_turn: int) -> None:
    """Fetching in order is far quicker than update by update, if this turn makes as many as the last."""
    first = queue.cursor[_REGION] << queue.region_shift
    end = min(first + (1 << queue.region_shift), near.starts.size - 1)
    if last_turn * _MOST_MESSAGES_PER_UPDATE >= near.starts[_u(end)] - near.starts[_u(first)]:
        for variable in range(first, end, 2):  # Two binary tables fill a line of the cache.
            prefetch(graph.beliefs, slots_of(graph, variable)[0])
            _prefetch_around(graph, near, queue, variable)


@inlined
def _top_message(graph: Graph, near: Neighbours, queue: Queue, hubs: ReadInts, least: float) -> int:
    cursor = queue.cursor
    cursor[_TURN_LEFT] -= 1
    is_over = _top_of(graph, queue, cursor[_REGION]) < cursor[_FLOOR] or cursor[_TURN_LEFT] < 0
    if is_over:
        length = (8 << queue.region_shift) - cursor[_TURN_LEFT]
        if not _next_turn(graph, near, queue, hubs, least):
            return np.int64(NOWHERE)
        if queue.top.size > 1:
            _prefetch_region(graph, near, queue, length)
    return _field(queue, _bucket(graph, cursor[_REGION], queue.top[_u(cursor[_REGION])]), _FOLLOWING)


def new_cursor(region: int) -> Longs:
    """It shares no cache line with another thread's."""
    cursor = np.zeros(CURSOR_FIELDS + 16, np.int64)[8:-8]
    cursor[_REGION], cursor[_LOWEST] = region, BUCKETS
    return cursor


def hubs_of(near: Neighbours) -> Ints:
    return np.flatnonzero(np.diff(near.starts) > _HUB_DEGREE).astype(np.int32)


@kernel
def update_largest(
    graph: Graph,
    near: Neighbours,
    queue: Queue,
    splash: Splash,
    hubs: ReadInts,
    touched: ReadInts,
    damping: float,
    least: float,
    updated: Ints,
) -> tuple[int, float]:
    """Update the message with the largest residual, alone or, if `splash` has room, with a tree around it."""
    for variable in touched:
        _requeue_dependents(graph, near, queue, variable, np.int64(_TOUCHED), least)
    for variable in touched:
        for incoming in near.messages[
            near.starts[variable] : near.starts[variable + 1] if queue.seen.size else 0
        ]:
            queue.seen[site_of(graph, np.int64(incoming)).first] = False
    count, largest, graph.work[DONE] = 0, 0.0, 0
    if not queue.priority:
        queue.cursor[_LOWEST] = np.float64(least).view(np.int64) >> _BUCKET_SHIFT  # `least` only ever falls.
    while count < updated.size and not step_is_over(graph):
        top = _top_message(graph, near, queue, hubs, least)
        if top == NOWHERE:
            break
        _prefetch_around(graph, near, queue, np.int64(graph.targets[_u(top)]))
        size = _grow_splash(graph, near, queue, splash, top) if splash.inward.size else 1
        for step in range(2 * size if splash.inward.size else 1):
            outward = step >= size
            place = step - size if outward else size - 1 - step
            inward = np.int64(splash.inward[place]) if splash.inward.size else top
            site = site_of(graph, inward)
            for message in range(site.first, site.first + site.arity):
                if (
                    (message == inward) == outward
                    or _is_alone(queue, message)
                    or count == updated.size
                    or step_is_over(graph)
                ):
                    continue
                residual = visit_message(graph, site, message, damping, 0.0, 0.0)
                updated[count], largest = message, max(largest, residual)
                count += 1
                if queue.priority:
                    queue.sent[_u(message)] += 1
                left = visit_message(graph, site, message, 0.0, least, NEVER) if damping else 0.0
                _requeue(graph, queue, message, left, least)
                # Recomputing all that depends on a hub after each update would cost its degree squared.
                variable = np.int64(graph.targets[_u(message)])
                degree = near.starts[_u(variable + 1)] - near.starts[_u(variable)]
                if degree > _HUB_DEGREE:
                    queue.owed[variable] += 1
                    if queue.owed[variable] * _HUB_PATIENCE < degree:
                        continue
                    queue.owed[variable] = 0
                _requeue_dependents(
                    graph, near, queue, variable, message if degree <= _HUB_DEGREE else NOWHERE, least
                )
    return count, largest


@kernel
def span(
    scope_starts: ReadLongs, targets: ReadInts, candidates: ReadInts, roots: Ints, chosen: Flags
) -> None:
    """Choose, in turn, each candidate factor that closes no loop. `roots` starts as each variable's own id."""
    for factor in candidates:
        scope, apart = targets[scope_starts[factor] : scope_starts[factor + 1]], True
        for i in range(scope.size):
            root = scope[i]
            while roots[root] != root:
                roots[root] = roots[roots[root]]
                root = roots[root]
            roots[scope[i]] = root
            for j in range(i):
                apart &= roots[scope[j]] != root
        if apart:
            chosen[factor] = True
            joined = roots[scope[0]]
            for variable in scope:
                roots[roots[variable]] = joined
