"""Active-set sweeps with no barrier: each shard works at its own pace and pushes to its peers."""

from raybp.methods.loopy.schedules.active_set import ActiveSet


class Asynchronous(ActiveSet):
    asynchronous = True
