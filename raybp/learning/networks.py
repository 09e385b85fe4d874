"""Fits a belief network's tables to complete cases, by counting."""

from typing import Any

import numpy as np

from raybp import tuning
from raybp.errors import InputError, UnknownNameError
from raybp.files.paths import AnyPath
from raybp.formats.cases import open_cases
from raybp.learning.result import Fit
from raybp.loading import save
from raybp.model import BayesianNetwork


def fit_network(
    structure: Any, cases: Any, pseudocount: float, output: AnyPath | None, encoding: str | None
) -> Fit:
    if not isinstance(structure, BayesianNetwork):
        raise InputError(f"The structure must be a BayesianNetwork, not {structure!r:.80}.")
    model, fitted = structure.freeze(), structure.with_same_variables(BayesianNetwork)
    factors = list(structure.factors())
    scopes = [list(map(structure.id_of, factor.scope)) for factor in factors]
    counts = [np.zeros(factor.table.shape) for factor in factors]
    with open_cases(model, cases, (), None, encoding) as table:
        for chunk in table.chunks(tuning.CASES_PER_CHUNK):
            if any(chunk.errors):
                raise UnknownNameError(next(filter(None, chunk.errors)))
            if chunk.variables.size < model.variable_count or (chunk.states < 0).any():
                raise InputError("Every case must give the state of every variable.")
            states = chunk.states.T[np.argsort(chunk.variables)]
            for scope, own in zip(scopes, counts, strict=True):
                np.add.at(own, tuple(states[scope]), 1.0)
    log_likelihood = 0.0
    for factor, scope, own in zip(factors, scopes, counts, strict=True):
        log_likelihood += float(own[own > 0] @ factor.log_table[own > 0])
        own += pseudocount
        own += factor.table * ~own.any(axis=-1, keepdims=True)
        fitted.add_tables([scope], own / own.sum(axis=-1, keepdims=True))
    if output is not None:
        save(fitted, output)
    return Fit(model=fitted, log_likelihoods=[float(log_likelihood)], converged=True)
