"""Tables of cases as other programs export them, judged by the answers."""

import openpyxl
import pandas as pd
import pytest
import xlsxwriter
from format_samples import written
from numpy.testing import assert_allclose

import raybp
from raybp.formats.tables import table_output

CASES = pd.DataFrame({"Wind": ["calm", None, "gale"], "Tide": [0.5, 1.5, None]})
RUNS = [0.9, 0.7 * 0.6 + 0.3 * 0.1, (0.2 + 0.1) / 2]


@pytest.fixture(scope="module")
def net():
    net = raybp.BayesianNetwork()
    for name, states in {
        "Wind": ["calm", "gale"],
        "Tide": ["0.5", "1.5"],
        "Ferry": ["runs", "stays"],
    }.items():
        net.add_variable(name, states)
    net.add_table("Wind", [0.7, 0.3])
    net.add_table("Tide", [0.5, 0.5])
    net.add_table("Ferry", [[[0.9, 0.1], [0.6, 0.4]], [[0.2, 0.8], [0.1, 0.9]]], ["Wind", "Tide"])
    return net


def runs(net, cases, **options):
    return raybp.Engine(net).batch_marginals(cases, "Ferry", **options).probabilities("Ferry")[:, 0]


TEXTS = {
    "pandas": CASES.to_csv(),
    "pandas, twice": CASES.reset_index(names="Unnamed: 0").to_csv(),
    "pandas, decimal commas": CASES.to_csv(sep=";", decimal=","),
    "pandas to_string": CASES.fillna(float("nan")).to_string(),
    "R write.csv": '"","Wind","Tide"\n"1","calm",0.5\n"2",NA,1.5\n"3","gale",NA\n',
    "R write.csv2": '"";"Wind";"Tide"\n"1";"calm";0,5\n"2";NA;1,5\n"3";"gale";NA\n',
    "R write.table": '"Wind" "Tide"\n"1" "calm" 0.5\n"2" NA 1.5\n"3" "gale" NA\n',
    "R write_csv": "Wind,Tide\ncalm,0.5\nNA,1.5\ngale,NA\n",
    "aligned": "Crossings in May\n\nWind    Tide\ncalm    0.5 \n  NA\t1.5\ngale    NA\n",
}


@pytest.mark.parametrize("form", TEXTS)
def test_text_exports(net, tmp_path, form):
    assert_allclose(runs(net, written(tmp_path, "t.csv", TEXTS[form])), RUNS)


def test_binary_exports(net, tmp_path):
    CASES.to_excel(tmp_path / "t.xlsx")
    CASES.set_axis(list("abc")).astype({"Tide": "float32"}).to_parquet(tmp_path / "t.parquet")
    CASES.to_parquet(tmp_path / "parts", partition_cols=["Wind"], index=False)
    assert_allclose(runs(net, tmp_path / "t.xlsx"), RUNS)
    assert_allclose(runs(net, tmp_path / "t.parquet"), RUNS)
    assert_allclose(sorted(runs(net, tmp_path / "parts")), sorted(RUNS))


def test_an_aligned_row_with_a_gap_is_refused(net, tmp_path):
    with pytest.raises(raybp.FormatError, match=r"line 3: .* Write NA"):
        runs(net, written(tmp_path, "t.csv", "Wind  Tide\ncalm  0.5\n      1.5\n"))


@pytest.mark.parametrize(
    ("text", "first"), [('"Region"\n"NA"\nNA\n', [1, 0.4]), ("Region\nNA\nEU\n", [1, 0])]
)
def test_na_is_a_state_of_that_name_unless_text_is_quoted(tmp_path, text, first):
    model = raybp.BayesianNetwork()
    model.add_variable("Region", ["NA", "EU"])
    model.add_table("Region", [0.4, 0.6])
    found = raybp.Engine(model).batch_marginals(written(tmp_path, "t.csv", text))
    assert_allclose(found.probabilities("Region")[:, 0], first)


def test_a_variable_that_is_asked_for_and_kept_is_held_out(net):
    engine, cases = raybp.Engine(net), [{"Wind": "gale", "Tide": 0.5, "Ferry": "runs"}]
    found = engine.batch_marginals(cases, "Ferry", keep=["Ferry", "Wind"])
    assert found.kept == {"Ferry": ["runs"], "Wind": ["gale"]}
    assert_allclose(found.probabilities("Ferry"), [[0.2, 0.8]])
    for observing in (engine.batch_marginals(cases, keep="Ferry"), engine.batch_marginals(cases, "Ferry")):
        assert_allclose(observing.probabilities("Ferry"), [[1, 0]])


def test_a_merged_cell_counts_wherever_it_is_seen(net, tmp_path):
    book = openpyxl.Workbook()
    for row in [
        ["Crossings"],
        ["Wind", "Readings"],
        [None, "Tide", "a", "b"],
        ["gale", 0.5, "x"],
        [None, 1.5],
    ]:
        book.active.append(row)
    for cells in ("A1:D1", "A2:A3", "B2:D2", "A4:A6", "C4:D5"):
        book.active.merge_cells(cells)
    book.save(tmp_path / "t.xlsx")
    found = raybp.Engine(net).batch_marginals(tmp_path / "t.xlsx", "Ferry", keep=["a", "b"])
    assert_allclose(found.probabilities("Ferry")[:, 0], [0.2, 0.1, 0.15])
    assert found.kept == {"a": ["x", "x", ""], "b": ["x", "x", ""]}


@pytest.mark.parametrize("mode", ["auto", "manual"])
def test_a_formula_is_read_only_if_it_was_computed(net, tmp_path, mode):
    def save(value):
        with xlsxwriter.Workbook(tmp_path / "t.xlsx") as book:
            book.set_calc_mode(mode)
            sheet = book.add_worksheet()
            sheet.write_row("A1", ["id", "Tide"])
            sheet.write("A2", 0)
            sheet.write_formula("B2", "=1+1/2", None, value)
        return tmp_path / "t.xlsx"

    assert_allclose(runs(net, save(1.5), keep="id"), RUNS[1:2])
    with pytest.raises(raybp.FormatError, match="B2 has a formula that was never computed"):
        runs(net, save(0), keep="id")


def test_kept_cells_keep_their_digits(net, tmp_path):
    book = openpyxl.Workbook()
    for row in [["share"], [0.12345], [0.25], [0.1234567890123456]]:
        book.active.append(row)
    book.active["A2"].number_format = book.active["A3"].number_format = "0%"
    book.save(tmp_path / "t.xlsx")
    kept = raybp.Engine(net).batch_marginals(tmp_path / "t.xlsx", keep="share").kept
    assert kept == {"share": ["0.12345", "25%", "0.1234567890123456"]}


def test_a_long_id_passes_from_parquet_to_any_output(net, tmp_path):
    pd.DataFrame({"id": [2**60 + 1], "Wind": ["calm"]}).to_parquet(tmp_path / "t.parquet")
    kept = raybp.Engine(net).batch_marginals(tmp_path / "t.parquet", keep="id").kept["id"]
    for name in ("out.parquet", "out.xlsx"):
        with table_output(tmp_path / name, ["id"], types=[str]) as writer:
            writer.write([kept])
    assert pd.read_parquet(tmp_path / "out.parquet")["id"][0] == str(2**60 + 1)
    assert openpyxl.load_workbook(tmp_path / "out.xlsx").active["A2"].value == str(2**60 + 1)
