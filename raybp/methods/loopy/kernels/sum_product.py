"""The two messages of sum-product and max-sum, for factors of any shape."""

from typing import Any, NamedTuple

import numpy as np

from raybp._numba.compiling import inlined
from raybp._numba.elementary import magnitude
from raybp._numba.lanes import gather, look_up, prefetch, spaced
from raybp._numba.vectors import all_less, filled, if_less, smaller, width
from raybp.methods.loopy.kernels.domains import (
    LOGS,
    TRUSTED,
    WEIGHTS,
    from_odds,
    if_finite,
    inverse,
    is_within,
    loaded,
    over,
    plus,
    times,
    to_log,
    unit,
    zero,
)
from raybp.methods.loopy.kernels.graph import (
    AFTER,
    BEFORE,
    CALLBACK,
    CAVITIES,
    COPIED,
    DISTANCE,
    DONE,
    FRESH,
    GROUP_FIELDS,
    OLD,
    PARAMETERS,
    PARITY,
    PROGRAM,
    TABLE,
    TABLE_SIZE,
    TABLE_STEP,
    VALUES,
    WORK,
    Graph,
    Site,
    field,
    get,
    kind_of,
    offsets_at,
    put,
    read_rows,
    size_at,
    slots_for,
    value_count,
)
from raybp.methods.loopy.kernels.kinds import (
    automaton_messages,
    call_back,
    distance_messages,
    parity_messages,
)

_LARGEST_CAVITY = 2.0**700  # Beyond this, weights that were compressed might matter.
# A few cavities below these cost no accuracy, and are not worth normalising.
_MODEST_WEIGHT, _MODEST_LOG = 2.0**16, 256.0
_MOST_FETCHED_AT_ONCE = 32
_SLOWER_IN_LOGS = 8


@inlined
def divide_out(graph: Graph, domain: int, belief: Any, own: Any, slots: Any, offset: int) -> tuple[Any, bool]:
    """Return one slot of a cavity, belief / own, and whether it can be trusted. Zeros divide out exactly."""
    if is_within(own, TRUSTED) if domain == WEIGHTS else all_less(magnitude(own), np.inf):
        return over(domain, belief, own), True
    trusted = domain != WEIGHTS or is_within(if_finite(domain, own, own, 1.0), TRUSTED)
    spared = loaded(domain, gather(graph.spared, slots, offset))
    return if_finite(domain, own, over(domain, belief, own), spared), trusted


@inlined
def variable_to_factor(graph: Graph, site: Site, like: Any, domain: int) -> bool:
    """Write the cavities to CAVITIES, and the stored messages to OLD. Return whether both can be trusted."""
    count, at, value, trusted = value_count(graph, site), 0, 0, True
    is_short = domain != LOGS and site.arity <= 4 and kind_of(graph, site) != CALLBACK
    is_short &= graph.masked.size == 0  # A removed factor's messages are right only for normalised cavities.
    # With a slot per state, they need no moving.
    read_to = OLD if site.states > 2 and domain != LOGS else VALUES
    read_rows(graph, graph.messages, spaced(like, site.value, count), count, read_to, 0, False)
    for position in range(site.arity):
        size, total = size_at(graph, site, position), filled(like, zero(domain))
        slots = look_up(graph.slots, spaced(like, site.first, site.arity), position)
        read_rows(graph, graph.beliefs, slots, slots_for(size), CAVITIES, at, False)
        least = filled(like, unit(domain))
        for i in range(size if read_to == OLD else 0):
            least = smaller(least, get(graph, OLD, at + i, like))
        is_plain = read_to == OLD and all_less(TRUSTED if domain == WEIGHTS else -np.inf, least)
        for i in range(slots_for(size)):
            own = loaded(domain, get(graph, read_to, value + i, like))
            belief = loaded(domain, get(graph, CAVITIES, at + i, like))
            cavity, fine = over(domain, belief, own), True
            if not is_plain:
                cavity, fine = divide_out(graph, domain, belief, own, slots, i)
            if size == 2:
                (own, own_on), (cavity, total) = from_odds(domain, own), from_odds(domain, cavity)
                put(graph, OLD, at + 1, own_on)
                put(graph, CAVITIES, at + 1, total)
            if read_to != OLD:
                put(graph, OLD, at + i, own)
            put(graph, CAVITIES, at + i, cavity)
            total, trusted = plus(domain, total, cavity), trusted & fine
        if not (is_short and all_less(total, _MODEST_WEIGHT if domain == WEIGHTS else _MODEST_LOG)):
            trusted &= domain != WEIGHTS or size == 2 or all_less(total, _LARGEST_CAVITY)
            scale = inverse(domain, total)
            for i in range(at, at + size):
                put(graph, CAVITIES, i, times(domain, get(graph, CAVITIES, i, like), scale))
        at, value = at + size, value + slots_for(size)
    return trusted


class Rows(NamedTuple):
    """A table in scratch, with a row for each state of the earlier variables and a column for each of the last's."""

    source: int
    target: int  # The section that gets each row's total.
    section: int  # Where `before` lies,
    start: int  # and its first row there.
    at: int  # The last variable's first row of CAVITIES and FRESH.
    size: int
    next_table: int  # To fetch meanwhile, or -1.


