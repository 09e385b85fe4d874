"""Rewrite a model and a query as a smaller model with the same answers.

Three rules run until none applies. A state that some table rules out is removed. A variable that only
scales a table leaves that table. Two variables that determine each other become one.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from raybp import tuning
from raybp.arrays import Flags, Floats, Ints, Longs, along, row_of_each, spans, starts_of
from raybp.errors import Contradiction
from raybp.graph.relevance import RelevantSubgraph
from raybp.limits import current_limits
from raybp.model import FactorGroup, FrozenModel
from raybp.model.query import EMPTY_QUERY, Query
from raybp.request.tasks import Request

_ROUNDING = 4e-16

Tables = tuple[Ints, Floats]  # Scopes (n, arity), and log tables (n, *shape).


@dataclass(frozen=True, eq=False)
class Simplified:
    """Variables keep their ids. One that is fixed, or follows another, has one state and is in no factor.

    When `leaders[v]` is in its state s, v is in the original state `originals[starts[v] + s]`.
    """

    model: FrozenModel
    log_constant: float
    leaders: Ints
    starts: Longs
    originals: Ints
    original: FrozenModel

    def request(self, original: Request) -> Request:
        ids = None if original.ids is None else self.leaders[original.ids]
        return replace(original, query=EMPTY_QUERY, ids=ids)

    def restore_states(self, states: Ints) -> Ints:
        return self.originals[self.starts[:-1] + states[..., self.leaders]]

    def restore_probabilities(self, probabilities: Floats) -> Floats:
        restored = np.zeros(self.original.state_starts[-1])
        places = self.original.state_starts[row_of_each(self.starts)] + self.originals
        restored[places] = probabilities[spans(self.model.state_starts[self.leaders], np.diff(self.starts))]
        return restored


def _unary_logs(model: FrozenModel, query: Query) -> Floats:
    """Return the query's log weight on every state: its likelihoods, and -inf off a fixed state."""
    starts, sizes = model.state_starts, model.cardinalities
    logs = np.zeros(starts[-1])
    logs[spans(starts[query.weighted], sizes[query.weighted])] = query.log_weights
    logs[spans(starts[query.fixed], sizes[query.fixed])] = -np.inf
    logs[starts[query.fixed] + query.states] = 0.0
    return logs


def simplify(model: FrozenModel, query: Query, subgraph: RelevantSubgraph) -> Simplified:
    """Raise Contradiction if the rules show that the evidence is impossible. They stop when the time is up."""
    rewriter = Rewriter(model, query, subgraph)
    for _ in range(tuning.MOST_SIMPLIFYING_ROUNDS):
        if _is_late() or not (rewriter.prune() | rewriter.split() | rewriter.merge()):
            break
    rewriter.prune()
    return rewriter.result(model)


def model_of(original: FrozenModel, sizes: Ints, tables: list[Tables]) -> FrozenModel:
    firsts = starts_of([len(scopes) for scopes, _ in tables]).tolist()
    groups = tuple(
        FactorGroup(np.arange(first, first + len(scopes), dtype=np.int32), scopes, logs, True)
        for first, (scopes, logs) in zip(firsts, tables, strict=False)
    )
    return FrozenModel(original.names, sizes, groups, {})


def _is_late() -> bool:
    return current_limits().seconds_left() <= 0


def _other_axes(axis: int, arity: int) -> tuple[int, ...]:
    return tuple(each + 1 for each in range(arity) if each != axis)


