import gzip
import random
import re

import pytest
from format_samples import BIF, FG, NET, NOISY_MAX, SAMPLES, UAI, XDSL, XMLBIF, written

from raybp import load
from raybp.errors import FormatError
from raybp.files import limits

# The suffix, what to replace in its sample and by what, and the line and cause expected.
FAULTS = [
    ("bif", "  (m, on) 0.15, 0.85;\n", "", 7, "table of C has no row for A=m, B=on"),
    ("bif", "0.15, 0.85", "0.15, 0.75", 12, "A=m, B=on in the table of C sums to 0.9"),
    ("bif", "0.15, 0.85", "-0.15, 1.15", 12, "table of C has a negative entry"),
    ("bif", "0.15, 0.85", "nan, 0.85", 12, "table of C has an entry that is not a number"),
    ("bif", "0.15, 0.85", "0.1_5, 0.85", 12, "row of C, '0.1_5' is not a number"),
    ("bif", "0.15, 0.85", "0,15, 0,85", 12, "has 4 numbers, but needs 2. Write decimals with a point"),
    ("bif", "0.15, 0.85;", "0.15, 0.85", 12, "end in ';'"),
    ("bif", "(m, on)", "(m, off)", 12, "second row for A=m, B=off"),
    ("bif", "(m, on)", "(m, onn)", 12, "B has no state 'onn'. Did you mean 'on'"),
    ("bif", "(m, on) 0.15, 0.85", "table 1", 12, "both a flat table and labelled rows"),
    ("bif", "[ 3 ]", "[ 999999999999 ]", 2, "declares 999,999,999,999 states, but lists 3"),
    ("bif", "s, m, l", "s, m, m", 2, "state 'm' twice"),
    ("bif", "variable B", "variable A", 3, "'A' is declared twice, first on line 2"),
    ("bif", "probability ( B )", "probability ( A )", 6, "'A' is given a table twice"),
    ("bif", "probability ( B ) { table 0.1, 0.9; }", "", 3, "'B' has no table"),
    ("bif", "( B ) { table", "( B | C ) { default", 7, "cycle: "),
    ("bif", "C | A, B", "C | A, Z", 7, "'Z', which is not a declared variable"),
    ("bif", "C | A, B", "C | A, A", 7, "parent 'A' twice"),
    ("bif", "0.55;\n}", "0.55;", 7, "file ends inside"),
    ("bif", "variable B", '"variable B', 3, "quotation mark is never closed"),
    ("bif", "variable B", "/* variable B", 3, "comment is never closed"),
    ("bif", "discrete [ 2 ] { on", "continuous { on", 3, "found 'type continuous{'"),
    ("bif", "{ table 0.1", "{" * 100_000, 6, "Expected rows"),
    ("bif", BIF, "", 1, "no variables"),
    ("xmlbif", "0.1 0.9<", "0.1 0.8<", 8, "table of B sums to 0.9"),
    ("xmlbif", "0.8 0.2<", "0.8<", 10, "table of C has 11 numbers, but needs 12"),
    ("xmlbif", 'TYPE="nature"', 'TYPE="utility"', 4, "'A' is of kind 'utility'"),
    ("xmlbif", "<OUTCOME>on</OUTCOME>", "<VALUE>on</VALUE>", 5, "pre-0.3"),
    ("xmlbif", "<FOR>B</FOR>", "<FOR>B</FOR><ENTRY/>", 8, "B has <entry>"),
    ("xmlbif", "<FOR>B</FOR>", "", 8, "needs one <for>"),
    ("xmlbif", ">on<", "><5<", 5, "XML is malformed"),
    ("xmlbif", "UTF-8", "unheard-of", 1, "declared encoding"),
    ("xmlbif", "<!ATTLIST", '<!ENTITY a "aaaa"><!ENTITY b "&a;&a;"><!ATTLIST', 2, "entities are refused"),
    ("xmlbif", "<NAME>B", "<a>" * 100_000, 5, "nest past the limit"),
    ("xmlbif", XMLBIF, XDSL, 2, "looks like XDSL"),
    ("net", "discrete node B", "continuous node B", 3, "'B' is of kind 'continuous node'"),
    ("net", "discrete node B", "decision B", 3, "'B' is of kind 'decision'"),
    ("net", "(3 7)", "(0 0)", 8, "weights of C for A=m, B=off sum to 0"),
    ("net", "(3 7)", "(-3 -7)", 8, "table of C has a negative entry"),
    ("net", "(15 85) (3 7)", "(15 85 3) (7)", 8, "row of C has 3 numbers"),
    ("net", "(3 7)", "(" * 100_000, 8, "parentheses in the data of C"),
    ("net", "data = ( 0.1 0.9 )", "model_data = ( Distribution (1, 9) )", 6, "Expressions are not supported"),
    ("net", NET, "class a { " + NET, 1, "ends inside the class"),
    ("xdsl", "</nodes>", '<decision id="Treat"/></nodes>', 11, "'Treat' is of kind 'decision'"),
    ("xdsl", "</nodes>", "</nodes><dynamic/>", 11, "Dynamic networks"),
    ("xdsl", "2 0 1 1 0", "2 0 0 1 0", 8, "each state of A once"),
    ("xdsl", "0.2 0.3 0.5", "0.2 0.3 0.4", 9, "Row 2 in the noisy-MAX parameters of D"),
    ("xdsl", ">y x<", ">y z<", 11, "E has no state 'z'"),
    ("xdsl", ">y x<", ">y<", 11, "1 resulting states, but needs 2"),
    ("uai", "BAYES", "BAYS", 1, "should start with MARKOV or BAYES"),
    ("uai", UAI, "", 1, "is empty"),
    ("uai", "3 2 2", "3 0 2", 3, "Found 0 for the variables' numbers of states"),
    ("uai", "3 2 2", "3 2.5 2", 3, "Found 2.5"),
    ("uai", "3 0 1 2", "3 0 1 3", 7, "Found 3 for a variable of a scope"),
    ("uai", "3 0 1 2", "3 0 1 1", 7, "repeats a variable"),
    ("uai", "2 1e-1", "3 1e-1", 9, "factor 1, on variables (1), needs 2 entries, but declares 3"),
    ("uai", "1e-1", "-1", 9, "variables (1), has a negative entry"),
    ("uai", "1e-1", "1e999", 9, "non-finite"),
    ("uai", "1e-1", "0,1", 9, "Write decimals with a point"),
    ("uai", " 0.8 0.2", "", 10, "the file ends before that"),
    ("uai", " 0.8 0.2", " 0.8 0.2\n1 1", 11, "2 more numbers after the last table"),
    ("uai", "BAYES\n3", "BAYES\n2000000000", 10, "needs 2,000,000,000 numbers"),
    ("uai", "2\n3\n", "2\n3000000000000\n", 4, "3,000,000,000,000 factors"),
    ("uai", UAI, "MARKOV 300" + " 1000000" * 300 + " 0", 1, "300,000,000 states in all"),
    ("uai", UAI, f"MARKOV 60{' 1000000' * 60} 1 60 {' '.join(map(str, range(60)))} 1 1", 1, "declares 1"),
    ("fg", "2 2 3", "2 3 3", 21, "Variable 1 has 3 states here, but 2 before"),
    ("fg", "2 0.2", "3 0.2", 9, "none at index 3"),
    ("fg", "2 0.2", "0 0.2", 9, "lists index 0 twice"),
    ("fg", "2 0.2", "2 -0.2", 9, "negative entry"),
    ("fg", "\n3\n\n", "\n3000000000000\n\n", 34, "ends too early"),
    ("fg", FG, "1 3 0 1 2 9999 9999 9999 0", 1, "would expand to 999,700,029,999 entries"),
]


