"""Tables of cases: likelihoods for each, chunks, and which method answers."""

import csv
import io
import json
import threading
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from oracle import Spec, log_marginal, marginal, random_spec

import raybp
from raybp.formats import cases as reader
from raybp.methods import case_shard
from raybp.methods.base import CaseSolutions, Solution
from raybp.methods.loopy.method import Loopy


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr("raybp.tuning.CASES_PER_CHUNK", 4)
    monkeypatch.setattr(reader, "_CELLS_PER_BLOCK", 45)


@pytest.mark.parametrize("seed", range(40))
def test_likelihoods_match_enumeration_case_by_case(seed, small_chunks):
    """They fall on variables that are also observed, set, weighted for all cases, or have one state."""
    spec, random = random_spec(seed, most=5), np.random.default_rng(seed)
    joint, variables = spec.log_joint(), range(len(spec.sizes))
    if joint.max() == -np.inf:
        return
    chosen = random.permutation(len(variables))[: random.integers(1, 5)].tolist()
    weights = {
        v: random.random((9, spec.sizes[v])) * (random.random((9, spec.sizes[v])) > 0.1) for v in chosen
    }
    share = 0.3 * (seed % 3 > 0)
    cases = [
        {v: int(random.integers(spec.sizes[v])) for v in variables if random.random() < share}
        for _ in range(9)
    ]
    batch = raybp.Engine(spec.build()).batch_marginals(
        cases if share else None, likelihoods=weights, **spec.query
    )
    for row, case in enumerate(cases):
        own = {v: rows[row] for v, rows in weights.items()}
        given = joint + Spec(spec.sizes, [], evidence=case, likelihood=own).log_joint()
        assert_allclose(batch.log_z[row], log_marginal(given, []), rtol=1e-9, atol=1e-9)
        assert (batch.errors[row] is None) == (given.max() > -np.inf)
        for variable in variables:
            expected = 0 if batch.errors[row] else marginal(given, [variable])
            assert_allclose(batch.probabilities(variable)[row], expected, atol=1e-9)


@pytest.fixture
def free():
    """Without factors, a variable's marginal is its likelihood."""
    graph = raybp.FactorGraph()
    graph.add_variables(4, 2)
    graph.add_variable("wide", ["a", "b", "c"])
    return raybp.Engine(graph)


@pytest.mark.parametrize("ids", [[0, 1, 2], [3, 0], [[2, 3], [1, 0]], 1], ids=str)
def test_weights_and_answers_have_the_shape_of_the_ids(free, tmp_path, small_chunks, ids):
    ids = np.array(ids)
    weights = np.random.default_rng(0).dirichlet([1, 1], (9, *ids.shape))
    np.savez_compressed(tmp_path / "w.npz", ids=ids.astype(str), weights=weights)
    for given in [(ids, weights), (ids.tolist(), weights.tolist()), tmp_path / "w.npz"]:
        assert_allclose(free.batch_marginals(likelihoods=given).probabilities(ids), weights)
    chunks = [chunk.probabilities(ids) for chunk in free.stream_marginals(likelihoods=(ids, weights))]
    assert len(chunks) == 3
    assert_allclose(np.concatenate(chunks), weights)
    assert free.batch_marginals(likelihoods=(ids, weights[:0])).probabilities(ids).shape == weights[:0].shape


def test_labelled_weights_go_by_their_labels(free):
    weights = pd.DataFrame({"c": [5], "a": [2], "b": [3]})
    assert_allclose(
        free.batch_marginals(likelihoods={"wide": weights}).probabilities("wide"), [[0.2, 0.3, 0.5]]
    )


