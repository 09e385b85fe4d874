import gzip
import subprocess
import sys

import numpy as np
import pytest
from format_samples import (
    BIF,
    CHILD_FASTEST,
    CHILD_SLOWEST,
    JOINT,
    NET,
    NOISY_MAX,
    SAMPLES,
    TABLE,
    UAI,
    XMLBIF,
    joint,
    written,
)
from numpy.testing import assert_allclose, assert_array_equal

from raybp import load
from raybp.errors import FormatError
from raybp.formats import ragged
from raybp.model import BayesianNetwork, FactorGraph, MarkovNetwork

EARLY_XML = (
    XMLBIF.replace('<?xml version="1.0" encoding="UTF-8"?>', '<?XML VERSION="1.0"?>')
    .replace("OUTCOME", "VALUE")
    .replace("DEFINITION", "PROBABILITY")
    .replace(CHILD_FASTEST, CHILD_SLOWEST)
)
JAVABAYES = f"""// Probabilities may come first.
NETWORK "sample" {{ property source = http://example.invalid/{{a}} 5" disk; }}
Probability ( "C" "A" "B" ) {{ /* }} */ Table {CHILD_SLOWEST}; // p(yes | evidence );
}}
variable "A" {{ type discrete[3] {{ "s" "m" "l" }}; property "position = (1; 2)" ; }}
variable "B" {{ TYPE DISCRETE[2] {{ "on" "off" }}; }}
variable "C" {{ type discrete[2] {{ "yes" "no" }}; }}
probability ( "A" ) {{ table 0.5 // p(s);
  0.3 2.0E-1; }}
probability ( "B" ) {{ default 0.1 0.9; }}
"""


@pytest.mark.parametrize("suffix", SAMPLES)
@pytest.mark.parametrize(
    "resave",
    [
        str.encode,
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("\n", " \t\n\n").rstrip().encode(),
        lambda text: gzip.compress(text.encode()),
    ],
    ids=["plain", "bom", "crlf", "cr", "spaces", "gzip"],
)
def test_every_format_gives_the_same_joint(tmp_path, suffix, resave):
    model = load(written(tmp_path, f"m.{suffix}", resave(SAMPLES[suffix])))
    assert type(model) is (FactorGraph if suffix == "fg" else BayesianNetwork)
    assert_allclose(joint(model), JOINT)
    if suffix in ("uai", "fg"):
        assert list(model.variables) == model.states(0) == [0, 1, 2]
    else:
        assert (model.variables, model.states("A")) == (["A", "B", "C"], ["s", "m", "l"])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("javabayes.bif", JAVABAYES),
        ("default.bif", BIF.replace("(s, on)", "default")),
        ("early.xml", EARLY_XML),
        ("lower.xml", XMLBIF.replace("VARIABLE", "variable").replace("<BIF ", '<BIF xmlns="urn:bif" ')),
        ("class.net", NET.replace("net {", "class sample { inputs = ();").replace('"; }', '";', 1) + "}"),
        ("bare.net", NET.replace('"s" "m" "l"', "s m l").replace("potential", "POTENTIAL")),
        ("lower.UAI", UAI.replace("BAYES", "# A comment\nbayes")),
    ],
)
def test_dialects(tmp_path, name, text):
    assert_allclose(joint(load(written(tmp_path, name, text))), JOINT)


def test_format_comes_from_the_argument_or_any_case_of_suffix(tmp_path):
    assert load(str(written(tmp_path, "M.BIF.GZ", gzip.compress(BIF.encode())))).name == "sample"
    path = written(tmp_path, "model.txt", BIF)
    assert_array_equal(load(path, format="BIF").table("C"), TABLE)
    with pytest.raises(FormatError, match="does not tell the format"):
        load(path)
    with pytest.raises(FormatError, match="Did you mean 'xdsl'"):
        load(path, format="xdls")


def test_bif_names_are_text(tmp_path, cases):
    assert load(cases / "symbols.bif").states("Dose") == [">=7.5", "n/a"]
    text = """variable A { type discrete [4] { (0_5], very low, TRUE, property }; }
    variable a { type discrete [2] { 1, 0 }; }
    probability (A) { table 0.1 0.2 0.3 0.4; }
    probability (a | A) { ((0_5]) 0.1, 0.9; default 0.333, 0.666; (very low) 0.2, 0.8; }"""
    network = load(written(tmp_path, "m.bif", text))
    assert network.states("A") == ["(0_5]", "very low", "TRUE", "property"]
    assert_allclose(network.table("a")[:, 0], [0.1, 0.2, 1 / 3, 1 / 3])


def test_xml_is_decoded_as_it_declares_and_keeps_weka_states(tmp_path):
    weka = r"'\'(-inf-5.55]\''"
    text = XMLBIF.replace(">s<", ">Größe<").replace(">m<", f">{weka}<")
    for encoding in ("UTF-8", "ISO-8859-1", "UTF-16"):
        path = written(tmp_path, "m.xml", text.replace("UTF-8", encoding).encode(encoding))
        assert load(path).states("A") == ["Größe", weka, "l"]


