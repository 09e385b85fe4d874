"""The arrays of a loopy shard, as the kernels see them.

The state is each factor-to-variable message and each variable's belief: the product of its base (unary factors
and the query) and its messages. What a variable tells a factor, its cavity, is that belief over the factor's own
message. A binary variable has one slot, for p(1) / p(0), in each of these; any other has a slot per state.

Kernels work on one factor or on LANES consecutive ones, a lane of a vector each. They copy what they need to
rows of scratch, and `like`, any vector, says how wide a row is.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raybp._numba.compiling import by_reference, inlined
from raybp._numba.lanes import gather, gather_four, prefetch, scatter, scatter_four
from raybp._numba.vectors import load_like, store, width
from raybp.arrays import Floats, Ints, Longs
from raybp.methods.loopy.kernels.domains import LOGS, MAX_SUM

LANES, SPARE, _LINES_AHEAD = 8, 3, 16
BINARY_PAIR, TABLE, AUTOMATON, PARITY, DISTANCE, CALLBACK = range(6)

# A row of Graph.groups. SHAPE is where the group's positions start in `shapes`. PROGRAM is where an automaton
# starts in `programs`, or a callback's results in `prepared`. WORK is the cost of one factor. DOMAIN is tried first.
# STATES is for Site.states.
ARITY, SHAPE, TABLE_START, TABLE_SIZE, TABLE_STEP, VALUE_START, VALUE_STEP = range(7)
KIND, PROGRAM, WORK, DOMAIN, IN_LANES, STATES, GROUP_FIELDS = range(7, 14)

# The sections of scratch. VALUES, which must be first, has a row for each slot of a factor's messages. OLD, CAVITIES
# and FRESH have one for each state. Variables use only BEFORE and AFTER.
VALUES, BEFORE, AFTER, OLD, CAVITIES, FRESH, RESIDUALS, PARAMETERS, SECTIONS = range(9)
LOG_BOUND, LEAST_WEIGHT, IMPOSSIBLE = range(3)  # Of Graph.status.
# Of Graph.work: that done in this step; that allowed in any step; and which table PARAMETERS holds.
DONE, ALLOWED, COPIED = range(3)


@by_reference
class Graph(NamedTuple):
    """Messages are numbered by group, then factor, then position in the factor's scope."""

    maximise: bool
    scattered: bool  # Whether neighbours lie far apart in memory, so that fetching each ahead of time pays.
    message_starts: Longs
    groups: Longs
    shapes: Ints
    tables: Floats  # Each peaks at 1. Or a kind's parameters.
    programs: Ints
    callback: int
    prepared: Floats
    targets: Ints  # Per message: its variable,
    slots: Ints  # that variable's first slot,
    masked: Floats  # and 1 if the do-operator has removed its factor. Empty if it has removed none.
    decided: Ints  # Per variable while decoding, or empty.
    common_size: int  # The states of every variable, in which case the next two are empty; or 0.
    state_starts: Longs
    slot_starts: NDArray[np.uint32]
    incoming_starts: NDArray[np.uint32]
    incoming: NDArray[np.uint32]  # Per variable: where its messages start in `messages`.
    factor_values: int  # The entries of `messages` that come from factors. Those from other shards follow.
    messages: Floats
    base: Floats
    beliefs: Floats  # They peak near 1.
    spared: Floats  # Where exactly one message makes a belief zero: the belief without that zero.
    # The log-ratio at which messages saturate; the least result that is trusted in weights; and 1 once some
    # variable is known to have no possible state.
    status: Floats
    work: Longs  # This and what follows are each thread's own.
    section_size: int
    scratch: Floats


class Site(NamedTuple):
    """Where the data of a factor, or of the first of several, lie."""

    row: int  # Its group's, in Graph.groups.
    factor: int  # Within the group.
    first: int  # Its first message.
    arity: int
    shape: int
    table: int
    value: int
    states: int  # Of every variable, or 0. Above 2, arity is 2.


@inlined
def field(graph: Graph, row: int, name: int) -> int:
    return graph.groups[np.uint64(row + name)]


@inlined
def site_in(graph: Graph, group: int, factor: int) -> Site:
    row = group * GROUP_FIELDS
    return Site(
        row,
        factor,
        graph.message_starts[np.uint64(group)] + factor * field(graph, row, ARITY),
        field(graph, row, ARITY),
        field(graph, row, SHAPE),
        field(graph, row, TABLE_START) + factor * field(graph, row, TABLE_STEP),
        field(graph, row, VALUE_START) + factor * field(graph, row, VALUE_STEP),
        0,
    )


