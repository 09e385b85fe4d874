"""Graphs from CSV on 2 actors: the cut beside METIS, importing beside 0.1.0, the next day, and explanations.

    python benchmarks/stores.py [cut] [import] [days] [marketplace] [growth] [--edges 10000000] [--seed N]

Ids are scrambled. `growth` imports a tenth and ten times as many edges too, and needs 10 GB of disk.
"""

import argparse
import runpy
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from common import released_folder, timed, verdict
from large_graphs import WORKERS, Usage, show
from large_graphs import raybp as command

import raybp
from raybp.store.edges.spec import load_spec

MODEL = {"states": "honest,fraud", "coupling": "1,0.85;0.85,2.5", "default_prior": "0.98,0.02"}
FLAGS = [word for name, value in MODEL.items() for word in (f"--{name.replace('_', '-')}", value)]
AT_ONCE = 1_000_000


def geometric(random: np.random.Generator, count: int, dimensions: int) -> np.ndarray:
    from scipy.spatial import KDTree

    radius = (10 / count / {2: np.pi, 3: 4.19}[dimensions]) ** (1 / dimensions)  # About 10 neighbours.
    return KDTree(random.random((count, dimensions))).query_pairs(radius, output_type="ndarray").T


def communities(random: np.random.Generator, count: int, size: int, away: float, edges: int) -> np.ndarray:
    first, elsewhere = random.integers(count, size=(2, edges))
    return np.stack(
        [first, np.where(random.random(edges) < away, elsewhere, first - first % size + elsewhere % size)]
    )


def power_law(random: np.random.Generator, count: int, edges: int) -> np.ndarray:
    return (count * random.random((2, edges)) ** 3).astype(np.int64)  # The exponent is 2.5.


FAMILIES = {
    "power-law": power_law,
    "communities": lambda random, count, edges: communities(random, count, 1000, 0.05, edges),
}


def metis_cut(ends: np.ndarray, count: int) -> float:
    import pymetis

    both = np.sort(np.concatenate([ends[0] * count + ends[1], ends[1] * count + ends[0]]))
    rows, columns = np.divmod(both[np.diff(both, prepend=-1) > 0], count)
    adjacency = pymetis.CSRAdjacency(np.searchsorted(rows, np.arange(count + 1)), columns)
    shards = np.asarray(pymetis.part_graph(8, adjacency=adjacency, recursive=False).vertex_part)
    return float(np.mean(shards[rows] != shards[columns]))


def cuts(folder: Path, seed: int) -> None:
    random, count = np.random.default_rng(seed), 1_000_000
    drawn = {
        f"geometric, {each} dimensions": lambda each=each: geometric(random, count, each) for each in (2, 3)
    }
    for size, away in ((125_000, 0.05), (20_000, 0.2), (1000, 0.1), (50, 0.05)):
        drawn[f"communities of {size:,}"] = lambda s=size, a=away: communities(random, count, s, a, 5 * count)
    for name, draw in drawn.items():
        ends = random.permutation(count)[draw()]
        ends = ends[:, ends[0] != ends[1]]
        store = raybp.import_edges(ends.T, folder / "cut.raybp", **MODEL)
        plan, theirs = raybp.Engine(store, cluster=raybp.SimulatedCluster(8)).plan(), metis_cut(ends, count)
        met = plan.cut <= 2 * theirs + 0.01 and plan.balance < 1.1
        print(
            f"{name}: 8 shards cut {plan.cut:.2%}, METIS {theirs:.2%}; balance {plan.balance:.3f}: {verdict(met)}"
        )


