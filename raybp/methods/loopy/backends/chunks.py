"""Cutting a shard's passes into chunks for its threads, and its convergence check into sections."""

import numpy as np

from raybp import tuning
from raybp._numba import team
from raybp.arrays import NO_FLAGS, NO_IDS, Flags, Longs, starts_of
from raybp.methods.loopy.backends.state import LoopyState
from raybp.methods.loopy.kernels import graph as fields
from raybp.methods.loopy.kernels.graph import LANES
from raybp.methods.loopy.kernels.work import STAMP_SHIFT, Work

MOST_STEPS = 256  # In one call of the kernel.
MOST_STAMPS = 2**16


def share_out(state: LoopyState) -> tuple[Work, float]:
    """Cut the factors and the variables into chunks of about equal work. Also return the work of a round."""
    graph, chunks, total = state.graph, [np.empty((0, 3), np.int64)], 1.0
    rows = graph.groups.reshape(-1, fields.GROUP_FIELDS)
    for index, (group, row) in enumerate(zip(state.groups, rows, strict=True)):
        lanes = LANES if row[fields.IN_LANES] else 1
        cost = tuning.BINARY_PAIR_WORK if row[fields.KIND] == fields.BINARY_PAIR else int(row[fields.WORK])
        firsts = np.arange(0, len(group), lanes * max(1, tuning.WORK_PER_CHUNK // cost))
        chunks.append(np.stack([np.full(firsts.size, index), firsts, [*firsts[1:], len(group)]], axis=1))
        total += cost * len(group) / lanes
    listed: Longs = np.concatenate(chunks)
    # A thread's factors then lie beside its variables, where ids follow the graph.
    listed = listed[np.argsort(graph.targets[_first_messages(state, listed)], kind="stable")]
    count = state.part.cardinalities.size
    slots = np.arange(0, count + 1, 8) * (graph.base.size // max(count, 1))
    loads = graph.incoming_starts[::8].astype(np.int64) + (
        slots if graph.common_size else graph.slot_starts[::8]
    )
    cuts = np.searchsorted(loads, np.arange(0, loads[-1], tuning.WORK_PER_CHUNK))
    bounds = np.append(np.unique(np.append(cuts, 0)) * 8, count)
    threads = int(max(1, min(state.part.threads, total // tuning.LEAST_WORK_PER_THREAD)))
    room = (
        int(max(np.diff(bounds).max(initial=0), (listed[:, 2] - listed[:, 1]).max(initial=0))) + 2 * team.LINE
    )
    work = Work(
        threads=threads,
        factor_chunks=listed.ravel(),
        variable_chunks=bounds.repeat(2)[1:-1],
        stamps=np.zeros((graph.messages.size >> STAMP_SHIFT) + 1, np.uint16),
        changed=np.zeros(count + -count % 8, np.bool_),
        updated=NO_FLAGS,
        unsettled=np.zeros(count, np.bool_),
        clear=NO_IDS,
        lists=np.zeros(2 * threads * room, np.int32),
        counters=np.zeros(team.CLAIMS + threads * team.LINE, np.int64),
        results=np.zeros(2 * MOST_STEPS, np.int64),
        sums=np.zeros(len(listed) + bounds.size - 1),
    )
    return work, total / threads


def split_at_boundary(state: LoopyState, work: Work) -> tuple[Work, Work] | None:
    """Return passes over the chunks that have shared variables, and over the others. None if those are few."""
    if not state.links:
        return None
    variables = work.variable_chunks.reshape(-1, 2)
    is_shared = _has_shared_variables(state, variables)
    if np.diff(state.graph.incoming_starts[variables[~is_shared]]).sum() < tuning.LEAST_MESSAGES_TO_OVERLAP:
        return None
    work = work._replace(factor_chunks=work.factor_chunks[:0])
    shared, interior = (
        work._replace(variable_chunks=variables[own].ravel()) for own in (is_shared, ~is_shared)
    )
    return shared, interior


def sections_of(state: LoopyState, work: Work) -> list[Work]:
    """Return ranges of a large shard's variables, each with all the factors beside them, if ids follow the graph.

    A trial of one section writes to few pages of its arrays, and the others take no memory. The last section has
    all the shared variables, whose trial must last through an exchange.
    """
    if state.message_count <= tuning.MOST_KEPT_MESSAGE_ENTRIES or state.calls_back:
        return [work]
    factors, variables = work.factor_chunks.reshape(-1, 3), work.variable_chunks.reshape(-1, 2)

    firsts = _first_messages(state, factors)
    factors, firsts = factors[np.argsort(firsts)], np.sort(firsts)
    low, high = (
        _chunks_of(variables, end.reduceat(state.targets, firsts)) for end in (np.minimum, np.maximum)
    )
    numbers = state.graph.incoming_starts[variables[:, 0]] // tuning.MESSAGES_PER_SECTION
    numbers[_has_shared_variables(state, variables)] = numbers[-1]
    sections = []
    for number in np.unique(numbers):
        before = starts_of(own := numbers == number)
        beside = factors[before[high + 1] > before[low]]
        sections.append(work._replace(factor_chunks=beside.ravel(), variable_chunks=variables[own].ravel()))
    visited = sum(each.factor_chunks.size for each in sections)
    return sections if visited < tuning.MOST_WORK_IN_SECTIONS * factors.size else [work]


def _chunks_of(variable_chunks: Longs, ids: np.ndarray) -> Longs:
    return np.searchsorted(variable_chunks[:, 0], ids, "right") - 1


def _has_shared_variables(state: LoopyState, variable_chunks: Longs) -> Flags:
    flags = np.zeros(len(variable_chunks), np.bool_)
    for link in state.links.values():
        flags[_chunks_of(variable_chunks, link.variables)] = True
    return flags


def _first_messages(state: LoopyState, factor_chunks: Longs) -> Longs:
    groups, arities = factor_chunks[:, 0], state.graph.groups[fields.ARITY :: fields.GROUP_FIELDS]
    return state.graph.message_starts[groups] + factor_chunks[:, 1] * arities[groups]
