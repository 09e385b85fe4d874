"""The fast path for synchronous rounds: large graphs of pairwise tables without zeros, or of parity checks."""

import math
import time

import numpy as np

from raybp import tuning
from raybp.arrays import Floats, Ints, Longs
from raybp.methods.loopy.backends.general import LoopyState
from raybp.methods.loopy.kernels import barrier, kinds, sum_product
from raybp.runtime.threads import on_threads

_MOST_STATES, _LONGEST_CHECK = 128, 32
_WIDEST_BINARY_RANGE = 100.0  # Capping odds at ODDS_CAP then changes a message by less than exp(-140).
_ALONE = barrier.Team(0, 0, 1, 0, 0.0, np.empty(0), np.empty(0), np.empty(0), np.empty(0, np.int64))


def _only_parity(state: LoopyState) -> bool:
    tags = state.graph.groups[sum_product.KIND :: sum_product.GROUP_FIELDS]
    short = all(group.arity <= _LONGEST_CHECK for group in state.groups)
    return bool(tags.size and (tags == kinds.PARITY).all()) and short


def fits(state: LoopyState) -> bool:
    graph, states = state.graph, state.uniform_states
    if not ((state.all_positive or _only_parity(state)) and 2 <= states <= _MOST_STATES) or graph.masked.size:
        return False
    if state.message_count * states * states < 2 * tuning.LEAST_VECTORISED_ENTRIES:
        return False
    if not state.all_positive:
        return bool(np.abs(graph.messages).max() < _WIDEST_BINARY_RANGE)
    if states == 2 and not state.maximise:
        return bool(graph.log_ranges.max() <= _WIDEST_BINARY_RANGE)
    return graph.linear or state.maximise


