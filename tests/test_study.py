"""Studies from Python and the command line: their figures, their files, and what they refuse."""

import itertools
import shlex
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pandas
import plug_ins
import pytest
from numpy.testing import assert_allclose
from oracle import log_marginal, marginal, random_spec, textbook_bp
from plug_ins import Backwards, Divides, Returns

import raybp
from raybp.cli import make_app
from raybp.limits import Compiling, current_limits
from raybp.study import Study, StudyRun, StudySetting, geometry, standings

pytestmark = pytest.mark.filterwarnings("ignore::raybp.ApproximationWarning")

NETWORK = raybp.SimulatedCluster(3, jitter=1, stragglers={2: 5}, seed=10)
GRID = raybp.generate.ising(4)


def grids(seed):
    return raybp.generate.ising(7, seed=seed)


def test_every_run_is_the_one_that_an_engine_makes():
    schedules = ["synchronous", "residual", "adaptive", Backwards]
    study = Study(grids, schedules, damping=[0, 0.5], shards=[1, 3], seeds=[4, 9], cluster=NETWORK).run()
    table = study.to_pandas()
    assert len(table) == len(study) == (3 * 2 + 1) * 2 * 2
    assert not table.duplicated(["schedule", "damping", "shards", "seed"]).any()
    assert (table.placement == "simulated").all() and (table.format_version == 2).all()
    for run in study.runs:
        name, damping, shards = run.setting
        network = raybp.SimulatedCluster(
            shards, jitter=1, stragglers={2: 5} if shards == 3 else {}, seed=10 + run.seed
        )
        schedule = {"adaptive": None, "Backwards": Backwards}.get(name, name)
        options = {"schedule": schedule, "damping": damping, "seed": run.seed, "cluster": network}
        post = raybp.Engine(grids(run.seed), method="bp", trace=True, **options).marginals()
        assert (run.converged, run.updates, run.seconds, run.bytes, run.log_value) == (
            (post.converged, post.stats.updates, post.stats.seconds, post.stats.bytes, post.log_z)
        )
        assert run.course["residual"].tolist() == [row.residual for row in post.trace.rounds]
        assert (run.detail is not None) == (run.seed == 4)
        if run.detail:
            busy = [
                sum(end - start for s, start, end in post.trace.spans if s == shard)
                for shard in range(shards)
            ]
            assert_allclose(run.detail.busy.mean(axis=1) * run.detail.seconds, busy)


@pytest.mark.parametrize("task", ["marginals", "map"])
def test_the_true_error_is_measured_against_enumeration(task):
    errors = []
    for seed in range(40):
        spec = random_spec(seed, shape="pairwise", zeros=False, strengths=(1.0,))
        joint = spec.log_joint()
        if (
            sum(len(scope) > 1 for scope, _ in spec.factors) < 3
            or (np.abs(joint - joint.max()) < 1e-9).sum() > 1
        ):
            continue
        (run,) = (
            Study(spec.build(), "synchronous", task=task, tolerance=0, max_rounds=2, **spec.query).run().runs
        )
        for row in run.course:
            beliefs, _ = textbook_bp(spec, int(row["round"]), maximise=task == "map")
            if task == "marginals":
                expected = np.mean(
                    [np.abs(each - marginal(joint, [v])).sum() / 2 for v, each in enumerate(beliefs)]
                )
            elif all((each > each.max() - 1e-9).sum() == 1 for each in beliefs):
                expected = np.mean(
                    np.not_equal(list(map(np.argmax, beliefs)), np.unravel_index(joint.argmax(), joint.shape))
                )
            else:
                continue
            assert row["error"] == pytest.approx(expected, abs=1e-9)
            errors.append(expected)
        truth = joint.max() if task == "map" else log_marginal(joint, [])
        assert run.log_value - run.log_error == pytest.approx(truth)
        assert run.error == pytest.approx(expected, abs=1e-9) if task == "marginals" else run.log_error < 1e-9
    assert len(errors) > 20 and max(errors) > 0.01


