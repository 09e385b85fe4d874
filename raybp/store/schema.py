"""What an imported graph's nodes and edges mean. It lies in the manifest, so a coupling is replaced there alone."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from raybp.arrays import Floats

MAX_COUPLINGS = 1000


@dataclass(frozen=True)
class NodeType:
    name: str
    count: int  # Of its states.
    states: list[str] | None = None
    default_prior: list[float] | None = None


@dataclass(frozen=True)
class EdgeType:
    """`source` and `target` are places in the list of node types."""

    name: str
    source: int = 0
    target: int = 0
    has_by: bool = False
    weighted: bool = False
    directed: bool = False  # Whether the two ends differ even under a symmetric coupling.
    is_open: bool = False  # Its coupling was left out, so any value of `by` gets one of all ones.
    duplicates: str = "merge"
    self_loops: str = "drop"


@dataclass(frozen=True)
class EdgeColumns:
    """Where an edge type's tables keep what is read. `names` are those of a file without a header."""

    source: str | None = None
    target: str | None = None
    by: str | None = None
    weight: str | None = None
    header: bool = True
    names: list[str] | None = None
    doubtful: bool = False  # Whether the two ends, which have one node type, may have been meant as two.


@dataclass(frozen=True)
class Coupling:
    """The table of the edges of one type that have one `value` of `by`."""

    edge_type: int
    value: str | None
    rows: list[list[float]]
    symmetric: bool  # If so, its edges are stored with their ends in order, and their direction is not kept.
    reversed: bool = False  # Whether any of its edges has a negative weight.

    @property
    def table(self) -> Floats:
        return np.array(self.rows, np.float64)


@dataclass(frozen=True)
class Schema:
    """Factors are in series: each node type's default priors and own priors, and then one for each coupling."""

    nodes: list[NodeType]
    edges: list[EdgeType]
    couplings: list[Coupling]
    columns: list[EdgeColumns]  # Per edge type.
    unknown: str = "keep"

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Schema":
        kinds = {"nodes": NodeType, "edges": EdgeType, "couplings": Coupling, "columns": EdgeColumns}
        lists: dict[str, Any] = {key: [kind(**each) for each in saved[key]] for key, kind in kinds.items()}
        return cls(**saved | lists)

    @property
    def is_typed(self) -> bool:
        """Whether variables are named TYPE:ID."""
        return len(self.nodes) > 1

    @property
    def first_edge_series(self) -> int:
        return 2 * len(self.nodes)

    @property
    def series_names(self) -> list[str]:
        return ["prior"] * self.first_edge_series + [
            self.edges[each.edge_type].name for each in self.couplings
        ]

    def coupling_of(self, series: int) -> Coupling:
        return self.couplings[series - self.first_edge_series]

    def edge_type_of(self, series: int) -> EdgeType:
        return self.edges[self.coupling_of(series).edge_type]

    def couplings_of(self, edge_type: int) -> dict[str | None, Coupling]:
        return {each.value: each for each in self.couplings if each.edge_type == edge_type}
