"""The arrays of a loopy shard: tables laid out for the kernels, messages, and what follows from them."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property

import numpy as np

from raybp import tuning
from raybp._numba.arithmetic import LINEAR_RANGE
from raybp.arrays import NO_FLAGS, NO_FLOATS, NO_IDS, Floats, Ints, Longs, log, starts_of
from raybp.graph.incidence import Incidence, positions_by_key
from raybp.methods.loopy.backends import kind_encoding
from raybp.methods.loopy.kernels import kinds, sum_product, sweeps
from raybp.methods.loopy.kernels.sum_product import Graph
from raybp.methods.sharding.shard import GraphPart
from raybp.model import FactorGroup
from raybp.model.query import Query

# Weights are used while the ranges of the tables around every variable add up to at most this.
_LINEAR_BUDGET = 300.0


def _joined(arrays: list[np.ndarray], dtype: type) -> np.ndarray:
    if len(arrays) == 1 and arrays[0].dtype == dtype and arrays[0].flags.writeable:
        return arrays[0].ravel()  # A stored shard's scopes are its largest arrays, and need no copy.
    return np.concatenate([np.empty(0, dtype), *(array.ravel() for array in arrays)], dtype=dtype)


class LoopyState:
    """Built for sum-product or for max-sum, and reset for each query."""

    def __init__(self, part: GraphPart, maximise: bool) -> None:
        self.part, self.maximise = part, maximise
        passing = (group for group in part.groups if group.arity > 1)
        self.groups = [g.as_tables() if g.rule and not g.rule.passes_messages() else g for g in passing]
        self.state_starts = part.state_starts
        self.targets = _joined([group.scopes for group in self.groups], np.int32)
        self.log_base = np.empty(self.state_starts[-1])
        self.log_constant = 0.0
        self.log_bound = 0.0  # This shard's share of the bound at which messages saturate.
        self.all_positive = True
        # Per variable: how far its product can stray, in logs.
        self._loads = np.zeros(part.cardinalities.size)
        self._log_scales: list[Floats] = []
        self._log_scale = 0.0
        self._callbacks: kind_encoding.Callbacks | None = None
        self.graph = self._lay_out()
        self._loads = NO_FLOATS

    @property
    def message_count(self) -> int:
        return self.targets.size

    @cached_property
    def messages_by_variable(self) -> tuple[Longs, Ints]:
        return positions_by_key(self.targets, self.part.cardinalities.size)

    @cached_property
    def factor_starts(self) -> Longs:
        """The first message of each factor that has messages."""
        return starts_of(np.repeat([g.arity for g in self.groups], [len(g) for g in self.groups]))

    @cached_property
    def incidence(self) -> Incidence:
        return Incidence(self.part.cardinalities, self.factor_starts, self.targets)

    @cached_property
    def sibling_starts(self) -> Ints:
        """For each entry of `messages_by_variable`, the first message of its factor."""
        starts = self.factor_starts
        return np.repeat(starts[:-1].astype(np.int32), np.diff(starts))[self.messages_by_variable[1]]

    def per_message(self, per_group: list[np.ndarray], dtype: type) -> np.ndarray:
        """Spread a value per factor over the factor's messages."""
        pairs = zip(per_group, self.groups, strict=True)
        return _joined([np.repeat(each, group.arity) for each, group in pairs], dtype)

    def variables_in_lots(self) -> Iterator[Ints]:
        """Yield all variables, few enough at a time that a large shard's temporary arrays stay small."""
        count = self.part.cardinalities.size
        for start in range(0, count, tuning.VARIABLES_AT_ONCE):
            yield np.arange(start, min(start + tuning.VARIABLES_AT_ONCE, count), dtype=np.int32)

    def reset(self, query: Query, log_bound: float) -> None:
        """Lay the query over the graph, and make every message uniform."""
        part, self._log_scale = self.part, 0.0
        self.log_constant = part.local_potentials(query, self.log_base)
        masks = [np.isin(group.ids, query.masked) for group in self.groups] if query.masked.size else []
        for index, (group, scales) in enumerate(zip(self.groups, self._log_scales, strict=True)):
            scales = np.broadcast_to(scales, len(group))
            self._log_scale += float((scales[~masks[index]] if masks else scales).sum())
        masked = self.per_message(masks, np.bool_) if any(mask.any() for mask in masks) else NO_FLAGS
        graph = self.graph
        binary = graph.linear and not masked.size and self.uniform_states == 2
        self.graph = graph._replace(masked=masked, binary=binary, log_bound=log_bound)
        if graph.linear and self.uniform_states != 2:
            graph.messages[:] = self._uniform_weights
        else:
            graph.messages[:] = 1.0 if graph.linear else 0.0
        self.rebase(np.arange(part.cardinalities.size, dtype=np.int32))
        if graph.linear and self.uniform_states != 2:
            self.multiply_out()
        else:
            graph.product[:], graph.zeros[:] = 1.0 if graph.linear else 0.0, 0

    def rebase(self, variables: Ints) -> None:
        """Take note that `log_base` has changed at these variables."""
        if self.graph.linear:
            sweeps.exponentiate(self.log_base, self.state_starts, variables, self.graph.base)

    def batched(self) -> AbstractContextManager[None]:
        """Wrap a pass in which no factor's cavities change before it is visited."""
        return self._callbacks.batched() if self._callbacks else nullcontext()

    def raise_any_error(self) -> None:
        """Call after any other kernel that recomputes messages."""
        if self._callbacks:
            self._callbacks.raise_any_error()

    def multiply_out(self) -> None:
        sweeps.multiply_out(self.graph)

    def log_product(self, states: Longs) -> Floats:
        """Return the log of the product of this shard's messages at the given states."""
        graph = self.graph
        if graph.linear:
            return np.log(graph.product[states])
        return np.where(graph.zeros[states] > 0, -np.inf, graph.product[states])

    def clear_next(self) -> None:
        graph = self.graph
        if graph.next_product.size != graph.product.size:
            product, zeros = np.empty_like(graph.product), np.empty_like(graph.zeros)
            graph = self.graph = graph._replace(next_product=product, next_zeros=zeros)
        graph.next_product[:], graph.next_zeros[:] = 1.0 if graph.linear else 0.0, 0

    def swap_products(self) -> None:
        graph = self.graph
        self.graph = graph._replace(
            product=graph.next_product,
            zeros=graph.next_zeros,
            next_product=graph.product,
            next_zeros=graph.zeros,
        )

    def bethe(self) -> tuple[Floats, float]:
        """Return the beliefs, and this shard's terms of the Bethe log Z: -inf if a belief has no weight."""
        count, is_home = self.part.cardinalities.size, self.part.is_home
        beliefs, log_masses = np.zeros(self.log_base.size), np.empty(count)
        sweeps.beliefs(self.graph, np.inf, beliefs, log_masses, NO_FLAGS)
        if (log_masses == -np.inf).any():
            return beliefs, -np.inf
        if self.maximise:
            return beliefs, self.log_constant + self._log_scale  # Max-sum has no log Z: only a zero matters.
        log_z = self.log_constant + self._log_scale + float(log_masses.sum(where=is_home))
        if self.graph.linear:
            for some in self.variables_in_lots():
                homes = some[is_home[some]]
                log_z += sweeps.exponentiate(self.log_base, self.state_starts, homes, self.graph.base)
        with self.batched():
            return beliefs, log_z + sweeps.bethe_factor_terms(self.graph, log_masses)

    def read(self, messages: np.ndarray, to_factor: bool) -> Floats:
        """Return messages as logs of any scale, end to end; or the cavities that go the other way."""
        out = np.empty(self.part.cardinalities[self.targets[messages]].sum())
        sweeps.read_messages(self.graph, messages.astype(np.int32), to_factor, out)
        return out

    def log_messages(self) -> Floats:
        """Return a copy of all messages as logs, a binary one as its log-odds."""
        return np.log(self.graph.messages) if self.graph.linear else self.graph.messages.copy()

    def restore(self, log_messages: Floats) -> None:
        """Undo `log_messages`, for a state on the same part."""
        self.graph.messages[:] = np.exp(log_messages) if self.graph.linear else log_messages
        self.multiply_out()

    @cached_property
    def uniform_states(self) -> int:
        """The number of states if all variables have as many, or else 0."""
        sizes = self.part.cardinalities
        return int(sizes[0]) if sizes.size and sizes.min() == sizes.max() else 0

    @cached_property
    def _uniform_weights(self) -> Floats | float:
        if self.uniform_states:
            return 1 / self.uniform_states
        sizes = self.part.cardinalities[self.targets]
        return np.repeat(np.where(sizes == 2, 1.0, 1 / sizes), np.where(sizes == 2, 1, sizes))

    def _measure(self, group: FactorGroup) -> tuple[Floats, Floats, bool]:
        log_highs, log_ranges = np.empty(len(group.values)), np.empty(len(group.values))
        has_zero = sweeps.measure_tables(group.values.reshape(-1), group.logarithmic, log_highs, log_ranges)
        self.log_bound += len(group) * (float(log_ranges.mean()) + math.log(math.prod(group.shape)))
        return log_highs, log_ranges, has_zero

    def _write_tables(self, group: FactorGroup, out: Floats) -> tuple[float, bool]:
        """Return the widest range, and whether the tables were written as logs."""
        log_highs, log_ranges, has_zero = self._measure(group)
        self.all_positive &= group.arity == 2 and not has_zero
        if self.all_positive and not self.maximise:
            for column, size in zip(group.scopes.T, group.shape, strict=True):
                np.add.at(self._loads, column, log_ranges + (math.log(size) if size > 2 else 0.0))
        holds_logs = self.maximise or log_ranges.max() > LINEAR_RANGE
        self._log_scales.append(log_highs)
        _write_scaled(group, log_highs, holds_logs, out)
        return log_ranges.max(), holds_logs

    def _write_parameters(self, group: FactorGroup, kind: int, out: Floats) -> tuple[float, bool]:
        """Return a bound on a kind's range, and whether its kernel needs logs whatever the cavities."""
        assert group.rule is not None
        out[:], self.all_positive = group.values.ravel(), False
        log_range = group.rule.log_range(group.values, group.shape)
        self.log_bound += len(group) * (log_range + float(np.log(group.shape).sum()))
        self._log_scales.append(np.zeros(1))
        return log_range, self.maximise or kind not in (kinds.PARITY, kinds.DISTANCE)

    def _lay_out(self) -> Graph:
        for group in self.part.groups:
            if group.arity == 1:
                self._measure(group)
        table_starts = starts_of([group.values.size for group in self.groups])
        tables = np.empty(table_starts[-1])
        rows = np.zeros((len(self.groups), sum_product.GROUP_FIELDS), np.int64)
        widest, value_count, program_size, room = np.zeros(len(self.groups)), 0, 0, 0
        offsets: list[int] = []
        programs = []
        for index, group in enumerate(self.groups):
            out, size = tables[table_starts[index] : table_starts[index + 1]], group.values[0].size
            if group.kind == "table":
                kind, program, needed = kinds.TABLE, NO_IDS, size // min(group.shape)
                widest[index], holds_logs = self._write_tables(group, out)
            else:
                kind, program, needed = kind_encoding.kernel_for(group, self.maximise)
                widest[index], holds_logs = self._write_parameters(group, kind, out)
            positions = starts_of([1 if states == 2 else states for states in group.shape])
            table = (table_starts[index], size, 0 if group.shared else size)
            values, rule = (value_count, positions[-1]), (kind, program_size, _work_of(group, kind, needed))
            rows[index] = (group.arity, len(offsets), *table, *values, holds_logs, *rule)
            offsets += positions[:-1].tolist()
            programs.append(program)
            value_count = value_count + len(group) * int(positions[-1])
            program_size = program_size + program.size
            room = max(room, needed, sum(group.shape), 2 * group.arity)
        if kinds.CALLBACK in rows[:, sum_product.KIND]:
            self._callbacks = kind_encoding.Callbacks(self)
        pairs_fit = self.all_positive and self._loads.max(initial=0.0) <= _LINEAR_BUDGET
        linear, states = bool(pairs_fit and not self.maximise), self.log_base.size
        return Graph(
            linear=linear,
            binary=False,
            maximise=self.maximise,
            log_bound=np.inf,
            message_starts=starts_of([group.scopes.size for group in self.groups]),
            groups=rows.ravel(),
            log_ranges=widest,
            shapes=np.array([states for group in self.groups for states in group.shape], np.int32),
            offsets=np.array(offsets, np.int32),
            tables=tables,
            programs=_joined(programs, np.int32),
            callback=self._callbacks.address if self._callbacks else 0,
            prepared=NO_FLOATS,
            targets=self.targets,
            masked=NO_FLAGS,
            decided=NO_IDS,
            state_starts=self.state_starts,
            messages=np.empty(value_count),
            base=np.empty(states) if linear else self.log_base,
            product=np.empty(states),
            zeros=NO_IDS if linear else np.empty(states, np.int32),
            next_product=NO_FLOATS,
            next_zeros=NO_IDS,
            beliefs=NO_FLOATS,
            work=np.array([0, tuning.LOOPY_WORK_PER_STEP]),
            scratch=np.empty(
                sum_product.SCRATCH_ROWS * max(room, int(self.part.cardinalities.max(initial=1)))
            ),
        )


def _work_of(group: FactorGroup, kind: int, room: int) -> int:
    """Return the cost of one message, in table entries. A kind computes all of a factor's messages at once."""
    own = {kinds.TABLE: group.values[0].size, kinds.CALLBACK: tuning.CALLBACK_WORK}.get(kind, 8 * room)
    return own + 4 * sum(group.shape)


def _write_scaled(group: FactorGroup, log_highs: Floats, as_logs: bool, out: Floats) -> None:
    """Write a group's tables with a largest weight of 1."""
    rows = group.values.reshape(len(group.values), -1)
    out = out.reshape(rows.shape)
    shifts = np.where(log_highs > -np.inf, log_highs, 0.0)[:, None]
    np.subtract(rows if group.logarithmic else log(rows), shifts, out=out)
    if not as_logs:
        np.exp(out, out=out)
