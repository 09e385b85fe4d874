"""Model files as other tools really save them."""

import itertools

import numpy as np
import pytest
from format_samples import JOINT, SAMPLES, joint, written
from numpy.testing import assert_allclose

import raybp
from raybp import FormatError, load
from raybp.formats.uai_queries import read_result

AGES = [0.18 / 0.455, 0.2 / 0.455, 0.075 / 0.455]


@pytest.mark.parametrize(
    ("name", "evidence", "variable", "expected"),
    [
        ("bif_interval_states.bif", "claim=yes", "age", AGES),
        ("uai_xz.uai.xz", "1=0", "0", AGES),
        ("net_zero_row.net", "Ferry=runs", "Wind", [57 / 79, 22 / 79, 0]),
        ("tiny_negative.net", "Ferry=runs", "Wind", [14 / 37, 20 / 37, 3 / 37]),
        ("xdsl_wide_noisymax.xdsl", "effect=on", "c0", [0.0155728276, 0.9844271724]),
    ],
)
def test_posteriors(cases, name, evidence, variable, expected):
    found = raybp.Engine(load(cases / name)).marginals(evidence=dict([evidence.split("=")]))[variable]
    assert_allclose(list(found.values()), expected, atol=1e-6)


@pytest.mark.parametrize("suffix", ["bif", "xmlbif", "net", "xdsl", "uai", "fg"])
def test_an_encoding_goes_to_the_decoder(tmp_path, suffix):
    path = written(tmp_path, f"m.{suffix}", SAMPLES[suffix].encode("utf-32-le"))
    assert_allclose(joint(load(path, encoding="utf-32-le")), JOINT)
    with pytest.raises(FormatError, match=r"encoding= .* --encoding"):
        load(path)


def test_evidence_in_another_encoding(tmp_path):
    path = written(tmp_path, "m.evid", "1 4 2".encode("utf-16"))
    assert raybp.read_evidence(path, encoding="utf-16") == {4: 2}


def test_a_model_file_at_a_uri(tmp_path):
    uri = (tmp_path / "m.bif.xz").as_uri()
    raybp.save(load(written(tmp_path, "m.net", SAMPLES["net"])), uri)
    assert_allclose(joint(load(uri)), JOINT)
    with pytest.raises(FormatError, match=r"^s3://bucket/m\.txt: The name does not tell"):
        load("s3://KEY:SECRET@bucket/m.txt")


@pytest.mark.parametrize("states", [["[0,5)", "[5,Inf]"], ["(-inf, 1.5]", "(1.5, inf)"], ["a(", "b)"]])
def test_bare_bif_states_with_brackets(tmp_path, states):
    text = "".join(f"variable {name} {{ type discrete [2] {{ {', '.join(states)} }}; }}\n" for name in "abc")
    text += "probability (a) { table .5, .5; } probability (b) { table .5, .5; } probability (c | a, b) {"
    for tenths, (a, b) in enumerate(itertools.product(states, states)):
        text += f"({a}, {b}) {tenths / 10}, {1 - tenths / 10};"
    net = load(written(tmp_path, "m.bif", text + "}"))
    assert net.states("c") == states
    assert_allclose(net.table("c")[..., 0], [[0, 0.1], [0.2, 0.3]])


def test_only_negatives_as_small_as_rounding_become_zero(tmp_path):
    net = raybp.BayesianNetwork()
    net.add_variable("x", 3)
    net.add_table("x", [0.9, 0.1, 1 - 0.9 - 0.1])
    assert net.table("x").tolist() == [0.9, 0.1, 0]
    assert joint(load(written(tmp_path, "m.uai", "MARKOV 1 2 1 1 0 2 1 -6e-8"))).tolist() == [1, 0]
    for entries in ("1 -1e-3", "1e-9 -1e-9", "1e9 -1"):
        with pytest.raises(FormatError, match=r"variables \(0\), has a negative entry"):
            load(written(tmp_path, "m.uai", f"MARKOV 1 2 1 1 0 2 {entries}"))


@pytest.mark.parametrize("seed", range(30))
def test_a_row_of_zero_counts_loads_only_if_it_cannot_occur(tmp_path, seed):
    random, count = np.random.default_rng(seed), 7
    text = "".join(f'node v{v} {{ states = ("a" "b"); }}\n' for v in range(count))
    weights, occurs = np.ones([2] * count), False
    for child in range(count):
        parents = sorted(random.permutation(child)[:2].tolist())
        rows = random.permuted(np.tile([0, 3], (2 ** len(parents), 1)), axis=1) + (child < 2)
        others = tuple(v for v in range(count) if v not in parents)
        rows[weights.sum(axis=others).ravel() == 0] = 0
        if child == 6 and seed % 2:
            rows[random.integers(4)] = 0
        table = rows.reshape([2 if v in (*parents, child) else 1 for v in range(count)])
        occurs |= (weights * (table.sum(axis=child, keepdims=True) == 0)).any()
        weights = weights * table
        given = " ".join(f"v{parent}" for parent in parents)
        text += f"potential (v{child} | {given}) {{ data = ({' '.join(map(str, rows.ravel()))}); }}\n"
    path = written(tmp_path, "m.net", text)
    if occurs:
        with pytest.raises(FormatError, match=r"weights of v\d for .* sum to 0"):
            load(path)
    else:
        assert_allclose(joint(load(path)), weights / weights.sum())