@pytest.mark.parametrize(
    ("suffix", "old", "new", "line", "cause"), FAULTS, ids=[fault[4] for fault in FAULTS]
)
def test_a_fault_is_named_with_file_and_line(tmp_path, suffix, old, new, line, cause):
    sample = NOISY_MAX if suffix == "xdsl" else SAMPLES[suffix]
    assert old in sample
    path = written(tmp_path, f"m.{suffix}", sample.replace(old, new, 1))
    with pytest.raises(FormatError, match=re.escape(f"{path}, line {line}: ") + ".*" + re.escape(cause)):
        load(path)


def test_the_missing_row_case(cases):
    with pytest.raises(FormatError, match="table of Late has no row for Size=l, Rush=no"):
        load(cases / "missing_row.bif")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("m.bif.gz", BIF.encode(), "not valid gzip"),
        ("m.bif.gz", gzip.compress(BIF.encode())[:-20], "not valid gzip"),
        ("m.bif", BIF.replace("yes", "sí").encode("latin-1"), "line 4: The text is not UTF-8"),
        ("m.uai", UAI.encode("utf-16"), "not UTF-8"),
        ("m.uai", UAI.encode("utf-16-le"), "not UTF-8"),
    ],
    ids=["not-gzip", "cut-gzip", "latin-1", "utf-16", "utf-16-le"],
)
def test_bytes_that_are_not_text(tmp_path, name, content, cause):
    with pytest.raises(FormatError, match=cause):
        load(written(tmp_path, name, content))


