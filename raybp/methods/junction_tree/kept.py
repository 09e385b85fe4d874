"""What the engines of one small model share, since making it takes many times as long as a query.

Only what depends on the model alone, and is never written to, belongs here. An edited model is frozen anew, and so
finds nothing.
"""

import math
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import TypeVar

from raybp import tuning
from raybp.methods.base import Problem
from raybp.model import FrozenModel
from raybp.runtime.group import Cache

Value = TypeVar("Value")


@lru_cache(tuning.MODELS_KEPT)
def _cache_of(model: FrozenModel) -> Cache:
    return Cache()


def is_kept(model: FrozenModel) -> bool:
    return model.entry_count + model.variable_count <= tuning.MOST_KEPT_MODEL_ENTRIES


def kept_for_model(model: FrozenModel, kind: str, key: Hashable, make: Callable[[], Value]) -> Value:
    """Return make(), or what it returned for the same model and key."""
    return _cache_of(model).get(kind, key, make) if is_kept(model) else make()


def kept_plan(problem: Problem, kind: str, key: Hashable, make: Callable[[], Value]) -> Value:
    """Return make(), from this engine's cache or from that of the model."""

    def shared() -> Value:
        run, options, model = problem.run, problem.options, problem.model
        # With a limit, what is found may depend on the clock.
        if options.time_limit or run.allowed < math.inf or options.order is not None or run.shards.placement:
            return make()
        settings = key, options.method, options.schedule == "dataflow", options.seed, run.shards.threads(1)
        value = kept_for_model(model, kind, settings, make)
        if run.stopped and is_kept(model):  # It may have been cut short.
            _cache_of(model).forget(kind, settings)
        return value

    return problem.run.cache.get(kind, key, shared)
