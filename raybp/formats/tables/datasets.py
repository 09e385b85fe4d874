"""Ray Datasets as tables. They stream through this process, since their own readers and writers may see other disks."""

import sys
from collections.abc import Generator, Iterable
from typing import Any

from raybp.errors import ClusterError, InputError

_ROWS_PER_BLOCK = 2**16


def is_dataset(given: Any) -> bool:
    return hasattr(given, "iter_batches") and hasattr(given, "materialize")


def dataset_tables(dataset: Any, rows: int = _ROWS_PER_BLOCK) -> Generator[Any, None, None]:
    """Yield a Dataset as Arrow tables, in its own order. By default Ray gives whichever block is ready first."""
    options = dataset.context.execution_options
    before, options.preserve_order = options.preserve_order, True
    try:
        yield from dataset.iter_batches(batch_size=rows, batch_format="pyarrow", prefetch_batches=0)
    finally:
        options.preserve_order = before


def dataset_of(tables: Iterable[Any]) -> Any:
    """Return a Dataset of Arrow tables. Each goes to Ray's object store before the next is made."""
    # Otherwise Ray would start with its defaults.
    if "ray" not in sys.modules or not sys.modules["ray"].is_initialized():
        raise ClusterError("A Ray Dataset needs a running Ray. Make it within `with raybp.Cluster():`.")
    import ray.data

    blocks: list[Any] = []
    for table in tables:
        if len(set(table.column_names)) < table.num_columns:
            raise InputError(
                f"A Ray Dataset cannot have two columns of one name: {table.column_names!r:.200}."
            )
        blocks += [
            ray.put(table.slice(at, _ROWS_PER_BLOCK)) for at in range(0, len(table) or 1, _ROWS_PER_BLOCK)
        ]
    return ray.data.from_arrow_refs(blocks)