ONES = np.ones((2, 1, 2))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "Give cases, likelihoods or both"),
        ({"likelihoods": ONES}, "must be a pair"),
        ({"likelihoods": ([0], ONES[0])}, r"shape \(cases, 1, 2\), not \(1, 2\)"),
        ({"likelihoods": ([0], [[[1, 1]], [[1]]])}, "rows of equal length"),
        ({"likelihoods": ([0, "wide"], np.ones((2, 2, 2)))}, "differ in their numbers of states"),
        ({"likelihoods": ([0, 0], np.ones((2, 2, 2)))}, "names 0 twice"),
        ({"likelihoods": (np.array([0.5]), ONES)}, "integer ids"),
        ({"likelihoods": ([2], [[[1, 1]], [[1, -1]]])}, "case 1 gives variable 2 the weight -1"),
        ({"likelihoods": ([2], ONES * np.nan)}, "finite"),
        ({"likelihoods": ([2], ONES * np.inf)}, "finite"),
        ({"likelihoods": {0: ONES[:, 0], 1: ONES[0]}}, r"shape \(2, 2\), not \(1, 2\)"),
        ({"likelihoods": ([0], ONES), "cases": [{}]}, "for 2 cases, but the table has 1"),
        ({"likelihoods": ([0], ONES), "cases": [{}] * 3}, "for 2 cases, but the table has more"),
        ({"likelihoods": ([0], ONES), "keep": "id"}, "only likelihoods were given"),
    ],
)
def test_bad_likelihoods_name_their_cause(free, arguments, cause):
    with pytest.raises(raybp.InputError, match=cause):
        free.batch_marginals(**arguments)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"ids": np.array([0], object), "weights": ONES}, "Object arrays cannot be loaded"),
        ({"weights": ONES}, "needs the arrays ids and weights"),
        (None, "cannot be read as .npz"),
    ],
)
def test_a_bad_file_of_likelihoods_is_refused(free, tmp_path, arrays, cause):
    with (tmp_path / "w.npz").open("wb") as file:
        np.savez(file, **arrays) if arrays else np.save(file, ONES)
    with pytest.raises(raybp.FormatError, match=cause):
        free.batch_marginals(likelihoods=tmp_path / "w.npz")


@pytest.mark.parametrize("options", [{"method": "bp"}, {"schedule": "synchronous"}], ids=str)
@pytest.mark.parametrize("final", [False, True])
def test_the_method_that_would_answer_is_asked_and_can_hand_cases_back(monkeypatch, options, final):
    def answer_cases(self, problem, cases):
        weakest = replace(Solution(0.0, problem.run.stats("bp", "synchronous")), converged=False)
        return CaseSolutions(np.zeros(2), np.full((2, 18), 0.5), np.array([False, True]), weakest, final)

    monkeypatch.setattr(Loopy, "answer_cases", answer_cases)
    grid = raybp.generate.ising(3, spread=0.5)
    engine = raybp.Engine(grid, **options)
    alone = engine.marginals(evidence={0: 1}).flat
    with pytest.warns(raybp.ApproximationWarning) if final else np.errstate():
        batch = engine.batch_marginals([{}, {0: 1}])
    assert_allclose(batch.table, [[0.5] * 18, [0.5] * 18 if final else alone])
    assert batch.converged != final and not batch.exact
    assert raybp.Engine(grid).batch_marginals([{}, {0: 1}]).exact


@pytest.mark.filterwarnings("ignore::raybp.ApproximationWarning")
@pytest.mark.parametrize("method", ["mean-field", "join-graph"])
@pytest.mark.parametrize("workers", [None, 2])
@pytest.mark.parametrize("are_slow", [False, True])
def test_a_method_that_answers_one_at_a_time_shares_its_cases_out(monkeypatch, method, workers, are_slow):
    """Slow ones are handed back."""
    grid, groups, outcome_of = raybp.generate.ising(3, spread=0.5), [], case_shard.outcome_of
    grid.add_factor([0, 1], [[0, 1], [1, 1]])
    rows = [{0: 1}, {0: 0, 1: 0}] + [{1 + row % 8: row % 3 % 2} for row in range(14)]
    alone = raybp.Engine(grid, method=method, threads=1).batch_marginals(rows)
    together = threading.Barrier(2, timeout=60)

    def on_a_thread(problem):
        if problem.run.shards not in groups:
            groups.append(problem.run.shards)
            together.wait()
        problem.run.stopped |= are_slow
        return outcome_of(problem)

    limits = {"LEAST_ENTRIES_FOR_CASE_THREADS": 0, "LEAST_CASES_PER_THREAD": 2, "LONGEST_SHARED_CASE": 100}
    for name, value in limits.items():
        monkeypatch.setattr(f"raybp.tuning.{name}", value)
    monkeypatch.setattr(case_shard, "outcome_of", on_a_thread)
    cluster = workers and raybp.SimulatedCluster(workers)
    engine = raybp.Engine(grid, method=method, threads=2, cluster=cluster, memory_limit="2GiB")
    batch = engine.batch_marginals(rows)
    assert len(groups) == 2 * (workers or 1) and batch.errors == alone.errors and batch.errors[1]
    assert_allclose(batch.table, alone.table, atol=1e-4)
    assert_allclose(batch.log_z, alone.log_z, atol=1e-4)
    assert batch.stats.actors == (workers or 0)


