"""Sweeps, the charts over seeds, and saved studies."""

import shutil
from pathlib import Path

import numpy as np
import pandas
import pytest
from matplotlib.colors import to_hex

import raybp
from raybp.cli import make_app
from raybp.generate import ising
from raybp.study import Study, StudyResults, StudyRun, StudySetting, load
from raybp.study.records import ROUND

pytestmark = pytest.mark.filterwarnings("ignore::raybp.ApproximationWarning")

NETWORK = raybp.SimulatedCluster(1)
RELEASED = Path(__file__).parent / "released/0.1.0/study"
QUICK = {"tolerance": 1e-2, "exact": False, "cluster": NETWORK}


class Strided:
    def __init__(self, stride, backwards=False):
        self.stride, self.backwards = stride, backwards
        assert stride > 0, "the stride must be positive"

    def select(self, messages):
        order = np.argsort(np.arange(messages.count) % self.stride, kind="stable")
        return order[::-1] if self.backwards else order


@pytest.fixture(scope="module")
def swept():
    sweep, parameters = {"size": [3, 4], "spread": [0.5, 1.5]}, {"stride": [1, 5]}
    return Study(ising, ["synchronous", Strided], sweep=sweep, parameters=parameters, seeds=2, **QUICK).run()


def made_up(schedule, costs, shards=1, **fields):
    """A run for each seed. A negative cost is that of a run that did not converge."""
    common = {"setting": StudySetting(schedule, 0.0, shards), "task": "marginals", "placement": "process"}
    return [
        StudyRun(
            seed=seed,
            outcome="converged" if cost > 0 else "slow",
            updates=abs(cost),
            seconds=abs(cost) / 100,
            **common | fields,
        )
        for seed, cost in enumerate(costs)
    ]


def legend_of(figure):
    (legend,) = figure.legends
    pairs = zip(legend.texts, legend.legend_handles, strict=True)
    return {text.get_text().split(" (")[0]: to_hex(line.get_color()) for text, line in pairs}


def test_each_run_of_a_sweep_is_the_one_that_an_engine_makes(swept):
    table = swept.to_pandas()
    assert len(table) == len(swept) == 4 * 3 * 2
    assert set(table.schedule) == {"synchronous", "Strided(stride=1)", "Strided(stride=5)"}
    for row in table.itertuples():
        schedule = "synchronous" if row.schedule == "synchronous" else Strided(int(row.parameter_stride))
        model = ising(row.model_size, spread=row.model_spread, seed=row.seed)
        post = raybp.Engine(model, schedule=schedule, tolerance=1e-2).marginals()
        assert (post.stats.updates, post.log_z) == (row.updates, pytest.approx(row.log_value, abs=1e-12))
    assert [len(each.runs) for each in swept.standings()] == [2] * 12
    assert swept.findings()[-1].startswith("At size 4, spread 1.5: ")


