"""The three views of a model, each as boxes and the edges between them."""

from collections.abc import Sequence
from dataclasses import dataclass

from raybp.draw.boxes import Annotations, Box, Entry, Look
from raybp.draw.layout import Edge
from raybp.errors import InputError, TooLargeError, UnknownNameError, suggest
from raybp.figures import Label, drawable
from raybp.model import BayesianNetwork, Model, Name
from raybp.results.plan import JunctionTree
from raybp.structure.graphs import neighbour_pairs

VIEWS = ("network", "factor-graph", "junction-tree")
MAX_BOXES = 500
MAX_EDGES = 1000
MAX_CLIQUE_ENTRIES = 3000
_SEPARATOR_WIDTH = 70.0


@dataclass(frozen=True)
class Scene:
    """downward: edges run from their first box down to their second. cut: edges removed by `do`."""

    boxes: list[Box]
    edges: list[Edge]
    downward: bool = False
    arrows: bool = False
    cut: frozenset[Edge] = frozenset()


def scene_of(model: Model, view: str, notes: Annotations, tree: JunctionTree | None) -> Scene:
    if view == "network":
        return _network(model, notes)
    if view == "factor-graph":
        return _factor_graph(model, notes)
    if view != "junction-tree":
        raise UnknownNameError(f"There is no view {view!r}. {suggest(view, VIEWS)}")
    if tree is None:
        raise InputError("The junction-tree view needs a tree: pass tree=engine.junction_tree().")
    return _junction_tree(model, notes, tree)


def _network(model: Model, notes: Annotations) -> Scene:
    _check_size(model.variable_count, "variables", MAX_BOXES)
    directed = isinstance(model, BayesianNetwork)
    if directed:
        scopes = [model.freeze().scope(factor).tolist() for factor in range(model.factor_count)]
        edges = sorted((parent, scope[-1]) for scope in scopes for parent in scope[:-1])
    else:
        edges = sorted({(min(pair), max(pair)) for pair in neighbour_pairs(model)})
    _check_size(len(edges), "edges", MAX_EDGES)
    cut = frozenset(edge for edge in edges if edge[1] in notes.forced)
    return Scene(_variable_boxes(model, notes), edges, directed, directed, cut)


def _factor_graph(model: Model, notes: Annotations) -> Scene:
    frozen, directed = model.freeze(), isinstance(model, BayesianNetwork)
    _check_size(model.variable_count + model.factor_count, "variables and factors", MAX_BOXES)
    _check_size(frozen.scopes[1].size, "edges", MAX_EDGES)
    boxes, edges, cut = _variable_boxes(model, notes), [], set()
    for factor in range(model.factor_count):
        scope, node = frozen.scope(factor).tolist(), len(boxes)
        own = [(node, v) if directed and v == scope[-1] else (v, node) for v in scope]
        edges += own
        if directed and scope[-1] in notes.forced:
            cut.update(own)
            boxes.append(Box(Look.REMOVED))
        elif factor in frozen.factor_names:
            boxes.append(Box(Look.FACTOR, (Entry(Label(drawable(frozen.factor_name(factor))), Look.FACTOR),)))
        else:
            boxes.append(Box(Look.FACTOR))
    return Scene(boxes, edges, directed, cut=frozenset(cut))


def _junction_tree(model: Model, notes: Annotations, tree: JunctionTree) -> Scene:
    _check_size(len(tree.cliques) + len(tree.edges), "cliques and separators", MAX_BOXES)
    _check_size(sum(map(len, tree.cliques)), "variables in its cliques", MAX_CLIQUE_ENTRIES)
    known = range(len(tree.cliques))
    if len(tree.edges) != len(tree.separators) or not all(end in known for e in tree.edges for end in e):
        raise InputError("Each edge of the tree needs a separator, and the positions of two cliques.")
    cliques = [[model.id_of(name) for name in clique] for clique in tree.cliques]
    # Each variable's bars appear once, in its smallest clique, which evens out the boxes' heights.
    home = {v: index for index in sorted(known, key=lambda i: -len(cliques[i])) for v in cliques[index]}
    boxes = []
    for index, clique in enumerate(cliques):
        entries = [notes.entry(variable, with_bars=home[variable] == index) for variable in clique]
        boxes.append(Box(Look.CLIQUE, tuple(sorted(entries, key=lambda entry: bool(entry.bars)))))
    edges = []
    for ends, separator in zip(tree.edges, tree.separators, strict=True):
        edges += [(int(end), len(boxes)) for end in ends]
        boxes.append(_separator_box(separator))
    return Scene(boxes, edges)


def _separator_box(separator: Sequence[Name]) -> Box:
    lines: list[str] = []
    for name in map(drawable, separator):
        if lines and Label(f"{lines[-1]}, {name}").width <= _SEPARATOR_WIDTH:
            lines[-1] += f", {name}"
        else:
            lines.append(name)
    return Box(Look.SEPARATOR, tuple(Entry(Label(line), Look.SEPARATOR) for line in lines or ["∅"]))


def _variable_boxes(model: Model, notes: Annotations) -> list[Box]:
    return [Box(entry.look, (entry,)) for entry in map(notes.entry, range(model.variable_count))]


def _check_size(count: int, what: str, limit: int) -> None:
    if count > limit:
        raise TooLargeError(
            f"This view has {count:,} {what}, and a picture is limited to {limit:,}. "
            "For another tool, export the graph with raybp.structure.to_networkx."
        )
