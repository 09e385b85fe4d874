"""Fraud in a marketplace, from CSV files to reasons: import, fit, score, explain, and go on the next day.

    python cluster/fraud.py --edges 10000000 --workers 2 --folder fraud
    python cluster/fraud.py --dashboard http://head:8265          # Each step as a job on a cluster.

The data is made up. Users pay each other and rate shops, mostly in their own town. One user in 50 is a fraud:
those pay each other more than by chance, praise bad shops and pan good ones. A fifth of them are known, and as
many users have been cleared. One shop in 21 has been inspected. The couplings are fitted to those labels, and
propagation has to find the other frauds. No step holds all edges or all marginals.
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

import raybp

SPEC = """\
[nodes.user]
states = ["fair", "fraud"]
default_prior = [0.98, 0.02]

[nodes.shop]
states = ["good", "fair", "bad"]
default_prior = [0.6, 0.3, 0.1]

[edges.paid]
table = "payments.csv"
source = "payer"
target = "payee"
source_type = "user"
target_type = "user"
weight = "strength"

[edges.rated]
table = "ratings.csv"
source = "user_id"
target = "shop_id"
source_type = "user"
target_type = "shop"
by = "sign"
"""
# The chance of a +, by the user's state and the shop's.
PRAISE = np.array([[0.9, 0.6, 0.15], [0.25, 0.5, 0.9]])
EDGES_PER_USER, TOWN, USERS_PER_SHOP = 6, 1000, 10
FRAUD_EVERY, KNOWN_EVERY, INSPECTED_EVERY = 50, 250, 21
AWAY, RING_SHARE = 0.05, 0.6  # Of all edges, those to another town. Of a fraud's payments, those to its kind.
NEXT_DAY, EDGES_AT_ONCE = 0.001, 1_000_000
SCRAMBLE, UNSCRAMBLE = 0x9E3779B1, pow(0x9E3779B1, -1, 2**32)  # So that ids say nothing about towns.


class Outcome(NamedTuple):
    converged: bool
    precision: float  # The share of the top suspects that are frauds, known cases aside.
    updates: tuple[int, int]  # Of messages, on each day.


def ids_of(numbers: np.ndarray) -> np.ndarray:
    return numbers * SCRAMBLE % 2**32


def numbers_of(ids: Any) -> np.ndarray:
    return ids.cast(pa.uint64()).to_numpy() * np.uint64(UNSCRAMBLE) % 2**32


def is_fraud(users: np.ndarray) -> np.ndarray:
    return users % FRAUD_EVERY == FRAUD_EVERY - 1


def quality(shops: np.ndarray) -> np.ndarray:
    return np.digitize(shops % 10, [6, 9])


def pairs(random: np.random.Generator, users: int, count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield users, and others near them. A few in each town are far more popular than the rest."""
    for done in range(0, count, EDGES_AT_ONCE):
        first, elsewhere = random.integers(users, size=(2, min(EDGES_AT_ONCE, count - done)))
        towns = np.where(random.random(first.size) < AWAY, elsewhere, first) // TOWN
        yield first, towns * TOWN + (TOWN * random.random(first.size) ** 2).astype(np.int64)


def payments(random: np.random.Generator, users: int, count: int) -> Iterator[dict[str, Any]]:
    for payer, payee in pairs(random, users, count):
        in_ring = is_fraud(payer) & (random.random(payer.size) < RING_SHARE)
        payee[in_ring] += FRAUD_EVERY - 1 - payee[in_ring] % FRAUD_EVERY
        yield {
            "payer": ids_of(payer),
            "payee": ids_of(payee),
            "strength": random.integers(2, 9, payer.size) / 8,
        }


def ratings(random: np.random.Generator, users: int, count: int) -> Iterator[dict[str, Any]]:
    for user, near in pairs(random, users, count):
        shop = near // USERS_PER_SHOP
        praised = random.random(user.size) < PRAISE[is_fraud(user).astype(int), quality(shop)]
        yield {"user_id": ids_of(user), "shop_id": ids_of(shop), "sign": pc.if_else(praised, "+", "-")}