def test_a_parameter_can_be_given_to_one_class():
    other = type("Other", (Strided,), {})
    study = Study(
        ising(3), [Strided, other], parameters={"stride": 2, "Other.stride": [3, 4], "Other.backwards": True}
    )
    assert [each.schedule for each in study.settings] == [
        "Strided(stride=2)",
        "Other(stride=3, backwards=True)",
        "Other(stride=4, backwards=True)",
    ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"sweep": {"size": [3]}, "model": ising(3)}, "pass a function"),
        ({"sweep": {"size": [3], "sprad": [1]}}, "sprad"),
        ({"sweep": {"size": [3, -1]}}, "size"),
        ({"sweep": {"size": []}}, "at least one"),
        ({"sweep": {"size": [3], "seed": [1]}}, "seeds="),
        ({"sweep": {"size": range(999), "spread": range(999)}}, "limit"),
        ({"sweep": [3]}, "must map"),
        ({"parameters": {"stride": [1], "backward": [1]}}, "Did you mean 'backwards'"),
        ({"parameters": {"stride": [1, 0]}}, r"stride=0\) cannot be made.*positive"),
        ({"parameters": {"stride": [[1]]}}, "number, text or None"),
        ({"parameters": {"stride": [1]}, "schedules": [Strided(1)]}, "as a class"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_run(options, cause):
    with pytest.raises(raybp.InputError, match=cause):
        Study(
            **{"model": ising, "schedules": [Strided], "sweep": {"size": 3}, "parameters": {"stride": 1}}
            | options
        )


def test_the_share_converged_counts_every_run():
    results = StudyResults(made_up("mine", [30, 10, -900, 30]) + made_up("never", [-900] * 4))
    for chart, unit in (("converged-by-updates", 1), ("converged-by-time", 100)):
        (axes,) = results.figure(chart, bands=True).axes
        mine, never = (line.get_xydata() * [unit, 1] for line in axes.lines)
        np.testing.assert_allclose(mine[1:-1], [[10, 0.25], [30, 0.75], [30, 0.75]])
        assert (mine[0, 1], mine[-1, 1], never[:, 1].max()) == (0, 0.75, 0) and mine[-1, 0] >= 900
    # The Wilson interval of 3 in 4, from tables.
    band = axes.collections[0].get_paths()[0].vertices
    assert np.unique(band[band[:, 0] == band[:, 0].max(), 1]) == pytest.approx([0.3006, 0.9544], abs=1e-4)
    assert not results.figure(chart).axes[0].collections


def test_speed_up_pairs_seeds_and_leaves_out_unfinished_runs():
    runs = made_up("residual", [100, 400, 900, 800], threads=2) + made_up("residual", [100, 200, 300, -1], 4)
    (axes,) = StudyResults(runs).figure("speed-up").axes
    assert [line.get_ydata().tolist() for line in axes.lines] == [[1, 2], [1, 4]]
    assert set(axes.collections[0].get_paths()[0].vertices[:, 1]) == {1, 1.5, 2.5}
    assert axes.get_ylabel() == "Speed-up over 1 shard with 2 threads"


def test_a_band_runs_between_the_quartiles_of_the_seeds():
    runs = []
    for seed, level in enumerate([1, 2, 3, 4, 50]):
        course = np.zeros(2, ROUND)
        course["updates"], course["residual"] = [10, 20], [level, level / 10]
        runs += [made_up("mine", [-20] * 5, course=course)[seed]]
    (axes,) = StudyResults(runs).figure("residual-by-updates").axes
    assert axes.lines[0].get_ydata()[[0, -1]].tolist() == [3, 0.3]
    assert set(axes.collections[0].get_paths()[0].vertices[:, 1]) == {2, 4, 0.2, 0.4}


def test_the_course_of_a_run_without_barriers_ends_low_and_is_drawn_for_a_traced_seed():
    network = raybp.SimulatedCluster(2, latency=1e-5)
    study = Study(
        lambda seed: ising(12, spread=0.5, seed=seed),
        "residual",
        seeds=3,
        traced=1,
        exact=False,
        cluster=network,
    ).run()
    assert [run.course.size > 0 for run in study.runs] == [True, False, False]
    residuals = study.runs[0].course["residual"]
    assert residuals[np.argmax(residuals < 1e-4) :].max() < 1e-2
    assert [line.get_linewidth() for line in study.figure("courses").axes[0].lines][:1] == [1.8]


def test_a_schedule_keeps_its_colour():
    def colours(chart, *names):
        return legend_of(StudyResults([run for name in names for run in made_up(name, [5, 9])]).figure(chart))

    one = colours("converged-by-updates", "residual", "Mine", "splash", "Yours")
    other = colours("converged-by-time", "Theirs", "splash", "Mine(k=2)", "Mine", "adaptive", "residual")
    assert len(set(one.values())) == 4 and other["Mine(k=2)"] == one["Mine"]
    assert all(other[name] == one[name] for name in ("residual", "Mine", "splash"))
    dots = StudyResults(made_up("Mine", [5])).figure("outcomes").axes[1].lines[0]
    assert to_hex(dots.get_color()) == one["Mine"]


def test_charts_of_a_sweep_have_a_point_for_each_value(swept):
    table = swept.to_pandas().query("model_spread == 0.5")
    (axes,) = swept.figure("updates-by-size", spread=0.5, schedules="synchronous").axes
    expected = table.query("schedule == 'synchronous'").groupby("model_size").updates.median()
    assert axes.lines[0].get_ydata().tolist() == expected.tolist()
    figure = swept.figure("updates-by-stride", spread=0.5, colours={"Strided": "red"})
    assert [axes.get_title("left") for axes in figure.axes] == ["size 3", "size 4"]
    assert legend_of(figure)["Strided"] == "#ff0000"
    level, own = (line.get_ydata().tolist() for line in figure.axes[1].lines)
    assert own == table.query("model_size == 4").groupby("parameter_stride").updates.median().tolist()
    assert level == [expected[4]] * 2
    for chart, options, cause in [
        ("speed-up", {}, "no chart"),
        ("outcomes", {}, "one value of size and spread"),
        ("outcomes", {"size": 9}, "There are: 3, 4"),
        ("outcomes", {"sise": 3}, "Did you mean 'size'"),
        ("overview", {"path": "chart.gif"}, r"\.pdf"),
        ("overview", {"colours": {"Strided": "rouge"}}, "not a colour"),
    ]:
        with pytest.raises(raybp.InputError, match=cause):
            swept.figure(chart, **options)


def test_the_commands_sweep_save_every_chart_and_draw_again(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    words = f"study ising --size 3,4 --seeds 1 --schedules {__file__}:Strided --parameter stride=2 --simulate"
    assert make_app().run(f"{words} --tolerance 0.01 --no-exact --figures pdf -o out".split()) == 0
    saved = {path.stem: path.read_bytes() for path in Path("out/figures").iterdir()}
    assert {"converged-by-updates", "time-by-size", "overview", "timelines-size-4-1-shard-damping-0"} < set(
        saved
    )
    assert all(each.startswith(b"%PDF") and b"/Type3" not in each for each in saved.values())
    assert make_app().run(["chart", "out", "time-by-size", "-o", "out/again.pdf"]) == 0
    assert Path("out/again.pdf").read_bytes() == saved["time-by-size"]
    assert make_app().run(["chart", "out", "outcomes", "--only", "size=4", "-o", "one.svg"]) == 0
    assert make_app().run(["chart", str(RELEASED), "speed-up", "-o", "banded.svg"]) == 0
    assert "PolyCollection" in Path("banded.svg").read_text()
    assert "Strided(stride=2)" in Path("one.svg").read_text()
    capsys.readouterr()
    assert make_app().run(["chart", "out"]) == 0 and "converged-by-size" in capsys.readouterr().out.split()


def test_a_saved_study_opens_as_it_was(swept, tmp_path):
    for table in ("runs", "rounds"):
        swept.to_pandas(table).to_csv(tmp_path / f"{table}.csv", index=False, sep=";")
    for table in ("runs", "rounds"):
        pandas.testing.assert_frame_equal(load(tmp_path).to_pandas(table), swept.to_pandas(table))
    assert load(tmp_path).summary() == swept.summary()


def test_a_study_of_release_0_1_0_opens():
    results, saved = load(RELEASED), pandas.read_csv(RELEASED / "runs.csv").drop(columns="format_version")
    pandas.testing.assert_frame_equal(
        results.to_pandas()[saved.columns].fillna(np.nan), saved, check_dtype=False
    )
    assert len(results.to_pandas("rounds")) == len(pandas.read_csv(RELEASED / "rounds.csv"))
    assert results.figure("speed-up").axes[0].lines[0].get_ydata()[1] == pytest.approx(16.3 / 36.2, rel=0.05)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (",1\n", ",3\n", "newer raybp"),
        ("outcome", "result", "no column 'outcome'"),
        ("synchronous,0.0,1,0", "synchronous,0.0,x,0", "shards cannot hold"),
        ("synchronous,0.0,1,1", "synchronous,0.0,1,0", "second row"),
    ],
)
def test_a_damaged_study_is_refused(old, new, cause, tmp_path):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    (tmp_path / "runs.csv").write_text((RELEASED / "runs.csv").read_text().replace(old, new))
    with pytest.raises(raybp.FormatError, match=cause):
        load(tmp_path)