@pytest.mark.parametrize("form", ["dicts", "objects", "frame", "categories", "csv", "quoted", "parquet"])
def test_each_distinct_cell_is_read_once(cases, tmp_path, monkeypatch, form):
    frame = pd.DataFrame({"Power": ["yes", None, "no"] * 3000, "id": np.arange(9000)})
    frame.to_csv(tmp_path / "csv", index=False)
    frame.to_csv(tmp_path / "quoted", quoting=csv.QUOTE_NONNUMERIC)
    frame.to_parquet(tmp_path / "parquet")
    forms = {"dicts": frame.to_dict("records"), "objects": frame.astype(object), "frame": frame}
    table = (forms | {"categories": frame.astype("category")}).get(form, tmp_path / form)
    read, state_in_cell = [], reader.state_in_cell
    monkeypatch.setattr(reader, "state_in_cell", lambda *given: read.append(given) or state_in_cell(*given))
    monkeypatch.setattr("raybp.formats.tables.read._NamedColumns.of_rows", None)
    batch = raybp.Engine(raybp.load(cases / "lamp.bif")).batch_marginals(table, "Power", keep="id")
    assert len(read) < 30 and list(map(int, batch.kept["id"])) == list(range(9000))
    assert (batch.table[::3, 0] == 1).all() and (batch.table[2::3, 0] == 0).all()
    assert 0 < batch.table[1::3].min() <= batch.table[1::3].max() < 1


@pytest.mark.parametrize("index", [["Power"], ["id"], ["id", "Power"]])
def test_a_named_index_is_a_column(cases, index):
    frame = pd.DataFrame({"Power": ["yes", "no"], "id": [7, 9]}).set_index(index)
    batch = raybp.Engine(raybp.load(cases / "lamp.bif")).batch_marginals(frame, "Power", keep="id")
    assert batch.table[:, 0].tolist() == [1, 0] and list(map(int, batch.kept["id"])) == [7, 9]


def test_an_index_never_displaces_a_column(cases):
    engine, frame = raybp.Engine(raybp.load(cases / "lamp.bif")), pd.DataFrame({"power": ["yes", "no"]})
    batch = engine.batch_marginals(frame.set_axis(pd.Index(["no", "no"], name="Power")), "Power")
    assert batch.table[:, 0].tolist() == [1, 0]
    evidence = pd.DataFrame({"node": ["Power"], "state": ["no"]}).rename_axis("id")
    assert engine.marginals(evidence=evidence)["Power"]["no"] == 1
    twice = pd.MultiIndex.from_arrays([frame.power, frame.power])
    with pytest.raises(raybp.InputError, match="same variable"):
        engine.batch_marginals(pd.DataFrame(index=twice))


@pytest.mark.parametrize("text", ["id\n7\n", "id,Power\n7,no\n"])
def test_a_markdown_fence_is_no_case(cases, tmp_path, text):
    (tmp_path / "t.csv").write_text(f"```csv\n{text}```\n")
    batch = raybp.Engine(raybp.load(cases / "lamp.bif")).batch_marginals(tmp_path / "t.csv", keep="id")
    assert batch.kept == {"id": ["7"]}


def test_true_is_not_taken_for_one():
    graph = raybp.FactorGraph()
    graph.add_variable("x", ["1", "yes"])
    cells = [1, True, 1.0, np.True_, [1]]
    for table in ([{"x": cell} for cell in cells], pd.DataFrame({"x": cells})):
        (batch,) = raybp.Engine(graph).stream_marginals(table)
        assert (
            batch.table.tolist() == [[1, 0], [0, 1], [1, 0], [0, 1], [0, 0]] and "Case 4" in batch.errors[4]
        )