class PairRounds:
    """Takes over a state's messages. The state's products are out of date until `sync_products`."""

    def __init__(self, state: LoopyState) -> None:
        from raybp.methods.loopy.kernels.pairwise import ODDS_CAP, PARITY_ODDS, pair_sweep, parity_sweep

        self._state, graph = state, state.graph
        self._states, self._maximise, self._cap = state.uniform_states, state.maximise, ODDS_CAP
        self._binary = self._states == 2
        self._widest_odds = PARITY_ODDS if _only_parity(state) else None
        # In logs only because a product might overflow: odds with an exponent apart cannot.
        self.rescales = not (graph.linear or state.maximise)
        self._unit = 0.0 if state.maximise else 1.0
        self._combine: np.ufunc = np.add if state.maximise else np.multiply
        count, width = state.part.cardinalities.size, 1 if self._binary else self._states
        entries = state.message_count // 2 * self._states**2
        threads = max(1, min(state.part.threads, entries // tuning.LEAST_ENTRIES_PER_THREAD))
        self._products = np.full((threads, count * width), self._unit)
        self._exponents = np.zeros((threads, count if self.rescales else 0), np.int32)
        self._beliefs = np.empty(count * width)
        self._base = np.empty(count) if self._binary else graph.base
        self._shares: list[list[tuple]] = [[] for _ in range(threads)]
        rows = graph.groups.reshape(-1, sum_product.GROUP_FIELDS).tolist()
        # Tables of their own lie end to end, so their groups can be swept as one.
        joined = state.all_positive and not any(group.shared for group in state.groups)
        counts = [state.message_count // 2] if joined else [len(group) for group in state.groups]
        self._can_fuse = len(counts) == 1 and not self.rescales and barrier.CAN_YIELD
        self._rounds_per_step = max(1, tuning.VECTORISED_WORK_PER_STEP // (2 * entries))
        self._rounds_alone, self._backoff, self._share_of_step = 0, 2, 1 / 8
        firsts = graph.message_starts.tolist()
        for group, size, row, first in zip(state.groups, counts, rows, firsts, strict=False):
            if self._widest_odds:
                sweep = parity_sweep(group.arity, group.shared)
            else:
                sweep = pair_sweep(self._states, state.maximise, group.shared, self.rescales)
            for thread, share in enumerate(self._shares):
                low, high = size * thread // threads, size * (thread + 1) // threads
                tables = graph.tables[row[sum_product.TABLE_START] + low * row[sum_product.TABLE_STEP] :]
                start, end = first + group.arity * low, first + group.arity * high
                messages = graph.messages[start * width : end * width]
                share.append((sweep, tables, graph.targets[start:end], messages))

        products = graph.product[1::2] if self._binary else graph.product
        if self.rescales:
            np.exp(graph.messages, out=graph.messages)
            self._exponents[0] = np.trunc(products / np.log(ODDS_CAP))
            products = np.exp(products - self._exponents[0] * np.log(ODDS_CAP))
        self._products[0] = products
        for some in state.variables_in_lots():
            self.rebase(some)

    def sync_products(self) -> None:
        graph = self._state.graph
        if self.rescales:
            np.log(graph.messages, out=graph.messages)
            self._state.multiply_out()
        else:
            self._combine.reduce(self._products, out=graph.product[1::2] if self._binary else graph.product)

    def rebase(self, variables: Ints) -> None:
        state = self._state
        state.rebase(variables)
        if self._binary:
            pairs = state.log_base.reshape(-1, 2)
            pairs = pairs if variables.size == len(pairs) else pairs[variables]
            with np.errstate(invalid="ignore"):  # Two zeros are reported with the beliefs.
                log_odds = pairs[:, 1] - pairs[:, 0]
            log_odds[np.isnan(log_odds)] = 0.0
            in_logs = self._maximise or self.rescales
            self._base[variables] = log_odds if in_logs else np.exp(np.minimum(log_odds, 700.0))

    def log_product(self, states: Longs) -> Floats:
        at = states // 2 if self._binary else states
        logs = self._log_products(at)
        return logs * (states % 2) if self._binary else logs

    def rounds(self, damping: float, measure: bool, most: int, settled_at: float) -> list[float]:
        """Run from one to `most` rounds and return their residuals. Of several, round `most` is always measured.

        Parity checks bound no odds. Once these outgrow the kernel, do nothing and return no residual.
        """
        self._rounds_alone -= 1
        if self._can_fuse and self._rounds_alone < 0:
            return self._fused_rounds(damping, measure, most, settled_at)
        self._compute_beliefs()
        if widest := self._widest_odds:
            odds = (self._beliefs, self._state.graph.messages)
            if not all(each.min() > 1 / widest and each.max() < widest for each in odds):
                return []

        def sweep_share(thread: int) -> float:
            products, exponents, residual = self._products[thread], self._exponents[thread], 0.0
            products.fill(self._unit)
            exponents.fill(0)
            for sweep, tables, targets, values in self._shares[thread]:
                moved = sweep(
                    tables, targets, values, self._beliefs, products, exponents, damping, measure, _ALONE
                )
                residual = max(residual, moved)
            return residual

        shares = range(len(self._shares))
        alone = self._rounds_alone >= 0
        return [max(map(sweep_share, shares) if alone else on_threads(sweep_share, len(shares)))]

    def _fused_rounds(self, damping: float, measure: bool, most: int, settled_at: float) -> list[float]:
        """Run rounds inside one kernel call on each thread.

        On a busy machine they wait for each other more than they work, so calls start short, and after a
        slow one a single thread does all the shares for a while. The numbers are the same to the last bit.
        """
        asked, most = most, min(most, math.ceil(self._share_of_step * self._rounds_per_step))
        threads, counters = len(self._shares), np.zeros(barrier.ROUNDS_DONE + 1, np.int64)
        residuals = np.zeros((most, threads))

        def run_share(thread: int) -> float:
            ((sweep, *arrays),), before = self._shares[thread], time.thread_time()
            shared = (self._base, self._products.reshape(-1), residuals.reshape(-1), counters)
            member = barrier.Team(thread, threads, most, asked - 1, float(settled_at), *shared)
            try:
                products, exponents = self._products[thread], self._exponents[thread]
                sweep(*arrays, self._beliefs, products, exponents, damping, measure, member)
            except BaseException:
                counters[barrier.ABANDONED] = 1  # Or the others would wait for this thread for ever.
                raise
            return time.thread_time() - before

        start = time.perf_counter()
        try:
            least_run = min(on_threads(run_share, threads))
        finally:
            counters[barrier.ABANDONED] = 1
        if (
            threads > 1
            and least_run < tuning.BUSY_CPU_SHARE * (time.perf_counter() - start) - tuning.WAKING_SECONDS
        ):
            self._rounds_alone, self._backoff = self._backoff * most, 4 * self._backoff
            self._share_of_step = 1 / 8
        else:
            self._backoff, self._share_of_step = 2, min(4 * self._share_of_step, 1.0)
        return residuals[: counters[barrier.ROUNDS_DONE]].max(axis=1).tolist()

    def _log_products(self, at: np.ndarray | slice) -> Floats:
        products = self._products[:, at]
        logs = (products if self._maximise else np.log(products)).sum(axis=0)
        return logs + self._exponents[:, at].sum(axis=0) * np.log(self._cap) if self.rescales else logs

    def _compute_beliefs(self) -> None:
        beliefs = self._beliefs
        if self.rescales:
            np.exp(np.minimum(self._base + self._log_products(slice(None)), np.log(self._cap)), out=beliefs)
            return
        with np.errstate(over="ignore"):
            self._combine(self._base, self._products[0], out=beliefs)
            for products in self._products[1:]:
                self._combine(beliefs, products, out=beliefs)
        if self._binary and not self._maximise:
            np.minimum(beliefs, self._cap, out=beliefs)
