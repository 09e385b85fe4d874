import csv
import datetime
import gzip
import io
import random
import tracemalloc

import numpy as np
import openpyxl
import pyarrow.parquet
import pytest
from format_samples import written

from raybp.errors import FormatError
from raybp.files import limits
from raybp.formats.tables import CsvWriter, open_table, table_output
from raybp.formats.tables import write as output_module
from raybp.formats.tables.cells import cell_list

CLEAN = "id,BP,Âge\n1,LOW,TRUE\n,,\n3,None,NA\n"
HEADER = ["id", "BP", "Âge"]
CASES = [["1", "LOW", "TRUE"], ["", "", ""], ["3", "None", "NA"]]


def read(path):
    with open_table(path, lambda cell: cell.strip().lower() in {"id", "bp", "âge", "0", "1", "2"}) as table:
        rows = (
            zip(numbers, map(list, zip(*map(cell_list, columns), strict=True)), strict=True)
            for numbers, columns in table.blocks
        )
        return table.header, [row for block in rows for row in block]


def workbook(folder, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(folder / "t.xlsx")
    return folder / "t.xlsx"


SAVED = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", ", ").replace("LOW", '"LOW"'),
    "excel": "\ufeffsep=;\r\n" + CLEAN.replace(",", ";").replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "empty lines": "\n" + CLEAN.replace("\n", "\n\n  \n"),
    "title": "Cases for BP, BP, and age\n\n" + CLEAN.replace(",", ";"),
    "title that is a name": "BP,,\n,,\n" + CLEAN,
    "narrow title": "Exported,today\n" + CLEAN,
    "wide title set apart": "Ward 3, March, draft\n\n" + CLEAN,
    "margins": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "short row": CLEAN.replace(",,", ","),
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, form):
    header, rows = read(written(tmp_path, "t.csv", SAVED[form]))
    assert (header, [cells for _, cells in rows]) == (HEADER, CASES)


@pytest.mark.parametrize(
    ("text", "header", "rows"),
    [
        ('Title\n\nid,BP\n"a\nb",x\n\nc,y', ["id", "BP"], [(4, ["a\nb", "x"]), (7, ["c", "y"])]),
        ('Title\nBP\nLOW\n""\n\n', ["BP"], [(3, ["LOW"]), (4, [""])]),
        ("Title\nBPP;Agee\nx;1,5\n", ["BPP", "Agee"], [(3, ["x", "1,5"])]),
        ("Title\n0,2\n1,0\n", ["0", "2"], [(3, ["1", "0"])]),
        ("x,y\n\n0,1\n", ["x", "y"], [(3, ["0", "1"])]),
        ("0,9\n0,1\n", ["0", "9"], [(2, ["0", "1"])]),
        ("x\n0\n", ["x"], [(2, ["0"])]),
        ("Who,Worry\nAnn,BP\n", ["Who", "Worry"], [(2, ["Ann", "BP"])]),
        ("BP\n", ["BP"], []),
    ],
)
def test_header_and_line_numbers(tmp_path, text, header, rows):
    assert read(written(tmp_path, "t.csv", text)) == (header, rows)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.csv", CLEAN + "4,a,b,c\n", "line 5: The row has more cells than the header's 3"),
        ("t.csv", "id,,BP\n1,0,LOW\n", "line 2: '0' stands in column 2, which has no name"),
        ("t.csv", "7,LOW,x\n" + CLEAN, "line 1: .* could be data"),
        ("t.csv", "BP,BP\n", "column 'BP' twice"),
        ("t.csv", CLEAN + '4,"a\n5,b\n', "line 5: .* quotation marks"),
        ("t.csv", "\n\n", "table is empty"),
        ("t.csv", b"BP\n" * 300 + "é".encode("latin-1"), "line 301: The text is not UTF-8"),
        ("t.csv", CLEAN.encode("utf-16"), "not UTF-8"),
        ("t.csv.gz", gzip.compress(CLEAN.encode())[:-9], "not valid gzip"),
        ("t.csv", "x" * (limits.MAX_LINE_CHARACTERS + 1), "line is past the limit"),
        ("t.xlsx", CLEAN, "not a valid xlsx workbook"),
        ("t.xls", CLEAN, "Save the table as CSV or xlsx"),
    ],
    ids=range(12),
)
def test_table_faults(tmp_path, name, content, cause):
    with pytest.raises(FormatError, match=cause):
        read(written(tmp_path, name, content))


