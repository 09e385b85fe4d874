"""Messages of factors that have a rule instead of a table. Cavities and results are logs, laid end to end."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from raybp._numba.arithmetic import fill, log_add
from raybp._numba.compiling import helper, inlined
from raybp.arrays import Floats, Ints

TABLE, AUTOMATON, PARITY, DISTANCE, CALLBACK = range(5)


@inlined
def _plus(a: float, b: float, maximise: bool, logarithmic: bool) -> float:
    return max(a, b) if maximise else log_add(a, b) if logarithmic else a + b


@inlined
def _times(a: float, b: float, logarithmic: bool) -> float:
    return a + b if logarithmic else a * b


@helper
def automaton_messages(
    program: Ints,
    parameters: Floats,
    shape: Ints,
    cavities: Floats,
    maximise: bool,
    forward: Floats,
    backward: Floats,
    out: Floats,
) -> None:
    """Run an automaton (see AutomatonKind.automaton) forwards, then backwards, as on a hidden Markov model."""
    arity = shape.size
    hidden_starts, arcs = program[arity + 1 :], program[2 * arity + 3 :]
    fill(forward[: hidden_starts[arity + 1]], -np.inf)
    fill(backward[: hidden_starts[arity + 1]], -np.inf)
    forward[0], backward[hidden_starts[arity]], at = 0.0, 0.0, 0
    for step in range(2 * arity):
        returning = step >= arity
        position = 2 * arity - 1 - step if returning else step
        if returning:
            at -= shape[position]
            fill(out[at : at + shape[position]], -np.inf)
        for arc in range(4 * program[position], 4 * program[position + 1], 4):
            before, after = hidden_starts[position] + arcs[arc], hidden_starts[position + 1] + arcs[arc + 2]
            state, weight = at + arcs[arc + 1], parameters[arcs[arc + 3]] if arcs[arc + 3] >= 0 else 0.0
            if returning:
                out[state] = _plus(out[state], forward[before] + weight + backward[after], maximise, True)
                path = weight + cavities[state] + backward[after]
                backward[before] = _plus(backward[before], path, maximise, True)
            else:
                path = forward[before] + weight + cavities[state]
                forward[after] = _plus(forward[after], path, maximise, True)
        if not returning:
            at += shape[position]


@helper
def parity_messages(odd: bool, weights: Floats, out: Floats) -> None:
    """Sum-product in weights that peak at 1. Every sum keeps a term as large as one weight, so none underflows."""
    even_sum, odd_sum = (0.0, 1.0) if odd else (1.0, 0.0)
    for i in range(0, weights.size, 2):
        out[i], out[i + 1] = even_sum, odd_sum
        even_sum, odd_sum = (
            even_sum * weights[i] + odd_sum * weights[i + 1],
            odd_sum * weights[i] + even_sum * weights[i + 1],
        )
    even_sum, odd_sum = 1.0, 0.0
    for i in range(weights.size - 2, -1, -2):
        off, on = out[i] * even_sum + out[i + 1] * odd_sum, out[i + 1] * even_sum + out[i] * odd_sum
        out[i], out[i + 1] = np.log(off), np.log(on)
        even_sum, odd_sum = (
            even_sum * weights[i] + odd_sum * weights[i + 1],
            odd_sum * weights[i] + even_sum * weights[i + 1],
        )


@helper
def distance_message(
    parameters: Floats, cavity: Floats, maximise: bool, logarithmic: bool, tails: Floats, out: Floats
) -> None:
    """Write the message through (near, slope, reach, far), from a cavity of weights or logs.

    Each side's window of near states is the tail of one block and the head of the next, so it is never
    found by subtracting, which would lose small weights.
    """
    size, reach = out.size, int(parameters[2])
    near, decay, far = parameters[0], -parameters[1], parameters[3]
    nothing, unit = (-np.inf, 0.0) if logarithmic else (0.0, 1.0)
    if not logarithmic:
        near, decay, far = np.exp(near), np.exp(decay), np.exp(far)
    for s in range(size):
        out[s] = _times(near, cavity[s], logarithmic)
    for side in range(2):
        first, step = (size - 1, -1) if side else (0, 1)
        beyond = nothing
        for t in range(reach + 1, size):
            beyond = _plus(beyond, cavity[first + step * (t - reach - 1)], maximise, logarithmic)
            at = first + step * t
            out[at] = _plus(out[at], _times(far, beyond, logarithmic), maximise, logarithmic)
        for block in range(0, size - 1 if reach else 0, reach if reach else 1):
            head, power, length = nothing, unit, min(reach, size - 1 - block)
            for i in range(length):
                power = _times(power, decay, logarithmic)
                head = _plus(head, cavity[first + step * (block + i)], maximise, logarithmic)
                head = _times(head, decay, logarithmic)
                window = head
                if block and i + 1 < reach:
                    window = _plus(head, _times(tails[i + 1], power, logarithmic), maximise, logarithmic)
                s = first + step * (block + i + 1)
                out[s] = _plus(out[s], _times(near, window, logarithmic), maximise, logarithmic)
            tail, power = nothing, unit
            for i in range(length - 1, -1, -1):
                power = _times(power, decay, logarithmic)
                term = _times(cavity[first + step * (block + i)], power, logarithmic)
                tail = _plus(tail, term, maximise, logarithmic)
                tails[i] = tail
    if not logarithmic:
        for s in range(size):
            out[s] = np.log(out[s])


@intrinsic
def call_back(_: Any, address: Any, group: Any, factor: Any) -> Any:
    """Call void(int64, int64) at an address. Unlike a function argument, this leaves the kernel cacheable."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * 2)
        builder.call(builder.inttoptr(arguments[0], kind.as_pointer()), arguments[1:])

    return types.void(types.int64, types.int64, types.int64), generate
