import itertools
import math
import xml.etree.ElementTree as xml
from types import SimpleNamespace

import matplotlib
import networkx as nx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_hex
from matplotlib.patches import FancyBboxPatch, PathPatch, Polygon
from PIL import Image

from raybp import BayesianNetwork, FactorGraph, formats, generate
from raybp.draw import VIEWS, draw
from raybp.draw.layout import arrange
from raybp.errors import FormatError, InputError, TooLargeError, UnknownNameError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PARENTS = {"season": [], "rain": ["season"], "hose": ["season"], "wet": ["rain", "hose"], "owl": []}
FOREST = SimpleNamespace(
    cliques=[("season", "rain", "hose"), ("rain", "hose", "wet"), ("owl",)],
    edges=[(0, 1)],
    separators=[("rain", "hose")],
)
QUERY = {
    "marginals": {"rain": {"yes": 0.75, "no": 0.25}, "season": {"no": 1e-9, "yes": 1 - 1e-9}},
    "evidence": {"wet": "yes"},
    "do": {"hose": "no"},
    "likelihood": {"owl": [0.2, 0.9]},
    "tree": FOREST,
}


def garden():
    network = BayesianNetwork("garden")
    for name, parents in PARENTS.items():
        network.add_variable(name, ["no", "yes"])
        network.add_table(name, np.full([2] * (len(parents) + 1), 0.5), parents)
    return network


def texts(figure):
    return [text.get_text() for text in figure.axes[0].texts]


def patches(figure, kind):
    return [patch for patch in figure.axes[0].patches if type(patch) is kind]


def assert_legible(figure):
    """No box overlaps another, no edge enters a box, and each text has a place of its own."""
    boxes = [patch.get_bbox() for patch in patches(figure, FancyBboxPatch)]
    assert not any(one.overlaps(other) for one, other in itertools.combinations(boxes, 2))
    steps = np.linspace(0, 1, 12)
    for edge in patches(figure, PathPatch):
        x, y = np.concatenate([curve(steps) for curve, _ in edge.get_path().iter_bezier()]).T
        for box in boxes:
            assert not ((box.x0 < x) & (x < box.x1) & (box.y0 + 0.01 < y) & (y < box.y1 - 0.01)).any()
    renderer = FigureCanvasAgg(figure).get_renderer()
    extents = [text.get_window_extent(renderer).padded(-1) for text in figure.axes[0].texts]
    assert all(extent.count_overlaps(extents) == 1 for extent in extents)
    assert all(figure.bbox.count_contains(extent.corners()) == 4 for extent in extents)


@pytest.mark.parametrize(
    ("view", "boxes", "edges", "cut"),
    [("network", 5, 4, 1), ("factor-graph", 10, 9, 2), ("junction-tree", 4, 2, 0)],
)
def test_each_view_shows_the_query(view, boxes, edges, cut):
    figure = draw(garden(), view=view, **QUERY)
    shown = texts(figure)
    assert {"wet = yes", "do(hose = no)", "owl (soft)", "<0.1%", ">99.9%"} <= set(shown)
    assert {"evidence", "intervention", "posterior probability"} <= set(shown)
    assert ("edge cut by intervention" in shown) == bool(cut)
    first = shown.index("25.0%") - 2
    assert shown[first : first + 5] == ["rain", "no", "25.0%", "yes", "75.0%"]
    assert shown.count("75.0%") == 1
    dashed = [line.get_linestyle() != "solid" for line in patches(figure, PathPatch)]
    in_legend = bool(cut)
    assert len(patches(figure, FancyBboxPatch)) == boxes
    assert (dashed.count(False), dashed.count(True) - in_legend) == (edges - cut, cut)
    assert_legible(figure)


def test_arrows_join_each_parent_to_its_child():
    figure = draw(garden())
    boxes = [patch.get_bbox() for patch in patches(figure, FancyBboxPatch)]

    def name_at(point):
        (box,) = (box for box in boxes if box.padded(0.1).contains(*point))
        return next(text.get_text() for text in figure.axes[0].texts if box.contains(*text.get_position()))

    arrows = zip(patches(figure, PathPatch), patches(figure, Polygon), strict=True)
    drawn = {(name_at(line.get_path().vertices[0]), name_at(head.get_xy()[0])) for line, head in arrows}
    assert drawn == {(parent, child) for child, parents in PARENTS.items() for parent in parents}


def test_bars_are_as_long_as_their_probabilities():
    figure = draw(garden(), marginals={"rain": {"yes": 0.75, "no": 0.25}})
    rectangles = figure.axes[0].patches
    bars = [pair for pair in itertools.pairwise(rectangles) if to_hex(pair[1].get_facecolor()) == "#3b76b8"]
    assert [bar.get_width() / track.get_width() for track, bar in bars[:2]] == pytest.approx([0.25, 0.75])


@settings(max_examples=12)
@given(st.integers(1, 12), st.integers(0, 24), st.integers(0, 99), st.booleans(), st.sampled_from(VIEWS[:2]))
def test_random_models_are_legible(size, edges, seed, directed, view):
    graph = nx.gnm_random_graph(size, edges, seed)
    network = BayesianNetwork()
    for v in graph:
        parents = [f"v{parent}" * (1 + parent % 4) for parent in graph[v] if parent < v]
        network.add_variable(name := f"v{v}" * (1 + v % 4))
        network.add_table(name, np.full([2] * (len(parents) + 1), 0.5), parents)
    marginals = {name: {0: 0.5, 1: 0.5} for name in network.variables[::3]}
    assert_legible(
        draw(network if directed else FactorGraph.from_model(network), view=view, marginals=marginals)
    )


