"""Checkpoints and retries, in process and on simulated shards. tests/test_cluster*.py use real actors."""

import errno
import logging
import os
import subprocess
import sys
import zlib
from dataclasses import dataclass, field

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import raybp
from raybp.errors import ActorLostError, CheckpointError
from raybp.runtime import checkpoint, runner
from raybp.runtime.shard import Command, Envelope, Shard

pytestmark = pytest.mark.filterwarnings("ignore::raybp.ApproximationWarning")

GRID = raybp.generate.ising(8, seed=1)
ROUNDS = {"schedule": "synchronous", "damping": 0.8, "tolerance": 0, "max_rounds": 30}


class Crash(Exception):
    pass


def crash_at(rounds):
    def callback(progress):
        if progress.rounds >= rounds:
            raise Crash

    return callback


@pytest.fixture
def saved(tmp_path):
    """The file that a run leaves when it is stopped at round 10."""
    raybp.Engine(GRID, checkpoint=tmp_path, callback=lambda p: p.rounds >= 10, **ROUNDS).marginals()
    return tmp_path / checkpoint.FILE_NAME


@pytest.mark.parametrize("workers", [None, 3])
@pytest.mark.parametrize(
    "model",
    [
        GRID,
        raybp.generate.ising(80, seed=2),
        raybp.generate.ising(80, coupling=45.0, seed=2),
        raybp.generate.potts(6, 3, seed=3),
        raybp.generate.ldpc(48, seed=4),
    ],
    ids=["small", "pairs", "strong pairs", "potts", "zeros"],
)
def test_a_crashed_run_resumes_to_the_undisturbed_answer(tmp_path, every_round, monkeypatch, model, workers):
    monkeypatch.setattr(runner, "_VALUES_IN_FLIGHT", model.factor_count // 2)
    monkeypatch.setattr(runner, "_LEAST_PIECE", 1)
    options = ROUNDS | {"cluster": workers and raybp.SimulatedCluster(workers)}
    expected = raybp.Engine(model, **options).marginals(evidence={0: 0})
    with pytest.raises(Crash):
        raybp.Engine(model, checkpoint=tmp_path, callback=crash_at(20), **options).marginals(evidence={0: 0})
    seen = []
    engine = raybp.Engine(model, checkpoint=tmp_path, callback=lambda p: seen.append(p.rounds), **options)
    resumed = engine.marginals(evidence={0: 0})
    assert min(seen) == 20
    assert_allclose(resumed.flat, expected.flat, atol=1e-12)
    assert resumed.log_z == pytest.approx(expected.log_z, rel=1e-12)
    assert (resumed.stats.rounds, resumed.stats.updates) == (30, expected.stats.updates)


@pytest.mark.parametrize("schedule", [None, "sequential", "residual", "asynchronous", "random"])
@pytest.mark.parametrize("workers", [None, 2])
def test_every_kind_of_schedule_resumes_and_converges(tmp_path, every_round, caplog, schedule, workers):
    options = {"method": "bp", "schedule": schedule, "damping": 0.5, "tolerance": 1e-10}
    options["cluster"] = workers and raybp.SimulatedCluster(workers)
    expected = raybp.Engine(GRID, **options).marginals()
    with pytest.raises(Crash):
        raybp.Engine(GRID, checkpoint=tmp_path, callback=crash_at(12), **options).marginals()
    resumed = raybp.Engine(GRID, checkpoint=tmp_path, **options).marginals()
    assert "Resuming from round" in caplog.text
    assert resumed.converged
    assert_allclose(resumed.flat, expected.flat, atol=1e-8)


def test_map_resumes_and_its_probability_needs_no_other_folder(tmp_path, every_round):
    options = {"schedule": "synchronous", "damping": 0.5, "cluster": raybp.SimulatedCluster(2)}
    expected = raybp.Engine(GRID, **options).most_probable()
    with pytest.raises(Crash):
        raybp.Engine(GRID, checkpoint=tmp_path, callback=crash_at(5), **options).most_probable()
    engine = raybp.Engine(GRID, checkpoint=tmp_path, **options)
    best = engine.most_probable()
    assert best.assignment == expected.assignment
    assert best.log_probability == pytest.approx(expected.log_probability)


@pytest.mark.parametrize("coupling", [0.4, 45.0])
def test_saving_changes_no_bit_of_a_run(tmp_path, every_round, coupling):
    model = raybp.generate.ising(80, coupling=coupling, seed=2)
    options = ROUNDS | {"callback": lambda _: False}
    saving = raybp.Engine(model, checkpoint=tmp_path, **options).marginals()
    assert_array_equal(saving.flat, raybp.Engine(model, **options).marginals().flat)


def test_a_stored_model_resumes(tmp_path, every_round, caplog):
    stored = raybp.generate.to_store("ising", tmp_path / "grid.raybp", size=8, parts=3)
    options = ROUNDS | {"cluster": raybp.SimulatedCluster(2)}
    expected = raybp.Engine(stored, **options).log_z()
    with pytest.raises(Crash):
        raybp.Engine(stored, checkpoint=tmp_path / "saved", callback=crash_at(20), **options).log_z()
    resumed = raybp.Engine(stored, checkpoint=tmp_path / "saved", **options).log_z()
    assert [record.getMessage() for record in caplog.records] == ["Resuming from round 19."]
    assert resumed.value == pytest.approx(expected.value, rel=1e-13)


def test_a_finished_run_answers_again_without_a_round(tmp_path):
    first = raybp.Engine(GRID, method="bp", checkpoint=tmp_path).marginals()
    again = raybp.Engine(GRID, method="bp", checkpoint=tmp_path, callback=crash_at(0)).marginals()
    assert again.converged and again.stats.updates == first.stats.updates
    assert_allclose(again.flat, first.flat, atol=1e-14)


def test_more_rounds_go_on_from_a_run_that_ran_out(tmp_path, caplog):
    raybp.Engine(GRID, checkpoint=tmp_path, **ROUNDS | {"max_rounds": 12}).marginals()
    longer = raybp.Engine(GRID, checkpoint=tmp_path, **ROUNDS).marginals()
    assert "Resuming from round 12." in caplog.text
    assert_allclose(longer.flat, raybp.Engine(GRID, **ROUNDS).marginals().flat, atol=1e-12)


def test_an_engines_later_queries_neither_use_nor_harm_the_first_checkpoint(tmp_path, every_round, caplog):
    def script(engine):
        return [engine.marginals(evidence={0: state}).flat for state in (0, 1)]

    expected = script(raybp.Engine(GRID, **ROUNDS))
    for resumed in (0, 2):
        assert_allclose(script(raybp.Engine(GRID, checkpoint=tmp_path, **ROUNDS)), expected, atol=1e-12)
        assert caplog.text.count("Resuming") == resumed


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model": raybp.generate.ising(8, seed=2)}, "another model"),
        ({"query": {"evidence": {3: 1}}}, "another evidence"),
        ({"query": {"likelihood": {3: [1, 2]}}}, "another evidence"),
        ({"ask": "most_probable"}, r"another question \(marginals, not map\)"),
        ({"damping": 0.5}, r"another damping \(0.8, not 0.5\)"),
        ({"schedule": "sequential"}, "another schedule"),
        ({"tolerance": 1e-3}, "another tolerance"),
        ({"seed": 1}, "another seed"),
        ({"cluster": raybp.SimulatedCluster(2)}, r"another number of workers \(1, not 2\)"),
        ({"max_rounds": 5}, "at round 10, past the limit of 5"),
    ],
)
def test_a_checkpoint_of_something_else_is_refused_and_kept(saved, change, cause):
    before, options = saved.read_bytes(), ROUNDS | change
    model, query, ask = options.pop("model", GRID), options.pop("query", {}), options.pop("ask", "marginals")
    engine = raybp.Engine(model, checkpoint=saved.parent, **options)
    for _ in range(2):
        with pytest.raises(CheckpointError, match=cause):
            getattr(engine, ask)(**query)
    assert saved.read_bytes() == before


