"""Decoding on a GPU: each variable takes its best state given those before it in an order, as on the CPU.

All start at their best states alone, and then choose again at once, each given the present states of those before it.
After k steps the first k along any path are final, and most graphs need few steps to change no more.

Graph.turns has each variable's place in the order: GIVEN if it was decided already, and NEVER if it is not to be.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from raybp._numba.compiling import inlined
from raybp._numba.gpu.threads import own_longs, warp_size
from raybp.arrays import Floats, Ints
from raybp.methods.loopy.backends.cuda.graph import (
    FACTOR_BLOCKS,
    MESSAGE,
    TURN,
    WORK_FIELDS,
    DeviceGraph,
    Job,
    Work,
    factor_view,
    has_settled,
    kernel,
    note_residual,
    share_of,
    sliced_factor,
    sliced_items,
    split_item,
    thread_index,
    view_of,
)
from raybp.methods.loopy.backends.cuda.slices import LEADING, TEAM
from raybp.methods.loopy.kernels.beliefs import best_state, states_of
from raybp.methods.loopy.kernels.graph import (
    RESIDUALS,
    Site,
    field,
    row_holding,
    site_in,
    site_of,
    size_at,
    slots_for,
)
from raybp.methods.loopy.kernels.reading import add_given_decided

GIVEN, NEVER = -1, 2**31 - 1


class Changes(NamedTuple):
    """Per variable of each case."""

    changed: Ints  # Whether the last step gave it another state.
    due: Ints  # Whether one of its messages is new.


@inlined
def _changes_of(changes: Changes, work: Work, case: int) -> tuple[Ints, Ints]:
    return changes.changed[case * work.variable_count :], changes.due[case * work.variable_count :]


@kernel
def deal_turns(whole: DeviceGraph, work: Work, order: Ints, is_second: bool) -> None:
    """It is launched twice: for all variables, and then for those in the order, which is filled up with -1."""
    start, case, step = share_of(work)
    graph = view_of(whole, work, case, own_longs(WORK_FIELDS))
    for at in range(start, work.variable_count, step):
        variable = np.int64(order[at]) if is_second else at
        if variable >= 0:
            graph.turns[variable] = GIVEN if graph.decided[variable] >= 0 else at if is_second else NEVER


@kernel
def choose_states(whole: DeviceGraph, work: Work, job: Job, changes: Changes, is_first: bool) -> None:
    """Give each variable in the order that is due its best state. The residual is 1 if any changes."""
    start, case, step = share_of(work)
    graph, (changed, due) = (
        view_of(whole, work, case, own_longs(WORK_FIELDS)),
        _changes_of(changes, work, case),
    )
    for variable in range(start, 0 if has_settled(work, job, case) else work.variable_count, step):
        is_new = is_first
        if (is_first or due[variable]) and GIVEN < graph.turns[variable] < NEVER:
            best = best_state(graph, variable, states_of(graph, variable)[1])
            is_new |= best != graph.decided[variable]
            graph.decided[variable] = best
        changed[variable], due[variable] = 1 if is_new else 0, 0
        if is_new and not is_first:
            note_residual(work, job, case, 1.0)


@inlined
def _site_of_factor(graph: Any, work: Work, factor: int) -> Site:
    group = row_holding(work.factor_starts, factor)
    return site_in(graph, group, factor - work.factor_starts[group])


@inlined
def _scores_given(graph: Any, site: Site, position: int, turn: int) -> Floats:
    """Return a message given the variables before this turn, of which its factor has some."""
    scores = graph.scratch[RESIDUALS * graph.section_size :]
    graph.work[MESSAGE], graph.work[TURN] = site.first + position, turn
    for state in range(size_at(graph, site, position)):
        scores[state] = 0.0
    add_given_decided(graph, site, position, scores)
    return scores


@inlined
def _condition_factor(shared: Any, work: Work, at: Site, out: Floats, changed: Ints, due: Ints) -> None:
    earliest, value = NEVER, at.value
    for end in range(at.first, at.first + at.arity):
        if changed[shared.targets[end]]:
            earliest = min(earliest, shared.turns[shared.targets[end]])
    for position in range(at.arity if earliest < NEVER else 0):
        graph, site = factor_view(shared, work, at)
        size, variable = size_at(graph, site, position), graph.targets[site.first + position]
        if earliest < graph.turns[variable] < NEVER:
            scores, due[variable] = _scores_given(graph, site, position, graph.turns[variable]), 1
            for i in range(slots_for(size)):
                out[value + i] = scores[1] - scores[0] if size == 2 else scores[i]
        value += slots_for(size)


@partial(kernel, blocks=FACTOR_BLOCKS)
def condition_messages(whole: DeviceGraph, work: Work, job: Job, out: Floats, changes: Changes) -> None:
    """Write each message anew if a variable of its factor has changed that comes before its own."""
    (thread, threads), counters, sliced = thread_index(), own_longs(WORK_FIELDS), sliced_items(work, job)
    is_idle = job.cases == 1 and has_settled(work, job, np.int64(work.cases[0]))
    for item in range(thread, 0 if is_idle else sliced + job.cases * work.factor_count, threads):
        if item < sliced:
            case, first = sliced_factor(work, job, item)
            site = site_of(whole, first)
        else:
            case, factor = split_item(work, job, item - sliced, work.factor_count)
            site = _site_of_factor(whole, work, factor)
        if item < sliced or not field(whole, site.row, LEADING):
            graph, (changed, due) = view_of(whole, work, case, counters), _changes_of(changes, work, case)
            counters[TEAM] = warp_size() if item < sliced else 1
            _condition_factor(graph, work, site, out[case * work.value_count :], changed, due)


@kernel
def score_states(whole: DeviceGraph, work: Work, job: Job, logs: Floats, states: int) -> None:
    """Write the terms of the decided states' log score. logs: those of each case's states, as in the bases."""
    (thread, threads), counters = thread_index(), own_longs(WORK_FIELDS)
    count = work.variable_count + work.factor_count
    for item in range(thread, job.cases * count, threads):
        case, term = split_item(work, job, item, count)
        shared = view_of(whole, work, case, counters)
        if term < work.variable_count:
            score = logs[case * states + states_of(shared, term)[0] + shared.decided[term]]
        else:
            graph, site = factor_view(shared, work, _site_of_factor(shared, work, term - work.variable_count))
            score = _scores_given(graph, site, 0, NEVER + 1)[graph.decided[graph.targets[site.first]]]
        work.terms[case * work.term_count + term] = score