@pytest.mark.parametrize("view", VIEWS[:2])
def test_alarm_is_legible(data, view):
    alarm = formats.load(data / "bnlearn" / "alarm.bif.gz")
    marginals = {name: dict.fromkeys(alarm.states(name), 0.25) for name in alarm.variables}
    figure = draw(alarm, view=view, marginals=marginals)
    assert set(alarm.variables) <= set(texts(figure))
    assert_legible(figure)


@pytest.mark.parametrize(
    "graph", [nx.random_labeled_tree(40, seed=1), nx.grid_2d_graph(5, 5)], ids=["tree", "grid"]
)
def test_trees_and_grids_have_no_crossings(graph):
    edges = list(nx.convert_node_labels_to_integers(graph).edges)
    routes = arrange([(30, 16)] * len(graph), edges, directed=False).routes.values()
    curves = [(start, end) for route in routes for start, end in zip(route[1::2], route[2::2], strict=False)]
    assert len(curves) >= len(edges)
    for (a, b), (c, d) in itertools.combinations(curves, 2):
        assert a[1] != c[1] or (a[0] - c[0]) * (b[0] - d[0]) > 0


def test_names_stay_text(tmp_path):
    names = [r"$\frac{a$", "<script>&--></script>", "nul\x00\n\ud800", "天気", "start" + "-" * 5000 + "end"]
    graph = FactorGraph("$x^2$")
    for name in names:
        graph.add_variable(name, names)
        graph.add_factor(name, np.ones(5), name=name)
    with matplotlib.rc_context({"text.usetex": True}):
        figure = draw(
            graph, tmp_path / "odd.svg", view="factor-graph", marginals={names[0]: dict.fromkeys(names, 0.2)}
        )
    root = xml.parse(tmp_path / "odd.svg").getroot()
    shown = {element.text for element in root.findall(".//{*}text")}
    assert {names[0], names[1], r"nul\x00\n\ud800", "$x^2$: factor graph"} <= shown
    assert any(text.startswith("start") and text.endswith("end") and len(text) == 30 for text in shown)
    assert not root.findall(".//{*}script")
    assert_legible(figure)


def test_many_states_show_the_likeliest():
    graph = FactorGraph()
    graph.add_variable("count", 1000)
    marginal = dict.fromkeys(range(1000), 0.0005) | {700: 0.5005}
    shown = texts(draw(graph, marginals={"count": marginal}))
    assert shown[shown.index("700") + 2 :][:2] == ["(993 others)", "49.7%"]
    assert len(shown) < 25


def test_files_are_written_by_suffix_and_repeat_exactly(tmp_path):
    before = dict(matplotlib.rcParams.copy().find_all("svg|savefig|font"))
    for name in ["a.svg", "b.svg", "c.PNG"]:
        figure = draw(garden(), tmp_path / name, **QUERY)
    assert (tmp_path / "a.svg").read_bytes() == (tmp_path / "b.svg").read_bytes()
    with Image.open(tmp_path / "c.PNG") as image:
        assert image.format == "PNG" and image.size == pytest.approx(tuple(figure.bbox.size), abs=1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.svg", "b.svg", "c.PNG"]
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert dict(matplotlib.rcParams.find_all("svg|savefig|font")) == before


def test_an_empty_model_gives_only_a_title():
    assert texts(draw(FactorGraph())) == ["Network"]


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"path": "picture.gif"}, FormatError, r"\.svg, \.pdf or \.png"),
        ({"path": "absent/picture.svg"}, FormatError, "does not exist"),
        ({"view": "factorgraph"}, UnknownNameError, "Did you mean 'factor-graph'"),
        ({"view": "junction-tree"}, InputError, "needs a tree"),
        (
            {"view": "junction-tree", "tree": SimpleNamespace(cliques=[], edges=[(0, 1)], separators=[()])},
            InputError,
            "two cliques",
        ),
        ({"evidence": {"Rain": "yes"}}, UnknownNameError, "Did you mean 'rain'"),
        ({"evidence": ["rain"]}, InputError, "evidence must be a mapping"),
        ({"do": {"rain": 1}}, UnknownNameError, "no state '1'"),
        ({"do": {"rain": "no"}, "evidence": {"rain": "yes"}}, InputError, "observed in another"),
        ({"marginals": {"rain": {"yes": math.nan}}}, InputError, "not a probability"),
        ({"model": generate.tree(3), "do": {0: 1}}, InputError, "needs a belief network"),
        ({"model": generate.tree(501)}, TooLargeError, "501 variables, .* limited to 500"),
        ({"model": generate.ldpc(200)}, TooLargeError, "edges, .* limited to 1,000"),
    ],
)
def test_bad_requests_name_their_fault_and_write_nothing(tmp_path, monkeypatch, options, error, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=cause):
        draw(**{"model": garden(), "path": "picture.svg", **options})
    assert not list(tmp_path.iterdir())
