"""Seeded faults on three hosts of the rig, and the cost of snapshots and checkpoints.

    sudo python benchmarks/faults.py trials [--count 22] [--seed 0] [--patience 5]
    python benchmarks/faults.py overhead [--size 1000] [--seconds 15]

A trial passes if it ends in time with the answer that one undisturbed process gives.
"""

import argparse
import json
import logging
import random
import select
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from common import timed, verdict

import raybp

sys.path.append(str(Path(__file__).parents[1] / "cluster"))
from rig import DELAY_TOOLS, Host, Rig, obstacle, wait_until

TRIAL_SECONDS = 300
ACTOR = "ray::ShardActor"
# Heavy damping keeps the synchronous runs far from their fixed point, so a round too few or too many shows.
METHODS = {
    "synchronous": {"schedule": "synchronous", "damping": 0.95, "tolerance": 0, "max_rounds": 120},
    "residual": {"schedule": "residual", "tolerance": 1e-9},
    "junction-tree": {"method": "junction-tree"},
}
ALLOWED = {"synchronous": 1e-9, "residual": 1e-6, "junction-tree": 1e-9, "job": 1e-9}
JOB_ROUNDS = {"schedule": "synchronous", "damping": 0.998, "tolerance": 0, "max_rounds": 800}
FAULTS = (
    "kill actor",
    "cut link",
    "kill driver",
    "freeze actor",
    "kill host",
    "cut briefly",
    "freeze host",
    "cut host",
    "drain host",
)
_LOSE_A_NODE = ("kill host", "freeze host", "cut host", "drain host")


@dataclass(frozen=True)
class Trial:
    fault: str
    method: str
    seed: int
    patience: float = 5.0

    def model(self) -> raybp.FactorGraph:
        return raybp.generate.ising(12 if self.method == "junction-tree" else 40, spread=0.6, seed=self.seed)


@dataclass(frozen=True)
class Outcome:
    error: float  # The largest difference from the undisturbed marginals.
    recoveries: int
    resumed: bool  # From saved messages, not from the start.
    passed: bool


def plan(count: int, seed: int, patience: float) -> list[Trial]:
    trials = [(fault, "synchronous") for fault in FAULTS] + [("kill host", "job"), ("kill driver", "job")]
    trials += [(fault, "junction-tree") for fault in ("kill actor", "cut link", "freeze actor", "kill host")]
    trials += [(fault, "residual") for fault in ("kill actor", "cut link", "freeze actor", "kill driver")]
    trials += [("drain host", method) for method in ("junction-tree", "residual", "job")]
    return [Trial(*trials[i % len(trials)], seed + i, patience) for i in range(count)]


def drive(trial: Trial, address: str) -> None:
    """Be the driver, on the head. Say when to strike, run on, and do not end before the blow has landed."""
    at, asked, landed = random.Random(trial.seed).randrange(50, 90), False, False

    def cue(wait: bool) -> None:
        nonlocal asked, landed
        if not asked:
            print("strike", flush=True)
        asked = True
        landed = landed or bool(select.select([sys.stdin], [], [], None if wait else 0)[0])

    def each_round(progress) -> None:
        if trial.method == "residual":
            cue(wait=True)
        elif trial.method == "synchronous" and progress.rounds >= at:
            cue(wait=progress.rounds >= at + 20)
        elif trial.method == "synchronous" and not asked:
            time.sleep(0.03)  # A long run, at little cost.

    folder = f"checkpoint{trial.seed}" if trial.fault == "kill driver" else None
    with raybp.Cluster(3, address=address, patience=trial.patience) as cluster:
        wait_until(lambda: len(cluster.nodes()) == 3, 90, "Ray to forget the hosts of the last trial")
        options = METHODS[trial.method]
        engine = raybp.Engine(
            trial.model(), cluster=cluster, callback=each_round, checkpoint=folder, **options
        )
        results = [engine.marginals()]
        while not landed:  # An exact query is short, so ask again and again.
            cue(wait=False)
            results.append(engine.marginals())
        hosts = [node["NodeManagerAddress"] for node in engine._solver.shards.runner._pool.nodes.values()]
    answers = {"marginals": [each.flat.tolist() for each in results], "hosts": hosts}
    print(json.dumps(answers | {"recoveries": sum(each.stats.recoveries for each in results)}))


