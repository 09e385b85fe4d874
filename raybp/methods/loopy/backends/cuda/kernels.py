"""The GPU's kernels. They only share out the work: the arithmetic is that of `loopy.kernels`.

Each thread takes every so many factors, or variables, of one case, and writes only what is theirs. The threads of a
warp that shares a table all write the same.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from raybp._numba.compiling import inlined
from raybp._numba.elementary import rough_inverse
from raybp._numba.gpu.device import BLOCK, Kernel
from raybp._numba.gpu.threads import (
    atomic_add,
    constants,
    own_floats,
    own_longs,
    position,
    replaced,
    sync_warp,
    team_max,
    warp_size,
)
from raybp.arrays import Floats, Ints, Longs
from raybp.methods.loopy.backends.cuda.graph import (
    KNOWN_REACH,
    PAIRED,
    STEPS_AT_ONCE,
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
    write_messages,
)
from raybp.methods.loopy.backends.cuda.hubs import is_hub, segment_of, write_node
from raybp.methods.loopy.backends.cuda.slices import TEAM
from raybp.methods.loopy.kernels import graph as fields
from raybp.methods.loopy.kernels.beliefs import (
    incoming_of,
    log_mass,
    multiply_in_logs,
    plain_product,
    replace_message,
    slots_of,
    states_of,
    write_base,
    write_probabilities,
)
from raybp.methods.loopy.kernels.binary import binary_factor, binary_pair, is_masked, pair_bethe_term
from raybp.methods.loopy.kernels.checks import compare
from raybp.methods.loopy.kernels.domains import LOGS, MAX_SUM, WEIGHTS
from raybp.methods.loopy.kernels.graph import (
    BINARY_PAIR,
    GROUP_FIELDS,
    SECTIONS,
    VALUES,
    Site,
    field,
    site_of,
    slot_counts,
    value_count,
)
from raybp.methods.loopy.kernels.links import write_cavity
from raybp.methods.loopy.kernels.updates import BETHE, recompute, recompute_in

BASE, PROBABILITIES, LOG_Z = range(3)  # What `visit_variables` does.


@inlined
def _note_largest(work: Work, job: Job, case: int, residual: float) -> None:
    residual = team_max(residual, warp_size())
    if position()[0] % warp_size() == 0:
        note_residual(work, job, case, residual)


# Factors.


class Group(NamedTuple):
    """Where a group's data start. As arguments they cost a thread no load."""

    count: int
    factor: int  # Among all.
    message: int
    value: int
    table: int
    factor_step: int  # Between the tables of two factors: 1, or 0 if they share one.
    entry_step: int
    queue: int  # Of Work.retried, for the factors that its kernel cannot do,
    queue_start: int  # and where that starts.


class Form(NamedTuple):
    """What a group's kernels have as constants."""

    shape: tuple[int, ...]
    kind: int
    domain: int  # WEIGHTS or MAX_SUM.
    section: int  # Rows in a section of scratch.
    reach: int  # These two are as in Graph.work.
    paired: int

    @property
    def states(self) -> int:
        """Site.states."""
        is_even = len(set(self.shape)) == 1 and self.kind != fields.DISTANCE
        return self.shape[0] if is_even and 2 in (len(self.shape), self.shape[0]) else 0

    @property
    def is_always_sound(self) -> bool:
        return self.domain == MAX_SUM and self.states != 2

    @property
    def row(self) -> tuple[int, ...]:
        """Of Graph.groups."""
        values = int(slot_counts(np.array(self.shape)).sum())
        known = {fields.KIND: self.kind, fields.ARITY: len(self.shape), fields.VALUE_STEP: values}
        return tuple(known.get(name, 0) for name in range(GROUP_FIELDS))


@inlined
def _store(
    graph: Any, out: Floats, work: Work, job: Job, case: int, site: Site, factor: int, found: float
) -> None:
    """Store what recomputing a factor has found: its term of log Z, or else its messages."""
    if job.damping == BETHE:
        work.terms[case * work.term_count + work.variable_count + factor] = found
    else:
        write_messages(graph, out, case * work.value_count + site.value, value_count(graph, site))


