"""Edge lists as programs save them: every row becomes the right edge, is counted, or is refused."""

import gzip
import json
import lzma
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from store_helpers import command

import raybp
from raybp.formats.tables import table_output

ONE_WAY = [[3.0, 2.0], [1.0, 3.0]]
CHAIN = [(1, 2), (2, 100000), (100000, 447700900002)]
FRAME = pd.DataFrame(CHAIN, columns=["source", "target"])


@pytest.fixture
def load(tmp_path):
    """Import tables, of which text and bytes are first saved as files."""

    def saved(name, table):
        if not isinstance(table, str | bytes):
            return table
        (tmp_path / name).write_bytes(table.encode() if isinstance(table, str) else table)
        return tmp_path / name

    def imported(edges, priors=None, coupling=ONE_WAY, **options):
        tables = {"priors": saved("priors.csv", priors), "coupling": saved("coupling.csv", coupling)}
        store = raybp.import_edges(saved("edges.csv", edges), tmp_path / "m.raybp", **tables, **options)
        assert store.report.rows == store.report.edges + store.report.duplicates + store.report.self_loops
        return store

    return imported


def edges_of(store):
    return sorted(tuple(map(str, f.scope)) for f in store.read().factors() if len(f.scope) == 2)


def priors_of(store):
    return {str(f.scope[0]): f.table.tolist() for f in store.read().factors() if len(f.scope) == 1}


def as_text(edges):
    return sorted((str(a), str(b)) for a, b in edges)


