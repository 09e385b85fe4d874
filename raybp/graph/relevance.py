"""The part of a model that a query depends on."""

from dataclasses import dataclass, field

import numpy as np

from raybp.arrays import NO_IDS, Flags, Ints
from raybp.graph.incidence import Incidence
from raybp.model import FrozenModel
from raybp.model.query import Query


@dataclass(frozen=True, eq=False)
class RelevantSubgraph:
    """What a tree must hold. Queries with equal keys share a tree."""

    variables: Flags  # Those left to sum or maximise over.
    factors: Ints
    together: Ints = field(default_factory=lambda: NO_IDS)  # Must share the root clique.
    # Eliminated after all others, in cliques of their own.
    maximised: Ints = field(default_factory=lambda: NO_IDS)

    @property
    def key(self) -> tuple[bytes, ...]:
        arrays = self.variables, self.factors, self.together, self.maximised
        return tuple(array.tobytes() for array in arrays)


def whole_model(model: FrozenModel) -> RelevantSubgraph:
    return RelevantSubgraph(model.cardinalities > 1, np.arange(model.factor_count, dtype=np.int32))


def relevant_subgraph(model: FrozenModel, query: Query, wanted: Ints | None) -> RelevantSubgraph:
    """Leave out fixed variables, masked factors and, given `wanted`, variables that sum to 1 whatever happens.

    Parts that cannot affect the wanted variables stay, because they decide whether the evidence is possible.
    """
    variables, factors = model.cardinalities > 1, np.ones(model.factor_count, np.bool_)
    if wanted is not None and model.table_of is not None and model.normalised is not None:
        seeds = np.concatenate([wanted, query.fixed, query.weighted, np.flatnonzero(~model.normalised)])
        needed = Incidence.of(model).ancestors(model.table_of, seeds, query.intervened)
        variables &= needed
        factors[model.table_of[~needed]] = False
    variables[query.fixed] = False
    factors[query.masked] = False
    return RelevantSubgraph(variables, np.flatnonzero(factors).astype(np.int32))
