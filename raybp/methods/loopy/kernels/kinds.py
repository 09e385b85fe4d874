"""Messages of factors that have a rule instead of a table: from the rows of CAVITIES and PARAMETERS to FRESH."""

from typing import Any

import numpy as np
from llvmlite import ir

from raybp._numba.compiling import compact_helper, inlined
from raybp._numba.deferred import intrinsic, types
from raybp._numba.vectors import filled
from raybp.methods.loopy.kernels.domains import plus, times, unit, zero
from raybp.methods.loopy.kernels.graph import (
    AFTER,
    BEFORE,
    CAVITIES,
    FRESH,
    PARAMETERS,
    PROGRAM,
    Graph,
    Site,
    field,
    get,
    put,
    size_at,
)

NEAR, DECAY, REACH, FAR = range(4)


@inlined
def _add_to(graph: Graph, domain: int, section: int, row: int, term: Any) -> None:
    put(graph, section, row, plus(domain, get(graph, section, row, term), term))


@compact_helper
def automaton_messages(graph: Graph, site: Site, like: Any, domain: int) -> None:
    """Run an automaton (see AutomatonKind.automaton) forwards, then backwards, as on a hidden Markov model."""
    arity, program, nothing = site.arity, graph.programs[field(graph, site.row, PROGRAM) :], zero(domain)
    hidden_starts, arcs, at = program[arity + 1 :], program[2 * arity + 3 :], 0
    for hidden in range(hidden_starts[arity + 1]):
        put(graph, BEFORE, hidden, filled(like, nothing if hidden else unit(domain)))
        put(graph, AFTER, hidden, filled(like, unit(domain) if hidden == hidden_starts[arity] else nothing))
    for step in range(2 * arity):
        returning = step >= arity
        position = 2 * arity - 1 - step if returning else step
        if returning:
            at -= size_at(graph, site, position)
            for state in range(at, at + size_at(graph, site, position)):
                put(graph, FRESH, state, filled(like, nothing))
        for arc in range(4 * program[position], 4 * program[position + 1], 4):
            before, after = hidden_starts[position] + arcs[arc], hidden_starts[position + 1] + arcs[arc + 2]
            state, parameter = at + arcs[arc + 1], np.int64(arcs[arc + 3])
            weight = get(graph, PARAMETERS, parameter, like) if parameter >= 0 else filled(like, unit(domain))
            forward, cavity = get(graph, BEFORE, before, like), get(graph, CAVITIES, state, like)
            if returning:
                weight = times(domain, weight, get(graph, AFTER, after, like))
                _add_to(graph, domain, FRESH, state, times(domain, weight, forward))
                _add_to(graph, domain, AFTER, before, times(domain, weight, cavity))
            else:
                _add_to(graph, domain, BEFORE, after, times(domain, times(domain, weight, forward), cavity))
        if not returning:
            at += size_at(graph, site, position)


@inlined
def _add_bit(domain: int, even: Any, odd: Any, off: Any, on: Any) -> Any:
    """Return the weights of an even and of an odd sum, after adding one more bit."""
    return (
        plus(domain, times(domain, even, off), times(domain, odd, on)),
        plus(domain, times(domain, odd, off), times(domain, even, on)),
    )


@inlined
def parity_messages(graph: Graph, site: Site, like: Any, domain: int) -> None:
    """message(x) = the weight with which the other bits give the sum that the check needs, given x."""
    even, odd = get(graph, PARAMETERS, 0, like), get(graph, PARAMETERS, 1, like)
    for i in range(0, 2 * site.arity, 2):
        put(graph, FRESH, i, even)
        put(graph, FRESH, i + 1, odd)
        even, odd = _add_bit(
            domain, even, odd, get(graph, CAVITIES, i, like), get(graph, CAVITIES, i + 1, like)
        )
    even, odd = filled(like, unit(domain)), filled(like, zero(domain))
    for i in range(2 * site.arity - 2, -1, -2):
        off, on = _add_bit(domain, even, odd, get(graph, FRESH, i, like), get(graph, FRESH, i + 1, like))
        put(graph, FRESH, i, off)
        put(graph, FRESH, i + 1, on)
        even, odd = _add_bit(
            domain, even, odd, get(graph, CAVITIES, i, like), get(graph, CAVITIES, i + 1, like)
        )


@inlined
def reach_of(graph: Graph, site: Site) -> int:
    return int(graph.tables[site.table + REACH])


@inlined
def distance_messages(graph: Graph, site: Site, like: Any, domain: int) -> None:
    """message(s) = the sum over t of cavity(t) * (near * decay**|s - t| if |s - t| <= reach, else far), each way.

    Each side's window of near states is the tail of one block and the head of the next, so it is never
    found by subtracting, which would lose small weights. All lanes have the same reach.
    """
    size, reach = size_at(graph, site, 0), reach_of(graph, site)
    near, decay = get(graph, PARAMETERS, NEAR, like), get(graph, PARAMETERS, DECAY, like)
    far, nothing = get(graph, PARAMETERS, FAR, like), filled(like, zero(domain))
    for s in range(2 * size):
        put(
            graph,
            FRESH,
            s,
            times(domain, near, get(graph, CAVITIES, s + size if s < size else s - size, like)),
        )
    for sweep in range(4):
        start, step = (size - 1, -1) if sweep & 1 else (0, 1)
        source, out = (start, size + start) if sweep & 2 else (size + start, start)
        beyond = nothing
        for t in range(reach + 1, size):
            beyond = plus(domain, beyond, get(graph, CAVITIES, source + step * (t - reach - 1), like))
            _add_to(graph, domain, FRESH, out + step * t, times(domain, far, beyond))
        for block in range(0, size - 1 if reach else 0, max(reach, 1)):
            head, power, length = nothing, filled(like, unit(domain)), min(reach, size - 1 - block)
            for i in range(length):
                cavity = get(graph, CAVITIES, source + step * (block + i), like)
                power = times(domain, power, decay)
                window = head = times(domain, plus(domain, head, cavity), decay)
                if block and i + 1 < reach:
                    window = plus(domain, head, times(domain, get(graph, BEFORE, i + 1, like), power))
                _add_to(graph, domain, FRESH, out + step * (block + i + 1), times(domain, near, window))
            tail, power = nothing, filled(like, unit(domain))
            for i in range(length - 1, -1, -1):
                power = times(domain, power, decay)
                cavity = get(graph, CAVITIES, source + step * (block + i), like)
                tail = plus(domain, tail, times(domain, cavity, power))
                put(graph, BEFORE, i, tail)


@intrinsic
def call_back(_: Any, address: Any, group: Any, factor: Any) -> Any:
    """Call void(int64, int64) at an address. Unlike a function argument, this leaves the kernel cacheable."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * 2)
        builder.call(builder.inttoptr(arguments[0], kind.as_pointer()), arguments[1:])

    return types.void(types.int64, types.int64, types.int64), generate