def write_files(folder: Path, family: str, edges: int, seed: int) -> None:
    """Write edges.csv, a thousandth as many in more.csv, and priors for one node in 250."""
    random, count = np.random.default_rng(seed), edges // 5000 * 1000

    def names(numbers: np.ndarray) -> pa.Array:
        return pc.binary_join_element_wise(
            "acct-", pa.array(numbers * 0x9E3779B1 % 2**32).cast(pa.string()), ""
        )

    def blocks(total: int) -> Iterator[pa.Table]:
        for done in range(0, total, AT_ONCE):
            ends = FAMILIES[family](random, count, min(AT_ONCE, total - done))
            yield pa.table(list(map(names, ends)), names=["source", "target"])

    known = np.arange(49, count, 250)
    priors = pa.table(
        {"id": names(known), "honest": np.full(known.size, 0.001), "fraud": np.full(known.size, 0.999)}
    )
    for name, tables in {"edges": blocks(edges), "more": blocks(edges // 1000), "known": [priors]}.items():
        with (folder / f"{name}.csv").open("wb") as file:
            for number, table in enumerate(tables):
                pyarrow.csv.write_csv(
                    table, file, pyarrow.csv.WriteOptions(include_header=not number, quoting_style="none")
                )


def import_command(folder: Path, name: str = "m.raybp", cwd: Path | None = None) -> Usage:
    files = [folder / "edges.csv", "--priors", folder / "known.csv", "--output", folder / name]
    return command("import-edges", *files, *FLAGS, *WORKERS, cwd=cwd)


def beside_the_release(folder: Path) -> None:
    theirs = import_command(folder, "old.raybp", released_folder())
    ours = import_command(folder)
    show("import", ours)
    show("in 0.1.0", theirs)
    print(
        f"  at most twice as long: {verdict(ours.seconds <= 2 * theirs.seconds)}; "
        f"driver under 1 GiB: {verdict(ours.driver < 1)}"
    )
    show(
        "marginals", command("marginals", folder / "m.raybp", *WORKERS, "--output", folder / "plain.parquet")
    )


def days(folder: Path, imported: Any, more: Any, **conditions: Any) -> None:
    """Through Python, on one running cluster. Both answers keep their messages, for the day after.

    imported(name, cluster, whether with the next day's edges) makes a store.
    """
    with raybp.Cluster(2) as cluster:

        def answer(model: raybp.StoredModel, name: str, **options: object):
            with raybp.Engine(model, cluster=cluster, **options) as engine:
                return engine.marginals(output=folder / name, keep_messages=True, **conditions)

        answer(model := imported(folder / "days.raybp", cluster, False), "monday")
        updating, model = timed(lambda: model.update(edges=more, cluster=cluster))
        warm_seconds, warm = timed(lambda: answer(model, "tuesday", warm_start=folder / "monday"))
        importing, model = timed(lambda: imported(folder / "fresh.raybp", cluster, True))
        cold_seconds, cold = timed(lambda: answer(model, "fresh"))
    ratio = (importing + cold_seconds) / (updating + warm_seconds)
    both = [
        pa.concat_tables(post.tables()).sort_by([("variable", "ascending"), ("state", "ascending")])
        for post in (warm, cold)
    ]
    apart = np.abs(np.subtract(*(table["probability"].to_numpy() for table in both))).max()
    print(
        f"  update {updating:.1f} s and answer {warm_seconds:.1f} s ({warm.stats.rounds} rounds); import "
        f"{importing:.1f} s and answer {cold_seconds:.1f} s ({cold.stats.rounds} rounds): {ratio:.2f} times, aim 4: "
        f"{verdict(ratio >= 4)}; marginals within {apart:.1e}: {verdict(apart < 1e-4)}"
    )
    frauds = both[0]["variable"].filter(pc.equal(both[0]["state"], "fraud"))
    names = frauds.take(np.linspace(0, len(frauds) - 1, 10).astype(int)).to_pylist()  # The first is a hub.
    found = [timed(lambda name=name: raybp.load(folder / "tuesday").explain(name)) for name in names]
    error = max(abs(each.marginal["fraud"] - warm[each.variable]["fraud"]) for _, each in found)
    slowest, widest = max(seconds for seconds, _ in found), max(len(each.sources) for _, each in found)
    print(
        f"  10 explanations of up to {widest:,} rows: median {np.median([s for s, _ in found]):.2f} s, slowest "
        f"{slowest:.2f} s: {verdict(slowest < 1)}; they sum to the marginal within {error:.1e}"
    )


def plain_days(folder: Path) -> None:
    def imported(store: Path, cluster: Any, more: bool) -> raybp.StoredModel:
        edges = [folder / "edges.csv", folder / "more.csv"][: 1 + more]
        return raybp.import_edges(edges, store, priors=folder / "known.csv", cluster=cluster, **MODEL)

    days(folder, imported, folder / "more.csv")


def marketplace_days(folder: Path, edges: int, seed: int) -> None:
    example = runpy.run_path(str(Path(__file__).parents[1] / "cluster" / "fraud.py"))
    example["write_files"](folder, edges, seed)
    (folder / "both.toml").write_text(
        example["SPEC"].replace('"payments.csv"', '["payments.csv", "tuesday.csv"]')
    )

    def imported(store: Path, cluster: Any, more: bool) -> raybp.StoredModel:
        spec = load_spec(folder / ("both.toml" if more else "market.toml"))
        spec["edges"]["paid"]["coupling"] = [[1, 0.8], [0.8, 4]]
        spec["edges"]["rated"]["coupling"] = {"+": example["PRAISE"], "-": 1 - example["PRAISE"]}
        return raybp.import_graph(spec, store, cluster=cluster)

    days(folder, imported, {"paid": folder / "tuesday.csv"}, evidence=folder / "known.csv", unknown="drop")


def growth(folder: Path, edges: int, seed: int) -> None:
    for count in (edges // 10, edges, edges * 10):
        write_files(folder, "power-law", count, seed)
        show(f"{count // 10**6} million", import_command(folder))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("steps", nargs="*", default=["cut", "import", "days", "marketplace"])
    parser.add_argument("--families", nargs="*", default=list(FAMILIES))
    parser.add_argument("--edges", type=int, default=10_000_000)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="default: a fresh one")
    given = parser.parse_args()
    print(f"seed {given.seed}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if "cut" in given.steps:
            cuts(folder, given.seed)
        for family in given.families if {"import", "days"} & set(given.steps) else ():
            print(f"{family}, {given.edges:,} edges with text ids", flush=True)
            write_files(folder, family, given.edges, given.seed)
            if "import" in given.steps:
                beside_the_release(folder)
            if "days" in given.steps:
                plain_days(folder)
        if "marketplace" in given.steps:
            print(f"The fraud example's marketplace, {given.edges:,} edges", flush=True)
            marketplace_days(folder, given.edges, given.seed)
        if "growth" in given.steps:
            growth(folder, given.edges, given.seed)


if __name__ == "__main__":
    main()