def test_missing_file_and_directory(tmp_path):
    with pytest.raises(FormatError, match=r"absent\.bif: .*No such file"):
        load(tmp_path / "absent.bif")
    with pytest.raises(FormatError, match="directory"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("parents", "ending", "cause"),
    [(40, "default", "would expand"), (40, "table", "needs 2,199"), (70, "table", "70 parents")],
)
def test_a_bif_table_is_not_allocated_on_its_word(tmp_path, parents, ending, cause):
    text = "".join(f"variable v{i} {{ type discrete [2] {{ a, b }}; }}\n" for i in range(parents + 1))
    text += f"probability ( {' '.join(f'v{i}' for i in range(parents + 1))} ) {{ {ending} 0.5 0.5; }}"
    with pytest.raises(FormatError, match=cause):
        load(written(tmp_path, "m.bif", text))


@pytest.mark.parametrize(
    ("limit", "value", "name", "content", "cause"),
    [
        ("MAX_IMPLIED_ENTRIES", 20, "m.xdsl", NOISY_MAX, "table of E would expand to 4 entries"),
        ("MAX_XML_ELEMENTS", 10, "m.xml", XMLBIF, "elements pass the limit of 10"),
        ("MAX_FILE_BYTES", 100, "m.bif", BIF, "past the limit of 100 bytes"),
        ("FREELY_UNPACKED_BYTES", 2**20, "m.uai.gz", gzip.compress(b" " * 2**23), "unpacks to over 1 MiB"),
    ],
    ids=["implied", "elements", "bytes", "gzip"],
)
def test_limits(tmp_path, monkeypatch, limit, value, name, content, cause):
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(FormatError, match=cause):
        load(written(tmp_path, name, content))


ODD_TOKENS = [
    "",
    "0",
    "1",
    "-1",
    "1e308",
    "1e999",
    "nan",
    "9" * 30,
    "2.5",
    "é",
    "\0",
    "default",
    *'(){}[]<>;,|"%/#=\n',
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", SAMPLES)
def test_a_mutated_file_gives_a_complete_model_or_a_format_error(tmp_path, suffix):
    generator = random.Random(suffix)
    original = re.findall(r"[\w.]+|\s+|.", NOISY_MAX if suffix == "xdsl" else SAMPLES[suffix])
    outcomes = set()
    for _ in range(600):
        tokens = list(original)
        for _ in range(generator.randint(1, 3)):
            start = generator.randrange(len(tokens) + 1)
            removed = generator.choice([0, 1, 1, 1, 1, 5, 1000])
            tokens[start : start + removed] = [generator.choice(generator.choice([ODD_TOKENS, original]))]
        path = written(tmp_path, f"m.{suffix}", "".join(tokens))
        try:
            model = load(path)
        except FormatError as error:
            assert str(error).startswith(f"{path}, line ")
            outcomes.add("error")
        else:
            assert model.freeze().variable_count == len(model.variables)
            outcomes.add("model")
    assert outcomes == {"model", "error"}
