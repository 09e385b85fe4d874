"""Every message is recomputed from the same old state, so no order or partition changes the result."""


class Synchronous:
    """Chooses nothing: a shard runs these rounds itself, on kernels that vectorise across factors."""
