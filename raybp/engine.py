"""The driver API: ask a model questions, wherever its shards live."""

import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from raybp import answering
from raybp.answering import Answerer
from raybp.errors import InputError
from raybp.kind_answering import KindAnswerer
from raybp.methods.tasks import Task
from raybp.model import FrozenModel, Model, Name
from raybp.model.query import Evidence, Query, resolve
from raybp.quantities import check_count
from raybp.results import (
    Assignment,
    BatchMarginals,
    CliqueMarginals,
    Effect,
    FactorBeliefs,
    Joint,
    JunctionTree,
    LogZ,
    Marginals,
    Plan,
    Samples,
)
from raybp.results.stats import Progress
from raybp.runtime.options import checked_options
from raybp.runtime.runner import Placement

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from raybp.store.answering import StoredAnswerer
    from raybp.store.model import StoredModel

# One name, several, or a numpy array of ids.
Variables = Name | Iterable[Name] | np.ndarray


class Engine:
    """Answers queries on the model as it stands now. It keeps its plans and actors between queries.

    method: "auto" (exact whenever that fits the limits), "junction-tree", "elimination", "bp" or "join-graph".
    schedule: a name or an object. Naming a loopy one makes "auto" mean "bp".
    damping: the weight of the old message. 0 with a named schedule; chosen by the engine without one.
    tolerance, max_rounds: when loopy propagation stops. With tolerance 0, exactly max_rounds rounds run.
    time_limit, memory_limit: seconds per query, and bytes per worker (default: half of what is free).
    threads: per process (default: its share of the cores). seed: of every random choice.
    order: variables to eliminate first, in this order. warm_start: start from the last query's messages.
    checkpoint: a folder to save progress to, and to resume from.
    trace: True, "beliefs" or "messages". callback: is given a Progress, and returns True to stop.
    cluster: a Cluster or SimulatedCluster. actor_per_node: an actor per variable, factor or clique.

    Every query takes `evidence` and `do` as {variable: state}, and `likelihood` as {variable: weights}.
    Each may instead be a pair of arrays: variable ids, and their states or rows of weights.
    `evidence` may also be the path of a table with the columns variable and state.

    A stored model's marginals and best assignment are written as Parquet, to `output` or a temporary folder.
    A large one is never held in one process, and answers only those and `log_z`, by loopy propagation.
    """

    def __init__(
        self,
        model: "Model | StoredModel",
        *,
        method: str = "auto",
        schedule: Any = None,
        damping: float | None = None,
        tolerance: float = 1e-6,
        max_rounds: int = 1000,
        time_limit: float | None = None,
        memory_limit: int | str | None = None,
        threads: int | None = None,
        seed: int = 0,
        order: Sequence[Name] | None = None,
        warm_start: bool = False,
        checkpoint: str | Path | None = None,
        trace: bool | str = False,
        callback: Callable[[Progress], object] | None = None,
        cluster: Placement | None = None,
        actor_per_node: bool = False,
    ) -> None:
        given = {name: value for name, value in locals().items() if name not in ("self", "model", "cluster")}
        if not isinstance(model, Model) and not hasattr(model, "manifest"):
            raise InputError(
                f"An engine needs a model, not {model!r:.80}. Read a file with raybp.load(path)."
            )
        if cluster is not None and not hasattr(cluster, "runner"):
            raise InputError(
                f"cluster must be a raybp.Cluster or raybp.SimulatedCluster, not {cluster!r:.80}."
            )
        if actor_per_node and cluster is None:
            raise InputError(
                "actor_per_node needs a cluster, as in Engine(model, cluster=raybp.Cluster(), ...)."
            )
        self._stored: StoredAnswerer | None = None
        self._source = model
        if isinstance(model, Model):
            kind = KindAnswerer if model.freeze().has_kinds else Answerer
            self._answerer = kind(model.freeze(), checked_options(**given), cluster)
        else:
            from raybp.store import answering as stored

            self._stored = stored.StoredAnswerer(model, checked_options(**given), cluster)
            self._answerer = self._stored.answerer
        weakref.finalize(self, self._answerer.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: type[BaseException] | BaseException | TracebackType | None) -> None:
        self.close()

    def close(self) -> None:
        """End this engine's actors and free its shards. A later query would start them again."""
        self._answerer.close()

    def marginals(
        self,
        variables: Variables | None = None,
        *,
        evidence: Evidence = None,
        likelihood: Evidence = None,
        do: Evidence = None,
        output: str | Path | None = None,
    ) -> Marginals | Any:
        """Return the posterior of each of `variables`, or of all."""
        query = self._query(evidence, likelihood, do, in_parts=True, output=output)
        if self._stored:
            return self._stored.marginals(query, variables, output)
        return self._answerer.marginals(query, self._sorted_ids(variables))

    def log_z(self, *, evidence: Evidence = None, likelihood: Evidence = None, do: Evidence = None) -> LogZ:
        """Return the natural log of Z, which in a belief network is log P(evidence)."""
        answer, claims = self._answerer.answer(
            self._query(evidence, likelihood, do, in_parts=True), Task("log_z")
        )
        return LogZ(value=answer.log_total, upper_bound=answer.bound, **claims)

    def most_probable(
        self,
        variables: Variables | None = None,
        *,
        evidence: Evidence = None,
        likelihood: Evidence = None,
        do: Evidence = None,
        output: str | Path | None = None,
    ) -> Assignment | Any:
        """Return the best assignment of all variables or, with the others summed out, of `variables`."""
        query = self._query(evidence, likelihood, do, in_parts=True, output=output)
        if self._stored:
            return self._stored.most_probable(query, variables, output)
        ids = self._sorted_ids(variables)
        return self._answerer.assignments(query, answering.best_task(self._model, query, ids), ids)[0]

    def k_best(
        self, k: int, *, evidence: Evidence = None, likelihood: Evidence = None, do: Evidence = None
    ) -> list[Assignment]:
        """Return the k best assignments, best first; fewer if only so many are possible."""
        check_count("k", k, 1)
        return self._answerer.assignments(
            self._query(evidence, likelihood, do), Task("k_best", count=k), None
        )

    def sample(
        self,
        count: int,
        *,
        seed: int | None = None,
        evidence: Evidence = None,
        likelihood: Evidence = None,
        do: Evidence = None,
    ) -> Samples:
        """Return exact, independent draws from the posterior. The same seed gives the same draws."""
        check_count("The number of samples", count, 1, 2**30)
        if seed is not None:
            check_count("seed", seed, 0, 2**63 - 1)
        task = Task("samples", count=int(count), seed=seed)
        answer, claims = self._answerer.answer(self._query(evidence, likelihood, do), task)
        assert answer.states is not None
        return Samples(drawn=answer.states, **claims)

    def joint(
        self,
        variables: Variables,
        *,
        evidence: Evidence = None,
        likelihood: Evidence = None,
        do: Evidence = None,
    ) -> Joint:
        """Return the joint posterior of any variables, with axes in the order asked."""
        task = Task("joint", answering.distinct_ids(self._model, self._named(variables)))
        return self._answerer.joints(self._query(evidence, likelihood, do), task)[0][0]

    def factor_beliefs(
        self,
        factors: Variables | None = None,
        *,
        evidence: Evidence = None,
        likelihood: Evidence = None,
        do: Evidence = None,
    ) -> FactorBeliefs:
        """Return the joint posterior of each factor's variables. A belief network's go by the child's name."""
        names = answering.factor_ids(self._model, factors)
        task = Task("factors", np.array(list(names.values()), np.int32))
        joints, fields = self._answerer.joints(self._query(evidence, likelihood, do), task)
        return FactorBeliefs(beliefs=dict(zip(names, joints, strict=True)), **fields)

    def clique_marginals(
        self, *, evidence: Evidence = None, likelihood: Evidence = None, do: Evidence = None
    ) -> CliqueMarginals:
        """Return the posterior of every clique and separator of `junction_tree()`."""
        joints, fields = self._answerer.joints(self._query(evidence, likelihood, do), Task("cliques"))
        tree = self.junction_tree()
        return CliqueMarginals(
            tree=tree, cliques=joints[: len(tree.cliques)], separators=joints[len(tree.cliques) :], **fields
        )

    def effect(
        self,
        treatment: Name,
        outcome: Name,
        *,
        evidence: Evidence = None,
        likelihood: Evidence = None,
        do: Evidence = None,
    ) -> Effect:
        """Return P(outcome | treatment) beside P(outcome | do(treatment)), for each state of the treatment."""
        cause, result = self._model.names.id_of(treatment), self._model.names.id_of(outcome)
        return self._answerer.effect(self._query(evidence, likelihood, do), cause, result)

    def batch_marginals(
        self,
        cases: Any,
        variables: Variables | None = None,
        *,
        keep: Name | Sequence[Name] = (),
        evidence: Evidence = None,
        likelihood: Evidence = None,
        do: Evidence = None,
    ) -> BatchMarginals:
        """Return marginals per case. `cases` is a list of dicts, a DataFrame, or a CSV or xlsx file.

        A blank cell is unknown. `keep` names columns to carry through. An impossible case is marked in
        `errors`; a cell that names no state is an error.
        """
        query = self._query(evidence, likelihood, do)
        chunks = self._answerer.batches(query, cases, self._sorted_ids(variables), keep, strict=True)
        return answering.join_batches(list(chunks), cases.index if hasattr(cases, "itertuples") else None)

    def stream_marginals(
        self,
        cases: Any,
        variables: Variables | None = None,
        *,
        keep: Name | Sequence[Name] = (),
        evidence: Evidence = None,
        likelihood: Evidence = None,
        do: Evidence = None,
    ) -> Iterator[BatchMarginals]:
        """Yield `batch_marginals` in chunks, in bounded memory. A cell that names no state marks its row."""
        query = self._query(evidence, likelihood, do)
        yield from self._answerer.batches(query, cases, self._sorted_ids(variables), keep, strict=False)

    def plan(
        self,
        variables: Variables | None = None,
        *,
        task: str = "marginals",
        evidence: Evidence = None,
        likelihood: Evidence = None,
        do: Evidence = None,
    ) -> Plan:
        """Return the method, width, memory and work of a query without running it.

        task: "marginals", "map", "logz" or "joint".
        """
        query = self._query(evidence, likelihood, do, in_parts=True)
        if self._stored:
            return self._stored.plan(query, task, variables)
        return self._answerer.plan(query, answering.named_task(self._model, query, task, variables))

    def junction_tree(self) -> JunctionTree:
        """Return the junction tree of the whole model."""
        self._in_memory()
        return self._answerer.junction_tree()

    def draw(
        self,
        path: str | Path | None = None,
        *,
        view: str = "network",
        posteriors: bool = True,
        evidence: Evidence = None,
        likelihood: Evidence = None,
        do: Evidence = None,
    ) -> "Figure":
        """Draw the "network", "factor-graph" or "junction-tree" to an SVG or PNG file, and return the figure."""
        from raybp.draw import draw

        source = self._in_memory()
        if source.freeze() is not self._model:
            raise InputError(
                "The model has changed since this engine was made. Make a new engine to draw it."
            )
        query = self._query(evidence, likelihood, do)
        tree = self.junction_tree() if view == "junction-tree" else None
        marginals = self._answerer.marginals(query, None) if posteriors else None
        return draw(source, path, view=view, marginals=marginals, tree=tree, **query.by_name(self._model))

    def _sorted_ids(self, variables: Variables | None) -> np.ndarray | None:
        return answering.sorted_ids(self._model, self._named(variables))

    def _named(self, variables: Any) -> Any:
        return self._stored.by_name(variables) if self._stored else variables

    def _in_memory(self) -> Model:
        return self._source if isinstance(self._source, Model) else self._source.in_memory("This query")

    @property
    def _model(self) -> FrozenModel:
        self._in_memory()
        return self._answerer.model

    def _query(
        self, evidence: Any, likelihood: Evidence, do: Evidence, in_parts: bool = False, output: object = None
    ) -> Query:
        """in_parts: whether a large stored model can answer it."""
        if not in_parts:
            self._in_memory()
        if self._stored:
            return self._stored.resolve(evidence, likelihood, do)
        if output is not None:
            raise InputError(
                "output is for stored models. Write this result with to_pandas().to_parquet(path)."
            )
        if isinstance(evidence, str | os.PathLike):
            from raybp.formats.cases import read_evidence_file

            observed = read_evidence_file(self._model, Path(evidence))
            evidence = (np.array(list(observed), np.int64), np.array(list(observed.values()), np.int64))
        return resolve(self._model, evidence, likelihood, do)