NUMBERED = {
    "pandas floats": FRAME.astype({"target": float}).to_csv(),
    "pandas decimal commas": FRAME.astype(float).to_csv(sep=";", decimal=","),
    "pandas to_string": FRAME.to_string(),
    "pandas index and column numbers": pd.DataFrame(CHAIN).to_csv(),
    "numpy savetxt": "".join(f"{a:.18e} {b:.18e}\n" for a, b in CHAIN),
    "R write.csv": '"","source","target"\n"1",1,2\n"2",2,1e+05\n"3",1e+05,447700900002\n',
    "R write.table": '"source" "target"\n"1" 1 2\n"2" 2 1e+05\n"3" 1e+05 447700900002\n',
    "Spark doubles": "src,dst\n1.0,2.0\n2.0,100000.0\n100000.0,4.47700900002E11\n",
    "aligned": "# from   to\n     1   2  \r\n     2\t 100000\r\n100000   447700900002",
    "floats": FRAME.astype(float),
    "categories": FRAME.astype(float).astype("category"),
    "decimals": {name: [Decimal(f"{value}.00") for value in FRAME[name]] for name in FRAME},
    "mixed objects": {"source": [1, "2", 1e5], "target": FRAME["target"]},
    "unnamed frame": pd.DataFrame(CHAIN),
    "xz": lzma.compress(FRAME.to_csv().encode()),
    "zstd": pa.compress(FRAME.to_csv().encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("form", NUMBERED)
def test_whole_numbers_are_the_same_ids_however_they_were_saved(load, form):
    store = load(NUMBERED[form], "id,a,b\n2.0,1,4\n")
    assert (edges_of(store), priors_of(store)) == (as_text(CHAIN), {"2": [1, 4]})
    assert store.variables == [1, 2, 100000, 447700900002]


@pytest.mark.parametrize(
    ("text", "options", "edges", "skipped"),
    [
        ("u,v\nt,u\nu,v\n", {}, [("t", "u"), ("u", "v")], 0),
        ("u,v,w\na,b,1\nu,v,2\n", {}, [("a", "b"), ("u", "v")], 0),
        ("\ufeffu,v\na,b\n\ufeffu,v\nb,c\n", {}, [("a", "b"), ("b", "c")], 1),
        ("##s,a\n#,##b\n%%,a\n", {"header": False}, [("##s", "a"), ("#", "##b"), ("%%", "a")], 0),
        ("##s a\n# one two\n# three\n#t a\n", {"header": False}, [("##s", "a"), ("#t", "a")], 2),
        ("u,v,w\na,b,1\n,,2\nNA,NA,3\n# total\n", {}, [("a", "b")], 3),
        ('u,v,w\na,b,"two\nlines"\nb,c,12"\n', {}, [("a", "b"), ("b", "c")], 0),
        ('"u","v"\n"NA","ZA"\n', {}, [("NA", "ZA")], 0),
        ("u,v\nv1,v2\n1.0,1\n12e3,1e+05\n", {}, [("v1", "v2"), ("1.0", "1"), ("12e3", "1e+05")], 0),
        ("u;v\n1.001;2\n45.000;45\n", {}, [("1.001", "2"), ("45.000", "45")], 0),
        ("0,1\nann,bob\n", {}, [("ann", "bob")], 0),
        ("0,1\n5,6\n", {"source": "0", "target": "1"}, [(5, 6)], 0),
        ("0,1\n5,6\n", {"header": False}, [(0, 1), (5, 6)], 0),
        ("0 1\n5 6\n", {}, [(0, 1), (5, 6)], 0),
        ("ann;bob;0,5\nbob;cy;1,5\n", {"header": False}, [("ann", "bob"), ("bob", "cy")], 0),
        ('from    to\n"a  b"  c\n', {}, [("a  b", "c")], 0),
    ],
)
def test_no_row_vanishes_and_none_is_invented(load, text, options, edges, skipped):
    store = load(text, **options)
    assert (edges_of(store), store.report.rows, store.report.skipped) == (as_text(edges), len(edges), skipped)


@pytest.mark.parametrize(
    ("edges", "cause"),
    [
        ('"u","v"\n1,NA\n2,3\n', "'1,NA' has a missing id"),
        ("u\tv\nann\t\\N\n", "missing id"),
        ("u, v\nann, NaN\n", "missing id"),
        ({"u": np.array([1.0, 2.0]), "v": np.array([np.nan, 3.0])}, "missing id"),
        (pa.table({"u": [1.0, 2.0], "v": [float("nan"), 3.0]}), "missing id"),
        ("u,v\n1,4.47701E+11\n", "lost its last digits"),
        ("u,v\n1,1.2345678901234567e+18\n", "lost its last digits"),
        ({"u": np.float32([1]), "v": np.float32([123456789])}, "lost its last digits"),
        ("0,1\n1,2\n2,3\n", "line 1: .*pandas.*--source.*--no-header"),
        ('u,v,w\na,b,"x\nb,c,y\n', "quotation mark"),
        ('u,v,w\na,b,"x\nb,c,y\nc,d,x"\nd,e,z\n', "quotation mark"),
        ('u,w,v\na,"x,b\nb,x",c\n', "quotation mark"),
        (("u,v\n" + "a,b\n" * 2000 + "é,b\n").encode("cp1252"), "line 2002: .*not UTF-8.*--encoding"),
    ],
    ids=range(13),
)
def test_a_doubtful_list_is_refused_with_its_cause(load, edges, cause):
    with pytest.raises(raybp.FormatError, match=cause):
        load(edges)


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_stray_quote_is_found_wherever_chunks_are_cut(load, monkeypatch, is_packed):
    monkeypatch.setattr("raybp.formats.tables.chunks.CHUNK_BYTES", 30)
    for stray in range(8):
        rows = [f"n{i},n{i + 1},{chr(34) * (i == stray)}rent\n" for i in range(8)]
        text = "".join(["u,v,memo\n", *rows]).encode()
        with pytest.raises(raybp.FormatError, match="quotation mark"):
            load(gzip.compress(text) if is_packed else text)


@pytest.mark.parametrize(
    "priors",
    [
        "id;ok;bad\nann;0,25;1,5e-1\n",
        "ann\t0,25\t0,15\n",
        'id,ok,bad\nann,"0,25",0.15\n',
        ",bad,ok\nann,0.15,0.25\n",
        ",id,ok,bad\n0,ann,0.25,0.15\n",
        "who    ok     bad\nann    0.25   0.15\n",
    ],
)
def test_priors_and_couplings_as_people_save_them(load, priors):
    store = load("u,v\nann,bob\n", priors, ";OK;Bad\nok;3;0,5\nbad;1,250;3\n", states="ok,bad")
    assert [f.table.tolist() for f in store.read().factors()] == [[0.25, 0.15], [[3, 0.5], [1.25, 3]]]


@pytest.mark.parametrize("priors", ["id\ta\tb\nann\t1,500\t2\n", "id;a;b\nann;1.500;2\nbob;0,5;1\n"])
def test_a_mark_that_could_be_for_thousands_is_refused(load, priors):
    with pytest.raises(raybp.FormatError, match="decimals or for thousands"):
        load("u,v\nann,bob\n", priors)


def test_uuid_ids_are_their_usual_text(load, tmp_path):
    ann, bob, cy = (uuid.UUID(int=7**k) for k in (1, 30, 45))
    pq.write_table(
        pa.table(
            [pa.array([a.bytes, b.bytes], pa.binary(16)) for a, b in [(ann, bob), (bob, cy)]], ["u", "v"]
        ),
        tmp_path / "e.parquet",
    )
    for edges in (tmp_path / "e.parquet", pd.DataFrame({"u": [ann, bob], "v": [bob, cy]})):
        assert edges_of(load(edges, f"id,a,b\n{bob},1,2\n")) == as_text([(ann, bob), (bob, cy)])


@pytest.mark.parametrize("by", ["day", "source"])
def test_hive_partitions_and_empty_parts(load, tmp_path, by):
    folder = tmp_path / "many"
    FRAME.assign(day=["1 May", "a/b", None]).to_parquet(folder, partition_cols=[by])
    (folder / "part-1.csv").touch()
    (folder / "part-2.csv.gz").write_bytes(gzip.compress(b""))
    for location in (folder, [folder.as_uri()]):
        assert edges_of(load(location)) == as_text(CHAIN)


def test_parts_without_the_header_of_the_first_are_refused(load, tmp_path):
    for name, text in {"a.csv": "id,source,target\n1,5,6\n", "b.csv": "2,6,7\n"}.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(raybp.FormatError, match="Give every file a header"):
        load([tmp_path / "a.csv", tmp_path / "b.csv"])


def test_a_delta_table_is_read_at_its_latest_version(load, tmp_path):
    log = tmp_path / "delta" / "_delta_log"
    log.mkdir(parents=True)

    def commit(version, *actions):
        (log / f"{version:020}.json").write_text("\n".join(map(json.dumps, actions)))

    for name, rows in {"old": FRAME + 7, "a b": FRAME[:1], "new": FRAME[1:], "aborted": FRAME + 9}.items():
        rows.to_parquet(log.parent / f"{name}.parquet")
    first = [{"add": {"path": "old.parquet"}}, {"add": {"path": "a%20b.parquet"}}]
    commit(0, {"commitInfo": {}}, *first)
    commit(1, {"remove": {"path": "old.parquet"}}, {"add": {"path": "new.parquet"}})
    assert edges_of(load(log.parent)) == as_text(CHAIN)

    (log / f"{0:020}.json").unlink()
    with pytest.raises(raybp.FormatError, match="lacks version 0"):
        load(log.parent)
    pq.write_table(pa.Table.from_pylist([*first, {}]), log / f"{0:020}.checkpoint.parquet")
    assert edges_of(load(log.parent)) == as_text(CHAIN)

    commit(
        2,
        {"add": {"path": "new.parquet", "deletionVector": {"cardinality": 1}}},
        {"remove": {"path": "new.parquet"}},
    )
    with pytest.raises(raybp.FormatError, match="deletion vectors"):
        load(log.parent)


def test_guarded_output_is_read_back(load, tmp_path):
    edges = [("@ann", "-Nx3"), ("'=b", "'t Hooft")]
    with table_output(tmp_path / "own.csv", ["source", "target"]) as writer:
        writer.write(edges)
    assert edges_of(load(tmp_path / "own.csv")) == sorted(edges)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_an_encoding_serves_all_the_files(tmp_path, monkeypatch, capsys, encoding):
    monkeypatch.chdir(tmp_path)
    files = {"e.csv": "Données\nu,v\nZoë,bob\n", "p.csv": "id,sûr,x\nZoë,1,4\n", "c.csv": "sûr,x\n3,1\n1,3\n"}
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding)
    words = ["import-edges", "e.csv", "--priors", "p.csv", "--coupling", "c.csv", "-o", "m.raybp"]
    assert command(capsys, *words, "--encoding", encoding)[0] == 0
    store = raybp.load("m.raybp")
    assert (edges_of(store), priors_of(store)) == ([("bob", "Zoë")], {"Zoë": [1, 4]})
    assert store.states("bob") == ["sûr", "x"]