@inlined
def _sum_out(graph: Graph, rows: Rows, a: int, two: bool, like: Any, domain: int) -> None:
    """Add a row to the last variable's message, and sum that variable out of it. Two at once halve the stores."""
    before, other_before = (
        get(graph, rows.section, rows.start + a, like),
        get(graph, rows.section, rows.start + a + two, like),
    )
    rest = other_rest = filled(like, zero(domain))
    for s in range(rows.size):
        for row in range(a, a + 1 + two if rows.next_table >= 0 else a):
            prefetch(graph.tables, rows.next_table + (row * rows.size + s) * width(like))
        entry, cavity = (
            get(graph, rows.source, a * rows.size + s, like),
            get(graph, CAVITIES, rows.at + s, like),
        )
        so_far = plus(domain, get(graph, FRESH, rows.at + s, like), times(domain, before, entry))
        rest = plus(domain, rest, times(domain, entry, cavity))
        if two:
            entry = get(graph, rows.source, (a + 1) * rows.size + s, like)
            so_far = plus(domain, so_far, times(domain, other_before, entry))
            other_rest = plus(domain, other_rest, times(domain, entry, cavity))
        put(graph, FRESH, rows.at + s, so_far)
    put(graph, rows.target, a, rest)
    if two:
        put(graph, rows.target, a + 1, other_rest)


@inlined
def sum_product(graph: Graph, site: Site, like: Any, domain: int) -> None:
    """Write all of a table's messages, summing its variables out from the last to the first. MAX_SUM makes it max-sum.

    message(s) = the sum over a of before(a) * table(a, s), where `before` is the product of the earlier variables'
    cavities, and the later ones have been summed out. The cost is a few times the table's size at any arity.
    """
    at = count = size_at(graph, site, 0)
    section, start, end = CAVITIES, 0, 0  # Where `before` lies. BEFORE holds each in turn, up to `end`.
    for position in range(1, site.arity - 1):
        size = size_at(graph, site, position)
        for a in range(count):
            before = get(graph, section, start + a, like)
            for s in range(size):
                put(
                    graph,
                    BEFORE,
                    end + a * size + s,
                    times(domain, before, get(graph, CAVITIES, at + s, like)),
                )
        section, start, end, count, at = BEFORE, end, end + count * size, count * size, at + size
    source, step = PARAMETERS, field(graph, site.row, TABLE_STEP)
    for position in range(site.arity - 1, 0, -1):
        size, target = size_at(graph, site, position), AFTER if position > 1 else FRESH
        section, start = (BEFORE, end - count) if position > 1 else (CAVITIES, 0)
        # The next tables arrive while these are worked on.
        fetches = (
            width(like) > 1 and site.states <= 2 and source == PARAMETERS and step > _MOST_FETCHED_AT_ONCE
        )
        for s in range(at, at + size):
            put(graph, FRESH, s, filled(like, zero(domain)))
        rows = Rows(
            source, target, section, start, at, size, site.table + step * width(like) if fetches else -1
        )
        for a in range(0, count - 1, 2):
            _sum_out(graph, rows, a, True, like, domain)
        if count & 1:
            _sum_out(graph, rows, count - 1, False, like, domain)
        earlier = size_at(graph, site, position - 1)
        source, end, at = AFTER, start, at - earlier
        count = count // earlier if position > 1 else 1


@inlined
def read_parameters(graph: Graph, site: Site, like: Any, domain: int) -> None:
    key = (site.table * 4 + domain) * 16 + width(like)
    size = site.states * site.states if site.states > 2 else field(graph, site.row, TABLE_SIZE)
    size = 1 << site.arity if site.states == 2 and kind_of(graph, site) == TABLE else size
    if graph.work[COPIED] != key:  # A shared table is there already.
        graph.work[COPIED] = key
        places = spaced(like, site.table, field(graph, site.row, TABLE_STEP))
        read_rows(graph, graph.tables, places, size, PARAMETERS, 0, size <= _MOST_FETCHED_AT_ONCE)
        for i in range(size if domain == LOGS else 0):
            put(graph, PARAMETERS, i, to_log(get(graph, PARAMETERS, i, like)))


@inlined
def factor_to_variable(graph: Graph, site: Site, like: Any, domain: int) -> None:
    """Write a factor's raw messages to FRESH, laid out like CAVITIES.

    message(x) = the sum or maximum, over the other variables, of the factor times their messages to it.
    """
    kind, work = kind_of(graph, site), field(graph, site.row, WORK)
    graph.work[DONE] += work * (_SLOWER_IN_LOGS if domain == LOGS else 1)
    if kind != CALLBACK:
        read_parameters(graph, site, like, domain)
    if kind <= TABLE:
        sum_product(graph, site, like, domain)
    elif kind == PARITY:
        parity_messages(graph, site, like, domain)
    elif kind == DISTANCE:
        distance_messages(graph, site, like, domain)
    elif kind != CALLBACK:
        automaton_messages(graph, site, like, domain)
    elif graph.prepared.size:
        states = offsets_at(graph, site, site.arity)[0]
        places = spaced(like, field(graph, site.row, PROGRAM) + site.factor * states, states)
        read_rows(graph, graph.prepared, places, states, FRESH, 0, False)
    else:
        call_back(graph.callback, site.row // GROUP_FIELDS, site.factor)
    if graph.masked.size:
        masked = gather(graph.masked, spaced(like, site.first, site.arity), 0)
        for i in range(offsets_at(graph, site, site.arity)[0]):
            put(graph, FRESH, i, if_less(0.0, masked, unit(domain), get(graph, FRESH, i, like)))
