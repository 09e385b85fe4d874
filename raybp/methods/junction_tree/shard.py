"""The commands of a shard that holds part of a tree."""

from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from raybp import tuning
from raybp._numba.arithmetic import LINEAR_RANGE
from raybp.arrays import Floats, Ints, Longs, find_sorted, log, row_of_each, spans, starts_of, take_rows
from raybp.methods.junction_tree.kernels import collect_distribute
from raybp.methods.junction_tree.kernels.collect_distribute import (
    OUTGOING,
    REMOTE,
    UPDATES,
    WORK,
    Nodes,
    new_pass,
)
from raybp.methods.junction_tree.kernels.contraction import new_scratch
from raybp.methods.junction_tree.kernels.operands import FREE, Scratch
from raybp.methods.junction_tree.kernels.tables import HEADER, Tables, write_tables
from raybp.methods.junction_tree.parallel_contraction import contract_in_pieces
from raybp.methods.junction_tree.part import TreePart
from raybp.model import FactorGroup
from raybp.model.query import Query
from raybp.runtime.shard import Mailbox, SentMessage, Shard, Steps


@dataclass(frozen=True)
class PassSettings:
    schedule: int
    reduction: str = "sum"  # Or "max", or "mixed" for marginal MAP.
    wanted: Ints | None = None  # Variables whose marginals to return; None for all.
    records_messages: bool = False


@dataclass(frozen=True)
class PassResult:
    log_total: float  # Of the roots that this shard holds.
    variables: Ints
    probabilities: Floats
    requested: dict[int, Floats]


@dataclass(frozen=True)
class Choices:
    """States chosen for the variables that a shard is the top of, in the order of choosing."""

    variables: Ints
    states: Ints  # (variables, rows)
    ranks: Ints  # Sorting all shards' variables by rank, stably, puts each after those it depends on.
    log_regrets: Floats  # Per state: how far the best assignment with it falls below the chosen one.


def _writable(array: Any) -> Any:
    return array if array.flags.writeable else array.copy()