def test_memory_does_not_grow_with_the_rows(tmp_path):
    path = written(tmp_path, "t.csv", "id,BP\n" + f"{'x' * 200},LOW\n" * 20_000)
    tracemalloc.start()
    try:
        with open_table(path, HEADER.__contains__) as table:
            assert sum(len(block.numbers) for block in table.blocks) == 20_000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 5
    finally:
        tracemalloc.stop()


def test_sheet_cells_are_the_text_that_their_owner_sees(tmp_path):
    rows = [["Title"], [], HEADER, [1.0, True, 0.25], [], [datetime.date(2024, 3, 1), "NA"], [7, 0.1, None]]
    path = workbook(tmp_path, Notes=[["About this file"]], Cases=rows)
    book = openpyxl.load_workbook(path)
    for cell, number_format in {"A7": "000", "B7": "0%", "C7": "0.00"}.items():
        book["Cases"][cell].number_format = number_format
    book.save(path)
    expected = [(4, ["1", "TRUE", "0.25"]), (6, ["2024-03-01", "NA", ""]), (7, ["007", "10%", ""])]
    assert read(path) == (HEADER, expected)
    assert read(written(tmp_path, "t.xlsx.gz", gzip.compress(path.read_bytes()))) == (HEADER, expected)


@pytest.mark.parametrize(
    ("sheets", "cause"),
    [
        ({"a": [HEADER, [1, "=A2"]]}, "line 2: Cell B2 has a formula that was never computed"),
        ({"a": [HEADER], "b": [HEADER]}, "any of the sheets 'a', 'b'"),
        ({}, "workbook is empty"),
    ],
)
def test_workbook_faults(tmp_path, sheets, cause):
    with pytest.raises(FormatError, match=cause):
        read(workbook(tmp_path, **sheets))


def test_a_workbook_may_not_unpack_without_bound(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "FREELY_UNPACKED_BYTES", 0)
    monkeypatch.setattr(limits, "MAX_UNPACKING_RATIO", 1)
    with pytest.raises(FormatError, match="unpacks to over"):
        read(workbook(tmp_path, a=[HEADER]))


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_a_mutated_table_gives_even_rows_or_a_format_error(tmp_path, suffix):
    generator = random.Random(0)
    original = CLEAN.encode() if suffix == "csv" else workbook(tmp_path, a=[HEADER, *CASES]).read_bytes()
    refused = 0
    for _ in range(500 if suffix == "csv" else 60):
        content = bytearray(original)
        for _ in range(generator.randint(1, 4)):
            content[generator.randrange(len(content))] = generator.choice(b',;"\n\r\t \0\xffa1')
        try:
            header, rows = read(written(tmp_path, f"m.{suffix}", content))
        except FormatError:
            refused += 1
        else:
            assert all(len(cells) == len(header) for _, cells in rows)
    assert refused


def test_text_reads_alike_by_column_and_by_row(tmp_path, monkeypatch):
    def outcome(path):
        try:
            return read(path)
        except FormatError as error:
            return str(error)

    generator, refused = random.Random(0), 0
    cells = ["a", "bc", "", "NA", '"q"', '"x,y"', " s", "'=f", "é"] * 8
    cells += ['"a\nb"', '"\r\n"', '"', '"a"b', ' "p"', "\t", " ", "a,b", "\0", "\n", '""', "\x1a"]
    monkeypatch.setattr("raybp.formats.tables.sniff.SEARCHED_ROWS", 2)
    for _ in range(600):
        header = generator.choice(["id,BP", "BP", '"id","BP"', ",id,BP,"])
        rows = [generator.choices(cells, k=header.count(",") + 1) for _ in range(8)]
        rows = [[*row[:-1], ""] if header[-1] == "," and generator.random() < 0.95 else row for row in rows]
        end = generator.choice(["\n", "\r\n", "\r"])
        path = written(tmp_path, "t.csv", (end.join([header, *map(",".join, rows)]) + end[:-1]).encode())
        with monkeypatch.context() as patch:
            patch.setattr("raybp.formats.tables.read.split_columns", lambda *_: None)
            expected = outcome(path)
        with monkeypatch.context() as patch:
            patch.setattr("raybp.formats.tables.read._MOST_CHARACTERS", generator.choice([1, 9, 999]))
            assert outcome(path) == expected
            patch.setattr("raybp.formats.tables.read._CHARACTERS_WORTH_ARROW", 0)
            assert outcome(path) == expected
        refused += isinstance(expected, str)
    assert 50 < refused < 400


