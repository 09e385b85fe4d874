"""The simulated network, and what it shows of asynchronous runs."""

import os
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_allclose
from plug_ins import Backwards, Returns

import raybp
from raybp.runtime.shard import Shard
from raybp.schedules import LOOPY_SCHEDULES

pytestmark = pytest.mark.filterwarnings("ignore::raybp.ApproximationWarning")

WRITE_TRACES = """
import sys
import raybp

def write_traces(path, seed):
    graph = raybp.generate.power_law(40, seed=1)
    graph.add_variable("named", ["a", "b"])
    graph.add_factor(["named", 0], [[1, 2], [3, 1]])
    network = raybp.SimulatedCluster(5, jitter=2, reordering=0.3, stragglers={1: 4}, seed=seed)
    written = b""
    for schedule in (None, "synchronous", "random", "residual", "asynchronous"):
        engine = raybp.Engine(graph, schedule=schedule, max_rounds=3, trace="messages", cluster=network)
        trace = engine.marginals().trace
        for suffix in (".json", ".csv"):
            trace.save(path + suffix)
            with open(path + suffix, "rb") as saved:
                written += saved.read()
    return written
"""


def test_one_seed_gives_one_trace_in_any_process(tmp_path):
    names, path = {}, str(tmp_path / "trace")
    exec(WRITE_TRACES, names)
    here = names["write_traces"](path, 7)
    assert here != names["write_traces"](path, 8)
    for hash_seed in ("1", "2"):
        script = WRITE_TRACES + "sys.stdout.buffer.write(write_traces(sys.argv[1], 7))"
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        there = subprocess.run([sys.executable, "-c", script, path], env=environment, capture_output=True)
        assert there.stdout == here, there.stderr


@pytest.mark.parametrize("schedule", ["synchronous", "residual", "asynchronous"])
def test_a_run_depends_neither_on_earlier_queries_nor_on_tracing(schedule):
    grid, options = raybp.generate.ising(8), {"cluster": raybp.SimulatedCluster(4, reordering=0.3)}
    engine = raybp.Engine(grid, schedule=schedule, trace=True, **options)
    first = engine.marginals()
    engine.most_probable(evidence={3: 1})
    assert engine.marginals().trace.to_chrome() == first.trace.to_chrome()
    assert raybp.Engine(grid, schedule=schedule, **options).marginals().stats == first.stats
    assert first.stats.simulated and first.trace.simulated


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("schedule", [None, *LOOPY_SCHEDULES, Backwards])
def test_no_kind_of_trace_changes_a_time(schedule, shards):
    grid, network = raybp.generate.ising(6, spread=0.8), raybp.SimulatedCluster(shards, jitter=1)
    for limit in (None, 0.01):
        options = {
            "method": "bp",
            "schedule": schedule,
            "tolerance": 1e-3,
            "time_limit": limit,
            "cluster": network,
        }
        plain, *traced = (
            raybp.Engine(grid, trace=level, **options).log_z().stats for level in (False, True, "messages")
        )
        assert traced == [plain, plain]


def test_each_schedule_has_its_own_cost():
    def per_update(schedule, **network):
        cluster = raybp.SimulatedCluster(1, latency=0, **network)
        options = {"schedule": schedule, "tolerance": 0, "max_rounds": 3, "cluster": cluster}
        stats = raybp.Engine(raybp.generate.ising(40, spread=0.5), **options).log_z().stats
        return stats.seconds / stats.updates

    assert per_update("residual") > 2 * per_update("sequential") > 4 * per_update("synchronous")
    assert per_update("residual", costs={"residual": (0, 2.0), "sequential": (0, 9.0)}) == pytest.approx(
        2, rel=1e-4
    )


def test_calibrating_finds_what_a_schedule_takes(monkeypatch):
    """The processor's clock moves only when the schedule selects: by a millisecond for each message."""
    clock = [0.0]
    monkeypatch.setattr("time.thread_time", lambda: clock[0])

    def select(messages):
        clock[0] += 1e-3 * messages.count
        return range(messages.count)

    schedule, network = Returns(select), raybp.SimulatedCluster(1, latency=0)
    calibrated = raybp.study.calibrate(raybp.generate.ising(4), schedule, network)
    assert calibrated.costs["Returns"] == pytest.approx((0, 1e-3))
    stats = raybp.Engine(raybp.generate.ising(7), schedule=schedule, cluster=calibrated).marginals().stats
    assert stats.seconds == pytest.approx(1e-3 * stats.updates)
    study = raybp.study.Study(
        raybp.generate.ising(5),
        [schedule, Returns(lambda m: range(m.count))],
        cluster=network,
        calibrate=True,
    )
    slow, free = study.run().runs
    assert (slow.seconds, free.seconds) == pytest.approx((1e-3 * slow.updates, 0))


def test_time_is_what_the_options_say():
    def run(**network):
        cluster = raybp.SimulatedCluster(2, **{"jitter": 0, "latency": 0, "envelope_time": 0} | network)
        options = {"schedule": "synchronous", "tolerance": 0, "max_rounds": 10, "trace": True}
        return raybp.Engine(raybp.generate.ising(6, torus=True), cluster=cluster, **options).marginals()

    post = run(update_time=1.0)
    assert sum(post.trace.rounds[-1].busy) == pytest.approx(post.stats.updates)
    slowed = run(update_time=1.0, stragglers={1: 5}).trace.rounds[-1]
    assert_allclose(slowed.busy, np.multiply(post.trace.rounds[-1].busy, [1, 5]))
    assert slowed.time == pytest.approx(slowed.busy[1], rel=1e-3)

    far = run(latency=2.0, bandwidth=100.0, update_time=1e-12)
    assert_allclose([d.received - d.sent - d.bytes / 100 for d in far.trace.deliveries], 2.0)
    assert far.stats.bytes == sum(each.bytes for each in far.trace.deliveries)
    assert far.trace.staleness == pytest.approx(2 + far.stats.bytes / 100 / len(far.trace.deliveries))