def test_results_by_column_are_those_by_row():
    from raybp.formats.tables import CsvWriter

    graph = raybp.FactorGraph()
    graph.add_variable('50%s "x"', ["a,b", "%"])
    graph.add_factor(['50%s "x"'], [0, 3])
    rows = [{"id": "é\n%s", '50%s "x"': "a,b"}, {"id": None}, {"id": 'say "x"', '50%s "x"': "%"}]
    batch, ours, theirs = raybp.Engine(graph).batch_marginals(rows, keep="id"), io.StringIO(), io.StringIO()
    CsvWriter(ours, batch.columns).write_columns(batch.by_column())
    csv.writer(theirs, lineterminator="\n").writerows([batch.columns, *batch.rows()])
    assert ours.getvalue() == theirs.getvalue()
    pd.testing.assert_frame_equal(batch.to_pandas(), pd.DataFrame(batch.rows(), columns=batch.columns))
    answer = {"marginals": {'50%s "x"': {"a,b": 0.0, "%": 1.0}}, "log_z": batch.log_z[1], "error": None}
    refusal = {"marginals": None, "log_z": None, "error": batch.errors[0]}
    expected = [
        {"kept": {"id": row["id"]}} | rest for row, rest in zip(rows, [refusal, answer, answer], strict=True)
    ]
    assert list(batch.json_records()) == list(map(json.dumps, expected))


@pytest.mark.parametrize("form", ["frame", "parquet", "public pandas"])
def test_short_columns_of_any_type_are_read_together(form, monkeypatch, tmp_path):
    random, model, columns = np.random.default_rng(0), raybp.BayesianNetwork(), {}
    types = [
        "str",
        "string[python]",
        "string[pyarrow]",
        object,
        "category",
        float,
        "float32",
        "Int64",
        "boolean",
    ]
    expected = random.integers(-1, 2, (30, 2 * len(types)))
    for at, kind in enumerate(types * 2):
        cells = {float: [0.5, 2], "float32": [0.1, 7], "Int64": [3, 1], "boolean": [True, False]}.get(
            kind, ["a", "b"]
        )
        cells = cells[:: -1 if at >= len(types) else 1]
        model.add_variable(f"v{at}", cells), model.add_table(f"v{at}", [0.3, 0.7])
        columns[f"v{at}"] = pd.Series([[*cells, None][state] for state in expected[:, at]], dtype=kind)
    table = frame = pd.DataFrame(columns)
    if form == "parquet":
        frame.to_parquet(table := tmp_path / "cases.parquet")
    elif form == "public pandas":
        monkeypatch.setattr(pd.DataFrame, "_iter_column_arrays", None)
    with monkeypatch.context() as patch:
        patch.setattr(reader.CaseReader, "_column_by_column", None)
        found = raybp.Engine(model).batch_marginals(table).table
    assert_allclose(found[:, 1::2], np.where(expected < 0, 0.7, expected))
    frame.loc[17, "v3"] = "c"
    with pytest.raises(raybp.UnknownNameError, match=r"(Row|Case) 17: Variable 'v3' has no state 'c'"):
        raybp.Engine(model).batch_marginals(frame)


@pytest.mark.parametrize("most_rows_joined", [0, 100])
def test_rarer_types_of_column_read_alike_in_short_and_long_tables(most_rows_joined, monkeypatch):
    monkeypatch.setattr(reader, "_MOST_ROWS_JOINED", most_rows_joined)
    words, numbers = ["b", None, "a"], pd.Series([0.2, None, 0.1], dtype="float32")
    columns = [
        pd.Series(words, dtype=pd.ArrowDtype(t))
        for t in (pa.dictionary(pa.int8(), pa.string()), pa.string_view())
    ]
    columns += [numbers.astype(kind) for kind in ("category", "Float32", "float32[pyarrow]")]
    model = raybp.BayesianNetwork()
    for at in range(len(columns)):
        (
            model.add_variable(f"v{at}", ["a", "b"] if at < 2 else [0.1, 0.2]),
            model.add_table(f"v{at}", [0.3, 0.7]),
        )
    found = raybp.Engine(model).batch_marginals(pd.DataFrame({f"v{at}": c for at, c in enumerate(columns)}))
    assert_allclose(found.table[:, 1::2].T, [[1, 0.7, 0]] * len(columns))
