"""METIS, with results that depend on the seed alone.

It draws from the C library's one `rand`, which Ray's threads also use and seed at any time. A checkpoint could not
be resumed on a cut that they had changed.
"""

import pickle
import subprocess
import sys
from collections.abc import Callable
from functools import partial

import numpy as np

from raybp import tuning
from raybp.arrays import Ints
from raybp.errors import RunError

# METIS prints its complaints, so the result leaves by a copy of standard output.
_CHILD = """
import os, pickle, sys
out = open(os.dup(1), "wb")
os.dup2(2, 1)
sys.path[:] = pickle.load(sys.stdin.buffer)
with out:
    out.write(pickle.load(sys.stdin.buffer)())
"""


def partition(
    starts: np.ndarray,
    neighbours: np.ndarray,
    loads: np.ndarray,
    weights: np.ndarray | None,
    parts: int,
    seed: int,
) -> Ints:
    """Return each node's part. The first half of the parts is one side of the first cut, and so on."""
    return _undisturbed(partial(_partition, starts, neighbours, loads, weights, parts, seed), starts)


def nested_dissection(starts: np.ndarray, neighbours: np.ndarray, seed: int) -> Ints:
    """Return the nodes with each half of the graph before what separates it from the other."""
    return _undisturbed(partial(_nested_dissection, starts, neighbours, seed), starts)


def _partition(
    starts: np.ndarray,
    neighbours: np.ndarray,
    loads: np.ndarray,
    weights: np.ndarray | None,
    parts: int,
    seed: int,
) -> Ints:
    import pymetis

    graph, options = pymetis.CSRAdjacency(starts, neighbours), pymetis.Options(seed=seed % 2**31)
    found = pymetis.part_graph(
        parts, graph, vweights=loads, eweights=weights, options=options, recursive=True
    )
    return np.array(found.vertex_part, np.int32)


def _nested_dissection(starts: np.ndarray, neighbours: np.ndarray, seed: int) -> Ints:
    import pymetis

    graph, options = pymetis.CSRAdjacency(starts, neighbours), pymetis.Options(seed=seed % 2**31)
    return np.array(pymetis.nested_dissection(graph, options=options)[0], np.int32)


def _undisturbed(run: Callable[[], Ints], starts: np.ndarray) -> Ints:
    if "ray" not in sys.modules:
        return run()
    if starts[-1] <= tuning.MOST_ENDS_CUT_TWICE and np.array_equal(found := run(), run()):
        return found
    return _in_own_process(run, starts.size - 1)


def _in_own_process(run: Callable[[], Ints], count: int) -> Ints:
    command, given = [sys.executable, "-P", "-c", _CHILD], pickle.dumps(sys.path) + pickle.dumps(run)
    # In a session of its own, it is spared a Ctrl-C that only asks for the answer so far.
    child = subprocess.run(command, input=given, capture_output=True, start_new_session=True, check=False)
    if child.returncode:
        cause = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise RunError(
            f"METIS ended with status {child.returncode}. {cause or 'It may have run out of memory.'}"
        )
    # Python may have printed something as it started.
    return np.frombuffer(child.stdout[-4 * count :], np.int32, count).copy()
