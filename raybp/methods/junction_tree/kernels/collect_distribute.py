"""Message passing on a tree of nodes, each a clique, a factor or a variable.

A node that has heard from all neighbours but one sends to that one. A node that has heard from all
computes its belief once and divides each neighbour's message out, so a hub costs its degree, not the
square. Where the message divided out is zero, so is the reply: the neighbour's belief is zero there
whatever is sent.
"""

from typing import Any, NamedTuple

import numpy as np

from raybp._numba.arithmetic import LINEAR_RANGE, fill
from raybp._numba.compiling import by_reference, helper, inlined, kernel, view
from raybp.arrays import Flags, Floats, Ints, Longs, ReadInts
from raybp.methods.junction_tree.kernels.contraction import contract
from raybp.methods.junction_tree.kernels.operands import Scratch, add_operand
from raybp.methods.junction_tree.kernels.tables import (
    HEADER,
    Tables,
    entries_of,
    holds_logs,
    normalise_table,
    write_probabilities,
)

# Starting a product at 2**896 doubles the range that the linear domain can hold.
_SCALE = 2.0**896
_SCALED_RANGE = 1300.0

COLLECT, COLLECT_DISTRIBUTE, DATAFLOW = range(3)
HEAD, TAIL, FINISHED, UPDATES, OUTGOING, WORK = range(6)
REMOTE = -1
SLOWER_IN_LOGS = 16  # So that a step takes about as long in either domain.


@by_reference
class Nodes(NamedTuple):
    """A shard's nodes. A port joins a node to a neighbour; the parent's, if any, is a node's last."""

    scope_starts: Longs
    scopes: Ints
    local_starts: Longs
    local_tables: Ints  # Factors and likelihoods.
    report_starts: Longs
    report_tables: Ints
    port_starts: Longs
    port_in: Ints
    port_out: Ints
    port_node: Ints  # The neighbour, or REMOTE.
    has_parent: Flags
    counts_updates: Flags


@by_reference
class Pass(NamedTuple):
    """The progress of one pass. A table is enabled if it is unmasked, wanted, or a message already sent."""

    enabled: Flags
    maximises: Flags
    pending_count: Ints  # Neighbours not yet heard from.
    finished: Flags
    reusable: Flags  # Whether a node's message to its parent, left from the last pass, still holds.
    queue: Ints
    outgoing: Ints  # Ports that were sent on and that the caller has not yet seen.
    counters: Longs


def new_pass(tables: int, nodes: int, ports: int) -> Pass:
    return Pass(
        enabled=np.zeros(tables, np.bool_),
        maximises=np.zeros(nodes, np.bool_),
        pending_count=np.empty(nodes, np.int32),
        finished=np.empty(nodes, np.bool_),
        reusable=np.zeros(nodes, np.bool_),
        queue=np.empty(2 * nodes, np.int32),
        outgoing=np.empty(ports, np.int32),
        counters=np.zeros(6, np.int64),
    )


class Firing(NamedTuple):
    """One node's contraction: `inputs` operands are read, the rest written, `replies` by division."""

    node: int
    port: int
    inputs: int
    replies: int
    operands: int
    log_scale: float
    scale: float
    logarithmic: bool
    work: int


@inlined
def gather_inputs(
    tables: Tables, nodes: Nodes, enabled: Flags, scratch: Scratch, node: int, skipped_port: int
) -> tuple[int, float, float, bool]:
    """List a node's inputs. Return their count and log scale, the scale, and whether logs are needed."""
    count = 0
    for i in range(nodes.local_starts[node], nodes.local_starts[node + 1]):
        if enabled[nodes.local_tables[i]]:
            count = add_operand(tables, scratch, count, nodes.local_tables[i])
    for port in range(nodes.port_starts[node], nodes.port_starts[node + 1]):
        if port != skipped_port:
            count = add_operand(tables, scratch, count, nodes.port_in[port])
    log_scale, log_range, widest = 0.0, 0.0, 0.0
    for i in range(count):
        start = tables.starts[scratch.operands[i]]
        log_scale += tables.arena[start]
        log_range += tables.arena[start + 1]
        widest = max(widest, tables.arena[start + 1])
    logarithmic = widest > LINEAR_RANGE or log_range > _SCALED_RANGE
    if logarithmic or log_range <= LINEAR_RANGE:
        return count, log_scale, 1.0, logarithmic
    return count, log_scale - np.log(_SCALE), _SCALE, False


@view
def scope_of(nodes: Nodes, node: int) -> Ints:
    return nodes.scopes[nodes.scope_starts[node] : nodes.scope_starts[node + 1]]


@inlined
def _may_fire(nodes: Nodes, run: Pass, node: int, schedule: int) -> bool:
    pending = run.pending_count[node]
    return pending == 0 or (pending == 1 and (nodes.has_parent[node] or schedule == DATAFLOW))


