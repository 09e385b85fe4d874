"""The arrays of a loopy shard on a GPU, and a thread's view of them.

Messages and beliefs lie as they do on the host, once for each case. A group's tables are transposed, so that
neighbouring threads read neighbouring entries, and are read in place. Threads' scratch is interleaved likewise.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from raybp._numba.compiling import inlined
from raybp._numba.gpu.device import Dialect, Kernel
from raybp._numba.gpu.threads import (
    atomic_max,
    grid_size,
    load_pair,
    position,
    replaced,
    store_pair,
    warp_size,
)
from raybp.arrays import Floats, Ints, Longs
from raybp.methods.loopy.backends.cuda import hubs, slices
from raybp.methods.loopy.kernels import beliefs, binary, kinds, reading, sum_product, updates
from raybp.methods.loopy.kernels import graph as fields
from raybp.methods.loopy.kernels.domains import loaded
from raybp.methods.loopy.kernels.graph import (
    CAVITIES,
    COPIED,
    GROUP_FIELDS,
    PARAMETERS,
    TABLE_START,
    TABLE_STEP,
    VALUES,
    Graph,
    Site,
    field,
    put,
)
from raybp.methods.loopy.kernels.kinds import REACH

# Launched before the host looks at their residuals. Those after the last needed do nothing.
STEPS_AT_ONCE = 16
STATUS_FIELDS = 3
FACTOR_BLOCKS = 4  # On a multiprocessor, of a kernel for factors of any shape. More have too few registers.
# Graph.work also has the message being decoded, and its variable's turn. Then come two constants of a kernel, which
# `view_of` sets to say nothing: the reach of a distance; and which of PAIRED_MESSAGES and PAIRED_BELIEFS hold.
MESSAGE, TURN, KNOWN_REACH, PAIRED, WORK_FIELDS = range(slices.TEAM + 1, slices.TEAM + 6)
# Each factor's, or variable's, start at an even place and are even in number.
PAIRED_MESSAGES, PAIRED_BELIEFS = 1, 2

# `hubs` and `decoding` describe the fields that a Graph lacks.
_FIELDS = Graph.__annotations__ | {"hub_starts": NDArray[np.uint32], "partials": Floats, "turns": Ints}
DeviceGraph: Any = cast(Any, NamedTuple)("DeviceGraph", list(_FIELDS.items()))


class Work(NamedTuple):
    """What kernels need beside the graph."""

    cases: Ints  # Those to work on.
    capacity: int  # How many cases there is room for.
    # How far apart two cases lie in Graph.messages; in its arrays of slots; in `partials`; and in `terms`.
    value_count: int
    slot_count: int
    partial_count: int
    term_count: int
    variable_count: int
    factor_count: int
    factor_starts: Longs  # Per group.
    listed: Ints  # The first message of each factor whose group has no kernel of its own,
    sliced: Ints  # except for these, which a warp shares.
    # Queues of (case << 32) + first message, where such a kernel was not sound. The first is for the general kernel.
    retried: Longs
    retry_counts: Longs  # (queues, STEPS_AT_ONCE)
    residuals: Floats  # (STEPS_AT_ONCE, capacity)
    terms: Floats  # Of log Z: for each variable, for each factor, and then for each variable's base.


class Job(NamedTuple):
    cases: int  # How many of Work.cases.
    step: int = 0
    damping: float = 0.0
    is_measured: bool = True  # Whether anything depends on this step's residual.
    settled_at: float = 0.0  # A case whose last step left a smaller residual is left as it is.


@inlined
def thread_index() -> tuple[int, int]:
    """Return this thread's number, and how many there are."""
    (x, y), (across, down) = position(), grid_size()
    return y * across + x, across * down


@inlined
def share_of(work: Work) -> tuple[int, int, int]:
    """Return this thread's first item, its case, and the step between its items."""
    start, index = position()
    return np.int64(start), np.int64(work.cases[index]), np.int64(grid_size()[0])


@inlined
def split_item(work: Work, job: Job, item: int, count: int) -> tuple[int, int]:
    """Return the case of an item, and its place there, if each has so many. A GPU divides slowly."""
    index = item // count if job.cases > 1 else 0
    return np.int64(work.cases[index]), item - index * count


@inlined
def sliced_items(work: Work, job: Job) -> int:
    """A general kernel's first items are the sliced factors, once for each thread of a warp."""
    return job.cases * work.sliced.size * warp_size()


