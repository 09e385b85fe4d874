"""The methods of `Engine` that set one world beside another."""

import math
from typing import Unpack

import numpy as np

from raybp import results
from raybp.errors import Contradiction, InputError
from raybp.methods.auto import solve
from raybp.methods.base import Problem, only_of
from raybp.methods.cases import solve_each
from raybp.model import Name
from raybp.request.resolve import Conditions, resolve
from raybp.request.source import MemorySource, Variables
from raybp.request.tasks import Request, Task
from raybp.results import Marginals
from raybp.results.values import Values
from raybp.solver import Solver


class CausalQueries:
    """These need a belief network, whose edges are read as causes."""

    _solver: Solver

    def effect(self, treatment: Name, outcome: Name, **conditions: Unpack[Conditions]) -> "results.Effect":
        """Return P(outcome | treatment) beside P(outcome | do(treatment)), for each state of the treatment."""
        model = self._solver.source.in_memory("An effect")
        cause, result, name = model.names.id_of(treatment), model.names.id_of(outcome), model.names.variable
        with self._solver.turn(), self._solver.running() as run:
            query, states = resolve(self._solver.source, **conditions), model.states(cause)
            if cause == result:
                raise InputError("The treatment and the outcome must be different variables.")
            if cause in query.fixed:
                raise InputError(f"The treatment {name(cause)} cannot also be in the evidence or in do.")
            ids, each = np.array([cause], np.int32), np.arange(len(states))[:, None]
            worlds = query, query.cut_off(model, ids)
            queries = [world.with_fixed(ids, state) for world in worlds for state in each]
            request = Request(Task.MARGINALS, query, np.array([result], np.int32))
            with self._solver.posing(run, request) as problem:
                found = solve_each(problem, queries)
                if found.log_z[: len(states)].max() == -math.inf:
                    raise Contradiction
            claims = self._solver.claims(run, found.weakest)
        rows = [
            dict(zip(model.states(result), row, strict=True)) if any(row) else None
            for row in found.table.tolist()
        ]
        seeing, doing = (dict(zip(states, rows[first:], strict=False)) for first in (0, len(states)))
        return results.Effect(
            treatment=name(cause), outcome=name(result), seeing=seeing, doing=doing, **claims
        )

    def counterfactual(
        self, variables: Variables | None = None, **conditions: Unpack[Conditions]
    ) -> Marginals:
        """Return what `variables` would have been under `do`, in the very case that `evidence` describes.

        `evidence` and `likelihood` are about what did happen, and may contradict `do`. The roots are the background
        that both worlds share. A variable that `do` can change, that `variables` depend on and that the evidence
        tells about must be a function of its parents. Otherwise a ModelError says what to add.
        """
        from raybp.methods.rewrites.twin import twin_network

        solver, do = self._solver, conditions.pop("do", None)
        with solver.turn(), solver.running() as run:
            source, model = solver.source, solver.source.in_memory("A counterfactual")
            seen, ids = resolve(source, **conditions), source.sorted_ids(variables)
            done = resolve(source, do=do, encoding=conditions.get("encoding"))
            twins, query = twin_network(model, seen, done, ids, run.cache)
            wanted = np.arange(model.variable_count, dtype=np.int32) if ids is None else ids
            with solver.posing(run, Request(Task.MARGINALS, seen)):  # Only the evidence can be impossible.
                solution = solve(Problem(run, MemorySource(twins), Request(Task.MARGINALS, query, wanted)))
            claims = solver.claims(run, solution)
        assert solution.probabilities is not None
        content = Values(source, ids, only_of(model, solution.probabilities[: model.state_count], wanted))
        lower, upper = solution.bounds
        return Marginals(
            content=content,
            log_z=solution.log_total,
            log_z_lower_bound=lower,
            log_z_upper_bound=upper,
            **claims,
        )
