"""A factor graph cut into shards, from memory or from a store, for methods that run on the graph itself."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from raybp.methods.base import Problem
    from raybp.methods.sharding.partition import Partition


def partition_of(problem: "Problem", single_threaded: bool = False) -> "Partition":
    """Return the partition for a problem's source. Only a store's imports pyarrow.

    single_threaded: a shard will use one thread, so a large graph in this process gets a shard for each.
    """
    if problem.source.in_parts:
        from raybp.methods.sharding.stored import StoredPartition

        return StoredPartition(problem)
    from raybp.methods.sharding.partition import MemoryPartition

    return MemoryPartition(problem, single_threaded)