def test_there_is_no_true_error_where_exact_is_too_costly_or_unwanted():
    for study in (
        Study(raybp.generate.ising(100, spread=0.2), "residual"),
        Study(GRID, "residual", exact=False),
    ):
        (run,) = study.run().runs
        assert run.converged and run.error is None and np.isnan(run.course["error"]).all()


def test_times_hold_neither_a_first_call_nor_tracing(monkeypatch):
    """The clock jumps an hour at a schedule's first call, as when it compiles, and at every traced call."""
    jumps, clock = [], time.perf_counter
    monkeypatch.setattr("raybp.runtime.local.LocalRunner.now", lambda _: clock() + 3600 * len(jumps))

    def select(messages):
        if not jumps or messages.batches is not None:
            jumps.append(1)
        return range(messages.count)

    (run,) = Study(GRID, Returns(select), exact=False).run().runs
    assert len(jumps) > 5 and run.converged and run.course["updates"][-1] == run.updates
    assert 0 < run.course["seconds"][-1] <= run.seconds < 3600


def test_a_run_that_compiles_is_timed_again(monkeypatch):
    """A late kernel, on a seed that is not traced, costs an hour."""
    calls, clock = itertools.count(), time.perf_counter
    monkeypatch.setattr(Compiling, "in_all", 0.0)
    monkeypatch.setattr("raybp.runtime.local.LocalRunner.now", lambda _: clock() + Compiling.in_all)

    def select(messages):
        if next(calls) == 4:
            current_limits().compiling.add(3600)
        return range(messages.count)

    (run,) = Study(GRID, Returns(select), exact=False, traced=0).run().runs
    assert Compiling.in_all >= 3600 > run.seconds > 0 and run.converged and not run.course.size


def test_shards_on_threads_are_told_apart(monkeypatch):
    monkeypatch.setattr("raybp.tuning.LEAST_ENDS_PER_THREAD", 20)
    study = Study(grids(0), ["residual", "synchronous"], threads=2, exact=False).run()
    assert [(run.shards_used, run.threads, len(run.detail.busy)) for run in study.runs] == [
        (2, 2, 2),
        (1, 2, 1),
    ]
    assert (
        study.runs[0].updates == raybp.Engine(grids(0), schedule="residual", threads=2).log_z().stats.updates
    )
    assert "2 on threads" in study.summary() and "residual, 2 shards on threads" in study.summary()


def test_a_time_limit_ends_each_run():
    network = raybp.SimulatedCluster(2, update_time=1.0)
    (run,) = Study(GRID, "synchronous", time_limit=100, cluster=network).run().runs
    assert not run.converged and 100 <= run.seconds < 200
    (run,) = Study(GRID, "synchronous", tolerance=0, max_rounds=10**9, time_limit=0.01).run().runs
    assert run.course["updates"][-1] == run.updates


class Uncopyable(Backwards):
    def __deepcopy__(self, memo):
        raise OSError("no copies")


@pytest.mark.parametrize("cluster", [None, NETWORK])
def test_a_failing_schedule_loses_no_other_run(cluster, tmp_path):
    schedules = [Divides, "residual", Returns(lambda m: [-1]), Uncopyable, Returns(lambda m: [])]
    study = Study(GRID, schedules, seeds=2, cluster=cluster).run()
    assert {each.setting.schedule: dict(each.outcomes) for each in study.standings()} == {
        "residual": {"converged": 2},
        "Divides": {"failed": 2},
        "Returns": {"failed": 2},
        "Uncopyable": {"failed": 2},
        "Returns (2)": {"stalled": 2},
    }
    assert study.standings()[0].setting.schedule == "residual"
    page = study.save(tmp_path).read_text()
    for cause in ("ZeroDivisionError", "not -1", "OSError: no copies"):
        assert cause in page and pandas.read_csv(tmp_path / "runs.csv").failure.str.contains(cause).sum() == 2


