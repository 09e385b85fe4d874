"""Graphs with types, signs and weights against a plain reading of their rows, from every form of table."""

import json

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from store_helpers import command, files_under, in_parts
from typed_graphs import Graph, content

import raybp

pytestmark = pytest.mark.filterwarnings("ignore::raybp.ApproximationWarning")

ALIKE, UNLIKE, RATING = [[3.0, 1.0], [1.0, 3.0]], [[1.0, 2.0], [2.0, 1.0]], [[4.0, 2.0, 1.0], [1.0, 2.0, 3.0]]
TOML = """
[nodes.user]
states = ["fair", "fraud"]
priors = "tables/users.csv"
[nodes.shop]
states = ["good", "fair", "bad"]
[edges.rated]
table = "tables/ratings.csv"
source = "user_id"
target = "shop_id"
source_type = "user"
target_type = "shop"
by = "sign"
coupling = { "+" = "tables/plus.csv", "-" = [[1, 2, 4], [3, 2, 1]] }
"""


@pytest.fixture
def market(tmp_path):
    (tables := tmp_path / "tables").mkdir()
    (tables / "users.csv").write_text("id,fraud\n1,0.25\n")
    (tables / "ratings.csv").write_text("user_id,shop_id,sign\n1,1,+\n2,1,-\n")
    (tables / "plus.csv").write_text("Coupling\n\n;bad;good;fair\nfraud;3;1;2\nFair;1;4;2\n")
    (tmp_path / "market.toml").write_text(TOML)
    return tmp_path / "market.toml"


def tables_of(store):
    return {f.scope: f.table.round(12).tolist() for f in store.read().factors()}


