"""The driver API: ask a model questions, wherever it and its shards live."""

import math
import os
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np

from raybp import results
from raybp.arrays import Ints
from raybp.case_queries import CaseQueries
from raybp.causal_queries import CausalQueries
from raybp.errors import InputError, UnknownNameError, suggest
from raybp.limits import LEEWAY
from raybp.methods.auto import check_methods, describe
from raybp.methods.base import Solution
from raybp.methods.options import checked_options
from raybp.model import Model, Name
from raybp.model.query import EMPTY_QUERY, Query
from raybp.quantities import check_count
from raybp.request.resolve import Conditions, resolve
from raybp.request.source import MemorySource, Source, Variables
from raybp.request.tasks import Request, Task, maximising
from raybp.results.marginals import DeferredMarginals, Marginals
from raybp.results.stats import Progress, filled
from raybp.results.table_groups import by_shape
from raybp.results.values import Values
from raybp.runtime.run import Run
from raybp.runtime.runner import Placement
from raybp.solver import Deferred, Solver, source_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from raybp.store.model import StoredModel

Output = str | os.PathLike[str] | None
_NO_FOLDER = nullcontext()


class Engine(CaseQueries, CausalQueries):
    """Answers queries on the model as it stands now. It keeps its plans and actors between queries.

    method: "auto" (exact whenever that fits the limits), or another name in raybp.methods.auto.METHODS.
    schedule: a name or an object. Naming a loopy one makes "auto" mean "bp".
    damping: the weight of the old message. 0 with a named schedule; chosen by the engine without one.
    tolerance, max_rounds: when an iterative method stops. With tolerance 0, exactly max_rounds rounds run.
    time_limit, memory_limit: seconds per call, and bytes per worker (default: half of what is free).
    threads: per process (default: its share of the cores).
    seed: of every random choice. Without one, samples differ from run to run, and all else uses 0.
    order: variables to eliminate first, in this order.
    warm_start: True to start from the last query's messages, or the folder of a result that has kept its own.
    A folder makes "auto" mean "bp".
    checkpoint: a folder to save progress to, and to resume from.
    trace: True, "beliefs" or "messages". callback: is given a Progress, and returns True to stop.
    cluster: a Cluster or SimulatedCluster. actor_per_node: an actor per variable, factor or clique.
    device: "cpu", or "cuda" for synchronous loopy propagation on a GPU. That makes "auto" mean "bp".

    Every query takes these conditions:
    evidence, do: {variable: state}; a pair of arrays, of ids and of states; or a DataFrame, or the path of a
    table, with the columns variable and state. In evidence, None and NaN mean unknown.
    likelihood: {variable: weights}, or a pair of arrays, of ids and of rows of weights.
    encoding: that of any text file among them.
    unknown: "drop" leaves out evidence and likelihoods on variables that the model lacks. A result counts these.

    `output` names a folder to write a result to, as Parquet. A large store is never held in one process. It
    answers marginals, log Z, factor beliefs and the best assignment of all variables, approximately.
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
        seed: int | None = None,
        order: Sequence[Name] | None = None,
        warm_start: bool | str | os.PathLike[str] = False,
        checkpoint: str | Path | None = None,
        trace: bool | str = False,
        callback: Callable[[Progress], object] | None = None,
        cluster: Placement | None = None,
        actor_per_node: bool = False,
        device: str = "cpu",
    ) -> None:
        given = dict(locals())
        del given["self"], given["model"], given["cluster"]
        if cluster is not None and not hasattr(cluster, "runner"):
            raise InputError(
                f"cluster must be a raybp.Cluster or raybp.SimulatedCluster, not {cluster!r:.80}."
            )
        if actor_per_node and cluster is None:
            raise InputError(
                "actor_per_node needs a cluster, as in Engine(model, cluster=raybp.Cluster(), ...)."
            )
        self._model, self._seeded, self._draws = model, seed is not None, 0
        self._start(source_of(model), checked_options(**given), cluster)

    def _start(self, *parts: Any) -> None:
        self._solver = Solver(*parts)
        weakref.finalize(self, self._solver.shards.close)

    def __getstate__(self) -> dict[str, Any]:
        """A copy makes its own plans and shards."""
        solver = self._solver
        return vars(self) | {"_solver": (solver.source, solver.options, solver.shards.placement)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start(*state["_solver"])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: type[BaseException] | BaseException | TracebackType | None) -> None:
        self.close()

    def close(self) -> None:
        """Free this engine's shards, and give its actors back to the cluster. A later query would load them again."""
        self._solver.shards.close()

    def set_model(self, model: "Model | StoredModel") -> None:
        """Answer on another model from now on. If only the numbers in its tables differ, plans and shards stay."""
        source, solver = source_of(model), self._solver
        with solver.turn(), solver.running():
            check_methods(source, solver.options)
            if isinstance(source, MemorySource) and source.differs_only_in_numbers(solver.source):
                source.structure = solver.source.structure
            self._model, solver.source = model, source

    def marginals(
        self,
        variables: Variables | None = None,
        *,
        output: Output = None,
        keep_messages: bool = False,
        **conditions: Unpack[Conditions],
    ) -> Marginals:
        """Return the posterior of each of `variables`, or of all.

        keep_messages: keep them in the result's folder, for `explain` and `warm_start`. "auto" then means "bp".
        """
        if keep_messages and variables is not None:
            raise InputError("Messages are kept for all variables, so name none.")
        solver = self._solver
        with solver.turn(), solver.running() as run:
            if output is None and not (keep_messages or solver.source.in_parts):
                return self._marginals(run, solver.source.sorted_ids(variables), conditions, None, False)
            with self._result_folder(output, keep_messages) as staged:
                return self._marginals(run, self._asked(variables, staged), conditions, staged, keep_messages)

    def log_z(self, **conditions: Unpack[Conditions]) -> "results.LogZ":
        """Return the natural log of Z, which in a belief network is log P(evidence)."""
        with self._solver.turn(), self._solver.running() as run:
            return self._solver.log_z(run, resolve(self._source, **conditions))

    def most_probable(
        self, variables: Variables | None = None, *, output: Output = None, **conditions: Unpack[Conditions]
    ) -> "results.Assignment":
        """Return the best assignment of all variables or, with the others summed out, of `variables`."""
        with self._solver.turn(), self._solver.running() as run, self._result_folder(output) as staged:
            query, ids = resolve(self._source, **conditions), self._asked(variables, staged)
            request = self._best(query, ids)
            request.output = staged
            return self._assignments(run, request, ids)[0].committed(staged)

    def k_best(self, k: int, **conditions: Unpack[Conditions]) -> "list[results.Assignment]":
        """Return the k best assignments, best first; fewer if only so many are possible."""
        check_count("k", k, 1)
        with self._solver.turn(), self._solver.running() as run:
            request = Request(Task.K_BEST, resolve(self._source, **conditions), count=int(k))
            return self._assignments(run, request, None)

    def sample(
        self, count: int, *, seed: int | None = None, **conditions: Unpack[Conditions]
    ) -> "results.Samples":
        """Return exact, independent draws from the posterior.

        The same `seed` gives the same draws. Without one each call gives new draws, and an engine that has a
        seed repeats its sequence of them.
        """
        check_count("The number of samples", count, 1, 2**30)
        with self._solver.turn(), self._solver.running() as run:
            if seed is None:
                stream = np.random.default_rng([run.options.seed, self._draws] if self._seeded else None)
                seed = run.options.seed if self._seeded and not self._draws else int(stream.integers(2**63))
                self._draws += 1
            check_count("seed", seed, 0, 2**63 - 1)
            query = resolve(self._source, **conditions)
            request = Request(Task.SAMPLES, query, count=int(count), seed=int(seed))
            solution, claims = self._solver.solve(run, request)
        assert solution.states is not None
        return results.Samples(drawn=solution.states, **claims)

    def joint(self, variables: Variables, **conditions: Unpack[Conditions]) -> "results.Joint":
        """Return the joint posterior of any variables, with axes in the order asked."""
        return self._joints(Task.JOINT, self._source.joint_ids(variables), conditions)[0][0]

    def factor_beliefs(
        self, factors: Variables | None = None, **conditions: Unpack[Conditions]
    ) -> "results.FactorBeliefs":
        """Return the joint posterior of each factor's variables. A belief network's go by the child's name."""
        with self._solver.turn(), self._solver.running() as run:
            source = self._source
            asked = None if factors is None else source.factor_ids(factors)
            ids = None if asked is None else np.unique(np.array(list(asked.values()), np.int32))
            request = Request(Task.FACTORS, resolve(source, **conditions), ids)
            solution, claims = self._solver.solve(run, request)
        groups = [g._replace(variables=source.positions(g.variables)) for g in by_shape(solution.tables)]
        return results.FactorBeliefs(groups=groups, asked=asked, log_z=solution.log_total, **claims)

    def clique_marginals(self, **conditions: Unpack[Conditions]) -> "results.CliqueMarginals":
        """Return the posterior of every clique and separator of `junction_tree()`."""
        joints, fields = self._joints(Task.CLIQUES, None, conditions)
        tree = self.junction_tree()
        count = len(tree.cliques)
        return results.CliqueMarginals(tree=tree, cliques=joints[:count], separators=joints[count:], **fields)

    def plan(
        self, variables: Variables | None = None, *, task: str = "marginals", **conditions: Unpack[Conditions]
    ) -> "results.Plan":
        """Return the method, width, memory and work of a query without running it.

        task: "marginals", "map", "logz" or "joint".
        """
        query, ids = resolve(self._source, **conditions), self._source.sorted_ids(variables)
        requests: dict[str, Callable[[], Request]] = {
            "marginals": lambda: Request(Task.MARGINALS, query, ids),
            "map": lambda: self._best(query, ids),
            "logz": lambda: Request(Task.LOG_Z, query),
            "joint": lambda: Request(
                Task.JOINT, query, self._source.joint_ids(() if variables is None else variables)
            ),
        }
        if task not in requests:
            raise UnknownNameError(f"There is no task {task!r}. {suggest(task, requests)}")
        with (
            self._solver.turn(),
            self._solver.running() as run,
            self._solver.posing(run, requests[task]()) as problem,
        ):
            return describe(problem)

    def junction_tree(self) -> "results.JunctionTree":
        """Return the junction tree of the whole model."""
        from raybp.methods.junction_tree.method import junction_tree

        self._source.in_memory("A junction tree")
        with (
            self._solver.turn(),
            self._solver.running() as run,
            self._solver.posing(run, Request(Task.CLIQUES, EMPTY_QUERY)) as problem,
        ):
            return junction_tree(problem)

    def draw(
        self,
        path: str | Path | None = None,
        *,
        view: str = "network",
        posteriors: bool = True,
        **conditions: Unpack[Conditions],
    ) -> "Figure":
        """Draw the "network", "factor-graph" or "junction-tree" to an SVG or PNG file, and return the figure."""
        from raybp.draw import draw

        model = self._model if isinstance(self._model, Model) else self._model.in_memory("A picture")
        if model.freeze() is not self._source.model:
            raise InputError(
                "The model has changed since this engine was made. Make a new engine to draw it."
            )
        query = resolve(self._source, **conditions)
        tree = self.junction_tree() if view == "junction-tree" else None
        marginals = self.marginals(evidence=query) if posteriors else None
        return draw(model, path, view=view, marginals=marginals, tree=tree, **query.by_name(model.freeze()))

    @property
    def solver(self) -> Solver:
        """For the parts of raybp that pose problems of their own, as fitting does. It is not a stable interface."""
        return self._solver

    @property
    def _source(self) -> Source:
        return self._solver.source

    def _asked(self, variables: Variables | None, staged: object) -> Ints | None:
        ids = self._solver.source.sorted_ids(variables)
        if staged and ids is not None and not ids.size:
            raise InputError("The list of variables is empty. Leave it out to ask about all.")
        return ids

    def _marginals(
        self, run: Run, ids: Ints | None, conditions: Conditions, staged: Any, keeps: bool
    ) -> Marginals:
        solver = self._solver
        request = Request(Task.MARGINALS, resolve(solver.source, **conditions), ids, 1, 0, staged, keeps)
        request.needs_log_z = ids is None or staged is not None
        solution, fields = solver.solve(run, request)
        fields["content"] = self._values(ids, solution.probabilities, solution)
        if solution.log_total == math.inf:
            return filled(
                DeferredMarginals, fields | {"find_log_z": Deferred(solver, Solver.log_z, request.query)}
            )
        fields["log_z"] = solution.log_total
        fields["log_z_lower_bound"], fields["log_z_upper_bound"] = solution.bounds
        return filled(Marginals, fields).committed(staged, solution.kept)

    def _best(self, query: Query, ids: Ints | None) -> Request:
        if ids is None:
            return Request(Task.MAP, query)
        return maximising(self._source.in_memory("Marginal MAP"), query, ids)

    def _result_folder(self, output: Output, needed: bool = False) -> AbstractContextManager[Any]:
        """Yield the staged write of a result's folder, if it has one. That of a store in parts may be temporary."""
        source = self._solver.source
        if output is None and not (source.in_parts or needed):
            return _NO_FOLDER
        if not isinstance(output, str | os.PathLike | None):
            raise InputError(f"output must be the path of a folder, not {output!r:.80}.")
        from raybp.store.result_files import new_result

        return new_result(output, source.store.folder.location if source.store else None)

    def _values(self, ids: Ints | None, array: np.ndarray | None, solution: Solution) -> Values:
        if array is not None:
            return Values(self._solver.source, ids, array)
        from raybp.results.stored import StoredValues

        return StoredValues(self._source, ids, list(solution.pieces))

    def _assignments(self, run: Run, request: Request, ids: Ints | None) -> "list[results.Assignment]":
        solution, claims = self._solver.solve(run, request)
        claims |= {"optimal": solution.exact, "log_score_exact": not solution.estimated}
        claims |= {"find_log_z": Deferred(self._solver, Solver.log_z, request.query)}
        found: list[results.Assignment] = []
        for states in [None] if solution.states is None else solution.states:
            if found and run.seconds_left < -LEEWAY:
                raise run.unfinished(f"{request.count:,} assignments were scored")
            score, bound = solution.log_total, solution.bounds[1]
            if states is not None and not solution.scored:  # On the model itself, not by the messages.
                score = request.query.log_score(self._source.model, states)
            upper = None if bound is None else score + (bound - solution.log_total)
            content = self._values(ids, states, solution)
            found.append(
                filled(
                    results.Assignment,
                    claims | {"content": content, "log_score": score, "upper_bound": upper},
                )
            )
        return sorted(found, key=lambda each: -each.log_score)

    def _joints(
        self, task: Task, ids: Ints | None, conditions: Conditions
    ) -> "tuple[list[results.Joint], dict[str, Any]]":
        with self._solver.turn(), self._solver.running() as run:
            request = Request(task, resolve(self._source, **conditions), ids)
            solution, claims = self._solver.solve(run, request)
        fields: dict[str, Any] = claims | {"log_z": solution.log_total}
        joints = [
            filled(results.Joint, {"ids": g.variables[0], "table": g.probabilities[0, ...], **fields})
            for g in solution.tables
        ]
        return joints, fields