@inlined
def sliced_factor(work: Work, job: Job, item: int) -> tuple[int, int]:
    """Return such an item's case, and its factor's first message."""
    case, place = split_item(work, job, item // warp_size(), work.sliced.size)
    return case, np.int64(work.sliced[place])


@inlined
def view_of(graph: Any, work: Work, case: int, counters: Longs) -> Any:
    """Return one case's graph, for this thread. counters: its own Graph.work."""
    (thread, threads), counters[KNOWN_REACH], counters[PAIRED] = thread_index(), -1, 0
    counters[slices.TEAM] = 1
    graph = replaced(graph, "messages", graph.messages[case * work.value_count :])
    graph = replaced(graph, "base", graph.base[case * work.slot_count :])
    graph = replaced(graph, "beliefs", graph.beliefs[case * work.slot_count :])
    graph = replaced(graph, "spared", graph.spared[case * work.slot_count :])
    graph = replaced(graph, "partials", graph.partials[case * work.partial_count :])
    graph = replaced(graph, "decided", graph.decided[case * work.variable_count :])
    graph = replaced(graph, "turns", graph.turns[case * work.variable_count :])
    graph = replaced(graph, "status", graph.status[case * STATUS_FIELDS :])
    return replaced(replaced(graph, "work", counters), "scratch", graph.scratch[thread::threads])


@inlined
def factor_view(graph: Any, work: Work, at: Site) -> tuple[Any, Site]:
    """Return a graph whose `tables` are those of one factor alone, and the factor's site there."""
    group, is_own = at.row // GROUP_FIELDS, field(graph, at.row, TABLE_STEP) > 0
    step = work.factor_starts[group + 1] - work.factor_starts[group] if is_own else 1
    table = graph.tables[field(graph, at.row, TABLE_START) + at.factor * is_own :: step]
    return replaced(graph, "tables", table), Site(
        at.row, at.factor, at.first, at.arity, at.shape, 0, at.value, 0
    )


@inlined
def write_messages(graph: Graph, out: Floats, first: int, count: int) -> None:
    """Store the rows of VALUES."""
    values = graph.scratch[VALUES * graph.section_size :]
    if graph.work[PAIRED] & PAIRED_MESSAGES:
        for i in range(0, count, 2):
            store_pair(out, first + i, values[i], values[i + 1])
    else:
        for i in range(count):
            out[first + i] = values[i]


@inlined
def has_settled(work: Work, job: Job, case: int) -> bool:
    """A step that is left out has a residual of 0, so all later ones are left out too."""
    return job.step > 0 and work.residuals[(job.step - 1) * work.capacity + case] < job.settled_at


@inlined
def note_residual(work: Work, job: Job, case: int, residual: float) -> None:
    if residual > work.residuals[job.step * work.capacity + case]:  # Few threads then queue for the atomic.
        atomic_max(work.residuals, job.step * work.capacity + case, residual)


# These stand for the CPU's helpers of the same names.


@inlined
def read_parameters(graph: Graph, site: Site, like: float, domain: int) -> None:
    graph.work[COPIED] = domain


@inlined
def get(graph: Graph, section: int, row: int, like: float) -> float:
    if section == PARAMETERS:
        return loaded(graph.work[COPIED], graph.tables[row])
    return graph.scratch[section * graph.section_size + row]


@inlined
def decided_at(graph: Any, message: int) -> int:
    variable = graph.targets[message]
    is_known = graph.turns[variable] < graph.work[TURN] and message != graph.work[MESSAGE]
    return graph.decided[variable] if is_known else -1


@inlined
def read_rows(
    graph: Graph, array: Floats, places: Any, count: int, section: int, row: int, streams: bool
) -> None:
    """Threads read far apart, so each load takes the cache as long as one that is twice as wide."""
    if graph.work[PAIRED] & (PAIRED_BELIEFS if section == CAVITIES else PAIRED_MESSAGES):
        for i in range(0, count, 2):
            a, b = load_pair(array, places[0] + i)
            put(graph, section, row + i, a)
            put(graph, section, row + i + 1, b)
    else:
        for i in range(count):
            put(graph, section, row + i, array[places[0] + i])


@inlined
def reach_of(graph: Graph, site: Site) -> int:
    return graph.work[KNOWN_REACH] if graph.work[KNOWN_REACH] >= 0 else int(graph.tables[REACH])


_REPLACEMENTS = {
    sum_product.read_parameters: read_parameters,
    sum_product.sum_product: slices.sum_product,
    fields.get: get,
    fields.read_rows: read_rows,
    kinds.reach_of: reach_of,
    reading.decided_at: decided_at,
    beliefs.log_product: hubs.log_product,
    kinds.call_back: lambda address, group, factor: None,  # Such a kind is refused.
}
_FOR_FACTORS = (__name__, *(module.__name__ for module in (fields, sum_product, updates, binary, kinds)))
_DIALECT = Dialect(tuple(_REPLACEMENTS.items()), _FOR_FACTORS)


def kernel(function: Callable[..., None], blocks: int = 1) -> Kernel:
    return Kernel(function, _DIALECT, blocks)