@pytest.mark.parametrize(
    ("values", "states"), [("1 2 4", ["1", "2", "4"]), ("0 1 2 inf", ["0 - 1", "1 - 2", "2 - inf"])]
)
def test_hugin_states_without_labels_are_named_by_their_values(tmp_path, values, states):
    text = NET.replace('("s" "m" "l");', f'("" "" ""); state_values = ({values});')
    assert load(written(tmp_path, "m.net", text)).states("A") == states


def test_noisy_max_and_deterministic_nodes(tmp_path, cases):
    network = load(written(tmp_path, "m.xdsl", NOISY_MAX))
    table = network.table("D")
    assert_allclose(table[1, 0], [0.05, 0.15, 0.8])  # Both parents are at rest, which leaves the leak.
    # A=l, B=off: P(none) = 0.1 * 0.5 * 0.8 and P(not severe) = 0.4 * 0.9 * 0.95.
    assert_allclose(table[2, 1], [0.658, 0.302, 0.04])
    assert_allclose(table[0, 0], [0.24, 0.36, 0.4])
    assert_array_equal(network.table("E"), [[0, 1], [1, 0]])
    assert_array_equal(load(cases / "pump.xdsl").table("Flow")[..., 0], [[1, 0], [1, 0], [0, 0]])


def test_uai_scopes_are_not_sorted_and_factors_keep_their_order(tmp_path):
    text = "MARKOV 3  2 3 1  4  1 0  2 1 0  0  1 0   2 7 8  6 1 2 3 4 5 6  1 2.5  2 0 1"
    model = load(written(tmp_path, "m.uai", text))
    assert type(model) is MarkovNetwork
    assert [(factor.scope, factor.table.tolist()) for factor in model.factors()] == [
        ((0,), [7, 8]),
        ((1, 0), [[1, 2], [3, 4], [5, 6]]),
        ((), 2.5),
        ((0,), [0, 1]),
    ]


def test_many_alternating_shapes_are_added_a_shape_at_a_time(tmp_path, monkeypatch):
    text = "MARKOV 2 2 3 4  2 0 1  2 1 0  2 0 1  2 1 0" + "".join(f" 6 {k} 2 3 4 5 6" for k in range(7, 11))
    path = written(tmp_path, "m.uai", text)
    expected = joint(load(path))
    monkeypatch.setattr(ragged, "MAX_ORDERED_RUNS", 2)
    assert [factor.table[0, 0] for factor in load(path).factors()] == [7, 9, 8, 10]
    assert_array_equal(joint(load(path)), expected)


def test_numbers_are_whole_across_chunks(tmp_path):
    weights = np.arange(1, 200_001) / 7
    text = f"MARKOV 1 {weights.size} 1 1 0 {weights.size}\n" + "\n".join(map(repr, weights.tolist()))
    assert_array_equal(joint(load(written(tmp_path, "m.uai", text))), weights)
    with pytest.raises(FormatError, match="line 200002: 'x' is not a number"):
        load(written(tmp_path, "m.uai", text + "\nx"))


def test_uai_bayes_keeps_folded_evidence(tmp_path):
    network = load(written(tmp_path, "m.uai", UAI.replace("1e-1", "0")))
    assert_array_equal(network.table(1), [0, 0.9])


@pytest.mark.parametrize(
    ("factors", "expected"),
    [
        ("1  1 0  2 1 2", [[1, 1], [2, 2]]),
        ("2  1 0  1 0  2 1 2  2 3 4", [[3, 3], [8, 8]]),
        ("2  2 0 1  2 1 0  4 1 2 3 4  4 1 2 3 4", [[1, 6], [6, 16]]),
    ],
    ids=["missing", "twice", "cycle"],
)
def test_uai_bayes_that_is_no_belief_network_is_a_markov_network(tmp_path, factors, expected):
    model = load(written(tmp_path, "m.uai", "BAYES 2 2 2 " + factors))
    assert type(model) is MarkovNetwork
    assert_array_equal(joint(model), expected)


def test_libdai_labels_are_names_and_unlisted_entries_zero(tmp_path):
    graph = load(written(tmp_path, "m.fg", "1\n\n2\n70 1\n3 2\n2\n1 5\n3 7\n"))
    assert graph.variables == ["1", "70"]
    assert graph.states(70) == [0, 1, 2]
    assert_array_equal(joint(graph), [[0, 5, 0], [7, 0, 0]])


