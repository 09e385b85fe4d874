"""The driver's side of loopy propagation on GPUs: what is refused before any work. It needs no GPU itself."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from raybp import tuning
from raybp.display import size_text
from raybp.errors import DeviceError, TooLargeError
from raybp.methods.base import Cases, CaseSolutions, MethodPlan, Solution
from raybp.methods.loopy.backends.cuda import memory
from raybp.methods.loopy.backends.kind_encoding import check_compiled
from raybp.methods.loopy.cases import solve_cases
from raybp.methods.sharding.partition import Partition, most
from raybp.model.factors import Sizes
from raybp.request.tasks import Task
from raybp.runtime.run import Run
from raybp.runtime.shard import Mailbox, Shard, command


def plan(partition: Partition, host_memory: Any, solve: Callable[[], Solution]) -> MethodPlan:
    problem, run = partition.problem, partition.run
    if not problem.source.in_parts:  # A store's shards check their own.
        check_compiled(problem.model.groups, problem.task is Task.MAP)
    needed = _needed(partition, partition.sizes, partition.mirrors)

    def checked() -> Solution:
        if reason := _lack_of_memory(run, needed):
            raise TooLargeError(f"{reason} Free some of its memory, or use more workers, each with a GPU.")
        return solve()

    def describe() -> dict[str, Any]:
        fields = planned.describe() | {"device": run.options.device, "device_memory": needed}
        try:  # Planning starts no actor, so it cannot ask a cluster's GPUs.
            reason = None if run.shards.placement else _lack_of_memory(run, needed)
        except DeviceError as error:
            reason = str(error)
        return fields | {"note": reason, "fits": False} if reason else fields

    planned = partition.plan("bp", "Loopy propagation", host_memory, checked)
    return replace(planned, describe=describe)


def answer_cases(partition: Partition, host_bytes: float, cases: Cases) -> CaseSolutions | None:
    """Answer in bulk, if each worker and its GPU have room for the whole graph and a few cases."""
    whole, run = Sizes(*(each * partition.count for each in partition.sizes)), partition.run
    each, needed = memory.bytes_per_case(whole), _needed(partition, whole, 0)
    if host_bytes > run.shards.memory_limit or run.attempt(partial(_lack_of_memory, run, needed + 4 * each)):
        return None
    return run.attempt(partial(solve_cases, partition.problem, cases, 1, each))


def _needed(partition: Partition, sizes: Sizes, mirrors: Any) -> float:
    return most(memory.bytes_in_all(sizes, mirrors, partition.shared_values)) + _for_threads(partition)


def _for_threads(partition: Partition) -> float:
    """A store's shapes are known only to its shards."""
    source = partition.problem.source
    if source.in_parts:
        return tuning.GPU_SCRATCH_BYTES
    return partition.run.cache.get(
        "GPU threads", source.structure, partial(memory.bytes_for_threads, source.model)
    )


def _lack_of_memory(run: Run, needed: float) -> str | None:
    """It is measured without this engine's own shards, and so again only after a refusal."""

    def measure() -> tuple[int, str]:
        run.load("GPUs", Shard, lambda: [None] * run.shards.workers)
        return min(run.call_untraced(command(_free_memory)))

    free, name = run.cache.get("GPU memory", None, measure)
    if needed <= free:
        return None
    run.cache.forget("GPU memory", None)
    return f"Loopy propagation needs {size_text(needed)} on each GPU, but one ({name}) has {size_text(free)} free."


def _free_memory(shard: Shard, mail: Mailbox) -> tuple[int, str]:
    from raybp._numba.gpu.device import gpu

    return gpu().free_memory(), gpu().name