class TreeShard(Shard):
    """Holds whole subtrees. Messages towards the root outlast a query, for the next one to reuse."""

    def __init__(self, index: int, part: TreePart) -> None:
        super().__init__(index, part)
        # A kernel's one signature cannot take read-only arrays, as Ray delivers them, inside a tuple.
        nodes = Nodes(*map(_writable, part.nodes))
        self._part = part = replace(part, nodes=nodes)
        layout = (part.table_starts, part.table_scope_starts, part.table_variables, part.cardinalities)
        self._tables = Tables(np.empty(part.arena_size), *map(_writable, layout))
        self.set_tables(self.mail, part.groups)
        self._first = part.first_table
        self._remote_ports = np.flatnonzero(nodes.port_node == REMOTE)
        edges = part.edge_ids[part.port_edges[self._remote_ports]]
        self._port_of_edge = dict(zip(edges.tolist(), self._remote_ports.tolist(), strict=True))
        self._run = new_pass(part.table_sizes.size, part.node_ids.size, part.port_edges.size)
        self._scratches = [self._new_scratch()]  # The other threads get theirs with the first large clique.
        self._states = np.full(part.variable_ids.size, FREE, np.int32)
        self._weighted = np.empty(0, np.int64)

    def set_tables(self, mail: Mailbox, groups: list[tuple[FactorGroup, Longs]]) -> None:
        for group, starts in groups:
            write_tables(self._tables.arena, starts, group.values.reshape(-1), group.logarithmic)
        self._reduction = ""  # No message can be reused.

    def pass_messages(self, mail: Mailbox, query: Query, settings: PassSettings) -> Steps[PassResult]:
        """Lay the query over the tables, then collect and, if the schedule says so, distribute."""
        part, nodes, run, counters = self._part, self._part.nodes, self._run, self._run.counters
        wanted = self._apply(query, settings)
        schedule, in_order = settings.schedule, part.frees_messages
        large = tuning.TREE_WORK_FOR_THREADS if part.threads > 1 else tuning.TREE_WORK_PER_PIECE
        # Small steps let a trace read each message before its memory is reused.
        budget = 1 if settings.records_messages else tuning.TREE_WORK_PER_STEP
        collect_distribute.begin(nodes, run, schedule, in_order)
        firing, posted, reported = collect_distribute.NO_FIRING, 0, 0
        while counters[collect_distribute.FINISHED] < part.node_ids.size and not mail.interrupted:
            self._read_mail(mail, schedule)
            before, scratch = counters[WORK], self._scratches[0]
            arguments = self._tables, nodes, run, scratch, schedule, in_order, budget, large, firing
            firing = collect_distribute.Firing(*collect_distribute.advance(*arguments))
            sent = run.outgoing[posted : counters[OUTGOING]]
            self._post(mail, sent, settings.records_messages)
            posted = counters[OUTGOING]
            mail.status.updates = int(counters[UPDATES])
            mail.status.work = float(counters[WORK])
            if firing.node >= 0:
                if mail.outbox or counters[WORK] > reported + tuning.TREE_WORK_PER_STEP:
                    yield float(counters[WORK] - reported) / tuning.WORK_PER_UPDATE
                    reported = counters[WORK]
                scope = nodes.scopes[nodes.scope_starts[firing.node] : nodes.scope_starts[firing.node + 1]]
                maximise = bool(run.maximises[firing.node])
                tables, sizes = self._tables, part.table_sizes
                self._scratches += [self._new_scratch() for _ in range(len(self._scratches), part.threads)]
                for pause in contract_in_pieces(tables, sizes, self._scratches, scope, firing, maximise):
                    yield pause
                    if mail.interrupted:
                        break
            elif counters[WORK] > before:
                yield float(counters[WORK] - reported) / tuning.WORK_PER_UPDATE
                reported = counters[WORK]
            else:
                yield None
        totals = self._tables.arena[part.table_starts[self._first["totals"] : self._first["requested"]]]
        if mail.interrupted:
            return PassResult(0.0, part.variable_ids[:0], np.empty(0), {})
        asked = np.arange(self._first["requested"], self._first["up"])
        values, starts = self._read(asked), starts_of(part.table_sizes[asked]).tolist()
        pairs = zip(part.requested_ids.tolist(), pairwise(starts), strict=True)
        requested = {i: values[start:stop] for i, (start, stop) in pairs}
        marginals = self._read(self._first["marginals"] + wanted)
        return PassResult(float(totals.sum()), part.variable_ids[wanted], marginals, requested)

    def choose(
        self, mail: Mailbox, numbers: range, seed: int, forced: tuple[Ints, Ints], regrets: bool
    ) -> Steps[Choices]:
        """After collecting, choose these assignments from the roots down, given the `forced` states."""
        from raybp.methods.junction_tree.kernels import backtracking

        part, nodes, rows = self._part, self._part.nodes, len(numbers)
        start = self._states.copy()
        found, local = find_sorted(part.variable_ids, forced[0])
        start[local] = forced[1][found]
        states = np.repeat(start, rows).reshape(-1, rows)
        slots = 1 << rows.bit_length() + 1 if rows > 1 else 2
        draws = backtracking.Draws(
            states.reshape(-1),
            part.variable_ids.copy(),
            np.arange(self._first["marginals"], self._first["totals"], dtype=np.int32),
            np.empty(slots, np.int64),
            np.empty(slots, np.int32),
            np.empty(rows, np.int32),
            np.empty(part.cardinalities.max(initial=1)),
        )
        active = self._run.maximises if self._reduction == "mixed" else np.ones(part.node_ids.size, np.bool_)
        is_upward = nodes.port_out[self._remote_ports] < self._first["down"]
        upward, downward = self._remote_ports[is_upward], self._remote_ports[~is_upward]
        # A shard's subtrees may hang below one another's, so it goes down only as far as it has heard.
        unheard = set(part.port_owners[upward].tolist())
        below = sorted(zip(part.port_owners[downward].tolist(), downward.tolist(), strict=True))
        top = part.node_ids.size
        while top > 0:
            for envelope in mail.take("states"):
                edges, values = envelope.arrays
                ports = [self._port_of_edge[edge] for edge in edges.tolist()]
                states[self._separators(ports)] = values
                unheard.difference_update(part.port_owners[ports].tolist())
            bottom = max(max(unheard, default=-1) + 1, top - max(1, 2**17 // rows))
            if bottom == top:
                yield None
                continue
            order = np.arange(top - 1, bottom - 1, -1, dtype=np.int32)
            scratch = self._scratches[0]
            visited = order[active[order]]
            backtracking.choose(self._tables, nodes, self._run, scratch, draws, visited, seed, numbers.start)
            by_shard = defaultdict(list)
            while below and below[-1][0] >= bottom:
                port = below.pop()[1]
                by_shard[part.port_shards[port]].append(port)
            for shard, ports in by_shard.items():
                edges = part.edge_ids[part.port_edges[ports]]
                mail.send(shard, "states", edges, states[self._separators(ports)])
            yield float(order.size * rows)
            top = bottom
        self._scratches[0].states[:] = self._states
        return self._choices(states, start, upward, regrets)

    def _new_scratch(self) -> Scratch:
        part, nodes = self._part, self._part.nodes
        operands = nodes.local_starts + nodes.report_starts + 2 * nodes.port_starts
        return new_scratch(
            np.empty(part.variable_ids.size, np.int32),
            int((operands[1:] - operands[:-1]).max(initial=0)) + 1,
            int((nodes.scope_starts[1:] - nodes.scope_starts[:-1]).max(initial=0)),
            int(part.cardinalities.max(initial=1)),
        )

    def _apply(self, query: Query, settings: PassSettings) -> Longs:
        """Lay the query over the tables, and return the local variables whose marginals are wanted here."""
        part, first, enabled = self._part, self._first, self._run.enabled
        states = np.where(part.cardinalities > 1, FREE, 0).astype(np.int32)
        found, local = find_sorted(part.variable_ids, query.fixed)
        states[local] = query.states[found]
        unmasked = np.ones(part.factor_ids.size, np.bool_)
        unmasked[find_sorted(part.factor_ids, query.masked)[1]] = False
        found, weighted = find_sorted(part.variable_ids, query.weighted)
        found, weighted = found[part.is_home[weighted]], weighted[part.is_home[weighted]]
        self._forget_messages(states, unmasked, weighted, settings)
        self._states, self._weighted, self._reduction = states, weighted, settings.reduction
        self._scratches[0].states[:] = states
        mixed = settings.reduction == "mixed"
        self._run.maximises[:] = part.maximises if mixed else settings.reduction == "max"

        for size in set(part.cardinalities[weighted].tolist()):
            alike = part.cardinalities[weighted] == size
            _, rows = take_rows(query.weight_starts, query.log_weights, found[alike])
            places = part.table_starts[first["likelihoods"] + weighted[alike]]
            write_tables(self._tables.arena, places, rows, True)
        asked = part.is_home & (states == FREE)
        if settings.wanted is not None:
            named = np.zeros_like(asked)
            named[find_sorted(part.variable_ids, settings.wanted)[1]] = True
            asked &= named
        enabled[: first["likelihoods"]] = unmasked
        enabled[first["likelihoods"] : first["marginals"]] = False
        enabled[first["likelihoods"] + weighted] = True
        enabled[first["marginals"] : first["totals"]] = asked
        enabled[first["totals"] : first["up"]] = True
        return np.flatnonzero(asked)

    def _forget_messages(
        self, states: Ints, unmasked: np.ndarray, weighted: Longs, settings: PassSettings
    ) -> None:
        """Keep only the upward messages of nodes whose own tables the new query leaves alone."""
        part, nodes, reusable = self._part, self._part.nodes, self._run.reusable
        if (
            settings.reduction != self._reduction
            or settings.records_messages
            or settings.schedule == collect_distribute.DATAFLOW
        ):
            reusable[:] = False
            return
        changed = states != self._states
        touched = np.zeros(part.table_sizes.size, np.bool_)
        factor_starts = part.table_scope_starts[: self._first["marginals"] + 1]
        touched[row_of_each(factor_starts)[changed[part.table_variables[: factor_starts[-1]]]]] = True
        touched[: unmasked.size] |= unmasked != self._run.enabled[: unmasked.size]
        touched[self._first["likelihoods"] + np.concatenate([weighted, self._weighted])] = True
        reusable[row_of_each(nodes.local_starts)[touched[nodes.local_tables]]] = False
        reusable[row_of_each(nodes.scope_starts)[changed[nodes.scopes]]] = False
        from_below = self._remote_ports[nodes.port_in[self._remote_ports] < self._first["down"]]
        reusable[part.port_owners[from_below]] = False

    def _stored(self, table: int) -> Floats:
        start = self._part.table_starts[table]
        return self._tables.arena[start : start + HEADER + self._part.table_sizes[table]]

    def _read(self, tables: np.ndarray | list[int]) -> Floats:
        out = np.empty(self._part.table_sizes[tables].sum())
        collect_distribute.read_probabilities(self._tables, np.asarray(tables, np.int32), out)
        return out

    def _read_mail(self, mail: Mailbox, schedule: int) -> None:
        part, nodes = self._part, self._part.nodes
        for envelope in mail.take("tables"):
            edges, values = envelope.arrays
            ports, at = [self._port_of_edge[edge] for edge in edges.tolist()], 0
            for table in nodes.port_in[ports].tolist():
                stored = self._stored(table)
                stored[:] = values[at : at + stored.size]
                at += stored.size
            self._run.enabled[nodes.port_in[ports]] = True
            collect_distribute.hear(nodes, self._run, part.port_owners[ports], schedule, part.frees_messages)

    def _post(self, mail: Mailbox, ports: Ints, records_messages: bool) -> None:
        part, nodes = self._part, self._part.nodes
        if records_messages:
            for port in ports.tolist():
                source, target = int(part.node_ids[part.port_owners[port]]), int(part.port_neighbours[port])
                mail.messages.append(SentMessage(source, target, self._read([nodes.port_out[port]])))
        if self._remote_ports.size:
            remote = ports[nodes.port_node[ports] == REMOTE]
            for shard in np.unique(part.port_shards[remote]):
                going = remote[part.port_shards[remote] == shard]
                values = np.concatenate([self._stored(table) for table in nodes.port_out[going].tolist()])
                mail.send(shard, "tables", part.edge_ids[part.port_edges[going]], values)

    def _separators(self, ports: np.ndarray | list[int]) -> Ints:
        part = self._part
        return take_rows(part.table_scope_starts, part.table_variables, part.nodes.port_in[ports])[1]

    def _choices(self, states: Ints, start: Ints, upward: Longs, regrets: bool) -> Choices:
        part, nodes = self._part, self._part.nodes
        tops = np.full(part.variable_ids.size, -1, np.int32)
        np.maximum.at(tops, nodes.scopes, np.arange(nodes.scopes.size, dtype=np.int32))
        chosen_here = (start == FREE) & (states[:, 0] != FREE)
        top_nodes = np.append(row_of_each(nodes.scope_starts), -1)[tops]
        for port in upward.tolist():
            inherited = self._separators([port])
            chosen_here[inherited[top_nodes[inherited] == part.port_owners[port]]] = False
        chosen = np.flatnonzero(chosen_here)
        chosen = chosen[np.argsort(tops[chosen])]
        log_regrets = np.empty(0)
        if regrets:
            starts, sizes = part.table_starts[self._first["marginals"] + chosen], part.cardinalities[chosen]
            log_regrets = self._tables.arena[spans(starts + HEADER, sizes)]
            weights = np.repeat(self._tables.arena[starts + 1] <= LINEAR_RANGE, sizes)
            log_regrets[weights] = log(log_regrets[weights])
        ranks = -part.node_ids[top_nodes[chosen]]
        return Choices(part.variable_ids[chosen], states[chosen], ranks, log_regrets)