@pytest.mark.parametrize("seed", range(36))
def test_a_typed_import_is_the_model_of_a_plain_reading(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("raybp.formats.tables.chunks.CHUNK_BYTES", 100)
    graph = Graph.draw(seed)
    spec = graph.spec | {"edges": {name: dict(edge) for name, edge in graph.edges.items()}}
    for name, edge in spec["edges"].items() if seed % 2 else ():
        edge["table"].to_csv(path := tmp_path / f"{name}.csv", index=False)
        edge["table"] = path
    store = raybp.import_graph(spec, tmp_path / "m.raybp", parts=1 + seed % 5)
    assert content(store.read()) == content(graph.in_memory())
    if seed < 12:
        in_parts(monkeypatch)
        options = {"schedule": "synchronous", "tolerance": 0, "max_rounds": 8, "damping": 0.2}
        found, expected = (
            raybp.Engine(model, cluster=cluster, **options)
            for model, cluster in ((store, raybp.SimulatedCluster(3)), (graph.in_memory(), None))
        )
        post, wanted = found.marginals(), expected.marginals()
        assert {str(name): dict(each) for name, each in post.items()} == {
            name: pytest.approx(dict(each)) for name, each in wanted.items()
        }
        best, names = found.most_probable(), list(wanted)
        assert [wanted.model.states(v)[s] for v, s in enumerate(best.states(names))] == [
            best.assignment[n] for n in names
        ]


@pytest.mark.parametrize("is_large", [False, True])
def test_user_1_and_shop_1_are_two_nodes(market, monkeypatch, capsys, is_large):
    if is_large:
        in_parts(monkeypatch)
    store = market.with_suffix(".raybp")
    status, _, notes = command(capsys, "import-graph", market, "-o", store)
    assert status == 0 and "3 nodes, 2 edges, 1 priors" in notes and "probability of 'fraud'" in notes
    model = raybp.load(store)
    assert tables_of(model) == {
        ("user:1",): [0.75, 0.25],
        ("user:1", "shop:1"): RATING,
        ("user:2", "shop:1"): [[1, 2, 4], [3, 2, 1]],
    }
    seen = pd.DataFrame({"type": ["user"], "id": [2], "state": ["fraud"]})
    post = raybp.Engine(model).marginals(evidence=seen)
    weights = np.array([0.75, 0.25]) @ RATING * [3, 2, 1]
    assert post["shop:1"] == pytest.approx(
        dict(zip(["good", "fair", "bad"], weights / weights.sum(), strict=True))
    )
    (market.parent / "seen.csv").write_text("type,id,state\nUser,2.0,fraud\n")
    assert raybp.Engine(model).log_z(evidence=market.parent / "seen.csv").value == pytest.approx(post.log_z)
    with pytest.raises(raybp.UnknownNameError, match=r"none of the 5 variables.*TYPE:ID"):
        raybp.Engine(model).log_z(evidence=dict.fromkeys(range(5), "fraud"), unknown="drop")
    frame = post.to_pandas()
    assert list(frame.columns) == ["variable", "state", "probability", "type", "id"]
    assert (frame["variable"] == frame["type"] + ":" + frame["id"]).all() and len(frame) == 7
    assert command(capsys, "map", store, "--format", "csv")[1].splitlines()[:2] == [
        "variable,state,type,id",
        "user:1,fair,user,1",
    ]


def test_every_form_of_table_gives_the_same_store(tmp_path):
    rows = [(1, 2, 0.5), (2, 3, -1.0), (3, 10, 2.0)]
    (tmp_path / "bare.csv").write_text("".join(f"{a},{b},{w},9\n" for a, b, w in rows))
    graph, frame = nx.Graph(), pd.DataFrame(rows, columns=["source", "target", "w"])
    graph.add_weighted_edges_from(rows, "w")
    scores = [pd.Series([0.25], [3]), {"node": [3], "risk": [0.25]}, np.array([[3, 0.25]]), [(3, 0.75, 0.25)]]
    forms = [
        (each, {})
        for each in (frame, rows, np.array(rows), graph, frame.to_dict("records"), [frame[:1], frame[1:]])
    ]
    forms.append((tmp_path / "bare.csv", {"columns": "source,target,w,time"}))
    for number, (edges, more) in enumerate(forms):
        store = raybp.import_edges(
            edges, tmp_path / "m.raybp", coupling=ALIKE, weight="w", priors=scores[number % 4], **more
        )
        expected = {(str(a), str(b)): (np.array(ALIKE) ** w).round(12).tolist() for a, b, w in rows}
        assert tables_of(store) == expected | {("3",): [0.75, 0.25]}


def test_a_networkx_graph_keeps_its_lone_nodes_and_tuples(tmp_path):
    graph = nx.grid_2d_graph(2, 2)
    graph.add_node("alone")
    store = raybp.import_edges(graph, tmp_path / "m.raybp", coupling=ALIKE)
    assert set(store.variables) == set(map(str, graph)) and store.factor_count == 4
    with pytest.raises(raybp.InputError, match="Give a DiGraph"):
        raybp.import_edges(graph, tmp_path / "m.raybp", coupling=[[1, 2], [3, 4]])


def test_a_score_is_of_the_state_that_it_names_and_else_of_the_second(tmp_path):
    for column in ("OK", "p_ok", "notBad", "bad", "risk", "broken"):
        expected = [0.25, 0.75] if column in ("OK", "p_ok", "notBad") else [0.75, 0.25]
        priors = {"id": ["a"], column: [0.25]}
        store = raybp.import_edges(
            [("a", "b")], tmp_path / "m.raybp", coupling=ALIKE, states="ok,bad", priors=priors
        )
        assert tables_of(store)["a",] == expected


def test_columns_of_priors_are_not_guessed_wrongly(tmp_path):
    def prior(table, **options):
        store = raybp.import_edges(
            [("a", "b")], tmp_path / "m.raybp", coupling=ALIKE, priors=table, **options
        )
        return tables_of(store)["a",]

    assert prior({"id": ["a"], "score": [0.25], "age": [40]}) == [0.75, 0.25]
    assert prior({"cohort": ["b"], "user_id": ["a"], "ok": [1], "bad": [2]}, states="ok,bad") == [1, 2]
    assert prior(None, states="ok,bad", default_prior=pd.Series({"bad": 1, "ok": 9})) == [9, 1]
    with pytest.raises(raybp.InputError, match="the columns ok, bad"):
        prior({"id": ["a"], "ok": [1], "bda": [2]}, states="ok,bad")


def test_the_ends_among_named_columns_are_never_guessed(tmp_path):
    (path := tmp_path / "e.csv").write_text("3,1,2\n3,2,1\n")
    with pytest.raises(raybp.InputError, match="Say which of the columns"):
        raybp.import_edges(path, tmp_path / "m.raybp", coupling=ALIKE, columns="time,user,product")
    store = raybp.import_edges(
        path, tmp_path / "m.raybp", coupling={3: ALIKE}, columns="w,user,product", by="w", weight="w"
    )
    assert (
        tables_of(store) == {("1", "2"): [[729, 1], [1, 729]]}
        and "'user' and 'product'" in store.report.notes[0]
    )


def test_values_of_by_match_in_any_case_or_form_of_number(tmp_path):
    edges = {"u": [1, 2, 3], "v": [2, 3, 4], "kind": ["Friend ", "2.0", "true"]}
    couplings = {"friend": ALIKE, 2: UNLIKE, True: [[1.0, 1.0], [1.0, 5.0]]}
    store = raybp.import_edges(edges, tmp_path / "m.raybp", by="kind", coupling=couplings)
    assert list(tables_of(store).values()) == list(couplings.values())


def test_a_coupling_that_is_left_out_is_all_ones(tmp_path):
    edges = {"u": [1, 2, 1], "v": [2, 1, 3], "kind": ["x", "x", "y"]}
    for directed, count in ((False, 2), (True, 3)):
        store = raybp.import_edges(edges, tmp_path / "m.raybp", by="kind", states="a,b", directed=directed)
        assert [f.table.tolist() for f in store.read().factors()] == [[[1, 1], [1, 1]]] * count


def test_a_weighted_edge_takes_one_number(tmp_path):
    ends = np.arange(20_000)
    edges = {"u": ends // 100, "v": 1000 + ends % 100, "w": np.random.default_rng(0).normal(size=ends.size)}
    raybp.import_edges(edges, tmp_path / "m.raybp", weight="w", coupling=1 + np.eye(7))
    assert sum(map(len, files_under(tmp_path / "m.raybp").values())) < 18 * ends.size


def test_ids_of_two_kinds_that_become_one_node_are_reported(tmp_path):
    edges = {"user": [1, 2, 3], "product": [7, 1, 2]}
    (merged,) = raybp.import_edges(
        edges, tmp_path / "m.raybp", coupling=ALIKE, source="user", target="product"
    ).report.notes
    assert all(text in merged for text in ("'user' and 'product'", "such as '1'", "node: 2.", "import-graph"))
    plain = {"from": [1, 2], "to": [2, 3]}
    assert not raybp.import_edges(
        plain, tmp_path / "m.raybp", coupling=ALIKE, source="from", target="to"
    ).report.notes


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("market.toml", "[nodes.shop]", "[nodes.shop", "not valid TOML.*line 5"),
        (
            "market.toml",
            "priors =",
            "prior =",
            "node type 'user' has no setting 'prior'. Did you mean 'priors'",
        ),
        ("market.toml", 'target_type = "shop"', 'target_type = "shops"', "no node type 'shops'"),
        ("market.toml", 'target_type = "shop"', "", "'rated' needs a source_type and a target_type"),
        ("market.toml", 'by = "sign"', "", "coupling table of 'rated' must be one table"),
        ("market.toml", 'by = "sign"', 'by = "sing"', "ratings.csv.*needs the columns.*'sing'"),
        (
            "market.toml",
            "[[1, 2, 4], [3, 2, 1]]",
            "[[1, 2], [3, 2]]",
            "of 'rated' for '-' needs 2 rows.*3 columns.*shape",
        ),
        ("market.toml", "[[1, 2, 4], [3,", "[[1, -2, 4], [3,", "of 'rated' for '-' has a negative entry"),
        ("market.toml", "[nodes.shop]", '[nodes."a:b"]', "without a colon"),
        ("tables/plus.csv", "Fair;", "fine;", "names the states.*'fine'"),
        (
            "tables/ratings.csv",
            "2,1,-",
            "2,1,?",
            r"ratings.csv, data row 2.*'2,1,\?'.*'rated' have no coupling",
        ),
        ("tables/ratings.csv", "2,1,-", "2,1,", "ratings.csv, data row 2.*no value of 'sign'"),
        ("tables/users.csv", "0.25", "-0.25", "users.csv, data row 1.*'1,-0.25'.*score from 0 to 1"),
        (
            "tables/users.csv",
            "fraud\n1,0.25",
            "fraud,fair\n1,1,1\n2,-1,1",
            "users.csv, data row 2.*not negative",
        ),
    ],
)
def test_a_bad_spec_or_row_is_named_and_the_old_store_stays(market, file, old, new, message):
    raybp.import_graph(market, store := market.with_suffix(".raybp"))
    before, path = files_under(store), market.parent / file
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(raybp.InputError, match=message):
        raybp.import_graph(market, store)
    assert files_under(store) == before


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        ("x", "needs a number as its weight, not 'x'"),
        ("", "needs a number"),
        ("inf", "between"),
        ("-1", "has a zero"),
    ],
)
def test_a_bad_weight_is_named_by_its_row_in_any_chunk(tmp_path, monkeypatch, weight, message):
    monkeypatch.setattr("raybp.formats.tables.chunks.CHUNK_BYTES", 50)
    (tmp_path / "e.csv").write_text("u,v,w\n" + "a,b,1\n" * 40 + f"b,c,{weight}\n")
    with pytest.raises(raybp.FormatError, match=f"e.csv, data row 41.*{message}"):
        raybp.import_edges(tmp_path / "e.csv", tmp_path / "m.raybp", coupling=[[1, 0], [1, 1]], weight="w")


