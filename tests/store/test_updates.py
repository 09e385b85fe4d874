"""A store that was updated day by day against one that has read all the rows at once."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from store_helpers import command, files_under, in_parts, stored
from typed_graphs import Graph, content, edge_rows, prior_rows

import raybp
from raybp.files.folder import Folder

pytestmark = pytest.mark.filterwarnings("ignore::raybp.ApproximationWarning")

ALIKE = [[3.0, 1.0], [1.0, 3.0]]


def chain(folder, count=2000, **options):
    ids = np.arange(count)
    priors = {"id": ids, "score": np.full(count, 0.3)}
    return raybp.import_edges(
        np.stack([ids[:-1], ids[1:]], 1),
        folder / "m.raybp",
        coupling=ALIKE,
        priors=priors,
        parts=4,
        **options,
    )


@pytest.mark.parametrize("seed", range(24))
def test_days_of_updates_give_the_model_of_all_their_rows(tmp_path, monkeypatch, seed):
    if seed % 2:
        monkeypatch.setattr("raybp.store.edges.pipeline.FACTORS_PER_PART", 0)  # New nodes get new parts.
    graph, random = Graph.draw(seed, size=8), np.random.default_rng(seed)
    store = raybp.import_graph(graph.spec, tmp_path / "m.raybp", parts=1 + seed % 3)
    for day in range(5):
        edges = {
            kind: edge_rows(random, 8 + day, random.integers(1, 12))
            for kind in graph.edges
            if random.random() < 0.8
        }
        priors = {
            name: prior_rows(random, name, 10 + day)
            for name, node in graph.nodes.items()
            if "priors" in node and random.random() < 0.4
        }
        couplings = {}
        for kind, edge in graph.edges.items():
            edge["table"] = pd.concat([edge["table"], edges.get(kind)])
            if day == 2 and "by" in edge:
                couplings[kind] = {"-": edge["coupling"]["-"] ** 2}
                edge["coupling"] |= couplings[kind]
            elif day == 2:
                couplings[kind] = edge["coupling"] = edge["coupling"] ** 2
        for name, rows in priors.items():
            graph.nodes[name]["priors"] = pd.concat([rows, graph.nodes[name]["priors"]]).drop_duplicates("id")
        store = store.update(edges=edges, priors=priors, couplings=couplings)
        assert content(store.read()) == content(graph.in_memory())
        assert set(files_under(tmp_path / "m.raybp")) == {
            "manifest.json",
            *(file.name for file in store.manifest.files),
        }
    raybp.save(store, tmp_path / "copy.raybp")
    assert raybp.load(tmp_path / "copy.raybp").fingerprint == store.fingerprint
    in_parts(monkeypatch)
    options = {"schedule": "synchronous", "tolerance": 0, "max_rounds": 6}
    post = raybp.Engine(store, cluster=raybp.SimulatedCluster(3), **options).marginals()
    for name, expected in raybp.Engine(graph.in_memory(), **options).marginals().items():
        assert post[name] == pytest.approx(dict(expected))


def test_only_what_changes_is_written(tmp_path):
    store = chain(tmp_path)

    def written(**changes):
        before = files_under(tmp_path / "m.raybp")
        store.update(**changes)
        return sorted(name.split("/")[1] for name in files_under(tmp_path / "m.raybp").keys() - before.keys())

    assert written(couplings=[[2, 1], [1, 2]]) == []
    assert written(edges=[(5, 6), (6, 5)]) == []
    assert written(edges=[(5, 7)]) == ["edges-00000-1.npz"]
    assert written(priors={"id": [1999], "score": [0.5]}) == ["factors-00003.npz"]
    for day in range(64):
        store = store.update(edges=[(10, 20 + day)])
    assert len(store.manifest.parts[0].edges) <= 6 and store.factor_count == 2000 + 1999 + 65


def test_a_text_id_turns_integer_ids_into_text(tmp_path):
    store = chain(tmp_path, 20).update(edges=[("19", "new")])
    assert store.variables == [*map(str, range(20)), "new"] and store.states("7") == [0, 1]
    assert (store.report.nodes, store.report.edges) == (
        1,
        1,
    ) and "since 'new' is no integer" in store.report.notes[0]


@pytest.mark.parametrize("reading", [{"header": False}, {"columns": "source,target,time"}])
def test_an_update_with_a_header_goes_by_it_though_the_import_had_none(tmp_path, reading):
    (tmp_path / "e.csv").write_text("a,b,9\n")
    (tmp_path / "more.csv").write_text("target,source\nd,c\n")
    store = raybp.import_edges(tmp_path / "e.csv", tmp_path / "m.raybp", coupling=[[1, 2], [3, 4]], **reading)
    for more in ({"time": [9], "target": ["c"], "source": ["b"]}, tmp_path / "more.csv", [("d", "e")]):
        store = store.update(edges=more)
    assert [f.scope for f in store.read().factors()] == list(pairwise("abcde"))
    with pytest.raises(raybp.InputError, match="needs the columns"):
        store.update(edges={"time": [9], "source": ["b"], "to": ["c"]})


def test_an_update_says_what_became_of_each_coupling_and_takes_a_new_nodes_prior(tmp_path):
    store = raybp.import_edges([(1, 2, "+")], tmp_path / "m.raybp", by="sign", coupling={"+": ALIKE})
    store = store.update(couplings={"+": np.eye(2) + 1, "plus": ALIKE}, priors=[(3, 0.5)])
    assert "'+' was replaced" in store.report.notes[0] and "'plus' is new" in store.report.notes[1]
    assert store.variables == [1, 2, 3]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "nothing to update"),
        ({"edges": [(0, 2), (2, 1)]}, "between '1' and '2' is repeated"),
        ({"edges": {"a": [1], "b": [2]}}, "has the columns"),
        ({"edges": [(0, 2)], "priors": [(1, -1, 2)]}, "data row 1.*not negative"),
        ({"priors": {"user": {"id": [1], "score": [0.5]}}}, "no node type 'user'"),
        ({"couplings": [[1, 2], [3, 4]]}, "must be symmetric.*directed"),
        ({"couplings": np.ones((3, 3))}, "must be square, with a row for each of 2 states"),
        ({"edges": {"table": [(0, 2, 1)], "weight": "w"}}, "imported without 'weight'"),
    ],
)
def test_a_bad_update_is_named_and_changes_nothing(tmp_path, changes, message):
    store = chain(tmp_path, 20, duplicates="error")
    before = files_under(tmp_path)
    with pytest.raises(raybp.InputError, match=message):
        store.update(**changes)
    assert files_under(tmp_path) == before


def test_a_store_that_was_not_imported_cannot_be_updated(tmp_path):
    with pytest.raises(raybp.InputError, match="Import it again"):
        stored(raybp.generate.ising(3), tmp_path).update(edges=[(0, 1)])


def test_a_kill_at_any_step_leaves_the_old_store_or_the_new(tmp_path, monkeypatch):
    class Killed(BaseException):
        pass

    def mortal(method):
        def step(*arguments, **keywords):
            nonlocal left
            if (left := left - 1) < 0:  # The dead clean up nothing either.
                raise Killed
            return method(*arguments, **keywords)

        return step

    changes, outcomes = {"edges": [(0, 5), (19, 20)], "priors": [(3, 0.9)], "couplings": [[2, 1], [1, 2]]}, []
    old, new = content(chain(tmp_path, 20).read()), content(chain(tmp_path, 20).update(**changes).read())
    left = -1
    while left < 0:
        store, left = chain(tmp_path, 20), len(outcomes)
        with monkeypatch.context() as patch:
            for name in ("write_pieces", "move", "remove", "delete"):
                patch.setattr(Folder, name, mortal(getattr(Folder, name)))
            try:
                store.update(**changes)
            except Killed:
                assert left < 0
        outcomes.append([old, new].index(content(raybp.load(tmp_path / "m.raybp").read())))
        again = store.update(**changes)
        assert content(again.read()) == new and len(files_under(tmp_path)) == 1 + len(again.manifest.files)
    assert outcomes == sorted(outcomes) and outcomes.count(0) > 5 and outcomes.count(1) > 1


def test_updating_on_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "day=1").mkdir()
    (tmp_path / "day=1" / "e.csv").write_text("b,c,-\n")
    (tmp_path / "e.csv").write_text("a,b,+\n")
    reading = ["--columns", "from,to,sign", "--by", "sign", "--coupling", "+=3,1;1,3", "-o", "m.raybp"]
    assert command(capsys, "import-edges", "e.csv", *reading)[0] == 0
    status, _, notes = command(capsys, "update", "m.raybp", "--edges", "day=1/e.csv")
    assert status == 2 and "no coupling" in notes
    status, _, notes = command(capsys, "update", "m.raybp", "--edges", "day=1/e.csv", "--coupling=-=1,2;2,1")
    assert status == 0 and "1 new nodes, 1 new edges" in notes
    assert [f.table.tolist() for f in raybp.load("m.raybp").read().factors()] == [ALIKE, [[1, 2], [2, 1]]]


@pytest.mark.parametrize("declared", [{}, {"source_type": "node"}])
def test_an_update_too_notes_ids_that_two_columns_share(tmp_path, declared):
    edges = {"table": {"user": [1], "product": [2]}, "source": "user", "target": "product", "coupling": ALIKE}
    model = raybp.import_graph({"edges": edges | declared}, tmp_path / "m.raybp")
    notes = model.update(edges={"user": [3, 4], "product": [4, 5]}).report.notes
    assert any("Ids in both 'user' and 'product', such as '4'" in note for note in notes) == (not declared)


def test_a_row_of_totals_is_not_taken_for_a_node(tmp_path):
    (tmp_path / "scores.csv").write_text("id,score\n1,0.25\n2,0.5\nTotal,0.75\n")
    settings = {"output": tmp_path / "m.raybp", "coupling": ALIKE, "priors": tmp_path / "scores.csv"}
    with pytest.raises(raybp.FormatError, match="'Total', which is in no edge"):
        raybp.import_edges([(1, 2)], **settings)
    assert raybp.import_edges([(1, 2)], unknown="drop", **settings).variables == [1, 2]
    assert raybp.import_edges([("1", "2"), ("2", "Total")], **settings).report.priors == 3
