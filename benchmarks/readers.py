"""Loading a belief network from each format that pyAgrum also reads. The seed picks a small and a large one."""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import networks
import numpy as np
from common import Row, print_rows
from queries import LARGE, SMALL, compare

import raybp


def in_each_format(name: str, folder: str) -> Iterator[Row]:
    import pyagrum

    network = pyagrum.loadBN(networks.unpacked(name, folder))
    for suffix in ("bifxml", "net", "xdsl"):
        pyagrum.saveBN(network, path := f"{folder}/{name}.{suffix}", allowModificationWhenSaving=True)
        # raybp refuses an XDSL file that bears pyAgrum's mark. The order of its tables does not matter here.
        Path(path).write_text(re.sub(' app="[^"]*"', "", Path(path).read_text()))
        yield compare(
            f"{name}, load .{suffix}",
            lambda path=path: raybp.load(path).variable_count,
            lambda path=path: pyagrum.loadBN(path).size(),
        )


def rows(seed: int) -> Iterator[Row]:
    random = np.random.default_rng(seed)
    with tempfile.TemporaryDirectory() as folder:
        for names in (SMALL, LARGE):
            yield from in_each_format(str(random.choice(names)), folder)


if __name__ == "__main__":
    print_rows(rows, __doc__)
