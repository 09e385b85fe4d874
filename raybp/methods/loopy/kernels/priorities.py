"""Inner loops of the schedules that follow where messages are still moving.

Each fills `updated` with the messages it stores, stops when that is full or all has settled, and returns
how many it stored and the largest residual among them.
"""

from typing import NamedTuple

import numpy as np

from raybp._numba.compat import by_reference
from raybp._numba.compiling import helper, inlined, kernel
from raybp.arrays import Flags, Ints, Longs, ReadInts, ReadLongs
from raybp.methods.loopy.kernels.sum_product import RESIDUALS, Graph, scratch_row, site_of, step_is_over
from raybp.methods.loopy.kernels.updates import PEEK, UPDATE, visit_factor, visit_message

# A float's top bits are its exponent and three of its mantissa: eight buckets an octave, up to 4.
_BUCKET_SHIFT = 49
BUCKETS = (1025 << 3) + 8
NOWHERE, _TOUCHED = -1, -2
_HUB_DEGREE, _HUB_PATIENCE = 64, 16
_WORD = 8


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
    """Messages in buckets by residual, first in first out within one, so every operation is O(1)."""

    buckets: Ints
    following: Ints
    previous: Ints
    heads: Ints
    tails: Ints
    top: Longs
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
    words, residuals = active.due.view(np.int64), scratch_row(graph, RESIDUALS)
    message, count, largest, skipped = active.cursor[0], 0, 0.0, 0
    graph.work[0] = 0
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
        visit_factor(graph, site, UPDATE, damping, least)
        active.due[message], skipped = False, 0
        for position in range(site.arity):
            if residuals[position] < least:
                continue
            variable = graph.targets[message + position]
            updated[count], largest = message + position, max(largest, residuals[position])
            count += 1
            active.due[message] |= damping * residuals[position] >= least
            # A hub wakes its factors once a sweep. The convergence check catches what that misses.
            is_hub = near.starts[variable + 1] - near.starts[variable] > _HUB_DEGREE
            if not is_hub or active.last_change[variable] != active.cursor[1]:
                active.last_change[variable] = active.cursor[1]
                _activate(active, near, variable, -1 if is_hub else message)
        message += site.arity
    active.cursor[0] = message
    return count, largest


@inlined
def _requeue(queue: Queue, message: int, residual: float, least: float) -> None:
    bucket = np.float64(residual).view(np.int64) >> _BUCKET_SHIFT if residual >= least else NOWHERE
    old = queue.buckets[message]
    if old != NOWHERE:
        before, after = queue.previous[message], queue.following[message]
        if before == NOWHERE:
            queue.heads[old] = after
        else:
            queue.following[before] = after
        if after == NOWHERE:
            queue.tails[old] = before
        else:
            queue.previous[after] = before
    queue.buckets[message] = bucket
    if bucket != NOWHERE:
        before = queue.tails[bucket]
        queue.previous[message], queue.following[message], queue.tails[bucket] = before, NOWHERE, message
        if before == NOWHERE:
            queue.heads[bucket] = message
        else:
            queue.following[before] = message
        queue.top[0] = max(queue.top[0], bucket)


@helper
def _requeue_dependents(
    graph: Graph, near: Neighbours, queue: Queue, variable: int, cause: int, least: float
) -> None:
    queue.owed[variable] = 0
    for i in range(near.starts[variable], near.starts[variable + 1]):
        incoming = np.int64(near.messages[i])
        if incoming == cause:
            continue
        site = site_of(graph, incoming)
        if site.arity == 2:
            other = 2 * site.first + 1 - incoming
            _requeue(queue, other, visit_message(graph, site, other, PEEK, 0.0), least)
        elif cause != _TOUCHED or not queue.seen[site.first]:
            queue.seen[site.first] = cause == _TOUCHED
            visit_factor(graph, site, PEEK, 0.0, 0.0)
            for position in range(site.arity):
                if site.first + position != incoming or cause == _TOUCHED:
                    _requeue(queue, site.first + position, scratch_row(graph, RESIDUALS)[position], least)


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
                    moving |= queue.buckets[sibling] != NOWHERE
                    if not joins:
                        break
                if joins and moving and size < splash.inward.size:
                    splash.inward[size] = incoming
                    size += 1
    return size


@inlined
def _top_message(graph: Graph, near: Neighbours, queue: Queue, hubs: ReadInts, least: float) -> int:
    for _ in range(2):
        while queue.top[0] >= 0 and queue.heads[queue.top[0]] == NOWHERE:
            queue.top[0] -= 1
        if queue.top[0] >= 0:
            return np.int64(queue.heads[queue.top[0]])
        for hub in hubs:
            if queue.owed[hub]:
                _requeue_dependents(graph, near, queue, hub, np.int64(NOWHERE), least)
    return np.int64(NOWHERE)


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
        end = near.starts[variable + 1] if queue.seen.size else 0
        for incoming in near.messages[near.starts[variable] : end]:
            queue.seen[site_of(graph, np.int64(incoming)).first] = False
    count, largest, graph.work[0] = 0, 0.0, 0
    while count < updated.size and not step_is_over(graph):
        top = _top_message(graph, near, queue, hubs, least)
        if top == NOWHERE:
            break
        size = _grow_splash(graph, near, queue, splash, top) if splash.inward.size else 1
        for step in range(2 * size if splash.inward.size else 1):
            outward = step >= size
            place = step - size if outward else size - 1 - step
            inward = np.int64(splash.inward[place]) if splash.inward.size else top
            site = site_of(graph, inward)
            for message in range(site.first, site.first + site.arity):
                if (
                    (message == inward) == outward
                    or queue.buckets[message] == NOWHERE
                    or count == updated.size
                    or step_is_over(graph)
                ):
                    continue
                residual = visit_message(graph, site, message, UPDATE, damping)
                updated[count], largest = message, max(largest, residual)
                count += 1
                left = visit_message(graph, site, message, PEEK, 0.0) if damping else 0.0
                _requeue(queue, message, left, least)
                # Recomputing all that depends on a hub after each update would cost its degree squared.
                variable = graph.targets[message]
                degree = near.starts[variable + 1] - near.starts[variable]
                queue.owed[variable] += 1
                if degree <= _HUB_DEGREE or queue.owed[variable] * _HUB_PATIENCE >= degree:
                    skipped = message if degree <= _HUB_DEGREE else NOWHERE
                    _requeue_dependents(graph, near, queue, variable, skipped, least)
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
