"""Fraud labels spreading over a power-law graph of payments: from a CSV file to a ranked list of suspects.

    python cluster/fraud.py --edges 10000000 --workers 2 --folder fraud

The payments are made up. One account in 50 is fraudulent, those deal with each other more than by chance, and
a fifth of them are known. Propagation has to find the rest. No step holds all edges or all marginals.
"""

import argparse
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

import raybp

EDGES_PER_ACCOUNT, EXPONENT = 5, 2.5
FRAUD_EVERY, KNOWN_EVERY = 50, 250  # Of the accounts, in order of activity.
RING_SHARE = 0.6  # Of a fraudulent account's payments, those that stay among its kind.
COUPLING = "1,0.85;0.85,2.5"  # Mild, since among hubs a strong one would spread fraud to every account.
USUAL = "0.98,0.02"
EDGES_AT_ONCE = 1_000_000
SCRAMBLE, UNSCRAMBLE = 0x9E3779B1, pow(0x9E3779B1, -1, 2**32)  # So that ids say nothing about activity.


class Outcome(NamedTuple):
    converged: bool
    precision: float  # The share of the top suspects that are fraudulent, known cases aside.
    base_rate: float


def ids_of(ranks: np.ndarray) -> pa.Array:
    return pc.binary_join_element_wise("acct-", pa.array(ranks * SCRAMBLE % 2**32).cast(pa.string()), "")


def ranks_of(ids: Any) -> np.ndarray:
    numbers = pc.utf8_slice_codeunits(ids, len("acct-")).cast(pa.uint64()).to_numpy()
    return numbers * np.uint64(UNSCRAMBLE) % 2**32


def is_fraud(ranks: np.ndarray) -> np.ndarray:
    return ranks % FRAUD_EVERY == FRAUD_EVERY - 1


def write_payments(folder: Path, edges: int, seed: int = 0) -> None:
    """Write payments.csv and known.csv."""
    random = np.random.default_rng(seed)
    accounts = max(edges // EDGES_PER_ACCOUNT // KNOWN_EVERY, 1) * KNOWN_EVERY
    plain = pyarrow.csv.WriteOptions(quoting_style="none")
    schema = pa.schema({"source": pa.string(), "target": pa.string()})
    with pyarrow.csv.CSVWriter(folder / "payments.csv", schema, write_options=plain) as writer:
        for done in range(0, edges, EDGES_AT_ONCE):
            draws = random.random((3, min(EDGES_AT_ONCE, edges - done)))
            payer, payee = (accounts * draws[:2] ** ((EXPONENT - 1) / (EXPONENT - 2))).astype(np.int64)
            in_ring = is_fraud(payer) & (draws[2] < RING_SHARE)
            payee[in_ring] += FRAUD_EVERY - 1 - payee[in_ring] % FRAUD_EVERY
            writer.write(pa.table([ids_of(payer), ids_of(payee)], schema=schema))
    known = np.arange(FRAUD_EVERY - 1, accounts, KNOWN_EVERY)
    priors = {"id": ids_of(known), "honest": np.full(known.size, 0.001), "fraud": np.full(known.size, 0.999)}
    pyarrow.csv.write_csv(pa.table(priors), folder / "known.csv", plain)


def import_payments(folder: Path, cluster: Any) -> Any:
    return raybp.import_edges(
        folder / "payments.csv",
        folder / "payments.raybp",
        states=["honest", "fraud"],
        coupling=COUPLING,
        priors=folder / "known.csv",
        default_prior=USUAL,
        cluster=cluster,
    )


def top_suspects(post: Any, count: int) -> pa.Table:
    """Keep the best so far while reading the result a part at a time."""
    best = None
    for table in post.tables():
        table = table.filter(pc.equal(table["state"], "fraud"))
        table = table.filter(ranks_of(table["variable"]) % KNOWN_EVERY != FRAUD_EVERY - 1)
        best = pa.concat_tables([table] if best is None else [best, table])
        best = best.take(pc.select_k_unstable(best, count, [("probability", "descending")]))
    return best


def run(folder: Path, edges: int, cluster: Any = None) -> Outcome:
    start = time.perf_counter()

    def say(text: object) -> None:
        print(f"[{time.perf_counter() - start:6.1f} s] {text}", flush=True)

    folder.mkdir(exist_ok=True)
    write_payments(folder, edges)
    say(f"Wrote {edges:,} payments to {folder / 'payments.csv'}.")
    model = import_payments(folder, cluster)
    say("\n".join([repr(model), *model.report.notes]))
    with raybp.Engine(model, method="bp", tolerance=1e-4, cluster=cluster) as engine:
        say(f"Plan:\n{engine.plan()}")
        post = engine.marginals(output=folder / "marginals.parquet")
    say(f"{post!r}, after {post.stats.rounds} rounds.")
    suspects = top_suspects(post, max(len(post) // (4 * FRAUD_EVERY), 1))
    outcome = Outcome(post.converged, float(is_fraud(ranks_of(suspects["variable"])).mean()), 1 / FRAUD_EVERY)
    say(
        f"Of the top {len(suspects):,} new suspects, {outcome.precision:.1%} are fraudulent; "
        f"by chance, {outcome.base_rate:.1%} would be."
    )
    return outcome


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--edges", type=int, default=1_000_000, help="payments to make up (default: %(default)s)"
    )
    parser.add_argument(
        "--folder", type=Path, default=Path("fraud"), help="for all files (default: %(default)s)"
    )
    parser.add_argument("--workers", type=int, help="Ray actors (default: one per core, or per node)")
    parser.add_argument("--address", help="a Ray cluster's head, or auto (default: a private local Ray)")
    given = parser.parse_args()
    with raybp.Cluster(given.workers, address=given.address) as cluster:
        run(given.folder, given.edges, cluster)


if __name__ == "__main__":
    main()
