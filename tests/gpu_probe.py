"""Asks an engine's actors which GPU they see, without running anything on it."""

import os
import sys

import ray

from raybp.runtime.runner import Watch
from raybp.runtime.shard import Shard, command

ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])


class Probe(Shard):
    def visible(self, mail):
        return os.environ.get("CUDA_VISIBLE_DEVICES")


def gpus_of(engine, count=None):
    shards = engine._solver.shards
    count = count or shards.workers
    shards.runner.load(Probe, [None] * count)
    return [
        each.result for each in shards.runner.run([command(Probe.visible)] * count, Watch(lambda _: False))
    ]
