"""The arrays of a loopy shard: tables laid out for the kernels, messages, and what follows from them."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from raybp import tuning
from raybp.arrays import NO_FLOATS, NO_IDS, Floats, Ints, Longs, starts_of
from raybp.graph.incidence import Incidence, positions_by_key
from raybp.methods.loopy.backends import Link, kind_encoding
from raybp.methods.loopy.kernels import graph as fields
from raybp.methods.loopy.kernels import layout
from raybp.methods.loopy.kernels.beliefs import SPARE_INCOMING
from raybp.methods.loopy.kernels.domains import MAX_SUM, TRUSTED
from raybp.methods.loopy.kernels.graph import LANES, SPARE, Graph, padded
from raybp.methods.sharding.kernels import count_ends
from raybp.methods.sharding.locality import is_scattered
from raybp.methods.sharding.shard import GraphPart
from raybp.model import FactorGroup
from raybp.model.query import Query
from raybp.runtime.shard import Steps
from raybp.threads import in_any_order


class LinkPlace(NamedTuple):
    variables: Ints
    values: slice  # In Graph.messages.


def _joined(arrays: list[np.ndarray], dtype: type) -> np.ndarray:
    if len(arrays) == 1 and arrays[0].dtype == dtype and arrays[0].flags.writeable:
        return arrays[0].ravel()  # A stored shard's scopes are its largest arrays, and need no copy.
    return np.concatenate([np.empty(0, dtype), *(array.ravel() for array in arrays)], dtype=dtype)


class LoopyState:
    """Built for sum-product or for max-sum. `graph` is the first thread's."""

    def __init__(self, part: GraphPart, maximise: bool) -> None:
        self.part, self.maximise = part, maximise
        passing = (group for group in part.groups if group.arity > 1)
        self.groups = [g.as_tables() if g.rule and not g.rule.passes_messages() else g for g in passing]
        self.targets = _joined([group.scopes for group in self.groups], np.int32)
        self.links: dict[Link, LinkPlace] = {}
        self.log_bound = 0.0  # This shard's share of the bound at which messages saturate.
        self._log_scale = 0.0  # Taken out of the tables.
        self._callbacks: kind_encoding.Callbacks | None = None
        self.graph = self._lay_out()

    @property
    def message_count(self) -> int:
        return self.targets.size

    @property
    def calls_back(self) -> bool:
        return self._callbacks is not None

    @cached_property
    def messages_by_variable(self) -> tuple[Longs, Ints]:
        if self.graph.messages.size == self.message_count:  # Every message is one number.
            return self.graph.incoming_starts.astype(np.int64), self.graph.incoming[:-SPARE_INCOMING].view(
                np.int32
            )
        return positions_by_key(self.targets, self.part.cardinalities.size)

    @cached_property
    def factor_starts(self) -> Longs:
        """The first message of each factor that has messages."""
        return starts_of(np.repeat([g.arity for g in self.groups], [len(g) for g in self.groups]))

    @cached_property
    def incidence(self) -> Incidence:
        return Incidence(np.ascontiguousarray(self.part.cardinalities), self.factor_starts, self.targets)

    @cached_property
    def sibling_starts(self) -> Ints:
        """For each entry of `messages_by_variable`, the first message of its factor."""
        starts = self.factor_starts
        return np.repeat(starts[:-1].astype(np.int32), np.diff(starts))[self.messages_by_variable[1]]

    def per_message(self, per_group: list[np.ndarray], dtype: type) -> np.ndarray:
        """Spread a value per factor over the factor's messages."""
        pairs = zip(per_group, self.groups, strict=True)
        return _joined([np.repeat(each, group.arity) for each, group in pairs], dtype)

    def mask(self, query: Query, log_bound: float) -> float:
        """Switch off the factors that a query removes. Return the log of the scale taken out of the others."""
        self.graph.status[:] = log_bound, max(TRUSTED, 2 * math.exp(-log_bound)), 0.0
        if not (query.masked.size or self.graph.masked.size):
            return self._log_scale
        masks, log_scale = [np.isin(group.ids, query.masked) for group in self.groups], self._log_scale
        for group, mask in zip(self.groups, masks, strict=True):
            if mask.any():
                peaks = kind_encoding.log_peaks(group.take(np.flatnonzero(mask)))
                log_scale -= float(np.broadcast_to(peaks, int(mask.sum())).sum())
        self.graph = self.graph._replace(
            masked=self.per_message(masks, np.float64) if query.masked.size else NO_FLOATS
        )
        return log_scale

    def log_score(self, query: Query, states: Ints) -> Steps[float]:
        """Return this shard's terms of an assignment's log score, from the model's own tables."""
        found, local = self.part.at_home(query.weighted)
        total = float(query.log_weights[query.weight_starts[found] + states[local]].sum())
        for term in query.factor_scores(self.part.groups, states):
            total += term
            yield 0.0
        return total

    def batched(self, visits_factors: bool) -> AbstractContextManager[None]:
        """Wrap a pass in which no factor's cavities change before it is visited."""
        return self._callbacks.batched() if self._callbacks and visits_factors else nullcontext()

    def raise_any_error(self) -> None:
        """Call after any other kernel that recomputes messages."""
        if self._callbacks:
            self._callbacks.raise_any_error()

    def _lay_out(self) -> Graph:
        table_starts = starts_of([group.values.size for group in self.groups])
        tables, rows = padded(table_starts[-1]), np.zeros((len(self.groups), fields.GROUP_FIELDS), np.int64)
        scalings: list[Callable[[], tuple[float, float]]] = []
        programs, shapes, values, program_size = [], list[int](), 0, 0
        section = int(self.part.cardinalities.max(initial=1))
        for index, group in enumerate(self.groups):
            out = tables[table_starts[index] : table_starts[index + 1]]
            size = group.values[0].size
            states = group.shape
            kernel = kind_encoding.kernel_for(group, self.maximise)
            scalings += self._scalings(group, out)
            room = max(kernel.room, size, sum(states))
            in_lanes = kernel.in_lanes and len(group) >= LANES and room <= tuning.MOST_ROWS_IN_LANES
            table, step = (table_starts[index], size, 0 if group.shared else size), group.sizes.message_values
            rule = kernel.kind, program_size, kernel.work + 8 * sum(states)
            domain = MAX_SUM if self.maximise else kernel.domain
            rows[index] = (
                group.arity,
                len(shapes),
                *table,
                values,
                step,
                *rule,
                domain,
                in_lanes,
                kernel.states,
            )
            programs.append(kernel.program)
            shapes += states
            values, program_size = values + len(group) * step, program_size + kernel.program.size
            section = max(section, (room + SPARE) * LANES if in_lanes else room)
        scalings += [each for g in self.part.groups if g.arity == 1 for each in self._scalings(g, None)]
        index_arrays, *scales = in_any_order(
            [self._index, *scalings], self.part.threads if values > 2**15 else 1
        )
        self._log_scale, self.log_bound = map(sum, zip((0.0, 0.0), *scales, strict=True))
        if fields.CALLBACK in rows[:, fields.KIND]:
            self._callbacks = kind_encoding.Callbacks(self)
        slot_count, common_size = int(index_arrays["slot_starts"][-1]), self.part.common_size
        if common_size:
            index_arrays["slot_starts"] = np.empty(0, np.uint32)
        # An odd number of cache lines, so that sections do not evict each other.
        section += -section % 16 + 8
        return Graph(
            maximise=self.maximise,
            scattered=is_scattered(self.groups),
            message_starts=starts_of([group.scopes.size for group in self.groups]),
            groups=rows.ravel(),
            shapes=np.array(shapes, np.int32),
            tables=tables,
            programs=_joined(programs, np.int32),
            callback=self._callbacks.address if self._callbacks else 0,
            prepared=NO_FLOATS,
            targets=self.targets,
            masked=NO_FLOATS,
            decided=NO_IDS,
            common_size=common_size,
            state_starts=np.empty(0, np.int64) if common_size else self.part.state_starts,
            factor_values=values,
            messages=padded(max((place.values.stop for place in self.links.values()), default=values)),
            base=padded(slot_count),
            beliefs=padded(slot_count),
            spared=np.zeros(slot_count),  # It takes no memory until there are zeros.
            status=np.zeros(3),
            section_size=section,
            **own_arrays(section),
            **index_arrays,
        )

    def _scalings(self, group: FactorGroup, out: Floats | None) -> list[Callable[[], tuple[float, float]]]:
        """Return jobs that write a group's tables. Each returns a log scale taken out, and a share of `log_bound`."""
        size, copies = group.values[0].size, len(group) if group.shared else 1

        def scale(rows: slice) -> tuple[float, float]:
            values = group.values[rows]
            own = np.empty(values.size) if out is None else out[rows.start * size : rows.stop * size]
            if group.rule and out is not None:
                peaks = kind_encoding.write_parameters(group.take(rows), own, self.maximise)
                ranges = len(values) * group.rule.log_range(values, group.shape)
            else:
                logs = group.take(rows).log_rows()
                own = np.empty(logs.size) if group.rule else own
                peaks, ranges = layout.scale_tables(logs.reshape(-1), logs[0].size, own)
                if out is not None and not self.maximise:
                    layout.to_weights(own)
            bound = ranges + len(values) * sum(map(math.log, group.shape))
            return copies * peaks * (out is not None), copies * bound

        step = max(1, tuning.ENTRIES_AT_ONCE // size)
        return [partial(scale, slice(first, first + step)) for first in range(0, len(group.values), step)]

    def _index(self) -> dict[str, np.ndarray]:
        """List each variable's messages, and find where those from other shards go."""
        part, targets, step = self.part, self.targets, tuning.ENTRIES_AT_ONCE * 16
        slot_starts, starts = (np.zeros(part.cardinalities.size + 2, np.uint32) for _ in range(2))
        np.cumsum(fields.slot_counts(part.cardinalities), dtype=np.uint32, out=slot_starts[1:-1])
        slots = targets if slot_starts[-2] == part.cardinalities.size else np.empty_like(targets)
        pieces: dict[Link | int, Ints] = {at: targets[at : at + step] for at in range(0, targets.size, step)}
        for to_home, peers in ((True, part.homes), (False, part.mirrors)):
            pieces |= {Link(peer, to_home): variables for peer, variables in sorted(peers.items())}
        for variables in pieces.values():
            count_ends(variables, starts[2:])
        np.cumsum(starts, out=starts)
        incoming, value = np.zeros(int(starts[-1]) + SPARE_INCOMING, np.uint32), 0
        for key, variables in pieces.items():
            own = NO_IDS if slots is targets or isinstance(key, Link) else slots[key : key + step]
            first = value
            value = layout.list_messages(variables, value, slot_starts, starts[1:], incoming, own)
            if isinstance(key, Link):
                self.links[key] = LinkPlace(variables, slice(first, value))
        return {
            "slots": slots,
            "slot_starts": slot_starts[:-1],
            "incoming_starts": starts[:-1],
            "incoming": incoming,
        }


def own_arrays(section_size: int) -> dict[str, Any]:
    """Return the fields of a Graph that each thread has for itself. They share no cache line with another's."""
    work, scratch = np.zeros(24, np.int64)[8:11], np.empty(fields.SECTIONS * section_size + 24)
    work[:] = 0, tuning.LOOPY_WORK_PER_STEP, -1
    return {"work": work, "scratch": scratch[8 + -scratch.ctypes.data % 64 // 8 :]}