@inlined
def _hear(nodes: Nodes, run: Pass, node: int, schedule: int, in_order: bool) -> None:
    run.pending_count[node] -= 1
    if not in_order and _may_fire(nodes, run, node, schedule):
        run.queue[run.counters[TAIL]] = node
        run.counters[TAIL] += 1


@inlined
def _send(nodes: Nodes, run: Pass, port: int, schedule: int, in_order: bool) -> None:
    run.enabled[nodes.port_out[port]] = True
    run.outgoing[run.counters[OUTGOING]] = port
    run.counters[OUTGOING] += 1
    if nodes.port_node[port] != REMOTE:
        _hear(nodes, run, nodes.port_node[port], schedule, in_order)


@inlined
def _begin(nodes: Nodes, run: Pass, count: int, schedule: int, in_order: bool) -> None:
    for i in range(run.counters.size):
        run.counters[i] = 0
    for port in range(nodes.port_starts[count]):
        run.enabled[nodes.port_in[port]] = run.enabled[nodes.port_out[port]] = False
    for node in range(count):
        run.pending_count[node] = nodes.port_starts[node + 1] - nodes.port_starts[node]
        run.finished[node] = False
        if in_order or _may_fire(nodes, run, node, schedule):
            run.queue[run.counters[TAIL]] = node
            run.counters[TAIL] += 1


@inlined
def collect(tables: Tables, nodes: Nodes, scratch: Scratch, port: int, count: int) -> int:
    """Make the message on `port` a node's one output, and return the new count of operands.

    message(separator) = the sum or maximum, over the node's other variables, of its own tables times the
    messages from all its other neighbours.
    """
    return add_operand(tables, scratch, count, nodes.port_out[port])


@inlined
def distribute(tables: Tables, nodes: Nodes, run: Pass, scratch: Scratch, node: int, count: int) -> int:
    """Make each message that a node has yet to send an output, and return the new count of operands.

    message(separator) = the node's belief, marginalised onto the separator, over the message that came that way.
    """
    for port in range(nodes.port_starts[node], nodes.port_starts[node + 1]):
        if not run.enabled[nodes.port_out[port]]:
            count = add_operand(tables, scratch, count, nodes.port_out[port])
    return count


@inlined
def _prepare(tables: Tables, nodes: Nodes, run: Pass, scratch: Scratch, node: int, schedule: int) -> Firing:
    """List a node's inputs and outputs. It collects if a neighbour is still silent, and otherwise distributes."""
    port = -1
    if run.pending_count[node]:
        port = nodes.port_starts[node + 1] - 1
        while run.enabled[nodes.port_in[port]]:
            port -= 1
        if run.reusable[node]:
            return Firing(node, port, 0, 0, 0, 0.0, 0.0, False, 0)
    inputs, log_scale, scale, logarithmic = gather_inputs(tables, nodes, run.enabled, scratch, node, port)
    distributes = port < 0 and schedule != COLLECT
    count = distribute(tables, nodes, run, scratch, node, inputs) if distributes else inputs
    replies = count - inputs
    if port >= 0:
        count = collect(tables, nodes, scratch, port, count)
    else:
        for i in range(nodes.report_starts[node], nodes.report_starts[node + 1]):
            if run.enabled[nodes.report_tables[i]]:
                count = add_operand(tables, scratch, count, nodes.report_tables[i])
    for i in range(inputs, count):
        fill(entries_of(tables, scratch.operands[i]), -np.inf if logarithmic else 0.0)
    return Firing(node, port, inputs, replies, count, log_scale, scale, logarithmic, 0)


@inlined
def _with_work(firing: Firing, work: int) -> Firing:
    node, port, inputs, replies, operands, log_scale, scale, logarithmic, _ = firing
    return Firing(node, port, inputs, replies, operands, log_scale, scale, logarithmic, work)


@helper
def _divide(entries: Floats, divisor: Floats, logarithmic: bool, divisor_logs: bool) -> None:
    if logarithmic:
        for i in range(entries.size):
            if entries[i] > -np.inf:
                entries[i] -= divisor[i] if divisor_logs else np.log(divisor[i])
    else:
        for i in range(entries.size):
            entries[i] /= divisor[i] if divisor[i] > 0.0 else 1.0