class Rewriter:
    def __init__(self, model: FrozenModel, query: Query, subgraph: RelevantSubgraph) -> None:
        self._sizes, self._starts = model.cardinalities, model.state_starts
        self._constant = query.log_constant
        self._unary = _unary_logs(model, query)
        barren = np.setdiff1d(np.flatnonzero(~subgraph.variables), query.fixed)
        self._unary[spans(self._starts[barren] + 1, self._sizes[barren] - 1)] = -np.inf
        self._ids = np.arange(model.variable_count, dtype=np.int32)
        self._leaders, self._original_starts = self._ids, self._starts
        self._originals = spans(np.zeros_like(self._sizes), self._sizes).astype(np.int32)
        tables = []
        for group in model.groups:
            kept = group.take(np.flatnonzero(np.isin(group.ids, subgraph.factors)))
            if len(kept):
                # A large constant in a table would otherwise drown the differences between assignments.
                logs = kept.log_rows()
                tops = np.nan_to_num(logs.max(axis=1, keepdims=True), neginf=0.0)
                self._constant += float(tops.sum()) * len(kept) / len(logs)
                logs = (logs - tops).reshape(len(logs), *kept.shape)
                tables.append((kept.scopes, np.broadcast_to(logs, (len(kept), *kept.shape))))
        self._tables: list[Tables] = []
        self._keep(tables)

    def prune(self) -> bool:
        """Remove the states that have no support."""
        alive = self._unary > -np.inf
        constraints = [(scopes, logs > -np.inf) for scopes, logs in self._tables if logs.min() == -np.inf]
        for _ in range(tuning.MOST_PRUNINGS):
            before = alive.sum()
            for scopes, allowed in constraints:
                arity = scopes.shape[1]
                places = [self._places(scopes[:, axis], allowed.shape[axis + 1]) for axis in range(arity)]
                for axis in range(arity):
                    allowed &= along(alive[places[axis]], axis, arity)
                for axis in range(arity):
                    alive[places[axis][~allowed.any(axis=_other_axes(axis, arity))]] = False
            if alive.sum() == before or _is_late():
                break
        if alive.all() and all(1 not in logs.shape[1:] for _, logs in self._tables):
            return False
        owners = row_of_each(self._starts)[alive]
        counts = np.bincount(owners, minlength=self._sizes.size)
        if not counts.all():
            raise Contradiction
        self.recode(self._ids, starts_of(counts), np.flatnonzero(alive) - self._starts[owners])
        return True

    def split(self) -> bool:
        """Take a variable out of each table that is a function of it times a function of the others."""
        tables, changed = [], False
        for scopes, logs in self._pieces():
            arity = scopes.shape[1]
            for axis in range(0 if _is_late() else arity):
                own, rest = logs.max(axis=_other_axes(axis, arity)), logs.max(axis=axis + 1, keepdims=True)
                highest = own.max(axis=1, keepdims=True, initial=-np.inf)
                if (highest == -np.inf).any():
                    raise Contradiction
                own = own - highest
                splits = _agree(rest + along(own, axis, arity), logs)
                if splits.any():
                    tables.append((scopes[splits, axis : axis + 1], own[splits]))
                    tables.append((np.delete(scopes[splits], axis, axis=1), rest[splits].squeeze(axis + 1)))
                    scopes, logs, changed = scopes[~splits], logs[~splits], True
                if not len(scopes):
                    break
            tables.append((scopes, logs))
        self._keep(tables)
        return changed

    def merge(self) -> bool:
        """Make one variable follow another wherever a table pairs their states off."""
        leaders, leads = self._ids.copy(), np.zeros(self._sizes.size, np.bool_)
        picks = spans(np.zeros_like(self._sizes), self._sizes)
        for (leader, follower), partners in self._pairings():
            if leaders[leader] == leader and leaders[follower] == follower and not leads[follower]:
                leaders[follower], leads[leader] = leader, True
                picks[self._starts[follower] : self._starts[follower + 1]] = partners
        if leads.any():
            self.recode(leaders, self._starts, picks)
        return bool(leads.any())

    def result(self, original: FrozenModel) -> Simplified:
        tables = list(self._tables)
        for size in np.unique(self._sizes).tolist():
            variables = self._ids[self._sizes == size]
            logs = self._unary[self._places(variables, size)]
            if size == 1:
                self._constant += float(logs.sum())
            else:
                tables.append((variables[:, None], logs))
        if self._constant == -np.inf:
            raise Contradiction
        model = model_of(original, self._sizes, tables)
        return Simplified(
            model, self._constant, self._leaders, self._original_starts, self._originals, original
        )

    def _pieces(self) -> Iterator[Tables]:
        for scopes, logs in self._tables:
            rows = max(tuning.SIMPLIFIED_AT_ONCE // logs[0].size, 1)
            yield from ((scopes[i : i + rows], logs[i : i + rows]) for i in range(0, len(scopes), rows))

    def _places(self, variables: Ints, size: int) -> Longs:
        return self._starts[variables][:, None] + np.arange(size)

    def _pairings(self) -> Iterator[tuple[list[int], np.ndarray]]:
        for scopes, logs in self._tables:
            if logs.ndim == 3 and logs.shape[1] == logs.shape[2]:
                allowed = logs > -np.inf
                paired = (allowed.sum(axis=1) == 1).all(axis=1) & (allowed.sum(axis=2) == 1).all(axis=1)
                yield from zip(scopes[paired].tolist(), allowed[paired].argmax(axis=2), strict=True)

    def _keep(self, tables: list[Tables]) -> None:
        """Fold constant and unary tables away, and group the others by shape."""
        alike = defaultdict(list)
        for scopes, logs in tables:
            if scopes.shape[1] == 0:
                self._constant += float(logs.sum())
            elif scopes.shape[1] == 1:
                np.add.at(self._unary, self._places(scopes[:, 0], logs.shape[1]), logs)
            elif len(scopes):
                alike[logs.shape[1:]].append((scopes, logs))
        self._tables = [
            (np.concatenate([scopes for scopes, _ in each]), np.concatenate([logs for _, logs in each]))
            for each in alike.values()
        ]

    def recode(self, leaders: Ints, starts: Longs, picks: Longs) -> None:
        """Replace each variable v by its leader, whose new state s stands for v's state picks[starts[v] + s]."""
        lengths = np.diff(starts)
        weights = self._unary[self._starts[row_of_each(starts)] + picks]
        self._sizes = np.where(leaders == self._ids, lengths, 1).astype(np.int32)
        self._starts = starts_of(self._sizes)
        self._unary = np.zeros(self._starts[-1])
        np.add.at(self._unary, spans(self._starts[leaders], lengths), weights)

        through = lengths[self._leaders]
        old_states = picks[spans(starts[self._leaders], through)]
        self._originals = self._originals[np.repeat(self._original_starts[:-1], through) + old_states]
        self._leaders, self._original_starts = leaders[self._leaders], starts_of(through)

        tables = []
        for scopes, logs in self._tables:
            led, arity = leaders[scopes], scopes.shape[1]
            # Variables with one leader share an axis, which reads the table's diagonal.
            axes = (led[:, :, None] == led[:, None, :]).argmax(axis=2)
            forms, form_of = np.unique(np.hstack([axes, lengths[scopes]]), axis=0, return_inverse=True)
            for number, form in enumerate(forms.tolist()):
                rows, shape = np.flatnonzero(form_of.ravel() == number), form[arity:]
                index = [
                    along(picks[starts[scopes[rows, i]][:, None] + np.arange(shape[i])], form[i], arity)
                    for i in range(arity)
                ]
                kept = [i for i in range(arity) if form[i] == i and shape[i] > 1]
                values = logs[(rows.reshape(-1, *[1] * arity), *index)]
                tables.append((led[rows][:, kept], values.reshape(rows.size, *(shape[i] for i in kept))))
        self._keep(tables)


def _agree(ours: Floats, theirs: Floats) -> Flags:
    """Flag the tables that have the same zeros, and elsewhere differ only by rounding."""
    with np.errstate(invalid="ignore"):
        close = np.abs(ours - theirs) <= _ROUNDING * (4 + np.abs(ours))
    return ((ours == theirs) | (close & (ours > -np.inf))).reshape(len(ours), -1).all(axis=1)