def strike(rig: Rig, trial: Trial, driver: str) -> Host:
    chance = random.Random(trial.seed)
    host = chance.choice(rig.hosts if "actor" in trial.fault else rig.workers)
    time.sleep(chance.uniform(0, 0.05))
    match trial.fault:
        case "kill actor" | "freeze actor":
            assert host.signal(signal.SIGKILL if "kill" in trial.fault else signal.SIGSTOP, ACTOR)
        case "kill host":
            host.kill()
        case "freeze host":
            host.signal(signal.SIGSTOP)
        case "cut host":
            rig.cut(host)
        case "drain host":
            rig.drain(host)
            time.sleep(1.5)  # The driver looks for notices once a second.
        case "cut link":
            rig.cut(*rig.workers)
        case "cut briefly":
            rig.cut(host)
            time.sleep(trial.patience / 3)
            rig.heal()
        case "kill driver":
            assert rig.head.signal(signal.SIGKILL, driver)
    return host


def repair(rig: Rig, trial: Trial, host: Host) -> None:
    if trial.fault in _LOSE_A_NODE:
        host.kill()
    rig.heal()
    for each in rig.hosts:
        each.signal(signal.SIGKILL, ACTOR)
    if trial.fault in _LOSE_A_NODE:
        rig.start_ray(host)


def _driven(rig: Rig, trial: Trial) -> tuple[Host, list, int, str]:
    command = [sys.executable, Path(__file__).resolve(), "drive", json.dumps(asdict(trial)), rig.address]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    driver = rig.head.start(*command, **pipes)
    if not select.select([driver.stdout], [], [], TRIAL_SECONDS)[0] or driver.stdout.readline() != "strike\n":
        raise RuntimeError(f"The driver failed before the fault: {driver.communicate(timeout=10)}")
    host = strike(rig, trial, " drive ")
    if trial.fault == "kill driver":
        driver.communicate(timeout=TRIAL_SECONDS)
        driver = rig.head.start(*command, **pipes)
    printed, log = driver.communicate("landed\n", timeout=TRIAL_SECONDS)
    if driver.returncode:
        raise RuntimeError(f"The driver failed: {log}")
    answers = json.loads(printed.splitlines()[-1])
    if trial.fault == "drain host" and host.ip in answers["hosts"]:
        raise RuntimeError(f"A shard stayed on the host that is being drained: {log}")
    return host, answers["marginals"], answers["recoveries"], log


def _submitted(rig: Rig, trial: Trial) -> tuple[Host, list, int, str]:
    raybp.save(trial.model(), rig.laptop.disk / "grid.uai")
    options = [f"--{name.replace('_', '-')}={value}" for name, value in JOB_ROUNDS.items()]
    options += [f"--checkpoint=job{trial.seed}"] * (trial.fault == "kill driver")
    command = [
        sys.executable,
        "-m",
        "raybp",
        "submit",
        "--installed",
        "--",
        "marginals",
        "grid.uai",
        "--workers=3",
        "--format=json",
    ]
    settings = {"env": {"RAYBP_PATIENCE": str(trial.patience)}, "stdout": subprocess.PIPE}
    log = rig.laptop.disk / "log"
    with log.open("w") as errors:
        job = rig.laptop.start(*command, *options, stderr=errors, **settings)
        wait_until(lambda: "bp: round" in log.read_text(), TRIAL_SECONDS, "progress")
        if trial.fault == "kill driver":
            saved = rig.head.disk / "raybp-checkpoints" / f"job{trial.seed}" / "progress.checkpoint"
            wait_until(lambda: saved.stat().st_size > 10_000, TRIAL_SECONDS, "a checkpoint")
        host = strike(rig, trial, "-m raybp marginals")
        if trial.fault == "kill driver":
            job.communicate(timeout=TRIAL_SECONDS)
            job = rig.laptop.start(*command, *options, stderr=errors, **settings)
        printed, _ = job.communicate(timeout=TRIAL_SECONDS)
    if not printed:
        raise RuntimeError(f"The job failed: {log.read_text()}")
    result = json.loads(printed)
    flat = [p for states in result["marginals"].values() for p in states.values()]
    return host, [flat], result["stats"]["recoveries"], log.read_text()


