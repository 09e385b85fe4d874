import subprocess
import sys

import pandas as pd
import pytest
from format_samples import written

from raybp.errors import FormatError
from raybp.formats.evidence import is_evidence_table, read_evidence_table
from raybp.formats.tables import table_output

SEEN = pd.DataFrame({"note": ["x", "y", "z"], "State": [1, None, 0], "ID": ["ann", "bob", "Zoë"]})
SAVERS = {
    "t.csv": lambda path: SEEN.astype({"State": "Int64"}).to_csv(path),
    "t.tsv.xz": lambda path: SEEN.astype({"State": "Int64"}).to_csv(path, sep="\t", index=False),
    "t.xlsx": SEEN.to_excel,
    "t.parquet": SEEN.to_parquet,
    "parts": lambda path: SEEN.to_parquet(path, partition_cols=["note"]),
}


@pytest.mark.parametrize("name", SAVERS)
def test_every_kind_of_table_gives_the_same_evidence(tmp_path, name):
    SAVERS[name](tmp_path / name)
    assert is_evidence_table(tmp_path / name) and is_evidence_table((tmp_path / name).as_uri())
    for source in (tmp_path / name, (tmp_path / name).as_uri(), SEEN):
        found = read_evidence_table(source)
        assert (found.variables, [int(found.cells[code]) for code in found.codes]) == (["ann", "Zoë"], [1, 0])
        assert found.lines[1] - found.lines[0] == 2


def test_a_uai_evidence_file_is_no_table(tmp_path):
    path = written(tmp_path, "m.uai.evid", "1 0 1\n")
    assert not is_evidence_table(path) and not is_evidence_table(path.as_uri())


def test_guarded_output_is_announced_once_and_read_back(tmp_path, caplog):
    names = ["@ann", "-Nx3", "'=b", "''+c", "'plain", "-5", "'-5"]
    with table_output(tmp_path / "t.csv", ["variable", "state"]) as writer:
        writer.write([name, "+ve"] for name in names)
    found = read_evidence_table(tmp_path / "t.csv")
    assert (found.variables, set(found.cells)) == (names, {"+ve"})
    assert len(caplog.messages) == 1 and "t.csv" in caplog.text and "'@ann'" in caplog.text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("Wind,Ferry\ncalm,runs\n", "needs the columns variable and state.*--cases"),
        ("variable,state\na,b\n,c\n", "line 3: .* names no variable"),
        ("variable,state\nZoë,b\n".encode("cp1252"), "line 2: .* not UTF-8.*--encoding"),
    ],
)
def test_faults(tmp_path, content, cause):
    with pytest.raises(FormatError, match=cause):
        read_evidence_table(written(tmp_path, "t.csv", content))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_named_encoding(tmp_path, encoding):
    path = written(tmp_path, "t.csv", "variable,state\nZoë,b\n".encode(encoding))
    assert read_evidence_table(path, encoding).variables == ["Zoë"]


def test_a_csv_file_needs_no_pyarrow(tmp_path):
    path = written(tmp_path, "t.csv", "variable,state\na,b\n")
    code = (
        "import sys; from raybp.formats.evidence import read_evidence_table as read; "
        "read(sys.argv[1]); sys.exit('pyarrow' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, path], check=True)