def test_a_weight_of_zero_switches_off_even_a_coupling_with_zeros(tmp_path):
    store = raybp.import_edges(
        [(1, 2, 0), (2, 3, 2)], tmp_path / "m.raybp", coupling=[[2, 0], [1, 1]], weight="w"
    )
    assert list(tables_of(store).values()) == [[[1, 1], [1, 1]], [[4, 0], [1, 1]]]


@pytest.mark.parametrize("kind", ["grid", "communities"])
def test_the_cut_follows_the_graph_and_not_its_ids(tmp_path, monkeypatch, kind):
    in_parts(monkeypatch)
    monkeypatch.setattr("raybp.store.edges.ordering._ENDS_PER_TASK", 1)
    random, count = np.random.default_rng(0), 40_000
    if kind == "grid":
        sites = np.arange(count).reshape(200, 200)
        ends = np.hstack(
            [
                np.stack([a.ravel(), b.ravel()])
                for a, b in ((sites[1:], sites[:-1]), (sites.T[1:], sites.T[:-1]))
            ]
        )
        planted = 4 * 200 / ends.shape[1]  # Two rows of four blocks.
    else:
        first = random.integers(count, size=4 * count)
        ends = np.stack(
            [
                first,
                np.where(
                    random.random(first.size) < 0.05,
                    random.permutation(first),
                    first // 2500 * 2500 + random.integers(2500, size=first.size),
                ),
            ]
        )
        planted = np.mean(ends[0] // 5000 != ends[1] // 5000)
    ends = random.permutation(count)[ends]
    store = raybp.import_edges(
        ends.T, tmp_path / "m.raybp", coupling=[[1.2, 1], [1, 1.2]], priors=[(ends[0, 0], 0.9)], parts=3
    )
    plan = raybp.Engine(store, cluster=raybp.SimulatedCluster(8)).plan()
    assert plan.cut < 2 * planted and plan.balance < 1.1
    assert store.variables == sorted(set(ends.ravel().tolist()))
    found = {frozenset(map(int, f.scope)) for f in store.read().factors()}
    assert found == {frozenset(pair) for pair in ends.T.tolist() if pair[0] != pair[1]} | {
        frozenset([ends[0, 0]])
    }
    monkeypatch.setattr("raybp.store.edges.pipeline.FACTORS_PER_PART", 0)
    store = store.update(edges=[(ends[0, 0], -1)]).update(edges=[(ends[1, 0], -1)])
    asked, options = ends[:, :3].ravel(), {"schedule": "synchronous", "tolerance": 0, "max_rounds": 3}
    post, expected = (raybp.Engine(model, **options).marginals() for model in (store, store.read()))
    assert_allclose(post.probabilities(asked), expected.probabilities(list(map(str, asked))))


def test_signed_bitcoin_ratings_find_the_frauds_from_the_command_line(data, tmp_path, capsys):
    folder, store = data / "graphs" / "bitcoin-otc", tmp_path / "otc.raybp"
    reading = ["--columns", "source,target,rating,time", "--weight", "rating", "--states", "1,-1"]
    assert not command(
        capsys,
        "import-edges",
        folder / "soc-sign-bitcoinotc.csv",
        *reading,
        "--coupling",
        "1.03,1;1,1.03",
        "-o",
        store,
    )[0]
    labels = pd.read_csv(folder / "otc_gt.csv", names=["id", "state"]).sample(frac=1, random_state=0)
    scores = np.zeros(len(labels))
    for fold in range(5):
        held = np.arange(len(labels)) % 5 == fold
        labels[~held].to_csv(tmp_path / "seen.csv", index=False)
        asking = ["--evidence-file", tmp_path / "seen.csv", "--method", "bp", "--format", "json"]
        post = json.loads(command(capsys, "marginals", store, *asking)[1])["marginals"]
        scores[held] = [post[str(node)]["-1"] for node in labels["id"][held]]
    fraud = labels["state"].to_numpy() < 0
    assert np.mean(scores[fraud, None] > scores[~fraud]) > 0.98
