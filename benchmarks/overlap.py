"""What shards gain by working while their envelopes travel, on two hosts of the rig with a slow link between them.

sudo python benchmarks/overlap.py [--size 1400] [--delay 2]
"""

import argparse
import sys
from pathlib import Path

from common import best_of

import raybp
from raybp.runtime.run import Run
from raybp.runtime.shard import command

sys.path.append(str(Path(__file__).parents[1] / "cluster"))
from rig import DELAY_TOOLS, TOOLS, Rig, obstacle

ROUNDS = 100


def switch(shard, mail) -> None:
    """Turn the overlap off, or on again."""
    backend = shard.backend
    backend._split, shard.split = getattr(shard, "split", None), backend._split


def drive(size: int, address: str) -> None:
    model, times = raybp.generate.ising(size, seed=0), ([], [])
    with raybp.Cluster(2, address=address) as cluster:
        engine = raybp.Engine(model, schedule="synchronous", tolerance=0, max_rounds=ROUNDS, cluster=cluster)
        engine.log_z()
        for turn in range(6):
            times[turn % 2].append(best_of(2, engine.log_z)[0] / ROUNDS * 1e3)
            with Run(engine._solver.shards) as run:
                run.call(command(switch))
    working, waiting = map(min, times)
    print(
        f"A round takes {working:.1f} ms with the overlap, and {waiting:.1f} ms without: {waiting / working:.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1400, help="the side of the grid")
    parser.add_argument("--delay", type=float, default=2.0, help="milliseconds each way")
    parser.add_argument("--address", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.address:
        return drive(given.size, given.address)
    if reason := obstacle(TOOLS + DELAY_TOOLS):
        sys.exit(reason)
    with Rig(workers=1, dashboard=False) as rig:
        rig.delay(rig.workers[0], given.delay)
        script = sys.executable, Path(__file__).resolve(), "--size", given.size, "--address", rig.address
        return sys.exit(rig.head.start(*script).wait())


if __name__ == "__main__":
    main()