def _blocks_for(floats: int) -> int:
    """Return how many blocks fit in a multiprocessor's registers, if each thread holds so many floats."""
    return min(max(2**15 // BLOCK // floats, 2), 8)


@inlined
def _shaped_view(graph: Any, scratch: Floats, groups: Longs, shapes: Ints, reach: int, paired: int) -> Any:
    graph.work[KNOWN_REACH], graph.work[PAIRED] = reach, paired
    graph = replaced(replaced(graph, "scratch", scratch[0::1]), "section_size", scratch.size // SECTIONS)
    return replaced(replaced(graph, "groups", groups), "shapes", shapes)


@inlined
def _member_view(graph: Any, group: Group, factor: int, states: int) -> tuple[Any, Site]:
    """`factor_view`, within `_shaped_view`."""
    arity, values = field(graph, 0, fields.ARITY), field(graph, 0, fields.VALUE_STEP)
    table = graph.tables[group.table + factor * group.factor_step :: group.entry_step]
    first, value = group.message + factor * arity, group.value + factor * values
    return replaced(graph, "tables", table), Site(0, factor, first, arity, 0, 0, value, states)


@cache
def update_group(form: Form) -> Kernel:
    """Return a kernel for factors of one shape. With every index a constant, their scratch lies in registers.

    It tries only the form's domain, and queues the factors for which that is not sound.
    """
    (shape, kind, domain, section, reach, paired), states, row = form, form.states, form.row
    room = SECTIONS * section

    def update_group(whole: DeviceGraph, work: Work, job: Job, out: Floats, group: Group) -> None:
        (start, case, step), largest = share_of(work), 0.0
        if has_settled(work, job, case):
            return
        groups, shapes = constants(row, whole.groups), constants(shape, whole.shapes)
        shared = view_of(whole, work, case, own_longs(WORK_FIELDS))
        shared = _shaped_view(shared, own_floats(room), groups, shapes, reach, paired)
        for factor in range(start, group.count, step):
            graph, site = _member_view(shared, group, factor, states)
            floor = largest if job.is_measured else np.inf
            found = _try_factor(graph, site, kind, domain, job.damping, floor)
            if found == found:
                _store(graph, out, work, job, case, site, group.factor + factor, found)
                largest = max(largest, found)
            else:
                place = atomic_add(work.retry_counts, group.queue * STEPS_AT_ONCE + job.step, 1)
                work.retried[group.queue_start + place] = (case << 32) + site.first
        if job.is_measured:
            _note_largest(work, job, case, largest)

    return kernel(update_group, _blocks_for(4 * section + 20))


@cache
def retry_group(form: Form) -> Kernel:
    """Return a kernel that does a group's own queue in logs. A round waits less for it than for `update_listed`."""
    (shape, _, domain, section, reach, paired), states, row = form, form.states, form.row
    room, domain = SECTIONS * section, MAX_SUM if domain == MAX_SUM else LOGS

    def retry_group(whole: DeviceGraph, work: Work, job: Job, out: Floats, group: Group) -> None:
        (thread, threads), counters, scratch = thread_index(), own_longs(WORK_FIELDS), own_floats(room)
        groups, shapes = constants(row, whole.groups), constants(shape, whole.shapes)
        for item in range(thread, work.retry_counts[group.queue * STEPS_AT_ONCE + job.step], threads):
            case, first = _queued(work, group.queue_start + item)
            shared = view_of(whole, work, case, counters)
            shared = _shaped_view(shared, scratch, groups, shapes, reach, paired)
            graph, site = _member_view(shared, group, (first - group.message) // len(shape), states)
            floor = 0.0 if job.is_measured else np.inf
            found = recompute_in(graph, site, 0.0, domain, 0, site.arity, job.damping, floor)
            _store(graph, out, work, job, case, site, group.factor + site.factor, found)
            if job.is_measured:
                note_residual(work, job, case, found)

    return kernel(retry_group)


@inlined
def _queued(work: Work, place: int) -> tuple[int, int]:
    """Return a case, and a factor's first message."""
    return work.retried[place] >> 32, work.retried[place] & 0xFFFFFFFF


@inlined
def _try_factor(graph: Any, site: Site, kind: int, domain: int, damping: float, floor: float) -> float:
    """`recompute`, in one domain and by the quickest way for the shape. Return NaN if that is not sound."""
    is_bethe = domain != MAX_SUM and damping == BETHE
    if kind == BINARY_PAIR:
        if is_masked(graph, site, 0.0):
            return np.nan
        if is_bethe:
            return pair_bethe_term(graph, site, 0.0)
        a, b, moved, sound = binary_pair(graph, site, 0.0, domain, damping, floor)
        graph.scratch[VALUES * graph.section_size], graph.scratch[VALUES * graph.section_size + 1] = a, b
        return moved if sound else np.nan
    if site.states == 2 and not is_bethe:
        return binary_factor(graph, site, 0.0, domain, damping, floor)
    return recompute_in(graph, site, 0.0, domain, 0, site.arity, damping, floor)


@kernel
def update_listed(whole: DeviceGraph, work: Work, job: Job, out: Floats, retries: bool) -> None:
    """Recompute factors of any shape in any domain: each case's sliced and listed ones, or those of the first queue."""
    (thread, threads), counters = thread_index(), own_longs(WORK_FIELDS)
    sliced = 0 if retries else sliced_items(work, job)
    count = work.retry_counts[job.step] if retries else sliced + work.listed.size * job.cases
    for item in range(thread, count, threads):
        if retries:
            case, first = _queued(work, item)
        elif item < sliced:
            case, first = sliced_factor(work, job, item)
        else:
            case, place = split_item(work, job, item - sliced, work.listed.size)
            first = np.int64(work.listed[place])
        if has_settled(work, job, case):
            continue
        graph, site = factor_view(view_of(whole, work, case, counters), work, site_of(whole, first))
        counters[TEAM] = warp_size() if item < sliced else 1
        found = recompute(graph, site, 0.0, 0, site.arity, job.damping, 0.0 if job.is_measured else np.inf)
        if item < sliced:
            sync_warp()  # All must have read the messages that each will write.
        factor = work.factor_starts[site.row // GROUP_FIELDS] + site.factor
        _store(graph, out, work, job, case, site, factor, found)
        if job.is_measured:
            note_residual(work, job, case, found)


# Variables.


@inlined
def _is_due(due: Ints, work: Work, case: int, variable: int) -> bool:
    """due: flags each case's variables to multiply out, or is empty for all."""
    return due.size == 0 or due[case * work.variable_count + variable] != 0


@kernel
def multiply_hubs(whole: DeviceGraph, work: Work, job: Job, due: Ints, nodes: Ints, stride: int) -> None:
    """Write one level of the hubs' trees."""
    start, case, step = share_of(work)
    graph = view_of(whole, work, case, own_longs(WORK_FIELDS))
    for at in range(3 * start, 0 if has_settled(work, job, case) else nodes.size, 3 * step):
        if _is_due(due, work, case, np.int64(nodes[at])):
            write_node(graph, np.int64(nodes[at]), np.int64(nodes[at + 1]), np.int64(nodes[at + 2]), stride)


@kernel
def finish_hubs(whole: DeviceGraph, work: Work, job: Job, due: Ints, hubs: Ints) -> None:
    start, case, step = share_of(work)
    graph = view_of(whole, work, case, own_longs(WORK_FIELDS))
    for at in range(start, 0 if has_settled(work, job, case) else hubs.size, step):
        if _is_due(due, work, case, np.int64(hubs[at])):
            multiply_in_logs(graph, np.int64(hubs[at]))


@cache
def multiply_variables(domain: int, common_size: int, team: int) -> Kernel:
    """Return a kernel in which so many threads share a variable's slots. It leaves out hubs.

    common_size: as in a Graph.
    """

    def multiply_variables(whole: DeviceGraph, work: Work, job: Job, due: Ints) -> None:
        (start, case, step), warp = share_of(work), warp_size()
        graph = replaced(view_of(whole, work, case, own_longs(WORK_FIELDS)), "maximise", domain == MAX_SUM)
        graph, size = replaced(graph, "common_size", common_size), min(team, warp)
        teams, own, member = warp // size, start % warp // size, start % warp % size
        # A warp's threads go round together, with or without a variable, since they exchange their largest.
        end = 0 if has_settled(work, job, case) else work.variable_count
        for first in range(start // warp * teams, end, step // warp * teams):
            variable = min(first + own, end - 1)
            is_idle = own >= teams or first + own >= end or not _is_due(due, work, case, variable)
            _multiply_together(graph, domain, variable, is_idle, member, size)

    return kernel(multiply_variables, _blocks_for(32))


@inlined
def _multiply_together(graph: Any, domain: int, variable: int, is_idle: bool, member: int, size: int) -> None:
    """`multiply_out`, by a team. Its first member goes to logs if need be."""
    (first, end), (slot, count) = incoming_of(graph, variable), slots_of(graph, variable)
    product, high, is_idle = 0.0, 0.0, is_idle | is_hub(graph, variable)
    offsets = range(member, 0 if is_idle else count, size)
    for offset in offsets:
        product, is_exact = plain_product(graph, domain, first, end, slot, offset)
        high = max(high, product if domain == WEIGHTS else 0.0) if is_exact else np.inf
        if count > size:
            graph.beliefs[slot + offset] = product
    high = team_max(high, size)
    sync_warp()  # The first member may write over what the others have.
    if high < np.inf:
        scale = rough_inverse(high) if domain == WEIGHTS and count > 1 else 1.0
        for offset in offsets:
            graph.beliefs[slot + offset] = scale * (graph.beliefs[slot + offset] if count > size else product)
    elif member == 0 and not is_idle:
        multiply_in_logs(graph, variable)


@kernel
def visit_variables(whole: DeviceGraph, work: Work, mode: int, states: Floats, count: int) -> None:
    """states: `count` for each case. They are the logs that BASE reads, or else get the probabilities."""
    start, case, step = share_of(work)
    graph, own = view_of(whole, work, case, own_longs(WORK_FIELDS)), states[case * count :]
    first = case * work.term_count + (work.variable_count + work.factor_count if mode == BASE else 0)
    for variable in range(start, work.variable_count, step):
        at, size = states_of(graph, variable)
        if mode == BASE:
            term = write_base(graph, variable, size, own)
        else:
            best = write_probabilities(graph, variable, size, own, at)
            term = log_mass(graph, variable, size, best, own, at) if mode == LOG_Z else 0.0
        work.terms[first + variable] = term


@kernel
def compare_variables(
    whole: DeviceGraph, work: Work, job: Job, other: DeviceGraph, leaves: Ints, tolerance: float
) -> None:
    """Note the most that a belief moves in a trial. A hub is compared a segment at a time."""
    (start, case, step), counters, largest = share_of(work), own_longs(WORK_FIELDS), 0.0
    graph, trial = view_of(whole, work, case, counters), view_of(other, work, case, counters)
    for item in range(start, work.variable_count + leaves.size // 3, step):
        variable, segment, at = item, 0, 3 * (item - work.variable_count)
        if at >= 0:
            variable, segment = np.int64(leaves[at]), np.int64(leaves[at + 1])
        if at < 0 or (segment > 0 and leaves[at + 2] == 0):
            (first, end), size = segment_of(graph, variable, segment), states_of(graph, variable)[1]
            largest = max(largest, compare(graph, trial, variable, size, first, end, tolerance))
    _note_largest(work, job, case, largest)


# Links. `starts` has the place of each variable's message within `values`.


@kernel
def send(whole: DeviceGraph, work: Work, variables: Ints, starts: Longs, value: int, values: Floats) -> None:
    (thread, threads), graph = thread_index(), view_of(whole, work, 0, own_longs(WORK_FIELDS))
    for i in range(thread, variables.size, threads):
        slot, count = slots_of(graph, np.int64(variables[i]))
        write_cavity(graph, slot, count, value + starts[i], values, starts[i])


@kernel
def receive(
    whole: DeviceGraph, work: Work, variables: Ints, starts: Longs, value: int, values: Floats
) -> None:
    (thread, threads), graph = thread_index(), view_of(whole, work, 0, own_longs(WORK_FIELDS))
    for i in range(thread, variables.size, threads):
        slot, count = slots_of(graph, np.int64(variables[i]))
        replace_message(graph, slot, count, value + starts[i], values, starts[i])