def test_importing_loads_no_format_and_no_heavy_library():
    heavy = {"numba", "pandas", "networkx", "openpyxl", "pyarrow", "defusedxml", "raybp.formats.bif"}
    code = f"import sys, raybp.formats.tables; print(sorted({heavy} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_plain_bif_rows_are_read_in_bulk_and_keep_their_lines(tmp_path, monkeypatch):
    head = "variable A { type discrete [2] { x, y }; }\nvariable B { type discrete [2] { x, y }; }\n"
    head += "probability (A) { table 0.5, 0.5; }\nprobability (B | A) {\n"
    (path := tmp_path / "m.bif").write_text(head + "(y) 0.1,\n0.9;\n\n (x) 0.2, 0.9; }")
    with pytest.raises(FormatError, match="line 8"):
        load(path)
    monkeypatch.setattr("raybp.formats.bif._row_named", None)
    path.write_text(head + "(y) 0.1,\n0.9;\n\n (x) 0.2, 0.8; }")
    assert load(path).table("B").tolist() == [[0.2, 0.8], [0.1, 0.9]]


_TWO_NODES = {
    "bif": "variable A { type discrete [2] { x, y/z }; property p = (1, 2); }\nvariable B { type discrete[2] {u, v};}\n"
    "probability ( A ) { table 0.333, 0.666; }\nprobability ( B | A ) {\n( y/z ) 0.1, 0.9;\n( x ) ROW; }",
    "net": 'node A { label = "a;"; states = (x "y/z"); }\nnode B { states = (u v); }\n'
    "potential (A) { data = (1 2); }\npotential (B | A) { data = ((ROW) % A=x\n(1 9)); }",
    "xdsl": '<smile><nodes><cpt id="A"><state id="x"/><state id="y/z"/><probabilities>0.333 0.666</probabilities></cpt>'
    '<cpt id="B"><state id="u"/><state id="v"/><parents>A</parents><probabilities>ROW 0.1 0.9</probabilities></cpt>'
    "</nodes></smile>",
    "xmlbif": "<BIF><NETWORK><VARIABLE><NAME>A</NAME><OUTCOME>x</OUTCOME><OUTCOME>y/z</OUTCOME></VARIABLE>"
    "<VARIABLE><NAME>B</NAME><OUTCOME>u</OUTCOME><OUTCOME>v</OUTCOME></VARIABLE>"
    "<DEFINITION><FOR>A</FOR><TABLE>0.333 0.666</TABLE></DEFINITION>"
    "<DEFINITION><FOR>B</FOR><GIVEN>A</GIVEN><TABLE>ROW 0.1 0.9</TABLE></DEFINITION></NETWORK></BIF>",
    "uai": "BAYES 2 2 2 2 1 0 2 0 1 2 0.3333333333333333 0.6666666666666667 4 ROW 0.1 0.9",
}


@pytest.mark.parametrize("suffix", _TWO_NODES)
@pytest.mark.parametrize("row", ["1 0", "1 -1e-9"])
def test_tables_are_checked_together_and_only_an_odd_one_alone(tmp_path, monkeypatch, suffix, row):
    (path := tmp_path / f"m.{suffix}").write_text(_TWO_NODES[suffix].replace("ROW", row))
    alone, add_tables = [], BayesianNetwork.add_tables
    monkeypatch.setattr(
        BayesianNetwork, "add_tables", lambda *given, **named: alone.append(add_tables(*given, **named))
    )
    monkeypatch.setattr("raybp.formats.bif._read_states", None)
    first, second = (factor.table for factor in load(path).factors())
    np.testing.assert_allclose([first, *second], [[1 / 3, 2 / 3], [1, 0], [0.1, 0.9]], rtol=1e-8)
    assert len(alone) == ("-" in row and suffix != "uai")


def test_a_row_is_normalised_in_a_file_as_it_is_by_add_table(tmp_path, monkeypatch):
    """To the last bit, or a checkpoint would not know its model."""
    monkeypatch.setattr("raybp.formats.network._ENTRIES_AT_ONCE", 100)
    random, expected, text = np.random.default_rng(0), BayesianNetwork(), ""
    for size in (1, 3, 7, 8, 9, 40, 300):
        row, states = random.dirichlet(np.ones(size)).round(6), ", ".join(map(str, range(size)))
        expected.add_table(expected.add_variable(expected.variable_count, size), row)
        text += f"variable v{size} {{ type discrete [{size}] {{ {states} }}; }}\n"
        text += f"probability (v{size}) {{ table {' '.join(map(str, row))}; }}\n"
    (path := tmp_path / "m.bif").write_text(text)
    for found, own in zip(load(path).factors(), expected.factors(), strict=True):
        assert found.table.tolist() == own.table.tolist()


def test_a_property_among_the_rows_of_a_bif_table_may_hold_a_brace(tmp_path):
    text = "variable A { type discrete [2] { x, y }; }\nprobability (A) { table 0.2, 0.8; property a } b; }"
    assert load(written(tmp_path, "m.bif", text)).table("A").tolist() == [0.2, 0.8]