def run_trial(rig: Rig, trial: Trial, repairing: bool = True) -> Outcome:
    options = JOB_ROUNDS if trial.method == "job" else METHODS[trial.method]
    expected = raybp.Engine(trial.model(), **options).marginals().flat
    host, answers, recoveries, log = (_submitted if trial.method == "job" else _driven)(rig, trial)
    if repairing:
        repair(rig, trial, host)
    error, resumed = float(np.abs(np.array(answers) - expected).max()), "Resuming from round" in log
    between_queries = (trial.fault, trial.method) == ("drain host", "junction-tree")  # Shards then just move.
    felt = recoveries > 0 or trial.fault in ("cut briefly", "kill driver") or between_queries
    saved = resumed or trial.method != "synchronous" or not (recoveries or trial.fault == "kill driver")
    return Outcome(error, recoveries, resumed, error <= ALLOWED[trial.method] and felt and saved)


def trials(count: int, seed: int, patience: float) -> bool:
    if reason := obstacle():
        sys.exit(reason)
    passed = 0
    with Rig(workers=2) as rig:
        if not obstacle(DELAY_TOOLS):
            rig.delay(rig.workers[1], 1, 0.5)
        print(
            f"{'seed':>4}  {'fault':14}{'method':15}{'error':>8}{'recoveries':>12}{'resumed':>9}{'seconds':>9}"
        )
        for trial in plan(count, seed, patience):
            seconds, outcome = timed(lambda trial=trial: run_trial(rig, trial))
            passed += outcome.passed
            print(
                f"{trial.seed:4}  {trial.fault:14}{trial.method:15}{outcome.error:8.0e}{outcome.recoveries:12}"
                f"{outcome.resumed!s:>9}{seconds:9.0f}  {'' if outcome.passed else 'FAILED'}",
                flush=True,
            )
    print(f"{passed} of {count} trials passed. Target: all of at least 20: {verdict(passed == count >= 20)}")
    return passed == count


class Saves(logging.Handler):
    """Collects the seconds that each snapshot or checkpoint took."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds: list[float] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.seconds += [record.args[1]] if str(record.msg).startswith("Saved") else []


def overhead(size: int, seconds: float) -> bool:
    model, saves, met = raybp.generate.ising(size), Saves(), True
    logging.getLogger("raybp").addHandler(saves)
    logging.getLogger("raybp").setLevel(logging.DEBUG)
    options = {"schedule": "synchronous", "tolerance": 0, "max_rounds": 10**9, "time_limit": seconds}
    raybp.Engine(raybp.generate.ising(100), **options | {"max_rounds": 2}).marginals()
    with tempfile.TemporaryDirectory() as folder, raybp.Cluster(2) as cluster:
        for name, where in {
            "checkpoints in one process": {"checkpoint": Path(folder, "alone")},
            "snapshots on 2 actors": {"cluster": cluster},
            "checkpoints from 2 actors": {"cluster": cluster, "checkpoint": Path(folder, "actors")},
        }.items():
            saves.seconds.clear()
            with raybp.Engine(model, **options, **where) as engine:
                stats = engine.marginals().stats
            share = sum(saves.seconds) / stats.seconds
            met &= share < 0.1
            print(
                f"{name}: {len(saves.seconds)} saves of {2 * 2 * size * (size - 1):,} messages in {stats.rounds:,} "
                f"rounds take {share:.1%} of {stats.seconds:.0f} s. Target: under 10%: {verdict(share < 0.1)}"
            )
    return met


def main() -> None:
    warnings.simplefilter("ignore", raybp.ApproximationWarning)
    if sys.argv[1:2] == ["drive"]:
        return drive(Trial(**json.loads(sys.argv[2])), sys.argv[3])
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["trials", "overhead"])
    for name, default in {"count": 22, "seed": 0, "patience": 5.0, "size": 1000, "seconds": 15.0}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    given = parser.parse_args()
    if given.what == "trials":
        sys.exit(not trials(given.count, given.seed, given.patience))
    sys.exit(not overhead(given.size, given.seconds))


if __name__ == "__main__":
    main()
