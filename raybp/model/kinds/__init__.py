"""The built-in factor kinds. Users import them from raybp.kinds."""

from raybp.model.kinds import distances, logic, noisy

__all__ = ["distances", "logic", "noisy"]
