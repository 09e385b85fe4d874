"""Mean field: the driver's side."""

import math
from functools import partial

from raybp.errors import Contradiction
from raybp.limits import check_limits
from raybp.methods.base import Method, MethodPlan, NoAnswer, Problem, Solution
from raybp.methods.fixed_point import FixedPoint
from raybp.methods.iterative import Ladder, Setting
from raybp.methods.mean_field.shard import MeanFieldShard, sweep_costs
from raybp.methods.sharding import partition_of
from raybp.methods.sharding.partition import Partition
from raybp.request.tasks import Task
from raybp.runtime.options import Options
from raybp.runtime.shard import command

# On one shard no update lowers the bound. Several move at once and may overshoot, so they damp if progress stops.
_LADDER = (Setting("sequential", 0.0, 30), Setting("sequential", 0.5, 60), Setting("sequential", 0.8))
_FINISHING_PASSES = 3


class MeanField(Method):
    """Finds the product of independent distributions q that maximises E_q[log f] + H(q), a lower bound on log Z."""

    tasks = frozenset({Task.MARGINALS, Task.LOG_Z})
    reads_parts = reads_kinds = saves_progress = True

    def objection(self, options: Options) -> str | None:
        for name in ("schedule", "order", "warm_start"):
            if getattr(options, name) is not None and getattr(options, name) is not False:
                return (
                    f"method='mean-field' does not take {name}: it sweeps the variables from a fixed start."
                )
        if options.trace == "messages":
            return "Mean field has no messages to trace. Use trace='beliefs'."
        return None

    def plan(self, problem: Problem) -> MethodPlan:
        partition = partition_of(problem)
        sizes = partition.sizes
        variables = sizes.variables + partition.mirrors
        states = sizes.states * variables / (sizes.variables + 1e-9)
        tables = 24 * sizes.table_values
        if not problem.source.in_parts:  # Otherwise only the shards can say what kinds cost as tables.
            tables = sweep_costs(problem.model.groups)[0] / partition.count
        memory = tables + 48 * sizes.factors + 28 * sizes.messages + 48 * variables + 72 * states
        return partition.plan("mean-field", "Mean field", memory, partial(_ascend, problem, partition))


def _ascend(problem: Problem, partition: Partition) -> Solution:
    run, options = problem.run, problem.options
    partition.load(MeanFieldShard)
    size, seconds = map(max, zip(*run.call(command(MeanFieldShard.measure)), strict=True))
    check_limits(
        "Mean field", size, (1 + _FINISHING_PASSES) * seconds, "Raise the limit, or use method='bp'."
    )
    counts = run.call(command(MeanFieldShard.begin, problem.query, options.seed))
    if min(counts) < 0:
        raise Contradiction
    adapts = partition.count > 1 and options.damping is None and options.tolerance
    ladder = Ladder(_LADDER if adapts else [Setting("sequential", options.damping or 0.0)])
    finishing = _FINISHING_PASSES * max(seconds, partition.pass_seconds())
    iteration = FixedPoint(problem, "mean-field", counts, ladder, finishing)
    iteration.resume("mean-field")
    iteration.converge()
    bound = sum(run.call(command(MeanFieldShard.finish))) + problem.query.log_constant
    if bound == -math.inf:
        raise NoAnswer(
            "Mean field found no distribution that avoids the model's zeros, so there is no answer. The evidence "
            "may be impossible. Try method='auto' or 'bp'."
        )
    found = partition.fetch()
    stats, converged = iteration.stats(), iteration.converged
    return Solution(bound, stats, False, converged, lower_bound=bound, origin="mean field", **found)