def test_any_damage_is_named_and_destroys_nothing(saved):
    whole = saved.read_bytes()
    places = range(0, len(whole), 53)
    flipped = [whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :] for at in places]
    for content in (*flipped, *(whole[:at] for at in places), whole + b"\0"):
        saved.write_bytes(content)
        with pytest.raises(CheckpointError, match="is damaged"):
            raybp.Engine(GRID, checkpoint=saved.parent, **ROUNDS).marginals()
        assert saved.read_bytes() == content


def test_a_later_format_is_refused(saved):
    saved.write_bytes(saved.read_bytes().replace(b"checkpoint 2", b"checkpoint 3", 1))
    with pytest.raises(CheckpointError, match="has format 3"):
        raybp.Engine(GRID, checkpoint=saved.parent, **ROUNDS).marginals()


def test_a_full_disk_leaves_the_last_checkpoint(saved, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(raybp.RunError, match=r"No space left on device.*unharmed"):
        raybp.Engine(GRID, checkpoint=saved.parent, **ROUNDS).marginals()
    assert list(saved.parent.iterdir()) == [saved]
    assert saved.read_bytes() == before


def test_what_a_crash_left_half_written_is_ignored_and_removed(saved):
    (saved.parent / f".0123456789ab.{saved.name}").write_bytes(b"raybp check")
    (saved.parent / "notes.txt").write_text("mine")
    raybp.Engine(GRID, checkpoint=saved.parent, **ROUNDS).marginals()
    assert sorted(path.name for path in saved.parent.iterdir()) == ["notes.txt", saved.name]


def test_the_file_is_as_documented(saved):
    version, header, body = saved.read_bytes().split(b"\n", 2)
    assert version == b"raybp checkpoint 2"
    assert int(header[:8], 16) == zlib.crc32(header[9:])
    assert int(body[-8:], 16) == zlib.crc32(body[:-8])
    assert len(body) - 8 == 8 * 2 * (2 * 8 * 7)


@pytest.mark.parametrize("folder", ["", 7, "s3://bucket/run", "file.txt"])
def test_what_is_no_folder_is_refused(tmp_path, monkeypatch, folder):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file.txt").write_text("mine")
    with pytest.raises(raybp.InputError, match="folder"):
        raybp.Engine(GRID, checkpoint=folder, **ROUNDS).marginals()
    assert (tmp_path / "file.txt").read_text() == "mine"


def test_an_exact_run_says_that_it_saves_nothing(cases, tmp_path):
    command = [sys.executable, "-m", "raybp", "logz", cases / "farm.bif", "--checkpoint", tmp_path / "saved"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stderr.count("Nothing is saved") == 1


@dataclass(frozen=True)
class Lossy(raybp.SimulatedCluster):
    """Loses its shards at the commands with these numbers."""

    losses: set = field(default_factory=set)

    def runner(self):
        simulated, commands = super().runner(), iter(range(10**6))
        run = simulated.run

        def lossy(*arguments):
            if next(commands) in self.losses:
                simulated.close()
                raise ActorLostError("An actor was lost.")
            return run(*arguments)

        simulated.run = lossy
        return simulated


@pytest.mark.parametrize("options", [{"method": "junction-tree"}, ROUNDS], ids=["exact", "loopy"])
def test_a_query_outlives_five_losses_in_a_row_but_not_six(options):
    expected = raybp.Engine(GRID, **options).marginals()
    result = raybp.Engine(GRID, cluster=Lossy(losses=set(range(5))), **options).marginals()
    assert_allclose(result.flat, expected.flat, atol=1e-12)
    assert result.stats.recoveries == 5
    engine = raybp.Engine(GRID, cluster=Lossy(losses=set(range(6))), **options)
    with pytest.raises(raybp.ClusterError, match="gives up"):
        engine.marginals()
    assert engine.marginals().stats.recoveries == 0


def test_a_run_that_gets_further_between_losses_may_have_many(tmp_path, every_round, caplog):
    caplog.set_level(logging.ERROR)
    options = ROUNDS | {"checkpoint": tmp_path, "callback": lambda _: False}
    result = raybp.Engine(GRID, cluster=Lossy(losses=set(range(12, 1000, 13))), **options).marginals()
    assert result.stats.recoveries > 5
    assert_allclose(result.flat, raybp.Engine(GRID, **ROUNDS).marginals().flat, atol=1e-12)


class Listener(Shard):
    def listen(self, mail):
        return float((yield from mail.wait_for("gather", 0, [1]))[1][0])


def test_envelopes_of_an_earlier_epoch_are_dropped():
    def envelope(epoch):
        return Envelope(epoch, "gather", 0, 1, 0, (np.array([epoch]),))

    shard = Listener(0, None)
    shard.receive(envelope(3))
    shard.start(7, Command(Listener.listen))
    shard.receive(envelope(6))
    shard.step()
    assert not shard.done
    shard.receive(envelope(7))
    shard.receive(envelope(5))
    shard.step()
    assert shard.result == 7
