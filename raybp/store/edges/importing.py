"""From tables of edges and priors to a stored model, and from one day's store to the next."""

from collections.abc import Sequence
from typing import Any

from raybp.errors import InputError
from raybp.files.paths import AnyPath
from raybp.formats.registry import check_store_name
from raybp.store.edges.pipeline import Import, ImportReport
from raybp.store.edges.spec import ONLY_EDGES, ONLY_NODES, read_spec, read_update
from raybp.store.model import StoredModel
from raybp.store.saving import new_store, part_count


class ImportedModel(StoredModel):
    def __init__(self, location: AnyPath, report: ImportReport) -> None:
        super().__init__(location)
        self.report = report


def import_graph(
    spec: Any, output: AnyPath, *, parts: int | None = None, cluster: Any = None
) -> ImportedModel:
    """Store a Markov network with a variable per node and a factor per edge, and return it with its `report`.

    spec: a dict, or the path of a TOML file, with `nodes` and `edges`. Each of those has the settings of its types.
    A node type has states, priors and default_prior. With several types, a variable is named TYPE:ID.
    An edge type has a table, a coupling, source_type, target_type, and the settings of `import_edges`.
    The spec may also have `unknown` and `encoding`.
    cluster: runs the work as Ray tasks. The store is the same with or without one.
    """
    check_store_name(output)
    changes = read_spec(spec)
    part_count(parts, 0)
    with new_store(output) as staged:
        return ImportedModel(output, Import(staged, changes, None, cluster).run(parts))


def import_edges(
    edges: Any,
    output: AnyPath,
    *,
    coupling: Any = None,
    priors: Any = None,
    states: Sequence[object] | None = None,
    default_prior: Sequence[float] | str | None = None,
    source: str | None = None,
    target: str | None = None,
    by: str | None = None,
    weight: str | None = None,
    directed: bool = False,
    header: bool = True,
    columns: Sequence[str] | None = None,
    encoding: str | None = None,
    duplicates: str = "merge",
    self_loops: str = "drop",
    unknown: str = "keep",
    parts: int | None = None,
    cluster: Any = None,
) -> ImportedModel:
    """The short form of `import_graph`, for one type of node and one of edge.

    edges, priors: a CSV or Parquet file, a folder or list of such, a DataFrame, a Ray Dataset or an array of rows.
    edges may be a networkx graph. Ids are any text or integers.
    priors has an id and a weight per state, or one score. default_prior: the other nodes' weights (default: equal).
    coupling: weights by the source's state and the target's, as an array, a CSV file or text like "3,1;1,3".
    states: their names, if the coupling table has none. source, target: the columns of an edge's ends.
    by: the column whose value picks the coupling from a dict. weight: that of a power to raise the coupling to.
    directed: keep a -> b apart from b -> a, even under a symmetric coupling.
    header: False if the edges have none. columns: their names, in order, if so. encoding: of all the CSV files.
    duplicates: "merge" into one factor, "keep" as a factor each, or "error". self_loops: "drop" or "error".
    unknown: for a prior whose id is in no edge, "keep" as a node on its own, "drop" or "error".
    """
    nodes = {"states": states, "priors": priors, "default_prior": default_prior}
    read = {
        "source": source,
        "target": target,
        "by": by,
        "weight": weight,
        "header": header,
        "columns": columns,
    }
    meaning = {"coupling": coupling, "directed": directed, "duplicates": duplicates, "self_loops": self_loops}
    spec = {"nodes": {ONLY_NODES: nodes}, "edges": {ONLY_EDGES: {"table": edges} | read | meaning}}
    return import_graph(
        spec | {"unknown": unknown, "encoding": encoding}, output, parts=parts, cluster=cluster
    )


def update(
    location: AnyPath, edges: Any, priors: Any, couplings: Any, encoding: str | None, cluster: Any
) -> ImportedModel:
    """StoredModel.update describes this."""
    if edges is None and priors is None and couplings is None:
        raise InputError("There is nothing to update. Give edges, priors or couplings.")
    with new_store(location) as staged:
        base = StoredModel(location)  # Read only now: whoever commits from here on ends this write.
        changes = read_update(base.schema_for("it cannot be updated"), edges, priors, couplings, encoding)
        return ImportedModel(location, Import(staged, changes, base, cluster).run(None))