COLUMNS = ["id", "=x", "error"]
RESULTS = [["=1+1", 0.1 + 0.2, None], ["-5", np.float64("nan"), None], ["A-1", -np.inf, "@bad"]]


def test_csv_output_is_exact_and_inert():
    stream = io.StringIO()
    writer = CsvWriter(stream, COLUMNS)
    writer.write(RESULTS)
    assert stream.getvalue() == "id,'=x,error\n'=1+1,0.30000000000000004,\n-5,,\nA-1,-inf,'@bad\n"
    writer.write([["a\r=b", "-2+3", " =c"]])
    assert list(csv.reader(io.StringIO(stream.getvalue(), newline="")))[-1] == ["a\r=b", "'-2+3", "' =c"]


@pytest.mark.parametrize("types", [None, [str, float, str]])
def test_parquet_output_keeps_its_types_across_row_groups(tmp_path, monkeypatch, types):
    monkeypatch.setattr(output_module, "_ROW_GROUP_CELLS", 3)
    with table_output(tmp_path / "t.parquet", COLUMNS, types=types) as writer:
        for row in RESULTS:
            writer.write([row])
    assert pyarrow.parquet.read_table(tmp_path / "t.parquet").to_pydict() == {
        "id": ["=1+1", "-5", "A-1"],
        "=x": [0.1 + 0.2, None, -np.inf],
        "error": [None, None, "@bad"],
    }


def test_xlsx_output_is_exact_and_has_no_formulas(tmp_path):
    with table_output(tmp_path / "t.xlsx", COLUMNS) as writer:
        writer.write(RESULTS)
    # With data_only, a formula would read as None.
    rows = list(openpyxl.load_workbook(tmp_path / "t.xlsx", data_only=True).active.values)
    assert rows == [tuple(COLUMNS), ("=1+1", 0.1 + 0.2, None), ("-5", None, None), ("A-1", "-inf", "@bad")]


def test_a_table_without_rows_keeps_its_columns(tmp_path):
    for name in ("t.parquet", "t.tsv.gz", "t.xlsx.gz"):
        with table_output(tmp_path / name, HEADER):
            pass
    assert pyarrow.parquet.read_table(tmp_path / "t.parquet").column_names == HEADER
    assert read(tmp_path / "t.tsv.gz") == read(tmp_path / "t.xlsx.gz") == (HEADER, [])


@pytest.mark.parametrize(
    ("name", "columns", "rows", "cause"),
    [
        ("t.xlsx", ["a"], [["\x07"]], "control character"),
        ("t.xlsx", ["a"], [[1], [2], [3]], "at most 3 rows"),
        ("t.parquet", ["a", "a"], [], "two columns named 'a'"),
        ("t.parquet", ["a"], [[1.5], ["x"]], "does not hold one type"),
        ("t.doc", ["a"], [], "no table format 'doc'"),
    ],
)
def test_refused_output_leaves_no_file(tmp_path, monkeypatch, name, columns, rows, cause):
    monkeypatch.setattr(limits, "MAX_SHEET_ROWS", 3)
    with pytest.raises(FormatError, match=cause), table_output(tmp_path / name, columns) as writer:
        writer.write(rows)
    assert not list(tmp_path.iterdir())
