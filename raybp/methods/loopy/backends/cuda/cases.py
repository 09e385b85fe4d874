"""A table of cases on a GPU."""

from collections.abc import Iterable

import numpy as np

from raybp import tuning
from raybp._numba.gpu.device import WARP, gpu
from raybp.arrays import Longs
from raybp.methods.loopy.backends import Answers, Rule
from raybp.methods.loopy.backends.cuda import rows
from raybp.methods.loopy.backends.cuda.memory import VARIABLE_SECTIONS, may_be_sliced, threads_in_scratch
from raybp.methods.loopy.backends.cuda.passes import Passes, can_score
from raybp.methods.loopy.backends.state import LoopyState
from raybp.methods.sharding.shard import GraphPart, Term
from raybp.model.query import Query
from raybp.runtime.shard import Steps


class CudaCases:
    """A CaseBackend. Each pass covers all the cases that have not settled."""

    def __init__(self, part: GraphPart, maximise: bool, case_bytes: float) -> None:
        self.layout = LoopyState(part, maximise)
        self._passes: Passes | None = None
        room = min(tuning.GPU_CASE_BYTES, gpu().free_memory() // 2) // max(case_bytes, 1)
        scratch = threads_in_scratch(VARIABLE_SECTIONS * int(part.cardinalities.max(initial=1)))
        self._most = int(max(min(room, min(gpu().most_threads, scratch) // WARP), 1))

    def cases_at_once(self, rule: Rule) -> int:
        return self._most

    def answer(
        self,
        query: Query,
        terms: Iterable[Term],
        log_bound: float,
        columns: Longs | slice,
        rule: Rule,
        found: Answers,
    ) -> Steps[None]:
        count = found.log_z.size
        if self.layout.maximise and not can_score(self.layout):
            found.log_z[:] = np.nan
            return
        # The capacity decides which tables are sliced, and so the order of their sums.
        most = count if any(map(may_be_sliced, self.layout.groups)) else self._most
        if self._passes is None or not count <= self._passes.capacity <= most:
            self._passes = None  # Frees the old arrays first.
            self._passes = Passes(self.layout, count, tuning.LEAST_FACTORS_FOR_GPU_CASE_KERNEL)
        passes = self._passes
        passes.begin(query, log_bound, count, terms)
        going = np.arange(count)
        while going.size:
            going = self._advance(passes, going, rule, found)
            yield 0.0
        passes.select(np.arange(count))
        impossible = passes.are_impossible()
        if self.layout.maximise:
            yield from self._read_assignments(passes, found)
        else:
            self._read_marginals(passes, columns, found)
        found.log_z[impossible] = -np.inf

    def _read_marginals(self, passes: Passes, columns: Longs | slice, found: Answers) -> None:
        found.log_z[:], (count, width), table = passes.log_z(), found.table.shape, passes.probabilities
        if not isinstance(columns, slice):
            table, listed = passes.gpu.empty(count * width), passes.gpu.upload(columns)
            rows.launch(
                rows.take_columns, width, count, passes.probabilities, passes.state_count, listed, table
            )
        passes.gpu.read(table, found.table.reshape(-1))

    def _read_assignments(self, passes: Passes, found: Answers) -> Steps[None]:
        passes.begin_decoding(self.layout.incidence.breadth_first_order, found.table)
        are_final = yield from passes.decode()
        scores = passes.log_scores()
        # A score of zero does not show that the case is impossible.
        found.log_z[:] = np.where(are_final & (scores > -np.inf), scores, np.nan)
        passes.gpu.read(passes.arrays.graph.decided, found.table.reshape(-1))

    def _advance(self, passes: Passes, going: Longs, rule: Rule, found: Answers) -> Longs:
        """Run some rounds, and check the cases that they settle or end. Return those that must go on."""
        passes.select(going)
        left = rule.most_rounds - int(found.rounds[going].max())
        residuals, made = passes.rounds(left, rule.damping, rule.tolerance)
        found.rounds[going] += made
        found.residuals[going] = residuals[made - 1, np.arange(going.size)]
        impossible, ended = passes.are_impossible(), found.rounds[going] == rule.most_rounds
        due = going[(found.residuals[going] < rule.tolerance) | ended]
        if rule.tolerance and due.size:
            passes.select(due)
            found.residuals[due] = passes.run_trial()
            found.converged[due] = (
                np.maximum(found.residuals[due], passes.compare(rule.tolerance)) < rule.tolerance
            )
        found.residuals[going[impossible]] = 0.0
        return going[~(impossible | ended | found.converged[going])]