def test_an_interrupted_study_goes_on_where_it_was():
    def interrupt(run):
        if len(study.runs) == 3:
            raise KeyboardInterrupt

    study, whole = (Study(grids, ["random", "splash"], seeds=3, cluster=NETWORK) for _ in range(2))
    with pytest.raises(KeyboardInterrupt):
        study.run(interrupt)
    assert len(study.runs) == 3
    pandas.testing.assert_frame_equal(study.run().run().to_pandas("rounds"), whole.run().to_pandas("rounds"))


def test_a_simulated_study_repeats_byte_for_byte(tmp_path):
    for name in "ab":
        Study(GRID, {"=x": "asynchronous"}, cluster=NETWORK).run().save(tmp_path / name / "new")
    for name in ("runs.csv", "rounds.csv", "report.html"):
        assert (tmp_path / "a/new" / name).read_bytes() == (tmp_path / "b/new" / name).read_bytes()
    assert (tmp_path / "a/new/runs.csv").read_text().splitlines()[1].startswith("'=x,")


def made_up(name, *runs):
    common = {"setting": StudySetting(name, 0.0, 1), "task": "marginals", "placement": "process"}
    return [
        StudyRun(seed=seed, outcome=outcome, updates=updates, seconds=seconds, **common)
        for seed, (outcome, updates, seconds) in enumerate(runs)
    ]


def test_finishing_only_the_easy_seeds_wins_nothing():
    ranked = standings.rank(
        made_up("lucky", ("converged", 1, 0.1), ("oscillating", 9, 0.1), ("slow", 9, 0.1))
        + made_up("frugal", *[("converged", 100, 4.0)] * 3)
        + made_up("cheap", ("converged", 300, 1.0), ("converged", 400, 2.0), ("converged", 900, 9.0))
    )
    assert [(each.setting.schedule, each.updates, each.seconds) for each in ranked] == [
        ("cheap", 400, 2.0),
        ("frugal", 100, 4.0),
        ("lucky", None, None),
    ]
    assert standings.findings(ranked) == [
        "cheap is the quickest of those that converge most often: 2 s for 400 updates.",
        "frugal needs the fewest updates, yet takes 2 times as long: it makes 0.25 times as many updates, "
        "and each takes 8 times as long.",
        "Runs that oscillate: 1 of 9, with lucky.",
        "Runs that are still drifting at the limit: 1 of 9, with lucky.",
    ]


def test_grids_are_recognised_by_their_edges_alone():
    wide = raybp.FactorGraph()
    x = wide.add_variables((3, 7))
    for a, b in ((x[1:], x[:-1]), (x[:, :-1], x[:, 1:])):
        wide.add_factors(np.stack([a.ravel(), b.ravel()], axis=1), tables=np.ones((2, 2)))
    generate = raybp.generate
    others = [generate.tree(36), generate.ldpc(36), generate.power_law(36), generate.tree(2)]
    models = [wide, generate.ising(2), generate.potts(5, torus=True), *others]
    assert [geometry.grid_width(model.freeze()) for model in models] == [7, 2, 5, None, None, None, None]
    for model in models:
        points = np.concatenate(geometry.positions(model.freeze()))
        assert (
            points.min() >= 0 and points.max() <= 1 and len(np.unique(points.round(3), axis=0)) == len(points)
        )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model": "alarm.bif"}, "raybp.load"),
        ({"model": raybp.generate.ising(1)}, "nothing to schedule"),
        ({"schedules": []}, "at least one"),
        ({"schedules": ["residual", "resdual"]}, "Did you mean 'residual'"),
        ({"schedules": "dataflow"}, "exact pass"),
        ({"schedules": [object()]}, "select"),
        ({"damping": [0, 1]}, "damping"),
        ({"shards": [1, 0]}, "shards"),
        ({"shards": 2, "cluster": NETWORK}, "straggler"),
        ({"seeds": 0}, "seeds"),
        ({"seeds": [0, 1.5]}, "seed"),
        ({"seeds": range(10**12)}, "limit"),
        ({"seeds": 50_000}, "limit"),
        ({"cluster": 2}, "cluster"),
        ({"calibrate": True}, "simulated network"),
        ({"calibrate": "yes", "cluster": NETWORK}, "two workers"),
        ({"task": "logz"}, "marginals"),
        ({"max_rounds": 0}, "max_rounds"),
        ({"evidence": {99: 0}}, "99"),
    ],
)
def test_bad_options_are_refused_before_any_run(options, cause):
    with pytest.raises(raybp.InputError, match=cause):
        Study(**{"model": GRID} | options)


