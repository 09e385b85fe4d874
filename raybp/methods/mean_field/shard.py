"""A shard of mean field. Homes update their variables in turn, and hear from the mirrors between sweeps."""

import math
import zlib
from collections.abc import Iterable

import numpy as np

from raybp.arrays import Floats, batches, log, row_of_each, starts_of
from raybp.graph.incidence import positions_by_key
from raybp.methods.iterative import Beliefs, Check, Round
from raybp.methods.mean_field import kernels
from raybp.methods.sharding.shard import GraphShard
from raybp.model import FactorGroup
from raybp.model.query import Query
from raybp.runtime.shard import Mailbox, Steps

_WORK_PER_STEP = 2**23
_SECONDS_PER_WORK, _BYTES_PER_ENTRY = 5e-9, 24


class MeanFieldShard(GraphShard):
    """Holds q, a distribution for each of a part's variables, and improves it by coordinate ascent."""

    def measure(self, mail: Mailbox) -> tuple[float, float]:
        return sweep_costs(self.part.groups)

    def begin(self, mail: Mailbox, query: Query, seed: int) -> Steps[int]:
        """Start from each variable's own factors and evidence.

        Return the number of variables at home here, or -1 if one of them has no possible state.
        """
        part, self._path = self.part, None
        groups = [group for group in part.groups if group.arity > 1]
        tables = [group.log_rows() for group in groups]
        firsts = starts_of([each.size for each in tables])
        table_starts = [
            np.where(
                np.isin(group.ids, query.masked),
                -1,
                first + np.arange(len(group)) * rows.shape[1] * (not group.shared),
            )
            for group, rows, first in zip(groups, tables, firsts, strict=False)
        ]
        counts = [len(group) for group in groups]
        slot_starts = starts_of(np.repeat([group.arity for group in groups], counts).astype(np.int64))
        slots = np.concatenate([np.empty(0, np.int32), *(group.scopes.ravel() for group in groups)])
        self._unary, q, energies, violations = np.zeros((4, part.state_starts[-1]))
        self._constant = part.local_potentials(query, self._unary)
        self._field = kernels.Field(
            np.array(part.state_starts),
            slot_starts,
            slots,
            row_of_each(slot_starts),
            *positions_by_key(slots, part.cardinalities.size),
            np.concatenate([np.empty(0, np.int64), *table_starts]),
            np.concatenate([np.empty(0), *(each.ravel() for each in tables)]),
            q,
            energies,
            violations,
        )
        work = [float(rows.shape[1] * group.arity) for group, rows in zip(groups, tables, strict=True)]
        self._factor_work = np.repeat(work, counts)
        slot_work = self._factor_work[self._field.slot_factors]
        self._work = 1 + np.bincount(slots, slot_work, part.cardinalities.size)
        self._own = np.flatnonzero(part.is_home).astype(np.int32)
        self._scratch = np.empty(2 * part.cardinalities.max(initial=1))
        self._random = np.random.default_rng([seed, mail.shard])
        # With q at zero no factor adds anything, so this sweep hears the unary factors alone.
        yield from self._gather(mail, 0)
        least = np.minimum.reduceat(violations, part.state_starts[:-1]) if violations.size else violations
        possible = (least[self._own] < kernels.RULED_OUT).all()
        alone = self._field._replace(variable_starts=np.zeros_like(self._field.variable_starts))
        energies[part.state_starts[:-1]] += 0.01  # A symmetric start can be a saddle point.
        kernels.sweep(alone, self._own, np.zeros(part.cardinalities.size), 0.0, True, self._scratch)
        yield from self.resume(mail)
        return self._own.size if possible else -1

    def advance(self, mail: Mailbox, damping: float, rounds: int, most: int) -> Steps[list[Round]]:
        residual = yield from self._sweep(damping, True)
        yield from self.resume(mail)
        mail.status.updates = self._own.size
        return [Round(self._own.size, residual)]

    def check(self, mail: Mailbox) -> Steps[Check]:
        residual = yield from self._sweep(0.0, False)
        return Check(residual, residual)

    def beliefs(self, mail: Mailbox, listed: bool) -> Steps[Beliefs]:
        """The estimate of log Z is the bound."""
        q, total = self._field.q, self._constant
        for some in batches(self._factor_work, _WORK_PER_STEP):
            total += kernels.expected_log(self._field, some.start, some.stop, self._scratch)
            yield 0.0
        entropy = np.where(np.repeat(self.part.is_home, self.part.cardinalities), -log(q), 0.0)
        total += float(q[q > 0] @ (self._unary[q > 0] + entropy[q > 0]))
        return self.at_home(total, q.copy()) if listed else Beliefs(total)

    def finish(self, mail: Mailbox) -> Steps[float]:
        """Leave the beliefs in `found`, and return this shard's terms of the bound."""
        self.found = self._field.q
        return (yield from self.beliefs(mail, False)).log_z

    def identify(self, mail: Mailbox) -> tuple[int, int]:
        return self._field.q.size, zlib.crc32(np.ascontiguousarray(self.part.variable_ids).data)

    def read_messages(self, mail: Mailbox, offset: int, length: int) -> Floats:
        return self._field.q[offset : offset + length].copy()

    def write_messages(self, mail: Mailbox, offset: int, values: Floats) -> None:
        self._field.q[offset : offset + values.size] = values

    def resume(self, mail: Mailbox) -> Steps[None]:
        """Tell the mirrors their variables' distributions, and hear what their factors expect."""
        part, q = self.part, self._field.q
        going = {peer: q[part.states_of(variables)] for peer, variables in part.mirrors.items()}
        for peer, values in (yield from mail.exchange("q", 0, going, part.homes)).items():
            q[part.states_of(part.homes[peer])] = values
        yield from self._gather(mail, 1)

    def _gather(self, mail: Mailbox, number: int) -> Steps[None]:
        """Set each variable's energies and violations from all but the other factors here."""
        part, field, going = self.part, self._field, {}
        field.violations[:] = kernels.RULED_OUT * (self._unary == -np.inf)
        field.energies[:] = np.where(self._unary > -np.inf, self._unary, 0.0)
        for peer, variables in part.homes.items():
            states = part.states_of(variables)
            going[peer] = np.stack([field.energies[states], field.violations[states]])
            kernels.expectations(field, variables, *going[peer])
        heard = yield from mail.exchange("expectations", number, going, part.mirrors)
        for peer, (energies, violations) in sorted(heard.items()):  # In shard order, so that runs repeat.
            field.energies[part.states_of(part.mirrors[peer])] += energies
            field.violations[part.states_of(part.mirrors[peer])] += violations

    def _sweep(self, damping: float, store: bool) -> Steps[float]:
        draws, residual = self._random.random(self.part.cardinalities.size), 0.0
        for some in batches(self._work[self._own], _WORK_PER_STEP):
            moved = kernels.sweep(self._field, self._own[some], draws, damping, store, self._scratch)
            residual = max(residual, moved)
            yield float(some.stop - some.start)
        return residual


def sweep_costs(groups: Iterable[FactorGroup]) -> tuple[float, float]:
    """Return the bytes of these factors as tables, and the seconds of a sweep over them."""
    size = seconds = 0.0
    for group in groups:
        entries = math.prod(map(float, group.shape))
        size += _BYTES_PER_ENTRY * entries * len(group.values)
        seconds += _SECONDS_PER_WORK * entries * len(group) * group.arity**2
    return size, seconds
