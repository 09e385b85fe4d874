"""Seeded families of factor graphs for studies and benchmarks."""

from typing import TYPE_CHECKING, Any

from raybp.files.paths import AnyPath
from raybp.generate.families import ising, ldpc, potts, power_law, tree

if TYPE_CHECKING:
    from raybp.store.model import StoredModel

__all__ = ["ising", "ldpc", "potts", "power_law", "to_store", "tree"]


def to_store(
    family: str, output: AnyPath, *, parts: int | None = None, cluster: Any = None, **settings: Any
) -> "StoredModel":
    """Write a family's model to NAME.raybp a part at a time, as Ray tasks if there is a cluster.

    settings: those of the family's function. A grid is the same as that function's. So is any other model that
    fits one part; a larger tree or power-law graph is another draw. An LDPC code is built in memory.
    """
    from raybp.generate.in_parts import write_generated  # It loads pyarrow.

    return write_generated(family, output, parts, cluster, settings)