@inlined
def site_after(site: Site, factors: int, table_step: int, value_step: int) -> Site:
    """Return a later site of the same group."""
    first, table = site.first + factors * site.arity, site.table + factors * table_step
    value = site.value + factors * value_step
    return Site(site.row, site.factor + factors, first, site.arity, site.shape, table, value, site.states)


@inlined
def with_shape(site: Site, states: int, arity: int) -> Site:
    """Return the site with these in place of its own. As constants, they let the compiler unroll its loops."""
    return Site(site.row, site.factor, site.first, arity, site.shape, site.table, site.value, states)


@inlined
def value_count(graph: Graph, site: Site) -> int:
    return site.arity * slots_for(site.states) if site.states else field(graph, site.row, VALUE_STEP)


@inlined
def kind_of(graph: Graph, site: Site) -> int:
    kind = TABLE if site.states > 2 else field(graph, site.row, KIND)
    return (PARITY if kind == PARITY else TABLE) if site.states else kind


@inlined
def row_holding(starts: Longs, entry: int) -> int:
    low, high = 0, starts.size - 1
    while high - low > 1:
        middle = (low + high) >> 1
        if starts[middle] <= entry:
            low = middle
        else:
            high = middle
    return low


@inlined
def site_of(graph: Graph, message: int) -> Site:
    low = row_holding(graph.message_starts, message)
    arity, within = field(graph, low * GROUP_FIELDS, ARITY), message - graph.message_starts[np.uint64(low)]
    return site_in(graph, low, within >> 1 if arity == 2 else within // arity)


@inlined
def size_at(graph: Graph, site: Site, position: int) -> int:
    return site.states or np.int64(graph.shapes[np.uint64(site.shape + position)])


@inlined
def slots_for(size: int) -> int:
    return 1 if size == 2 else size


def slot_counts(sizes: np.ndarray) -> np.ndarray:
    """`slots_for`, in Python and for an array."""
    return sizes - (sizes == 2)


@inlined
def offsets_at(graph: Graph, site: Site, position: int) -> tuple[int, int]:
    """Return the states, and the slots, of the positions before this one."""
    states = slots = 0
    for earlier in range(position):
        states = states + size_at(graph, site, earlier)
        slots = slots + slots_for(size_at(graph, site, earlier))
    return states, slots


@inlined
def exact_domain(graph: Graph) -> int:
    return MAX_SUM if graph.maximise else LOGS


@inlined
def step_is_over(graph: Graph) -> bool:
    """Whether the kernel has done a step's work, and should return. It clears DONE when it starts."""
    return graph.work[DONE] > graph.work[ALLOWED]


@inlined
def get(graph: Graph, section: int, row: int, like: Any) -> Any:
    return load_like(graph.scratch, section * graph.section_size + row * width(like), like)


@inlined
def put(graph: Graph, section: int, row: int, vector: Any) -> None:
    store(graph.scratch, section * graph.section_size + row * width(vector), vector)


@inlined
def read_rows(
    graph: Graph, array: Floats, places: Any, count: int, section: int, row: int, streams: bool
) -> None:
    """Copy `count` entries from each lane's place to consecutive rows, and up to SPARE more.

    streams: whether later calls read what follows. The processor sees no stream in this order of reading.
    """
    if len(places) == 1 or count == 1:
        for i in range(count):
            put(graph, section, row + i, gather(array, places, i))
        return
    for i in range(0, count, 4):
        for line in range(4 if streams else 0):
            prefetch(array, places[0] + (count + i + line + _LINES_AHEAD) * LANES)
        rows = gather_four(array, places, i)
        for j in range(4):
            put(graph, section, row + i + j, rows[j])


@inlined
def write_rows(graph: Graph, array: Floats, places: Any, count: int, section: int, like: Any) -> None:
    if len(places) == 1 or count < 4:
        for i in range(count):
            scatter(array, places, i, get(graph, section, i, like))
        return
    for start in range(0, count, 4):
        i = min(start, count - 4)
        a, b = get(graph, section, i, like), get(graph, section, i + 1, like)
        scatter_four(
            array, places, i, (a, b, get(graph, section, i + 2, like), get(graph, section, i + 3, like))
        )


def padded(size: int) -> Floats:
    """Return an array that `read_rows` may read, starting on a cache line. It takes no memory until it is written."""
    room = np.zeros(size + SPARE + 7)
    return room[-room.ctypes.data % 64 // 8 :][:size]