@pytest.fixture
def command(tmp_path, monkeypatch, cases):
    """Runs `raybp study` here, and returns its exit status. Errors are left to the test."""
    monkeypatch.chdir(tmp_path)

    def run(words):
        filled = [word.format(cases=cases, plug_ins=plug_ins.__file__) for word in shlex.split(words)]
        return make_app().run(["study", "-o", "out", *filled])

    return run


def test_the_command_studies_a_family_on_the_simulated_network(command, capsys):
    words = "potts --size 7 --states 3 --spread 2 --seed 5 --seeds 2 --schedules synchronous,residual --damping 0.2"
    assert (
        command(f"{words} --shards 3 --simulate --latency 0.1 --straggler 1=4 --task map --max-rounds 20")
        == 0
    )
    network = raybp.SimulatedCluster(3, latency=0.1, stragglers={1: 4})
    options = {"damping": 0.2, "seeds": [5, 6], "cluster": network, "task": "map", "max_rounds": 20}
    study = Study(
        lambda s: raybp.generate.potts(7, 3, spread=2, seed=s), ["synchronous", "residual"], **options
    )
    for table in ("runs", "rounds"):
        saved = pandas.read_csv(f"out/{table}.csv")
        columns = ["schedule", "seed", "updates", "seconds", "error", "format_version"]
        pandas.testing.assert_frame_equal(saved[columns], study.run().to_pandas(table)[columns], rtol=1e-12)
    assert "Simulated" in capsys.readouterr().out
    assert "potts, size 7, states 3, spread 2 (simulated)" in Path("out/report.html").read_text()


def test_the_command_studies_a_file_with_evidence_and_tells_of_failures(command, capsys, cases):
    net = raybp.load(cases / "farm.bif")
    name = net.variables[-1]
    words = f"'{{cases}}/farm.bif' -e {name}={net.states(name)[0]} --seeds 1"
    assert command(words + " --schedules 'adaptive,{plug_ins}:Divides' --schedule plug_ins:Backwards") == 4
    runs, truth = (
        pandas.read_csv("out/runs.csv"),
        raybp.Engine(net).log_z(evidence={name: net.states(name)[0]}),
    )
    assert (
        runs.outcome.tolist() == ["converged", "failed", "converged"] and (runs.placement == "process").all()
    )
    assert_allclose((runs.log_value - runs.log_error).dropna(), truth.value)
    assert "ZeroDivisionError" in capsys.readouterr().err
    assert command(words + " --schedules plug_ins:Divides") == 1


