"""Inference in discrete graphical models by message passing on Ray actors.

Names load on first use, so importing raybp starts nothing and costs almost nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

from raybp.version import __version__ as __version__

if TYPE_CHECKING:
    from raybp import generate, interop, jobs, kinds, structure, study
    from raybp.cluster import Cluster
    from raybp.engine import Engine
    from raybp.errors import (
        ApproximationWarning,
        CheckpointError,
        ClusterError,
        DataWarning,
        DeviceError,
        FormatError,
        ImpossibleEvidenceError,
        InputError,
        ModelError,
        RaybpError,
        RunError,
        StorageError,
        TooLargeError,
        UnknownNameError,
    )
    from raybp.formats.uai_queries import read_evidence
    from raybp.learning.fitting import fit
    from raybp.loading import load, save
    from raybp.methods.loopy.messages import Messages, Schedule
    from raybp.model import BayesianNetwork, FactorGraph, MarkovNetwork
    from raybp.results.stats import Progress
    from raybp.runtime.simulated import SimulatedCluster
    from raybp.schedules import WAIT
    from raybp.store.edges.importing import import_edges, import_graph
    from raybp.store.model import StoredModel

__all__ = [
    "WAIT",
    "ApproximationWarning",
    "BayesianNetwork",
    "CheckpointError",
    "Cluster",
    "ClusterError",
    "DataWarning",
    "DeviceError",
    "Engine",
    "FactorGraph",
    "FormatError",
    "ImpossibleEvidenceError",
    "InputError",
    "MarkovNetwork",
    "Messages",
    "ModelError",
    "Progress",
    "RaybpError",
    "RunError",
    "Schedule",
    "SimulatedCluster",
    "StorageError",
    "StoredModel",
    "TooLargeError",
    "UnknownNameError",
    "fit",
    "generate",
    "import_edges",
    "import_graph",
    "interop",
    "jobs",
    "kinds",
    "load",
    "read_evidence",
    "save",
    "structure",
    "study",
]

_SUBMODULES = ("generate", "interop", "jobs", "kinds", "structure", "study")
_HOMES = {
    "BayesianNetwork": "model",
    "Cluster": "cluster",
    "Engine": "engine",
    "FactorGraph": "model",
    "MarkovNetwork": "model",
    "Messages": "methods.loopy.messages",
    "Progress": "results.stats",
    "Schedule": "methods.loopy.messages",
    "SimulatedCluster": "runtime.simulated",
    "StoredModel": "store.model",
    "fit": "learning.fitting",
    "WAIT": "schedules",
    "import_edges": "store.edges.importing",
    "import_graph": "store.edges.importing",
    "load": "loading",
    "read_evidence": "formats.uai_queries",
    "save": "loading",
}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"raybp.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'raybp' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"raybp.{_HOMES.get(name, 'errors')}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
