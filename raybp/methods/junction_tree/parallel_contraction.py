"""Contract a large clique in pieces, on several threads.

A piece fixes some of the clique's variables. Threads split on variables that the large outputs have, so
they write to different entries. An output without those variables gets a copy per thread.
"""

import itertools

import numpy as np

from raybp import tuning
from raybp.arrays import Ints, Longs, starts_of
from raybp.methods.junction_tree.kernels import collect_distribute
from raybp.methods.junction_tree.kernels.collect_distribute import Firing
from raybp.methods.junction_tree.kernels.contraction import ANY_WORK, contract_clique
from raybp.methods.junction_tree.kernels.operands import FREE, Scratch
from raybp.methods.junction_tree.kernels.tables import Tables
from raybp.runtime.shard import Steps
from raybp.threads import on_threads


def contract_in_pieces(
    tables: Tables, sizes: Longs, scratches: list[Scratch], scope: Ints, firing: Firing, maximise: bool
) -> Steps[None]:
    """Contract the firing that scratches[0] holds the operands of."""
    main, cardinalities = scratches[0], tables.cardinalities
    outputs = main.operands[firing.inputs : firing.operands].tolist()
    starts = tables.scope_starts
    scopes = [set(tables.variables[starts[t] : starts[t + 1]].tolist()) for t in outputs]
    free = [v for v in scope.tolist() if main.states[v] == FREE]
    # Late variables lie close together in memory, where threads would fight over cache lines.
    early = free[: max(1, len(free) - 4)]
    worth = {v: sum(sizes[t] for t, held in zip(outputs, scopes, strict=True) if v in held) for v in early}
    by_worth = sorted(early, key=lambda v: -worth[v])
    across, shares = [], 1
    for variable in by_worth:
        if shares % len(scratches) == 0 or shares >= 4 * len(scratches):
            break
        if firing.work >= tuning.LEAST_WORK_PER_SHARE * shares * int(cardinalities[variable]):
            across.append(variable)
            shares *= int(cardinalities[variable])
    copied = [i for i, held in enumerate(scopes) if not held.issuperset(across)]
    copy_starts = starts_of(sizes[[outputs[i] for i in copied]])
    threads = min(len(scratches), shares)
    if copy_starts[-1] * (threads - 1) > max(sizes[outputs].max(), 2**20):
        across, copied, shares, threads = [], [], 1, 1  # Copies would take more memory than was planned.
    along: list[int] = []
    work = firing.work * (collect_distribute.SLOWER_IN_LOGS if firing.logarithmic else 1)
    for variable in free:
        smaller = work // int(cardinalities[variable])
        if (
            variable not in across
            and work > tuning.TREE_WORK_PER_PIECE
            and smaller >= tuning.LEAST_WORK_PER_SHARE * shares
        ):
            along, work = [*along, variable], smaller

    workers = [main]
    for scratch in scratches[1:threads]:
        scratch.states[:] = main.states
        scratch.operands[: firing.operands] = main.operands[: firing.operands]
        scratch.addresses[: firing.operands] = main.addresses[: firing.operands]
        scratch.addresses[firing.inputs + np.array(copied, np.int64)] = ~copy_starts[:-1]
        private = np.full(copy_starts[-1], -np.inf if firing.logarithmic else 0.0)
        workers.append(scratch._replace(private=private))
    how = firing.inputs, firing.operands, firing.scale, maximise, firing.logarithmic, ANY_WORK
    splits = list(itertools.product(*map(range, cardinalities[across])))

    def contract_share(thread: int) -> None:
        for split in splits[thread::threads]:
            workers[thread].states[across] = split
            contract_clique(tables, workers[thread], scope, *how)

    for piece in itertools.product(*map(range, cardinalities[along])):
        for worker in workers:
            worker.states[along] = piece
        on_threads(contract_share, threads)
        if along:
            yield 0.0
    main.states[across + along] = FREE

    merge = np.maximum if maximise else np.logaddexp if firing.logarithmic else np.add
    for worker in workers[1:]:
        for i, start in zip(copied, copy_starts.tolist(), strict=False):
            address, size = main.addresses[firing.inputs + i], sizes[outputs[i]]
            entries = tables.arena[address : address + size]
            merge(entries, worker.private[start : start + size], out=entries)
