"""The numbers that are fitted: where they start, the M-step, and the models that they make.

Every parameter is a probability in a row that sums to 1. A table has a row for each state of its parents. A noisy
kind has one for each state of each cause, and one for the leak. `Values` holds (tables, rows, states) for each group.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from raybp import tuning
from raybp.arrays import Flags, Floats, Ints, log, spans, starts_of
from raybp.methods.rewrites.kinds import decomposed
from raybp.model import BayesianNetwork, FactorGroup, FrozenModel
from raybp.model.kinds.noisy import NoisyMax

Values = list[Floats]

_SMOOTHING = 1e-4


def _is_noisy(group: FactorGroup) -> bool:
    return bool(group.rule and issubclass(group.rule, NoisyMax) and group.rule.compiled)


def _has_parameters(group: FactorGroup) -> bool:
    return group.rule is None or _is_noisy(group)


def _normalised(weights: Floats, otherwise: Floats | float) -> Floats:
    """Return rows that sum to 1, with those of `otherwise` in place of rows of zeros."""
    totals = weights.sum(axis=-1, keepdims=True)
    return np.where(totals > 0, weights / np.where(totals > 0, totals, 1), otherwise)


@dataclass(frozen=True, eq=False)
class _Tables:
    """A group of factors whose parameters are rows of probabilities."""

    group: FactorGroup
    start: Floats
    is_free: Flags  # (tables, 1, 1)
    may_be_positive: Flags  # Of the entries of free tables.

    @classmethod
    def of(cls, group: FactorGroup, is_fixed: Flags, keep_zeros: bool) -> "_Tables":
        size, fixed = group.shape[-1], is_fixed[group.scopes[:, -1]]
        is_free = ~np.reshape(fixed.any() if group.shared else fixed, (-1, 1, 1))
        rows = (np.exp(group.values) if group.logarithmic else group.values).reshape(len(is_free), -1, size)
        start = np.where(is_free, _normalised(rows, 1 / size), rows)
        # A noisy kind's zeros are its form: a cause that is off proposes nothing.
        return cls(group, start, is_free, is_free & ((start > 0) | (not keep_zeros and group.rule is None)))

    def with_values(self, values: Floats) -> FactorGroup:
        stored = log(values) if self.group.logarithmic else values
        return replace(self.group, values=stored.reshape(self.group.values.shape))

    def children(self, chosen: Flags) -> Ints:
        """Return the variables of the chosen tables."""
        return self.group.scopes[np.broadcast_to(chosen, len(self.group)), -1]

    def by_parent(self, values: Floats, axis: int) -> Floats:
        """Return (tables, one parent's states, the rows for each, states)."""
        shape = self.group.shape
        if self.group.rule:
            return values[:, slice(*starts_of(shape)[axis : axis + 2]), None]
        return np.moveaxis(values.reshape(-1, *shape), axis + 1, 1).reshape(
            len(values), shape[axis], -1, shape[-1]
        )


class Parameters:
    """A network's parameters under a Dirichlet prior. Factors that were added with one table keep one."""

    def __init__(self, net: BayesianNetwork, pseudocount: float, fixed: list[int], keep_zeros: bool) -> None:
        self._net, self._pseudocount = net, pseudocount
        self._is_fixed = np.isin(np.arange(net.variable_count), fixed)
        groups = [group for kind in net.tied_and_other_groups() for group in kind]
        self._tables = [
            _Tables.of(each, self._is_fixed, keep_zeros) for each in groups if _has_parameters(each)
        ]
        self._rules = [group for group in groups if not _has_parameters(group)]
        self.start: Values = [tables.start for tables in self._tables]
        self.layout, self._pieces = self._written_out(self.start)

    @property
    def unfitted(self) -> list[int]:
        """The variables of kinds that have parameters, but no M-step."""
        children = [group.scopes[:, -1] for group in self._rules if not (group.rule and group.rule.compiled)]
        return [child for each in children for child in each.tolist() if not self._is_fixed[child]]

    def as_tables(self, values: Values) -> FrozenModel:
        """Return the model that the E-step runs on. It differs from `layout` only in its numbers."""
        return self._written_out(values)[0]

    def _written_out(self, values: Values) -> tuple[FrozenModel, list[Ints]]:
        model = replace(
            self._net.freeze(), groups=(*map(_Tables.with_values, self._tables, values), *self._rules)
        )
        if not model.has_kinds:
            return model, [group.ids[None] for group in model.groups]
        return decomposed(
            model, lambda group: _is_noisy(group) or math.prod(group.shape) > tuning.SMALL_TABLE
        )

    def network(self, values: Values) -> BayesianNetwork:
        """Return the network with these values, and with its factors in their first order and groups."""
        net, fitted = self._net, list(map(_Tables.with_values, self._tables, values))
        rows = {
            factor: (each, row)
            for each in fitted
            for row, factor in enumerate(each.ids[: len(each.values)].tolist())
        }

        def refitted(group: FactorGroup) -> FactorGroup:
            merged, row = rows.get(int(group.ids[0]), (group, 0))
            return replace(group, values=merged.values[row : row + len(group.values)].copy())

        names = net.freeze().names.copy()
        other = BayesianNetwork.from_groups(net.name, names, net.cardinalities, map(refitted, net.groups), {})
        other.guards = {v: child for v, child in net.guards.items() if self._is_fixed[net.id_of(child)]}
        return other

    def counts_of(self, values: Values, counts: Floats) -> Values:
        """Return each parameter's expected count, given those of the entries of `as_tables(values)`."""
        places, found = self.layout.value_places[0], []

        def gathered(factors: Ints, size: int, is_tied: bool) -> Floats:
            starts = np.unique(places[factors]) if is_tied else places[factors]
            rows = counts[spans(starts, np.full(starts.size, size))].reshape(-1, size)
            return rows.sum(axis=0, keepdims=True) if is_tied else rows

        for tables, own, pieces in zip(self._tables, values, self._pieces, strict=False):
            group = tables.group
            if not _is_noisy(group):
                found.append(gathered(pieces[0], own[0].size, group.shared).reshape(own.shape))
                continue
            # An entry of a piece is the sum of some arcs' parameters, which share its count by their sizes.
            flat, shares = own.reshape(len(own), -1), np.zeros((len(own), own[0].size))
            steps = group.rule.arcs(group.shape, group.values[0])  # type: ignore[union-attr]
            for factors, size, arcs in zip(pieces, group.shape, steps, strict=True):
                before, state, after, parameter = np.array(arcs).T
                entries = (before * size + state) * (after.max() + 1) + after
                piece_counts = gathered(factors, (before.max() + 1) * size * (after.max() + 1), group.shared)
                piece = np.zeros_like(piece_counts)
                np.add.at(piece.T, entries, flat.T[parameter])
                fractions = flat[:, parameter] / np.where(piece > 0, piece, 1)[:, entries]
                np.add.at(shares.T, parameter, (piece_counts[:, entries] * fractions).T)
            found.append(shares.reshape(own.shape))
        return found

    def maximised(self, counts: Values) -> Values:
        """The M-step: each row is its counts plus the pseudocount, normalised. One with neither stays as it started."""
        return [
            _normalised((own + self._pseudocount) * tables.may_be_positive, tables.start)
            for tables, own in zip(self._tables, counts, strict=True)
        ]

    def log_prior(self, values: Values) -> float:
        """Return the pseudocount times the sum of the parameters' logs, which the M-step adds to its objective."""
        if not self._pseudocount:
            return 0.0
        logs = (
            log(own[tables.may_be_positive]).sum() for tables, own in zip(self._tables, values, strict=True)
        )
        return self._pseudocount * float(sum(logs))

    def unseen(self, counts: Values) -> tuple[int, Ints]:
        """Return how many rows of free tables no case reaches, and the variables that have such rows."""
        rows = [
            (own.sum(axis=-1) == 0) & (tables.may_be_positive.sum(axis=-1) > 1)
            for tables, own in zip(self._tables, counts, strict=True)
        ]
        return sum(int(each.sum()) for each in rows), self._children([each.any(axis=1) for each in rows])

    def uninformed(self, is_seen: Flags) -> Ints:
        """Return the hidden variables that have no children, and a free table that is tied to no other's."""
        informs = is_seen.copy()
        for group in self._net.groups:
            informs[group.scopes[:, :-1]] = True
        free = self._children([each.is_free.ravel() for each in self._tables])
        return free[~self.sharing_with(informs)[free]]

    def with_loose_zeros(self) -> Ints:
        """Return the variables whose tables start with zeros that need not stay."""
        return self._children(
            [(each.may_be_positive & (each.start == 0)).any(axis=(1, 2)) for each in self._tables]
        )

    def smoothed(self, values: Values) -> Values:
        """Return the values with a little weight on each zero that need not stay."""
        raised = (own + _SMOOTHING * (own == 0) for own in values)
        return [
            _normalised(own * each.may_be_positive, each.start)
            for each, own in zip(self._tables, raised, strict=True)
        ]

    def random(self, generator: np.random.Generator) -> Values:
        """Return rows drawn uniformly from all that are allowed."""
        return [
            _normalised(generator.exponential(size=each.start.shape) * each.may_be_positive, each.start)
            for each in self._tables
        ]

    def sharing_with(self, chosen: Flags) -> Flags:
        """Return the flags, with every variable flagged too that is tied to a flagged one."""
        flags = chosen.copy()
        for children in (each.group.scopes[:, -1] for each in self._tables if each.group.shared):
            flags[children] = chosen[children].any()
        return flags

    def without_symmetry(self, is_seen: Flags, generator: np.random.Generator) -> tuple[Values, Ints]:
        """Return the start with noise on the tables below each symmetric hidden variable, and those variables.

        EM treats alike what the start treats alike, so from such a start it could never leave the saddle point.
        """
        symmetric, values, changed = self._symmetric(is_seen), [], np.zeros(is_seen.size, np.bool_)
        for tables in self._tables:
            parents, start = tables.group.scopes[:, :-1], tables.start
            below = symmetric[parents].any(axis=1)
            below = (below.any(keepdims=True) if tables.group.shared else below) & tables.is_free.ravel()
            noisy = _normalised(start * generator.uniform(0.5, 1.5, start.shape), start)
            values.append(np.where(below[:, None, None], noisy, start))
            changed[parents[np.broadcast_to(below, len(parents))]] = True
        return values, np.flatnonzero(symmetric & changed).astype(np.int32)

    def _symmetric(self, is_seen: Flags) -> Flags:
        """Flag each hidden variable with a state that its children treat like another, of its own or of a twin.

        Each state gets a hash of its rows in its children's tables: the observed children's, if it has any.
        """
        model, generator = self._net.freeze(), np.random.default_rng(0)
        starts, salts = model.state_starts, generator.uniform(1, 2, is_seen.size)
        has_data = self.sharing_with(is_seen)
        hashes = np.zeros((2, starts[-1]))  # By way of hidden children, and of observed ones.
        for tables in self._tables:
            scopes, shape = tables.group.scopes, tables.group.shape
            weights, children = generator.uniform(1, 2, shape[-1]), scopes[:, -1:]
            for axis in np.flatnonzero(~is_seen[scopes[:, :-1]].all(axis=0)).tolist():
                own = (np.sqrt(tables.by_parent(tables.start, axis)) @ weights).sum(axis=2)
                states = starts[scopes[:, axis], None] + np.arange(shape[axis])
                np.add.at(hashes, (has_data[children].astype(np.intp), states), own * salts[children])
        hashed = np.where(hashes[1] > 0, hashes[1], hashes[0])
        owners = np.repeat(np.arange(is_seen.size), model.cardinalities)
        states = np.flatnonzero((hashed > 0) & ~is_seen[owners])
        states = states[np.argsort(hashed[states])]
        repeats = np.flatnonzero(np.isclose(hashed[states[1:]], hashed[states[:-1]], rtol=1e-14, atol=0))
        return np.isin(np.arange(is_seen.size), owners[states[np.concatenate([repeats, repeats + 1])]])

    def _children(self, chosen: list[Flags]) -> Ints:
        return np.sort(np.concatenate([np.empty(0, np.int32), *map(_Tables.children, self._tables, chosen)]))
