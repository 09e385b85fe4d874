"""All that touches Ray. Ray itself is imported only when a cluster starts, after its settings are made."""

from raybp.cluster.cluster import Cluster

__all__ = ["Cluster"]
