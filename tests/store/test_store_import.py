"""Edge lists against a plain reading of them, in every outcome and as people save them."""

import gzip
import json
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from store_helpers import command, files_under, in_parts

import raybp

pytestmark = pytest.mark.filterwarnings("ignore::raybp.ApproximationWarning")

ALIKE, ONE_WAY = [[3.0, 1.0], [1.0, 3.0]], [[3.0, 2.0], [1.0, 3.0]]
CLEAN = "source,target\nann,bob\nbob,cy\ncy,Ann\n"


def imported(folder, edges, priors=None, **options):
    """Import text as it would lie in files."""
    paths = {}
    for name, text in {"edges": edges, "priors": priors}.items():
        if text is not None:
            paths[name] = folder / f"{name}.csv"
            paths[name].write_bytes(text.encode() if isinstance(text, str) else text)
    return raybp.import_edges(output=folder / "m.raybp", **paths, **{"coupling": ALIKE} | options)


def factors(store):
    return Counter((f.scope, str(f.table.tolist())) for f in store.read().factors())


@pytest.mark.parametrize("seed", range(12))
def test_many_chunks_and_parts_give_the_model_of_a_plain_reading(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("raybp.formats.tables.chunks.CHUNK_BYTES", 700)
    monkeypatch.setattr("raybp.store.edges.sorting._SAMPLES_PER_RUN", 7)
    random = np.random.default_rng(seed)
    names = [str(i - 20) if seed % 3 == 0 else f"ü{i}" * (1 + i % 3) for i in range(90)]
    edges = [(names[a], names[b]) for a, b in (80 * random.random((300, 2)) ** 2).astype(int)]
    priors = {names[i]: [1.0 + i, 2.0] for i in random.choice(90, 40).tolist()}
    coupling, duplicates = (ALIKE, ONE_WAY)[seed % 2], ("merge", "keep")[seed // 2 % 2]
    unknown, usual = ("keep", "drop")[seed // 4 % 2], [0.9, 0.1] if seed % 5 else None
    text = "from,to\n" + "".join(f"{a},{b}\n" for a, b in edges)
    store = imported(
        tmp_path,
        gzip.compress(text.encode()) if seed == 7 else text,
        "id,p0,p1\n" + "".join(f"{name},{a},{b}\n" * 9 for name, (a, b) in priors.items()),
        coupling=coupling,
        duplicates=duplicates,
        unknown=unknown,
        default_prior=usual,
        parts=1 + seed,
    )
    linked = {name for edge in edges for name in edge}
    nodes = linked | (priors.keys() if unknown == "keep" else set())
    pairs = [edge for edge in edges if edge[0] != edge[1]]
    if coupling is ALIKE:
        pairs = [tuple(sorted(edge, key=lambda name: (len(name.encode()), name))) for edge in pairs]
    expected = Counter((pair, str(coupling)) for pair in (pairs if duplicates == "keep" else set(pairs)))
    expected.update(((node,), str(priors.get(node, usual))) for node in nodes if priors.get(node, usual))
    assert factors(store) == expected
    assert set(store.variables) == set(map(int, nodes) if seed % 3 == 0 else nodes)
    report = store.report
    assert (report.rows, report.nodes, report.self_loops) == (300, len(nodes), 300 - len(pairs))
    assert (report.duplicates, report.unknown) == (len(pairs) - len(set(pairs)), len(priors.keys() - linked))
    assert len(files_under(tmp_path / "m.raybp")) == 1 + len(store.manifest.files)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("\ufeffSource;Target\r\nann;bob\r\n;\r\n\r\nbob;cy\r\ncy;Ann", {}),
        ('My edges\n\nsrc\tdst\tamount\n"ann"\t bob \t3\nbob\tcy\t4\n  \ncy\tAnn\t5\n', {}),
        ('target, source\nbob, "ann"\ncy, bob\ntarget, source\nAnn, cy\n', {}),
        ("# a comment\nann bob\nbob cy\n# and one more of them\n# short\ncy Ann\n", {"header": False}),
        ("when|Payer|payee\r1|ann|bob\r2|bob|cy\r3|cy|Ann\r", {"source": "payer", "target": "payee"}),
    ],
)
def test_edges_as_people_save_them(tmp_path, text, options):
    expected = imported(tmp_path, CLEAN, coupling=ONE_WAY).fingerprint
    assert imported(tmp_path, text, coupling=ONE_WAY, **options).fingerprint == expected


def test_parquet_folders_and_frames_give_the_same_store(tmp_path):
    expected = imported(tmp_path, "# FromNodeId\tToNodeId\n10\t2\n2\t3\n3\t10\n", "3,1,4\n").fingerprint
    edges, priors = pd.DataFrame({"src": [10, 2, 3], "dst": [2, 3, 10]}), {"id": [3], "a": [1.0], "b": [4]}
    (tmp_path / "many").mkdir()
    (tmp_path / "many" / "_SUCCESS").touch()
    edges[:2].to_parquet(tmp_path / "many" / "a.parquet", row_group_size=1)
    edges[2:].to_csv(tmp_path / "many" / "b.csv.gz", index=False)
    for given in (edges, tmp_path / "many"):
        assert (
            raybp.import_edges(given, tmp_path / "m.raybp", coupling="3,1;1,3", priors=priors).fingerprint
            == expected
        )


def test_ids_that_only_look_like_integers_stay_text(tmp_path):
    assert imported(tmp_path, "7,007\n7,99999999999999999999\n").variables == ["7", "007", "9" * 20]


@pytest.mark.parametrize(
    "text",
    [
        "ok,bad\n3,2\n1,3\n",
        ",ok,bad\nbad,1,3\nok,3,2\n",
        "Coupling\n\nstate;ok;bad\r\nok;3;2\r\nbad;1;3\r\n",
        "ok,3,2\nbad,1,3",
    ],
)
def test_a_coupling_file_names_the_states(tmp_path, text):
    (tmp_path / "coupling.csv").write_text(text)
    store = imported(tmp_path, "u,v\na,b\n", "BAD,node,ok\n4,a,1\n", coupling=tmp_path / "coupling.csv")
    assert store.states("a") == ["ok", "bad"]
    assert factors(store) == {(("a", "b"), str(ONE_WAY)): 1, (("a",), "[1.0, 4.0]"): 1}


@pytest.mark.parametrize(
    ("edges", "priors", "options", "message"),
    [
        ("payer,payee\na,b\n", None, {}, "line 1.*--source and --target.*--no-header"),
        ("a,b\nsource,target\nb,c\n", None, {}, "line 1.*could be data"),
        ("source,target\n", None, {}, "has no edges"),
        ("", None, {}, "is empty"),
        (CLEAN.encode("utf-16"), None, {}, "not UTF-8"),
        (CLEAN + "dan,\n", None, {}, "'dan,' has an empty id"),
        (CLEAN + "a,b,c\n", None, {}, "'a,b,c' has 3 cells, not 2"),
        (CLEAN + 'a,"b\nc,d\n', None, {}, "quotation mark"),
        (CLEAN + "a," + "b" * 1000, None, {}, "limit of 999 bytes"),
        (CLEAN + "cy,cy\n", None, {"self_loops": "error"}, "joins 'cy' to itself"),
        (CLEAN + "cy,bob\n", None, {"duplicates": "error"}, "between 'cy' and 'bob' is repeated"),
        (CLEAN, None, {"duplicates": "marge"}, "Did you mean 'merge'"),
        (CLEAN, "id,a,b\nann,1,2\ndan,1,2\n", {"unknown": "error"}, "1 of the priors' ids.*'dan'"),
        (CLEAN, "id,a,b\nANN,1,2\n", {}, "All of the priors' ids"),
        (CLEAN, "id,a,b\nann,1,2\nann,2,2\n", {}, "'ann' two different rows"),
        (CLEAN, "id;a;b\nann;half;0,5\n", {}, "needs a number.*half"),
        (CLEAN, "id,a,b\nann,0,0\n", {}, "prior of 'ann'"),
        (CLEAN, "id,a,b\nann,-1,nan\n", {}, "prior of 'ann'"),
        (CLEAN, "id,a,b\nann,1,2\n", {"states": ["ok", "bad"]}, "the columns ok, bad"),
        (CLEAN, None, {"coupling": [[1, 2, 3], [1, 2, 3]]}, "must be square"),
        (CLEAN, None, {"coupling": "1,-1;1,1"}, "negative"),
        (CLEAN, None, {"coupling": "nowhere.csv"}, "no such file"),
        (CLEAN, None, {"coupling": "edges.csv"}, "as many rows of numbers as columns"),
        ("", None, {"coupling": "edges.csv"}, "as many rows of numbers as columns"),
        (CLEAN, None, {"states": ["a", "a"]}, "twice"),
        (CLEAN, None, {"default_prior": [1]}, "each of the 2 states"),
    ],
)
def test_bad_input_is_named_and_the_old_store_stays(tmp_path, monkeypatch, edges, priors, options, message):
    monkeypatch.chdir(tmp_path)
    imported(tmp_path, CLEAN)
    before = files_under(tmp_path / "m.raybp")
    with pytest.raises(raybp.InputError, match=message):
        imported(tmp_path, edges, priors, **options)
    assert files_under(tmp_path / "m.raybp") == before


@pytest.mark.parametrize("is_large", [False, True])
def test_integer_ids_are_never_taken_for_positions(tmp_path, monkeypatch, is_large):
    if is_large:
        in_parts(monkeypatch)
    engine = raybp.Engine(imported(tmp_path, "2,1\n1,500\n", parts=2))
    post = engine.marginals(evidence=(np.array([2]), [1]))
    assert_allclose(post.probabilities(np.array([2, 1, 500]))[:, 1], [1, 3 / 4, 10 / 16])
    assert post.to_pandas()["variable"].tolist() == [1, 1, 2, 2, 500, 500] and post[500][1] == pytest.approx(
        10 / 16
    )
    with pytest.raises(raybp.UnknownNameError, match="no variable '0'"):
        engine.marginals(evidence={0: 1})


@pytest.mark.parametrize("workers", [2, 7])
def test_a_hub_is_spread_over_all_shards(tmp_path, monkeypatch, workers):
    in_parts(monkeypatch)
    star = {"source": ["hub"] * 3000, "target": [f"leaf{i}" for i in range(3000)]}
    store = raybp.import_edges(star, tmp_path / "m.raybp", coupling=ALIKE, parts=3)
    engine = raybp.Engine(store, cluster=raybp.SimulatedCluster(workers))
    plan, post = engine.plan(), engine.marginals(evidence={"leaf0": 1})
    assert plan.balance < 1.03 and plan.mirrors == workers - 1
    assert_allclose(post.probabilities(["hub", "leaf2999"])[:, 1], [3 / 4, 10 / 16])


def test_from_csv_to_marginals_on_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pays.csv").write_text("source,target,amount\nann,bob,1\nbob,ann,2\nbob,bob,3\n")
    (tmp_path / "known.csv").write_text("id,ok,fraud\nann,0,1\n")
    settings = ["--coupling", "3,1;1,3", "--states", "ok,fraud", "--priors", "known.csv"]
    status, _, notes = command(capsys, "import-edges", "pays.csv", *settings, "-o", "pays.raybp")
    assert status == 0
    assert all(text in notes for text in ("2 nodes, 1 edges", "merged: 1", "dropped: 1", "not read: amount"))
    status, out, _ = command(capsys, "marginals", "pays.raybp", "bob", "--format", "json")
    assert json.loads(out)["marginals"] == {"bob": pytest.approx({"ok": 0.25, "fraud": 0.75})}
