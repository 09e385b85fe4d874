"""Soft evidence that differs from case to case, checked against a model."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from raybp.arrays import NO_IDS, Floats, log, spans, starts_of
from raybp.errors import InputError
from raybp.request.source import Source


class CaseLikelihoods:
    """The weights stay as they were given, perhaps mapped from a file, until some cases' logs are asked for.

    ids: sorted. count: of cases, or None if no likelihoods were given. width: the weights of one case.
    """

    def __init__(self, source: Source, given: Any) -> None:
        self.ids, self.width, self._model = NO_IDS, 0, source.model
        self.count: int | None = None
        self._arrays: list[np.ndarray] = []  # Each has an axis of cases first.
        self._order: np.ndarray | None = None
        if given is None:
            return
        if isinstance(given, str | os.PathLike):
            from raybp.formats.likelihoods import read_likelihoods

            given = read_likelihoods(given)
        if isinstance(given, tuple) and len(given) == 2:
            groups = [given]
        elif isinstance(given, Mapping) and given:
            groups = list(given.items())
        else:
            raise InputError(
                "likelihoods must be a pair of variables and weights, a dict of weights by variable, or the "
                f"path of a .npz file, not {given!r:.80}."
            )
        ids = np.concatenate([self._add(source, *group) for group in groups])
        order = np.argsort(ids)
        self.ids, sizes = ids[order], self._model.cardinalities[ids]
        for twice in self.ids[1:][self.ids[1:] == self.ids[:-1]][:1]:
            raise InputError(f"likelihoods names {source.name(twice)} twice. Multiply its weights.")
        self.width = int(sizes.sum())
        if (self.ids != ids).any():
            self._order = spans(starts_of(sizes)[order], sizes[order])

    def logs(self, first: int, stop: int) -> Floats:
        """Return the log weights of a range of cases, with the states of `ids` end to end."""
        if not self.width or first == stop:
            return np.empty((stop - first, self.width))
        rows = [array[first:stop].reshape(stop - first, -1) for array in self._arrays]
        weights = np.concatenate(rows, axis=1) if rows[1:] else rows[0]
        weights = weights if self._order is None else weights.take(self._order, axis=1)
        with np.errstate(invalid="ignore"):
            logs = log(np.ascontiguousarray(weights, np.float64))
        if not logs.max() < np.inf:  # The log of a negative weight is NaN.
            case, column = np.argwhere(~(logs < np.inf))[0]
            variable = np.repeat(self.ids, self._model.cardinalities[self.ids])[column]
            raise InputError(
                f"Likelihoods must be finite and not negative, but case {first + case} gives variable "
                f"{self._model.names.variable(variable)} the weight {weights[case, column]}."
            )
        return logs

    def _add(self, source: Source, variables: Any, given: Any) -> np.ndarray:
        """Check and hold the weights of some variables, and return their ids."""
        if isinstance(variables, np.ndarray) and variables.size and variables.dtype.kind not in "iuUO":
            raise InputError(f"likelihoods needs names or integer ids of variables, not {variables.dtype}.")
        ids = source.find(variables).ids
        sizes = self._model.cardinalities[ids]
        if hasattr(given, "columns") and type(given.columns).__name__ != "RangeIndex" and not ids.ndim:
            states = [self._model.state_of(int(ids), label) for label in given.columns]
            if len(set(states)) < len(states):
                raise InputError(f"The likelihoods on {variables} have two columns for one state.")
            given = given.iloc[:, np.argsort(states)]  # Labelled columns go by their labels.
        try:
            weights = np.asarray(given)
            weights = weights.astype(np.float64) if weights.dtype == object else weights
        except (TypeError, ValueError):
            weights = None
        if weights is None or weights.dtype.kind not in "fiub":
            raise InputError(f"Likelihoods must be numbers in rows of equal length, not {given!r:.80}.")
        if sizes.size and sizes.min() != sizes.max():
            raise InputError(
                "The variables of likelihoods differ in their numbers of states. "
                "Give a dict, with weights of shape (cases, states) for each."
            )
        shape = (*ids.shape, int(sizes.max()) if sizes.size else weights.shape[-1] if weights.ndim else 0)
        if weights.shape[1:] != shape or self.count not in (None, len(weights)):
            wanted = ", ".join(map(str, ("cases" if self.count is None else self.count, *shape)))
            raise InputError(
                f"likelihoods needs a weight per case, variable and state: shape ({wanted}), not {weights.shape}."
            )
        self.count = len(weights)
        self._arrays.append(weights)
        return ids.ravel()
