"""Approximate answers from loopy propagation."""

from dataclasses import replace
from functools import cached_property, reduce

import numpy as np

from raybp.arrays import Floats, Ints
from raybp.errors import RunError
from raybp.graph.partition import Cut, cut_graph, node_per_shard
from raybp.methods.fixed_point import Propagation
from raybp.methods.sharding.part import LoopyPart, loopy_parts, whole_graph
from raybp.methods.tasks import Answer, Task
from raybp.model.query import Query
from raybp.runtime.run import Run, Session


class LoopyMethod:
    def __init__(self, session: Session) -> None:
        self._session, self._model = session, session.model

    @property
    def shards(self) -> int:
        model, session = self._model, self._session
        return (
            max(model.variable_count + model.factor_count, 1)
            if session.options.actor_per_node
            else session.workers
        )

    @property
    def message_count(self) -> int:
        return sum(group.scopes.size for group in self._model.groups if group.arity > 1)

    @property
    def memory(self) -> float:
        """Bytes per shard: tables, messages and their indexes, and a few numbers per state."""
        groups = [group for group in self._model.groups if group.arity > 1]
        values = sum(
            len(g) * sum(1 if size == 2 else size for size in g.shape) + g.values.size for g in groups
        )
        return (8 * values + 16 * self.message_count + 56 * int(self._model.state_starts[-1])) / self.shards

    @property
    def work(self) -> float:
        """Table entries read in a round."""
        return float(
            sum(
                g.scopes.size * (g.values[0].size if g.kind == "table" else 4 * max(g.shape))
                for g in self._model.groups
                if g.arity > 1
            )
        )

    @cached_property
    def _cut(self) -> Cut | None:
        if self._session.options.actor_per_node:
            return node_per_shard(self._model)
        return cut_graph(self._model, self.shards, self._session.options.seed) if self.shards > 1 else None

    def solve(self, run: Run, query: Query, task: Task, on_forest: bool) -> Answer:
        model, session = self._model, self._session
        if run.options.actor_per_node:
            session.check_room_for_actors(self.shards, "variable and factor")
        session.load("loopy", self._parts)
        run.label = lambda end: str(model.names.variable(end)) if end >= 0 else model.factor_label(~end)
        propagation = Propagation(run, query, self._cut, task.kind == "map", on_forest)
        propagation.converge(bool(run.options.warm_start))
        probabilities, log_total = propagation.finish()
        states, tables = None, []
        if task.kind == "map":
            states = self._decode(run, query, propagation)
            log_total = query.log_score(model, states)
            if log_total == -np.inf:
                raise RunError(
                    "Max-sum on this graph with loops ended at an assignment of probability zero, so there is no "
                    "answer. Try method='junction-tree', more damping or another schedule."
                )
            states = states[None]
        elif task.kind == "factors" and task.ids is not None:
            tables = self._factor_beliefs(run, query, task.ids, probabilities)
        return Answer(
            log_total, False, propagation.converged, propagation.stats(), probabilities, states, tables
        )

    def _parts(self) -> list[LoopyPart]:
        threads = self._session.threads(self.shards)
        return (
            loopy_parts(self._model, self._cut, threads) if self._cut else [whole_graph(self._model, threads)]
        )

    def _decode(self, run: Run, query: Query, propagation: Propagation) -> Ints:
        """Decoding goes variable by variable, so the final messages are brought to one place for it."""
        if self._cut is None:
            return run.command("decode", query)[0]
        saved, cursors, messages = run.command("save"), [0] * self._cut.count, [np.empty(0)]
        for group in self._model.groups:
            if group.arity > 1:
                rows = np.empty((len(group), sum(1 if size == 2 else size for size in group.shape)))
                shards = self._cut.factor_shards[group.ids]
                for shard, count in zip(*np.unique(shards, return_counts=True), strict=True):
                    start, cursors[shard] = cursors[shard], cursors[shard] + count * rows.shape[1]
                    rows[shards == shard] = saved[shard][start : cursors[shard]].reshape(count, -1)
                messages.append(rows.ravel())
        session = Session(self._model, replace(run.options, trace=None, callback=None, checkpoint=None), None)
        session.load("loopy", lambda: [whole_graph(self._model, 1)])
        local = Run(session)
        local.command("prepare", True)
        local.command("begin", query, propagation.settings, np.concatenate(messages))
        return local.command("decode", query)[0]

    def _factor_beliefs(
        self, run: Run, query: Query, factors: Ints, marginals: Floats
    ) -> list[tuple[Ints, Floats]]:
        model, beliefs = self._model, {}
        cavities = {
            factor: logs for shard in run.command("cavities", factors) for factor, logs in shard.items()
        }
        for group in model.groups:
            for row in np.flatnonzero(np.isin(group.ids, factors)).tolist():
                factor, scope = int(group.ids[row]), group.scopes[row]
                if group.arity > 1:
                    logs = reduce(np.add.outer, cavities[factor])
                    if factor not in query.masked:
                        logs = logs + group.take(np.array([row])).log_rows().reshape(group.shape)
                    weights = np.exp(logs - logs.max())
                else:
                    weights = (
                        marginals[slice(*model.state_starts[scope[0] : scope[0] + 2])]
                        if group.arity
                        else np.ones(())
                    )
                beliefs[factor] = (scope, np.asarray(weights / weights.sum()))
        return [beliefs[factor] for factor in factors.tolist()]