def test_two_shards_check_convergence_side_by_side():
    """A home's answer to its mirrors must leave before it goes on to its own share of the check."""
    sent, step = [], Shard.step

    def noting(shard):
        outgoing = step(shard)
        sent.extend(shard.work or shard.done for each in outgoing if each.phase == "scatter")
        return outgoing

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Shard, "step", noting)
        raybp.Engine(raybp.generate.ising(8), method="bp", cluster=raybp.SimulatedCluster(2)).marginals()
    assert sent and not any(sent)


@pytest.mark.parametrize(("latency", "trips"), [(1.0, 3), (1e-3, 1)])
def test_two_shards_exchange_in_one_crossing(latency, trips):
    """Rounds that take long each need a command and its answer. Quick ones share them, as on real actors."""

    def seconds(rounds):
        cluster = raybp.SimulatedCluster(2, latency=latency, jitter=0, update_time=1e-12, envelope_time=0)
        options = {"schedule": "synchronous", "tolerance": 0, "max_rounds": rounds, "cluster": cluster}
        return raybp.Engine(raybp.generate.ising(6, torus=True), **options).marginals().stats.seconds

    assert seconds(11) - seconds(1) == pytest.approx(10 * trips * latency, rel=0.01)


def test_reordering_changes_the_order_of_arrival_but_not_a_synchronous_answer():
    def run(**network):
        cluster = raybp.SimulatedCluster(6, jitter=0, **network)
        return raybp.Engine(
            raybp.generate.ising(8), schedule="synchronous", trace=True, cluster=cluster
        ).marginals()

    calm, stormy = run(), run(reordering=0.5, stragglers={2: 30})
    assert (calm.flat == stormy.flat).all()
    assert [d.source for d in calm.trace.deliveries] != [d.source for d in stormy.trace.deliveries]


class Sweeps:
    """Always has work, so any wait is the engine's doing."""

    def __init__(self, asynchronous):
        self.asynchronous = asynchronous

    def select(self, messages):
        return range(messages.count)


@pytest.mark.parametrize("schedule", ["asynchronous", "residual", "splash", Sweeps(True), Sweeps(False)])
def test_a_straggler_holds_up_only_shards_that_share_a_barrier(schedule):
    """Count what the other shards get done while the slow one is at its first step of updates."""
    network = raybp.SimulatedCluster(3, stragglers={0: 2000}, update_time=1e-4, envelope_time=0)
    engine = raybp.Engine(
        raybp.generate.ising(12), schedule=schedule, max_rounds=6, trace="messages", cluster=network
    )
    updates = [sent for sent in engine.marginals().trace.messages if sent.ends[0] < 0]
    first_of_straggler = min(sent.time for sent in updates if sent.shard == 0)
    for shard in (1, 2):
        early = [sent.ends for sent in updates if sent.shard == shard and sent.time < first_of_straggler]
        rounds = len(early) / len(set(early))
        assert rounds > 2 if getattr(schedule, "asynchronous", True) else rounds == 1


@pytest.mark.parametrize("schedule", ["asynchronous", "residual", Sweeps(True)])
def test_a_link_holds_one_push_at_most(schedule, monkeypatch):
    unread, pushes, step = Counter(), Counter(), Shard.step

    def watched_step(shard):
        before = list(shard.mail.inbox)
        sent = step(shard)
        for envelope, change in [
            *((e, -1) for e in before if e not in shard.mail.inbox),
            *((e, 1) for e in sent),
        ]:
            if envelope.phase == "push":
                link = (envelope.run, envelope.source, envelope.target)
                unread[link] += change
                pushes[link] += change > 0
                assert unread[link] in (0, 1)
        return sent

    monkeypatch.setattr(Shard, "step", watched_step)
    grid = raybp.generate.ising(16, spread=0.7)
    network = raybp.SimulatedCluster(5, jitter=3, reordering=0.4, stragglers={0: 50}, update_time=1e-6)
    post = raybp.Engine(grid, schedule=schedule, cluster=network).marginals()
    assert post.converged and max(pushes.values()) > 5
    assert_allclose(post.flat, raybp.Engine(grid, schedule="sequential").marginals().flat, atol=1e-5)


def test_hundreds_of_shards():
    grid = raybp.generate.ising(30, spread=0.3)
    post = raybp.Engine(
        grid, schedule="asynchronous", tolerance=1e-3, cluster=raybp.SimulatedCluster(200)
    ).marginals()
    assert post.converged and post.stats.actors == 200
    assert_allclose(post.flat, raybp.Engine(grid, schedule="sequential").marginals().flat, atol=2e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"workers": 0},
        {"workers": 10**6},
        {"latency": -1},
        {"jitter": float("nan")},
        {"reordering": 1.5},
        {"bandwidth": 0},
        {"update_time": 0},
        {"seed": -1},
        {"command_time": 0},
        {"costs": {"residual": 1e-7}},
        {"costs": {"residual": (0, -1)}},
        {"update_time": 1, "costs": {"residual": (0, 1)}},
        {"stragglers": [0]},
        {"stragglers": {2: 5}},
        {"stragglers": {0: 0.5}},
    ],
)
def test_a_network_that_cannot_exist_is_refused(options):
    with pytest.raises(raybp.InputError, match=next(iter(options)).rstrip("s")):
        raybp.SimulatedCluster(**options)