@inlined
def _complete(
    tables: Tables, nodes: Nodes, run: Pass, scratch: Scratch, firing: Firing, schedule: int, in_order: bool
) -> None:
    """Turn a firing's raw outputs into tables, and send those that are messages."""
    node = firing.node
    port = firing.port if firing.port >= 0 else nodes.port_starts[node]
    for i in range(firing.inputs, firing.operands):
        table, log_scale = scratch.operands[i], firing.log_scale
        entries = entries_of(tables, table)
        is_reply = i < firing.inputs + firing.replies
        if is_reply:
            while nodes.port_out[port] != table:
                port += 1
            heard = nodes.port_in[port]
            _divide(entries, entries_of(tables, heard), firing.logarithmic, holds_logs(tables, heard))
            if log_scale > -np.inf:
                log_scale -= tables.arena[tables.starts[heard]]
        start = tables.starts[table]
        normalise_table(tables.arena[start : start + HEADER], entries, log_scale, firing.logarithmic)
        if is_reply or firing.port >= 0:
            run.counters[UPDATES] += nodes.counts_updates[node]
            _send(nodes, run, port, schedule, in_order)
    if firing.port >= 0 and firing.operands:
        run.reusable[node] = schedule != DATAFLOW and not in_order
        if nodes.port_node[port] != REMOTE:
            run.reusable[nodes.port_node[port]] = False
    elif firing.port >= 0:
        _send(nodes, run, port, schedule, in_order)
    if firing.port < 0 or schedule == COLLECT:
        run.finished[node] = True
        run.counters[FINISHED] += 1
    run.counters[WORK] += firing.work + 100


@helper
def _advance(
    tables: Tables,
    nodes: Nodes,
    run: Pass,
    scratch: Scratch,
    schedule: int,
    in_order: bool,
    budget: int,
    large: int,
    firing: Firing,
) -> Firing:
    stop = run.counters[WORK] + budget
    while True:
        if firing.node >= 0:
            _complete(tables, nodes, run, scratch, firing, schedule, in_order)
        firing = Firing(-1, 0, 0, 0, 0, 0.0, 0.0, False, 0)
        if run.counters[HEAD] == run.counters[TAIL] or run.counters[WORK] >= stop:
            return firing
        node = np.int64(run.queue[run.counters[HEAD]])
        if not _may_fire(nodes, run, node, schedule):
            return firing
        run.counters[HEAD] += 1
        if run.finished[node]:
            continue
        firing = _prepare(tables, nodes, run, scratch, node, schedule)
        if firing.operands > firing.inputs:
            slowdown = SLOWER_IN_LOGS if firing.logarithmic else 1
            too_much, scope = (large + slowdown - 1) // slowdown, scope_of(nodes, node)
            how = firing.scale, run.maximises[node], firing.logarithmic
            work = contract(tables, scratch, scope, firing.inputs, firing.operands, *how, too_much)
            firing, stop = _with_work(firing, work), stop - work * (slowdown - 1)
            if work >= too_much:
                return firing


NO_FIRING = Firing(-1, 0, 0, 0, 0, 0.0, 0.0, False, 0)


@kernel
def begin(nodes: Nodes, run: Pass, schedule: int, in_order: bool) -> None:
    """Start a pass. `in_order` fires nodes strictly by number, which lets messages share memory."""
    _begin(nodes, run, run.pending_count.size, schedule, in_order)


@kernel
def hear(nodes: Nodes, run: Pass, receivers: ReadInts, schedule: int, in_order: bool) -> None:
    """Note that a message from another shard has reached each of `receivers`."""
    for node in receivers:
        _hear(nodes, run, node, schedule, in_order)


@kernel
def advance(
    tables: Tables,
    nodes: Nodes,
    run: Pass,
    scratch: Scratch,
    schedule: int,
    in_order: bool,
    budget: int,
    large: int,
    contracted: Firing,
) -> tuple[Any, ...]:
    """Complete `contracted`, then fire ready nodes until `budget` work is done.

    A firing of `large` work or more is returned instead, for the caller to contract in pieces and pass back.
    """
    return _advance(tables, nodes, run, scratch, schedule, in_order, budget, large, contracted)[:]


@kernel
def read_probabilities(tables: Tables, wanted: ReadInts, out: Floats) -> None:
    """Write the wanted tables, normalised, one after another."""
    at = 0
    for table in wanted:
        entries = entries_of(tables, table)
        write_probabilities(entries, holds_logs(tables, table), out[at:])
        at += entries.size


@inlined
def pass_whole_tree(
    tables: Tables, nodes: Nodes, run: Pass, scratch: Scratch, count: int, unsent: int, budget: int
) -> bool:
    """Collect and distribute on the first `count` nodes, and return whether `budget` work was enough.

    A port whose outgoing table is `unsent` gets no reply.
    """
    schedule, in_order = np.int64(COLLECT_DISTRIBUTE), np.bool_(False)
    for node in range(count):
        run.reusable[node] = False
    _begin(nodes, run, count, schedule, in_order)
    run.enabled[unsent] = True
    idle = Firing(-1, 0, 0, 0, 0, 0.0, 0.0, False, 0)
    left = _advance(tables, nodes, run, scratch, schedule, in_order, budget, budget, idle)
    return left.node < 0 and run.counters[HEAD] == run.counters[TAIL]
