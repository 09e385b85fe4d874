"""Messages between a variable's home and its mirrors. A link acts as a factor that makes its two ends equal.

`value` is where a link's messages start in Graph.messages. They follow the order of `variables`.
"""

import numpy as np

from raybp._numba.arithmetic import log_add
from raybp._numba.compiling import inlined, kernel
from raybp._numba.lanes import prefetch
from raybp._numba.vectors import larger, smaller
from raybp.arrays import Flags, Floats, ReadFloats, ReadInts
from raybp.methods.loopy.kernels.beliefs import replace_message, slots_of, state_log, states_of
from raybp.methods.loopy.kernels.domains import COMPRESSED, TRUSTED, is_within, loaded, stored
from raybp.methods.loopy.kernels.graph import Graph, exact_domain

_NOISE, _AHEAD = 1e-14, 48
_u = np.uint64


@inlined
def write_cavity(graph: Graph, slot: int, count: int, value: int, out: Floats, at: int) -> None:
    """Write belief / message in the stored form, peaking at 1."""
    plain, high, domain = not graph.maximise, 0.0, exact_domain(graph)
    for i in range(count if plain else 0):
        belief, own = graph.beliefs[_u(slot + i)], graph.messages[_u(value + i)]
        out[_u(at + i)], high = belief / own, larger(high, belief / own)
        plain &= is_within(belief, TRUSTED) & is_within(own, TRUSTED)
    if plain:
        scale = 1.0 / high if count > 1 else 1.0
        for i in range(count):
            out[_u(at + i)] *= scale
        return
    high = -np.inf
    for i in range(count):
        own = loaded(domain, graph.messages[value + i])
        finite = abs(own) < np.inf
        out[at + i] = loaded(domain, (graph.beliefs if finite else graph.spared)[slot + i]) - (
            own if finite else 0.0
        )
        high = max(high, out[at + i])
    for i in range(count):
        out[at + i] = stored(domain, out[at + i] - (high if count > 1 and high > -np.inf else 0.0))


@inlined
def _prefetch_for(
    graph: Graph, variables: ReadInts, index: int, value: int, values: ReadFloats, at: int
) -> None:
    """A round has pushed all of these out of the cache."""
    prefetch(graph.beliefs, slots_of(graph, variables[_u(min(index + _AHEAD, variables.size - 1))])[0] + 1)
    prefetch(graph.messages, value + 4 * _AHEAD)
    prefetch(values, at + 4 * _AHEAD)


@inlined
def _send(graph: Graph, variables: ReadInts, value: int, out: Floats, common: int) -> None:
    at = 0
    for index, variable in enumerate(variables):
        slot, count = (variable * common, common) if common else slots_of(graph, variable)
        _prefetch_for(graph, variables, index, value + at, out, at)
        write_cavity(graph, slot, count, value + at, out, at)
        at += count


@kernel
def send(graph: Graph, variables: ReadInts, value: int, out: Floats) -> None:
    """Write what these variables tell the other end: each belief, without the message from there."""
    if graph.common_size == 2:  # With a constant number of slots, the loops over them go.
        _send(graph, variables, value, out, 1)
    elif graph.common_size == 3:
        _send(graph, variables, value, out, 3)
    else:
        _send(graph, variables, value, out, 0)


@inlined
def _receive(
    graph: Graph, variables: ReadInts, value: int, heard: ReadFloats, changed: Flags, common: int
) -> None:
    at = 0
    for index, variable in enumerate(variables):
        (slot, count), differs = (variable * common, common) if common else slots_of(graph, variable), False
        _prefetch_for(graph, variables, index, value + at, heard, at)
        for i in range(at, at + count):
            old, new = graph.messages[_u(value + i)], heard[_u(i)]
            differs |= abs(new - old) > _NOISE * smaller(smaller(abs(old), abs(new)), 1 / COMPRESSED)
        changed[_u(index)] = differs
        replace_message(graph, slot, count, value + at, heard, at)
        at += count


@kernel
def receive(graph: Graph, variables: ReadInts, value: int, heard: ReadFloats, changed: Flags) -> None:
    """Store the other end's messages, and flag the variables where they differ by more than rounding."""
    if graph.common_size == 2:
        _receive(graph, variables, value, heard, changed, 1)
    elif graph.common_size == 3:
        _receive(graph, variables, value, heard, changed, 3)
    else:
        _receive(graph, variables, value, heard, changed, 0)


@kernel
def bethe_term(graph: Graph, variables: ReadInts, value: int, sent: Floats) -> float:
    """Return a link's term of the Bethe log Z: less the log of the sum of its two messages' product."""
    at, term, domain = 0, 0.0, exact_domain(graph)
    for variable in variables:
        size, mass = states_of(graph, variable)[1], -np.inf
        for state in range(size):
            heard = state_log(domain, graph.messages, value + at, size, state)
            mass = log_add(mass, heard + state_log(domain, sent, at, size, state))
        at, term = at + slots_of(graph, variable)[1], term - mass if mass > -np.inf else mass
    return term