def test_no_intervention_reaches_a_row_of_zero_counts(cases):
    net = load(cases / "net_zero_row.net")
    engine = raybp.Engine(net.copy())
    assert engine.marginals(do={"Ferry": "runs"})["Wind"]["calm"] == pytest.approx(0.6)
    for ask in (
        lambda: engine.marginals(do={"Wind": "gale"}),
        lambda: engine.effect("Wind", "Ferry"),
        lambda: net.intervene({"Wind": "gale"}),
    ):
        with pytest.raises(raybp.ModelError, match="could reach a row of Ferry"):
            ask()


def test_a_wide_noisy_max_keeps_its_states_in_order_as_a_kind(tmp_path):
    def noisy_max(count):
        states = '<state id="on"/><state id="off"/>'
        causes = "".join(
            f'<cpt id="c{i}">{states}<probabilities>.1 .9</probabilities></cpt>' for i in range(count)
        )
        text = (
            f'<smile><nodes>{causes}<noisymax id="e"><state id="high"/><state id="low"/><state id="none"/>'
            f"<parents>{' '.join(f'c{i}' for i in range(count))}</parents><strengths>{'1 0 ' * count}</strengths>"
            f"<parameters>{'0 0 1 .1 .3 .6 ' * count} .01 .04 .95</parameters></noisymax></nodes></smile>"
        )
        return load(written(tmp_path, "m.xdsl", text))

    raybp.save(noisy_max(80), tmp_path / "m.raybp")
    at_least = np.array([1, 0.99 * 0.99**80, 0.95 * 0.96**80, 0])
    for method in ("auto", "bp"):
        found = raybp.Engine(load(tmp_path / "m.raybp"), method=method).marginals()["e"]
        assert list(found) == ["high", "low", "none"]
        assert_allclose(list(found.values()), -np.diff(at_least))
    best = raybp.Engine(noisy_max(12), method="bp").most_probable(evidence={"e": "low", "c3": "on"})
    assert best.log_score == pytest.approx(np.log(0.1 * 0.9**11 * (0.9 * 0.99 - 0.6 * 0.95)))


@pytest.mark.parametrize(
    ("comment", "table"),
    [
        ("   # P(C | A, B)", "0.1 0.9 0.2 0.8 0.3 0.7 0.4 0.6"),
        (" # C", "0.1 0.9 0.2 0.8 0.3 0.7 0.4 0.6"),
        ("", "0.995 0 0.996 0 0 0 0.999 0"),
        ("", "0.9 0.1 0.9 0.1 0.1 0.9 0.1 0.9"),
        ("", "3 1 4 1 5 9 2 6"),
    ],
)
def test_right_bayes_files_are_not_taken_for_another_tools(tmp_path, comment, table):
    text = f"BAYES\n3\n2 2 2\n3\n1 0{comment}\n1 1{comment}\n3 0 1 2{comment}\n\n2\n.5 .5\n2\n.5 .5\n8\n{table}\n"
    assert_allclose(load(written(tmp_path, "m.uai", text)).table(2).ravel(), list(map(float, table.split())))


def test_coarsely_rounded_tables_in_pgmpys_order_are_refused(tmp_path):
    with pytest.raises(FormatError, match="pgmpy's order"):
        load(written(tmp_path, "m.uai", "BAYES 2 2 2 2 1 0 2 0 1 2 .5 .5 4 .9 .8 .2 .2"))


@pytest.mark.parametrize(
    "text",
    [
        "MPE\n3 1 0 2\n",
        "MPE\n1\n3 0 0 0\n-BEGIN-\n1\n3 1 0 2\n",
        "-BEGIN-\nMAP\n3 0 0 0\n-BEGIN-\nMAP\n3 1 0 2",
    ],
)
def test_the_last_solution_of_a_result_counts(tmp_path, text):
    assert read_result(written(tmp_path, "m.MPE", text)).assignment == {0: 1, 1: 0, 2: 2}


@pytest.mark.parametrize("samples", ["", "1\n"])
def test_a_sample_count_is_not_taken_for_a_result(tmp_path, samples):
    def read(task, numbers):
        return read_result(written(tmp_path, "m.txt", f"{task}\n{samples}0\n-BEGIN-\n{samples}{numbers}"))

    assert read("PR", "1").log_z == pytest.approx(np.log(10))
    assert read("MAP", "1 1").assignment == {0: 1}
    assert read("MMAP", "1 4 1").assignment == {4: 1}
    assert [row.tolist() for row in read("MAR", "1 2 .25 .75").marginals] == [[0.25, 0.75]]
