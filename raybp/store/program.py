"""A shard of a stored model. It reads its own parts, and writes its own results."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from raybp.arrays import NO_IDS, Ints, distinct, find_sorted, take_rows
from raybp.errors import FormatError
from raybp.files.drafts import Draft
from raybp.graph import traversal as graphs
from raybp.graph.incidence import Incidence
from raybp.methods.loopy.kernels import sweeps
from raybp.methods.loopy.shard import Beliefs, LoopyProgram
from raybp.methods.sharding.part import LoopyPart
from raybp.model import FactorGroup
from raybp.model.query import Query
from raybp.runtime.shard import Job, Mailbox
from raybp.store.labels import numbers
from raybp.store.model import StoredModel
from raybp.store.parts import check_shapes, decode_factors, decode_variables, join_series
from raybp.store.result_files import Piece, encode_piece

EMPTY, FILLING, ASSEMBLED = range(3)

_FACTORS_SCORED_AT_ONCE = 2**20


@dataclass(frozen=True, eq=False)
class StoredPart:
    """All that travels to a worker: where the store is, and which range of its variables is whose."""

    model: StoredModel
    bounds: list[int]
    shard: int
    threads: int
    kinds: dict[str, str]  # Names that bring their classes along.

    def build(self) -> "StoredProgram":
        return StoredProgram(self)

    def preload(self) -> None:
        _empty_part().preload()


def _empty_part() -> LoopyPart:
    return LoopyPart(NO_IDS, NO_IDS, np.empty(0, np.bool_), [], {}, {}, 1)


class StoredProgram(LoopyProgram):
    """Empty until it has been told to `read` each of its parts, and then to `assemble`."""

    def __init__(self, stored: StoredPart) -> None:
        super().__init__(_empty_part())
        self._stored, self._model = stored, stored.model
        self._low, self._high = stored.bounds[stored.shard : stored.shard + 2]
        self._first_home = 0  # The local id of the first variable at home. Mirrors lie on both sides.
        self._variable_files: dict[int, Any] = {}  # Kept as stored, which is compact, to label the results.
        self._sizes: list[Ints] = []
        self._pieces: dict[int, list[FactorGroup]] = defaultdict(list)
        self._found: np.ndarray = NO_IDS  # The beliefs, or the state, of every local variable.
        self._search: tuple[Incidence, Ints, Ints] | None = None

    def stage(self, mail: Mailbox) -> int:
        return ASSEMBLED if self._part.variable_ids.size else FILLING if self._variable_files else EMPTY

    def read(self, mail: Mailbox, part: int | None, relayed: tuple[np.ndarray, np.ndarray] | None) -> bool:
        """Take in a part. Return False if it cannot be read from here, so that the driver must relay it."""
        if part is None:
            return True
        folder, manifest = self._model.folder, self._model.manifest
        entry = manifest.parts[part]
        try:
            variables, factors = relayed or map(folder.read_checked, (entry.variables, entry.factors))
        except FormatError:
            return False
        self._variable_files[part] = bytes(variables)
        self._sizes.append(numbers(self._variables(part)["cardinality"]).copy())
        whole = self._low <= manifest.starts[part] and manifest.starts[part + 1] <= self._high
        for each in decode_factors(folder, manifest, part, factors)[0]:
            group = replace(each.group, kind=self._stored.kinds.get(each.group.kind, each.group.kind))
            if not whole:
                anchors = each.anchor_variables
                group = group.take(np.flatnonzero((anchors >= self._low) & (anchors < self._high)))
            if len(group):
                self._pieces[each.series].append(group)
        return True

    def assemble(self, mail: Mailbox) -> Job[None]:
        """Turn stored numbers into local ids, and tell each peer which of its variables are mirrored here."""
        low, high, bounds = self._low, self._high, self._stored.bounds
        pieces = [piece for series in self._pieces.values() for piece in series]
        mirrored = distinct([p.scopes[(p.scopes < low) | (p.scopes >= high)] for p in pieces])
        first = self._first_home = int(np.searchsorted(mirrored, low))
        ids = np.concatenate([mirrored[:first], np.arange(low, high, dtype=np.int32), mirrored[first:]])
        local = np.arange(mirrored.size, dtype=np.int32)
        local[first:] += high - low
        for scopes in (piece.scopes for piece in pieces):
            outside = (scopes < low) | (scopes >= high)
            strangers = local[np.searchsorted(mirrored, scopes[outside])]
            scopes += first - low
            scopes[outside] = strangers
            yield 0.0
        pieces.clear()
        groups = [join_series(self._pieces.pop(series)) for series in sorted(self._pieces)]
        is_home, sizes = np.zeros(ids.size, np.bool_), np.zeros(ids.size, np.int32)
        is_home[first : first + high - low] = True
        sizes[is_home], self._sizes = np.concatenate(self._sizes), []

        peers = [shard for shard in range(len(bounds) - 1) if shard != mail.shard]
        edges = np.searchsorted(mirrored, bounds)
        homes = {peer: local[edges[peer] : edges[peer + 1]] for peer in peers}
        for peer in peers:
            mail.send(peer, "mirrored", ids[homes[peer]])
        heard = yield from mail.collect("mirrored", 0, peers)
        mirrors = {peer: heard[peer] + np.int32(first - low) for peer in peers if heard[peer].size}
        homes = {peer: variables for peer, variables in homes.items() if variables.size}
        for peer, variables in mirrors.items():
            mail.send(peer, "sizes", sizes[variables])
        for peer, told in (yield from mail.collect("sizes", 0, homes)).items():
            sizes[homes[peer]] = told
        check_shapes(self._model.folder, groups, sizes)
        self._part = LoopyPart(ids, sizes, is_home, groups, homes, mirrors, self._stored.threads)

    def visits(self, mail: Mailbox) -> tuple[np.ndarray, np.ndarray]:
        return NO_IDS, NO_IDS

    def begin_decoding(self, mail: Mailbox) -> None:
        state, sizes = self._current(), self._part.cardinalities
        self._found = np.full(sizes.size, -1, np.int32)
        self._search = (
            Incidence(sizes, state.factor_starts, state.targets),
            np.full(sizes.size, -1, np.int32),
            np.empty(sizes.size, np.int32),
        )

    def decode_turn(self, mail: Mailbox, shard: int, roots: int) -> Job[tuple[bool, int]]:
        """Let one shard decide all that its decided variables lead to, and begin anew at up to `roots` others.

        Return whether a peer's decisions give this shard more to go on from, and how many are undecided here.
        """
        assert self._search is not None
        decided, part, shared = self._found, self._part, self._boundary.variables
        distances = self._search[1]
        if mail.shard == shard:
            self._decide_from(shared[decided[shared] >= 0])
            self._decide_from(shared[decided[shared] < 0][:roots])
            if (decided[shared] >= 0).all():  # What is left touches no other shard.
                self._decide_from(np.flatnonzero(decided < 0).astype(np.int32))
            yield 0.0
        for phase, outgoing, incoming in (
            ("up", part.homes, part.mirrors),
            ("down", part.mirrors, part.homes),
        ):
            for peer, variables in outgoing.items():
                mail.send(peer, phase, decided[variables])
            for peer, states in (yield from mail.collect(phase, 0, incoming)).items():
                decided[incoming[peer]] = np.maximum(decided[incoming[peer]], states)
        return bool(((decided[shared] >= 0) & (distances[shared] < 0)).any()), int((decided < 0).sum())

    def score(self, mail: Mailbox, query: Query) -> Job[float]:
        """Return this shard's terms of the log score of the decoded assignment."""
        part, states, self._search = self._part, self._found, None
        found, local = find_sorted(part.variable_ids, query.weighted)
        total = float(
            query.log_weights[query.weight_starts[found] + states[local]].sum(where=part.is_home[local])
        )
        found, local = find_sorted(part.variable_ids, query.fixed)
        if (states[local] != query.states[found]).any():
            return -np.inf
        for group in part.groups:
            for start in range(0, len(group), _FACTORS_SCORED_AT_ONCE):
                some = group.take(np.arange(start, min(start + _FACTORS_SCORED_AT_ONCE, len(group))))
                terms = some.log_values_at(states[some.scopes])
                total += float(terms.sum(where=~np.isin(some.ids, query.masked)))
                yield 0.0
        return total

    def write(
        self, mail: Mailbox, draft: Draft, wanted: Ints | None, part: int | None, relay: bool
    ) -> tuple[Piece, Any] | None:
        """Write the results for a part's variables. With `relay`, return the bytes for the driver to write."""
        if part is None:
            return None
        variables = self._variables(part)
        rows = np.arange(len(variables))
        first = self._first_home + int(variables["number"][0].as_py()) - self._low
        if wanted is not None:
            rows = find_sorted(wanted, numbers(variables["number"]))[0]
            variables = variables.take(rows)
        if not rows.size:
            return None
        if self._found.dtype == np.int32:
            values = self._found[first + rows]
        else:
            starts = self._state.state_starts[first : first + rows[-1] + 2]
            values = take_rows(starts, self._found, rows)[1]
        piece, content = encode_piece(variables, values, self._model.manifest.states)
        if relay:
            return piece, np.frombuffer(content, np.uint8)
        return piece.written_to(draft, content), None

    def reaches(self, mail: Mailbox, draft: Draft) -> bool:
        return draft.is_in_reach()

    def release(self, mail: Mailbox) -> None:
        self._found = NO_IDS
        pa.default_memory_pool().release_unused()

    def _beliefs(self) -> Beliefs:
        """The beliefs stay here."""
        self._found = NO_IDS
        self._found, log_z = self._current().bethe()
        return Beliefs(NO_IDS, np.empty(0), log_z)

    def _variables(self, part: int) -> Any:
        """Return those of a part's variables that are at home here."""
        manifest = self._model.manifest
        table = decode_variables(self._model.folder, manifest, part, self._variable_files[part])
        start = int(manifest.starts[part])
        return table[max(self._low - start, 0) : self._high - start]

    def _decide_from(self, sources: Ints) -> None:
        assert self._search is not None
        (incidence, distances, order), state, decided = self._search, self._state, self._found
        count = graphs.spread_from(
            *incidence.factors_by_variable,
            incidence.scope_starts,
            incidence.scopes,
            sources,
            order.size,
            distances,
            order,
        )
        reached = order[:count]
        scores = np.empty(self._part.cardinalities.max(initial=1))
        graph = state.graph._replace(decided=decided)
        sweeps.decode(graph, reached[decided[reached] < 0], *state.messages_by_variable, scores)
        state.raise_any_error()
