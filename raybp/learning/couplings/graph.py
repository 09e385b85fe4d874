"""An imported graph on an engine's shards, which stay loaded while couplings and evidence change."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from raybp import tuning
from raybp.arrays import NO_IDS, Floats, Ints, Longs
from raybp.engine import Engine
from raybp.learning.couplings import readouts
from raybp.learning.couplings.labels import Labels, state_shares
from raybp.learning.couplings.readouts import Counts, Ends, Nodes
from raybp.methods.auto import solve
from raybp.model.query import EMPTY_QUERY, Query
from raybp.request.stored import Overlay, StoredSource
from raybp.request.tasks import Request, Task
from raybp.results.stats import Stats
from raybp.runtime.shard import Command, command
from raybp.store.model import StoredModel

Logs = list[Floats]  # Of each coupling, raised to the mean weight of its edges.
STRONGEST = 300.0  # Of a coupling's logs. More would not fit a float.


class Tally(NamedTuple):
    totals: list[Floats]  # Per node type: the expected number in each state.
    counts: list[Counts]  # Per coupling. Weights are in units of their mean.

    @property
    def shares(self) -> list[Floats]:
        return [(each + 1) / (each + 1).sum() for each in self.totals]


class Graph:
    """Every query runs in parts, however small the store, and returns only sums or a few nodes' edges."""

    def __init__(
        self, engine: Engine, store: StoredModel, seed: int, report: Callable[[Stats], bool]
    ) -> None:
        """Take a census, by a query in which the edges have no effect.

        report: is told of each query, and returns True once the search should end.
        """
        self._report, self.is_over = report, False
        assert store.manifest.schema is not None
        self.engine, self.store, self.schema, self.seed = engine, store, store.manifest.schema, seed
        self.kinds = [self.schema.edges[each.edge_type] for each in self.schema.couplings]
        self.ones: Logs = [np.zeros_like(each.table) for each in self.schema.couplings]
        self.no_fields = [np.zeros(node.count) for node in self.schema.nodes]
        self.fields = self.no_fields  # The logs of any default priors that are being fitted.
        self.fitted = set[int]()  # The other couplings stay all ones.
        self.units = np.ones(len(self.kinds))
        totals, counts = self._tally(self._priors(command(readouts.counts)))
        self.node_counts = [round(each.sum()) for each in totals]
        self.mean_priors = [(each + 1e-9) / (each + 1e-9).sum() for each in totals]
        self.edge_counts = np.array([each.pairs.sum() for each in counts])
        self.with_edges = {index for index, each in enumerate(counts) if each.weights.size}
        for index in self.with_edges:
            self.units[index] = np.average(
                abs(counts[index].weights), weights=counts[index].pairs.sum((1, 2))
            )
        in_use = {series // 2 for part in store.manifest.parts for series, _ in part.series}
        self.has_priors = [index in in_use for index in range(len(totals))]

    @property
    def given(self) -> Logs:
        """The store's own couplings, with a small weight for each zero."""
        tables = (each.table / each.table.max() for each in self.schema.couplings)
        return [
            unit * np.log(np.where(t > 0, t, 0.01 * t[t > 0].min()))
            for t, unit in zip(tables, self.units, strict=True)
        ]

    @property
    def prior_shares(self) -> list[Floats]:
        """The mean prior of each type, with any default prior that is being fitted."""
        return [
            np.exp(own) if own.any() else prior
            for own, prior in zip(self.fields, self.mean_priors, strict=True)
        ]

    def shares(self, labels: Labels) -> list[Floats]:
        return [state_shares(labels.counts(index), prior) for index, prior in enumerate(self.mean_priors)]

    def tables(self, logs: Logs) -> list[Floats]:
        """Return the couplings, each with a geometric mean of 1."""
        scaled = ((each - each.mean()) / self.units[at] * (at in self.fitted) for at, each in enumerate(logs))
        return [np.exp(each * min(1.0, STRONGEST / max(abs(each).max(), 1.0))) for each in scaled]

    def priors(self, ids: Ints) -> Nodes:
        return _in_order(ids, self._priors(command(readouts.nodes, ids)))

    def degrees(self, ids: Ints) -> Longs:
        return np.sum(self._priors(command(readouts.degrees, ids)), axis=0)

    def sample(self, node_type: int, share: float) -> Ints:
        return np.concatenate([NO_IDS, *self._priors(command(readouts.sample, node_type, share, self.seed))])

    def step(self, logs: Logs, fields: list[Floats], evidence: Query) -> Tally:
        """Run a few more rounds from the last step's messages."""
        rounds = {"tolerance": 0.0, "max_rounds": tuning.ROUNDS_PER_EM_STEP, "warm_start": True}
        return self._tally(self._ask(logs, fields, evidence, command(readouts.counts), **rounds)[0])

    def totals(self, logs: Logs, evidence: Query) -> list[Floats] | None:
        """Return the expected number of nodes in each state, or None if propagation does not converge."""
        shards, converged = self._afresh(logs, evidence, command(readouts.totals))
        return _added(shards) if converged else None

    def beliefs(self, logs: Logs, evidence: Query, ids: Ints) -> Floats:
        return _in_order(ids, self._afresh(logs, evidence, command(readouts.nodes, ids))[0]).beliefs

    def neighbours(self, logs: Logs, evidence: Query, ids: Ints) -> list[dict[tuple[int, int], Ends]] | None:
        """Return each shard's edges of these nodes, or None if propagation does not converge."""
        shards, converged = self._afresh(logs, evidence, command(readouts.neighbours, ids))
        return shards if converged else None

    def _tally(self, shards: list[tuple[list[Floats], dict[int, Counts]]]) -> Tally:
        found = []
        for index, (table, unit) in enumerate(zip(self.ones, self.units, strict=True)):
            pieces = [counts[index] for _, counts in shards if index in counts]
            none = Counts(np.zeros(1), table[None], np.zeros((2, sum(table.shape))))
            weights, pairs, moments = Counts.joined([none, *pieces])
            if self.schema.couplings[index].symmetric:
                pairs = (pairs + pairs.swapaxes(1, 2)) / 2
            found.append(Counts(weights[weights != 0] / unit, pairs[weights != 0], moments))
        return Tally(_added([totals for totals, _ in shards]), found)

    def _priors(self, readout: Command[Any]) -> list[Any]:
        return self._ask(self.ones, self.no_fields, EMPTY_QUERY, readout, tolerance=0.0, max_rounds=1)[0]

    def _afresh(self, logs: Logs, evidence: Query, readout: Command[Any]) -> tuple[list[Any], bool]:
        """Propagate from nothing, as a query on the fitted store will: a warm start may end elsewhere."""
        limits = {"tolerance": tuning.TRIAL_TOLERANCE, "max_rounds": tuning.TRIAL_ROUNDS}
        return self._ask(logs, self.fields, evidence, readout, **limits)

    def _ask(
        self, logs: Logs, fields: list[Floats], evidence: Query, readout: Command[Any], **options: Any
    ) -> tuple[list[Any], bool]:
        solver = self.engine.solver
        solver.source = StoredSource(self.store, Overlay(self.tables(logs), list(fields)))
        with solver.turn(), solver.running() as run:
            run.options = replace(run.options, **options)
            with solver.posing(run, Request(Task.LOG_Z, evidence, readout=readout)) as problem:
                solution = solve(problem)
        self.is_over |= self._report(solution.stats)
        assert solution.readings is not None
        return solution.readings, solution.converged


def _added(shards: list[list[Floats]]) -> list[Floats]:
    return [np.sum(each, axis=0) for each in zip(*shards, strict=True)]


def _in_order(ids: Ints, shards: list[Nodes]) -> Nodes:
    """Shards hold rising ranges, so their nodes come sorted if the ids are."""
    found = Nodes(*map(np.concatenate, zip(*shards, strict=True)))
    assert np.array_equal(found.ids, ids)
    return found