def labels(users: int) -> Iterator[dict[str, Any]]:
    frauds, shops = (
        np.arange(FRAUD_EVERY - 1, users, KNOWN_EVERY),
        np.arange(0, users // USERS_PER_SHOP, INSPECTED_EVERY),
    )
    for kind, numbers, states in (
        ("user", frauds, np.full(frauds.size, "fraud")),
        ("user", frauds + KNOWN_EVERY // 2, np.full(frauds.size, "fair")),
        ("shop", shops, np.array(["good", "fair", "bad"])[quality(shops)]),
    ):
        yield {"type": np.full(numbers.size, kind), "id": ids_of(numbers), "state": states}


def write_csv(path: Path, blocks: Any) -> None:
    with path.open("wb") as file:
        for number, block in enumerate(blocks):
            pyarrow.csv.write_csv(
                pa.table(block),
                file,
                pyarrow.csv.WriteOptions(include_header=not number, quoting_style="none"),
            )


def write_files(folder: Path, edges: int, seed: int = 0) -> None:
    random, users = np.random.default_rng(seed), max(edges // EDGES_PER_USER // TOWN, 1) * TOWN
    folder.mkdir(exist_ok=True)
    (folder / "market.toml").write_text(SPEC)
    write_csv(folder / "payments.csv", payments(random, users, edges // 2))
    write_csv(folder / "ratings.csv", ratings(random, users, edges // 2))
    write_csv(folder / "tuesday.csv", payments(random, users, max(int(edges * NEXT_DAY), 1)))
    write_csv(folder / "known.csv", labels(users))


def top_suspects(post: Any) -> pa.Table:
    """Keep the best so far while reading the result a part at a time."""
    best, count = None, max(len(post) // (4 * FRAUD_EVERY), 1)
    for table in post.tables():
        table = table.filter(pc.equal(table["state"], "fraud"))
        table = table.filter(numbers_of(table["id"]) % KNOWN_EVERY != FRAUD_EVERY - 1)
        best = pa.concat_tables([table] if best is None else [best, table])
        best = best.take(pc.select_k_unstable(best, count, [("probability", "descending")]))
    return best


def in_this_program(folder: Path, cluster: Any) -> Iterator[Any]:
    """Yield each day's marginals."""
    known = {"evidence": folder / "known.csv", "unknown": "drop", "keep_messages": True}
    model = raybp.import_graph(folder / "market.toml", folder / "market.raybp", cluster=cluster)
    print(model, *model.report.notes, sep="\n")
    store = folder / "market.raybp"  # The fitted store takes the place of the one without couplings.
    fit = raybp.fit(model, folder / "known.csv", unknown="drop", output=store, cluster=cluster)
    print(fit, fit.couplings, sep="\n")
    model = fit.model
    with raybp.Engine(model, tolerance=1e-5, cluster=cluster) as engine:
        print(engine.plan())
        yield engine.marginals(output=folder / "monday.parquet", **known)
    model = model.update(edges={"paid": folder / "tuesday.csv"}, cluster=cluster)
    with raybp.Engine(model, warm_start=folder / "monday.parquet", tolerance=1e-5, cluster=cluster) as engine:
        yield engine.marginals(output=folder / "tuesday.parquet", **known)


def as_jobs(folder: Path, dashboard: str, installed: bool) -> Iterator[Any]:
    """Yield Tuesday's marginals. The store and Monday's messages stay on the cluster."""
    score = ["marginals", "head:market.raybp", "--evidence-file", folder / "known.csv", "--unknown", "drop"]
    score += ["--keep-messages", "--tolerance", "1e-5"]
    fetched = folder / time.strftime("tuesday-%H%M%S.parquet")  # A fetch replaces no folder.
    for words in (
        ["import-graph", folder / "market.toml", "-o", "head:market.raybp"],
        ["fit", "head:market.raybp", folder / "known.csv", "--unknown", "drop", "-o", "head:market.raybp"],
        [*score, "-o", "head:monday.parquet"],
        ["update", "head:market.raybp", "--edges", f"paid={folder / 'tuesday.csv'}"],
        [*score, "--warm-start", "head:monday.parquet", "-o", fetched],
    ):
        job = raybp.jobs.submit(words, dashboard, installed=installed)
        print(*job.follow(), sep="\n", flush=True)
        job.fetch()  # Raises if it failed.
    yield raybp.load(fetched)


def report(days: Iterator[Any], folder: Path) -> Outcome:
    start, updates = time.perf_counter(), []
    for post in days:
        suspects = top_suspects(post)
        precision = float(is_fraud(numbers_of(suspects["id"])).mean())
        updates.append(post.stats.updates)
        print(
            f"[{time.perf_counter() - start:.1f} s] {Path(post.path).name}: {post.quality}, after {updates[-1]:,} "
            f"updates. Of the top {len(suspects):,} new suspects, {precision:.1%} are frauds; by chance, "
            f"{1 / FRAUD_EVERY:.1%} would be.",
            flush=True,
        )
    reasons = post.explain(suspects["variable"][len(suspects) // 2].as_py())
    reasons.draw(folder / "why.svg")
    print(reasons.strongest(8))
    return Outcome(post.converged, precision, (updates[0], updates[-1]))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--edges", type=int, default=1_000_000, help="to make up (default: %(default)s)")
    parser.add_argument(
        "--folder", type=Path, default=Path("fraud"), help="for all files (default: %(default)s)"
    )
    parser.add_argument("--workers", type=int, help="Ray actors (default: one per core, or per node)")
    parser.add_argument("--address", help="a Ray cluster's head, or auto (default: a private local Ray)")
    parser.add_argument("--dashboard", help="submit each step as a job to the cluster with this dashboard")
    parser.add_argument("--installed", action="store_true", help="the jobs use the cluster's own raybp")
    given = parser.parse_args()
    write_files(given.folder, given.edges)
    if given.dashboard:
        report(as_jobs(given.folder, given.dashboard, given.installed), given.folder)
        return
    with raybp.Cluster(given.workers, address=given.address) as cluster:
        report(in_this_program(given.folder, cluster), given.folder)


if __name__ == "__main__":
    main()