def test_ctrl_c_keeps_the_finished_runs(command, monkeypatch):
    class Interrupts:
        def select(self, messages):
            signal.default_int_handler(signal.SIGINT, None)

    monkeypatch.setattr(sys.modules["plug_ins"], "Interrupts", Interrupts, raising=False)
    assert command("tree --size 500 --schedules adaptive,residual,plug_ins:Interrupts") == 130
    assert pandas.read_csv("out/runs.csv").schedule.tolist() == ["adaptive", "residual"]
    assert "2 of 9 planned" in Path("out/report.html").read_text()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("ising", "add --size"),
        ("isnig --size 5", "Did you mean 'ising'"),
        ("missing.uai", "Cannot read"),
        ("'{cases}/farm.bif' --size 5", "--size is for a generated model"),
        ("'{cases}/farm.bif' --spread 0", "--spread is for a generated model"),
        ("ldpc --size 12 --torus", "does not apply"),
        *(
            (f"ising --size 4 {words}", cause)
            for words, cause in [
                ("--damping 0;0.5", "between commas"),
                ("--damping nan", "damping"),
                ("--shards 1.5", "whole numbers"),
                ("--shards 0 --simulate", "shards"),
                ("--seeds 0", "--seeds"),
                ("--seed -1", "seed"),
                ("--schedules residual,nope.py:X", "could not be loaded"),
                ("--latency 0", "needs --simulate"),
                ("--calibrate process", "needs --simulate"),
                ("--simulate --calibrate process --update-time 1", "no update_time"),
                ("--spread 1,x", "between commas"),
                ("--parameter bound", "NAME=VALUES"),
                ("--parameter bound=1", "takes a parameter 'bound'"),
                ("--figures gif", "pdf, svg or png"),
                ("--simulate --shards 2 --straggler 5", "SHARD=TIMES"),
                ("--simulate --shards 2 --straggler 2=5", "straggler"),
                ("--simulate --shards 2 --address head", "real actors"),
                ("-e 0=7", "no state"),
                ("-o '{cases}/farm.bif'", "Cannot make"),
            ]
        ),
    ],
)
def test_the_command_refuses_bad_options_and_writes_nothing(words, cause, command):
    with pytest.raises(raybp.InputError, match=cause):
        command(words)
    assert not any(Path().iterdir())


def test_a_study_on_real_actors_starts_them_once_and_outlasts_a_failure(monkeypatch):
    from raybp.cluster import Cluster

    started, runner = itertools.count(), Cluster.runner
    monkeypatch.setattr(Cluster, "runner", lambda self: (next(started), runner(self))[1])
    study = Study(grids, [Divides, "synchronous", "asynchronous", Backwards], shards=[1, 2]).run()
    assert next(started) == 2
    assert [run.outcome for run in study.runs] == ["failed", *["converged"] * 3] * 2
    assert [run.placement for run in study.runs] == ["process"] * 4 + ["actors"] * 4
    for alone, apart in zip(study.runs[1:4], study.runs[5:], strict=True):
        assert apart.error == pytest.approx(alone.error, abs=1e-5)
        assert apart.bytes > 0 and apart.staleness > 0 and 0 < apart.waiting_share < 1
        assert (apart.detail.busy.sum(axis=1) > 0).tolist() == [True, True]
    assert study.runs[5].updates == study.runs[1].updates


def test_the_command_calibrates_on_real_actors_and_keeps_the_delays_that_are_given(command, monkeypatch):
    studies = []
    monkeypatch.setattr(Study, "save", lambda study, _: studies.append(study))
    words = "ising --size 12 --seeds 1 --schedules synchronous --shards 2,5 --no-exact --simulate --calibrate actors"
    assert command(words + " --latency 1") == 0
    (study,) = studies
    assert study.cluster.latency == 1 and 1e-4 < study.cluster.command_time < 1 and study.cluster.jitter == 0
    assert [(run.placement, run.converged) for run in study.runs] == [("simulated", True)] * 2
    assert all(run.seconds > run.rounds for run in study.runs)


@pytest.mark.filterwarnings("error")
def test_a_report_of_runs_that_have_nothing_to_update(tmp_path):
    study = Study(raybp.generate.ising(3, field=0), "residual", cluster=raybp.SimulatedCluster(1)).run()
    assert (study.runs[0].converged, study.runs[0].updates) == (True, 0)
    assert "1/1" in study.save(tmp_path).read_text()
