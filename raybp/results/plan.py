"""What a query would take, and the junction tree as an object to inspect."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from raybp.display import duration_text, html_table, size_text
from raybp.model import Name
from raybp.results.base import RESULT_FORMAT_VERSION

if TYPE_CHECKING:
    import networkx


@dataclass(frozen=True, repr=False, kw_only=True)
class Plan:
    """`width`, `nodes` and `entries` describe the best tree found, even if it is too costly to use."""

    method: str
    exact: bool
    fits: bool
    variables: int
    factors: int
    width: int | None = None  # The largest clique's variables, less one.
    nodes: int | None = None
    entries: float | None = None  # In all cliques.
    memory: float  # Bytes on the fullest worker.
    memory_limit: int
    work: float  # Table entries read and written; for loopy propagation, in one round.
    seconds: float | None  # A rough estimate, for exact methods.
    shards: int
    note: str | None
    # For a method that cuts the factor graph into shards:
    balance: float | None = None  # The messages of the fullest shard, over the mean.
    cut: float | None = None  # The share of factors, unary ones aside, that reach into another shard.
    mirrors: int | None = None  # Copies of variables away from home. Each costs two messages a round.
    slices: int = 1  # Times that the tree is run, each with a few more variables fixed.
    device: str = "cpu"
    device_memory: float | None = None  # Bytes on the fullest GPU.

    def lines(self) -> list[tuple[str, str]]:
        quality = "exact" if self.exact else "approximate"
        lines = [("model", f"{self.variables:,} variables, {self.factors:,} factors")]
        lines.append(("method", f"{self.method} ({quality}){'' if self.fits else ', does not fit'}"))
        if self.width is not None:
            lines += [
                ("width", str(self.width)),
                ("tree", f"{self.nodes:,} nodes, {self.entries:.3g} entries"),
            ]
        if self.slices > 1:
            lines.append(("slices", f"{self.slices:,}"))
        lines += [
            ("memory", f"{size_text(self.memory)} per worker, of {size_text(self.memory_limit)} allowed"),
            ("work", f"{self.work:.3g} operations" + ("" if self.exact else " a round")),
        ]
        if self.device_memory is not None:
            lines.insert(-1, ("device", f"{self.device}, {size_text(self.device_memory)} per GPU"))
        if self.seconds is not None:
            lines.append(("time", ("about " if self.seconds >= 0.1 else "") + duration_text(self.seconds)))
        lines.append(("shards", str(self.shards)))
        if self.balance is not None:
            lines += [
                ("balance", f"the fullest shard has {self.balance - 1:.1%} more messages than the mean"),
                ("cut", f"{self.cut:.2%} of the factors, {self.mirrors:,} mirrored variables"),
            ]
        return lines + ([("note", self.note)] if self.note else [])

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"format_version": RESULT_FORMAT_VERSION}

    def __repr__(self) -> str:
        return "\n".join(f"{name:7} {text}" for name, text in self.lines())

    def _repr_html_(self) -> str:
        return html_table("Plan", ["", ""], self.lines(), len(self.lines()))


@dataclass(frozen=True, repr=False)
class JunctionTree:
    """Maximal cliques of the triangulated moral graph. An edge is (child, parent); unconnected parts are apart."""

    cliques: list[tuple[Name, ...]]
    edges: list[tuple[int, int]]
    separators: list[tuple[Name, ...]]  # One per edge.
    factor_cliques: list[int]  # The clique that holds each factor.
    entries: list[float]  # Of each clique's table.

    @property
    def width(self) -> int:
        return max(map(len, self.cliques)) - 1

    def to_networkx(self) -> "networkx.Graph":
        """Return a graph whose nodes are the cliques, with a `separator` on each edge."""
        import networkx

        graph = networkx.Graph()
        graph.add_nodes_from(self.cliques)
        for (child, parent), separator in zip(self.edges, self.separators, strict=True):
            graph.add_edge(self.cliques[child], self.cliques[parent], separator=separator)
        return graph

    def __repr__(self) -> str:
        return f"<JunctionTree: {len(self.cliques):,} cliques, width {self.width}, {sum(self.entries):.3g} entries>"

    def _repr_html_(self) -> str:
        above = {
            child: (parent, shared)
            for (child, parent), shared in zip(self.edges, self.separators, strict=True)
        }
        rows = (
            (
                i,
                ", ".join(map(str, clique)),
                self.entries[i],
                *((above[i][0], ", ".join(map(str, above[i][1]))) if i in above else ("", "")),
            )
            for i, clique in enumerate(self.cliques)
        )
        header = ["clique", "variables", "entries", "parent", "separator"]
        return html_table(f"Junction tree of width {self.width}", header, rows, len(self.cliques))
