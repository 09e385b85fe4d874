"""Fitted couplings against couplings counted by hand on planted graphs, and against label propagation on real ones.

A planted graph has three edge types, 6% frauds and 8% labels. Its size, degrees and strengths are drawn from the
seed. By hand, pairs of states are counted and normalised in six ways, each at full and half strength, and the best
AUC on the unlabelled users is kept. That is done from the labels, and again from the true state of every node.
"""

import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from common import Row, data_folder, print_rows
from scipy import sparse
from scipy.stats import mannwhitneyu

import raybp

FRAUDS, LABELLED, ALLOWED = 0.06, 0.08, 0.003
SHAPES = "even", "hubs", "towns", "scores", "unlabelled shops", "devices"


def auc(scores: np.ndarray, flags: np.ndarray) -> float:
    return mannwhitneyu(scores[flags], scores[~flags]).statistic / flags.sum() / (~flags).sum()


def planted(shape: str, random: np.random.Generator) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return a spec, and each node's true state. Edges are proposed at random and kept by their ends' states."""
    users = int(random.integers(10_000, 30_000))
    states = {"user": (random.random(users) < FRAUDS).astype(int)}
    states["shop"] = random.choice(3, users // int(random.integers(8, 25)), p=random.dirichlet([12, 8, 5]))
    nodes: dict[str, Any] = {
        "user": {"states": 2, "default_prior": [1 - FRAUDS, FRAUDS]},
        "shop": {"states": 3},
    }
    if shape == "scores":
        odds = FRAUDS / (1 - FRAUDS) * np.exp(random.normal(size=users) + states["user"] - 0.5)
        nodes["user"]["priors"] = {"id": np.arange(users), "score": odds / (1 + odds)}
    if shape == "devices":
        states["device"], nodes["device"] = (random.random(users // 4) < 0.1).astype(int), {"states": 2}
    popularity = {
        name: random.lognormal(0, 1.3 * (shape == "hubs"), own.size) for name, own in states.items()
    }

    def edges(target: str, per_user: float, affinity: Any) -> dict[str, Any]:
        affinity, count = np.array(affinity, float), int(per_user * users)
        a, b = (
            random.choice(
                states[end].size, int(count * affinity.max() * 1.5), p=popularity[end] / popularity[end].sum()
            )
            for end in ("user", target)
        )
        if shape == "towns":  # Nine edges in ten stay in one of 40 towns.
            b = np.where(random.random(b.size) < 0.9, (b - b % 40 + a % 40) % states[target].size, b)
        kept = random.random(a.size) * affinity.max() < affinity[states["user"][a], states[target][b]]
        table = pd.DataFrame({"source": a, "target": b})[kept & (a != b)][:count].drop_duplicates()
        return {"table": table, "source_type": "user", "target_type": target}

    apart = random.uniform(0.4, 1.0, 2)
    paid = edges("user", random.uniform(1, 3), [[1, apart[0]], [apart[0], random.uniform(4, 9)]])
    rated = edges("shop", random.uniform(1.5, 4), [[1, 1, 1], [1, 1, random.uniform(1, 2)]]) | {"by": "sign"}
    praise = np.array([[0.9, 0.6, 0.2], random.uniform([0.2, 0.4, 0.6], [0.6, 0.6, 0.9])])
    chances = praise[states["user"][rated["table"]["source"]], states["shop"][rated["table"]["target"]]]
    rated["table"]["sign"] = np.where(random.random(chances.size) < chances, "+", "-")
    third = "device" if shape == "devices" else "user"
    shared = edges(third, random.uniform(0.4, 1.2), [[1, apart[1]], [apart[1], random.uniform(6, 14)]])
    return {"nodes": nodes, "edges": {"paid": paid, "rated": rated, "shared": shared}}, states


def by_hand(spec: dict[str, Any], known: dict[str, np.ndarray]) -> Iterator[dict[str, Any]]:
    """Yield couplings from the edges whose ends are both known. Unknown is -1."""
    sizes = {name: node["states"] for name, node in spec["nodes"].items()}
    shares = {name: np.bincount(own[own >= 0], minlength=sizes[name]) + 1.0 for name, own in known.items()}
    counts: dict[str, dict[Any, np.ndarray]] = {}
    for name, edge in spec["edges"].items():
        table, target = edge["table"], edge["target_type"]
        for value, rows in table.groupby("sign") if "by" in edge else [(None, table)]:
            a, b, pairs = (
                known["user"][rows["source"]],
                known[target][rows["target"]],
                np.full((2, sizes[target]), 0.5),
            )
            np.add.at(pairs, (a[(a >= 0) & (b >= 0)], b[(a >= 0) & (b >= 0)]), 1)
            counts.setdefault(name, {})[value] = pairs + pairs.T if target == "user" else pairs
    for way in range(6):
        for power in (1.0, 0.5):
            couplings = {}
            for name, tables in counts.items():
                total, target = sum(tables.values()), spec["edges"][name]["target_type"]
                by_ends, by_nodes = (
                    np.outer(total.sum(1), total.sum(0)),
                    np.outer(shares["user"], shares[target]),
                )
                own = {}
                for value, pairs in tables.items():
                    chance = [1, by_ends, by_nodes, np.sqrt(by_ends * by_nodes), np.sqrt(by_ends)]
                    lift = (pairs / [*chance, np.outer(pairs.sum(1), pairs.sum(0))][way]) ** power
                    own[value] = (lift + lift.T) / 2 if target == "user" else lift
                couplings[name] = own.get(None, own)
            yield couplings


def on_planted(shape: str, random: np.random.Generator, folder: Path) -> Iterator[Row]:
    spec, states = planted(shape, random)
    model = raybp.import_graph(spec, folder / "planted.raybp")
    hidden = {"device"} | ({"shop"} if shape == "unlabelled shops" else set())
    known = {
        name: np.where(random.random(own.size) < LABELLED * (name not in hidden), own, -1)
        for name, own in states.items()
    }
    present = set(model.variables)
    labels = {f"{name}:{i}": int(own[i]) for name, own in known.items() for i in np.flatnonzero(own >= 0)}
    labels = {name: state for name, state in labels.items() if name in present}
    tested = [i for i in np.flatnonzero(known["user"] < 0) if f"user:{i}" in present]

    def missed(store: Any) -> float:
        with warnings.catch_warnings(action="ignore"):  # Some ways by hand do not converge.
            post = raybp.Engine(store, method="bp", tolerance=1e-4, max_rounds=100).marginals(evidence=labels)
        return 1 - auc(post.probabilities([f"user:{i}" for i in tested])[:, 1], states["user"][tested] == 1)

    fit = raybp.fit(model, labels, output=folder / "fitted.raybp")
    ours, work = missed(fit.model), f"{shape}, {model.factor_count:,} factors, {fit.stats.seconds:.0f} s"
    for source, counted in (("labels", known), ("all true states", states)):
        best = min(missed(model.update(couplings=each)) for each in by_hand(spec, counted))
        yield Row(work, f"by hand from {source}", ours, best, best / (best + ALLOWED), unit="1-AUC")


def label_propagation(ends: np.ndarray, weights: np.ndarray, seeds: np.ndarray) -> list[np.ndarray]:
    """Return the scores of Zhou et al.'s label spreading at several rates, and of Zhu's clamped propagation."""
    size = len(seeds)
    edges = sparse.csr_array((weights.astype(float), ends.T), (size, size))
    edges = edges + edges.T
    degrees, found = np.maximum(abs(edges).sum(axis=1), 1e-9)[:, None], []
    for rate in (0.5, 0.9, 0.99, None):
        scores = seeds
        for _ in range(100):
            if rate is None:
                scores = np.where(seeds.any(axis=1, keepdims=True), seeds, edges @ scores / degrees)
            else:
                scores = rate * (edges @ (scores / degrees**0.5)) / degrees**0.5 + (1 - rate) * seeds
        found.append(scores)
    return found


def beside(what: str, ours: float, theirs: list[float]) -> str:
    return f"{what} {ours:.3f}, label propagation {min(theirs):.3f} to {max(theirs):.3f}"


def on_cora(folder: Path) -> Iterator[str]:
    """The usual split: 140 labels, and 1,000 papers to test on."""
    cora = data_folder() / "graphs" / "cora"
    papers, ends = pd.read_csv(cora / "labels.csv"), pd.read_csv(cora / "edges.csv").to_numpy()
    train, test = (papers[papers["split"] == name] for name in ("train", "test"))
    labels, seeds = (train["id"].to_numpy(), train["label"].to_numpy()), np.zeros((len(papers), 7))
    seeds[labels] = 1

    def accuracy(scores: np.ndarray) -> float:
        return float(np.mean(scores.argmax(axis=1) == test["label"]))

    theirs = [accuracy(each[test["id"]]) for each in label_propagation(ends, np.ones(len(ends)), seeds)]
    for work, priors in (
        ("Cora, links alone", None),
        ("Cora, with priors from the words", cora / "priors.csv"),
    ):
        model = raybp.import_edges(ends, folder / "cora.raybp", states=7, priors=priors)
        post = raybp.Engine(raybp.fit(model, labels).model, method="bp").marginals(evidence=labels)
        yield beside(f"{work}: accuracy", accuracy(post.probabilities(test["id"].to_numpy())), theirs)


def on_bitcoin(random: np.random.Generator, folder: Path) -> Iterator[str]:
    """Five folds of the 316 labels. Label propagation gets the ratings as signed weights."""
    otc = data_folder() / "graphs" / "bitcoin-otc"
    ratings = pd.read_csv(otc / "soc-sign-bitcoinotc.csv", names=["source", "target", "rating", "time"])
    ratings["sign"], ends = np.sign(ratings["rating"]), ratings[["source", "target"]].to_numpy()
    ids, signs = pd.read_csv(otc / "otc_gt.csv", header=None).to_numpy().T
    fraud, folds = signs < 0, random.permutation(ids.size) % 5
    theirs = np.zeros((4, ids.size))
    for held in (folds == fold for fold in range(5)):
        seeds = np.zeros((ends.max() + 1, 1))
        seeds[ids[~held], 0] = -signs[~held]
        theirs[:, held] = [
            each[ids[held], 0] for each in label_propagation(ends, ratings["rating"].to_numpy(), seeds)
        ]
    for work, reading in (
        ("ratings as weights", {"weight": "rating"}),
        ("by sign", {"by": "sign", "directed": True}),
    ):
        model, ours = (
            raybp.import_edges(ratings, folder / "otc.raybp", states=2, **reading),
            np.zeros(ids.size),
        )
        for held in (folds == fold for fold in range(5)):
            labels = ids[~held], fraud[~held]
            post = raybp.Engine(raybp.fit(model, labels).model, method="bp").marginals(evidence=labels)
            ours[held] = post.probabilities(ids[held])[:, 1]
        yield beside(f"Bitcoin OTC, {work}: AUC", auc(ours, fraud), [auc(each, fraud) for each in theirs])


def rows(seed: int) -> Iterator[Row]:
    random = np.random.default_rng(seed)
    with tempfile.TemporaryDirectory() as folder:
        for shape in SHAPES:
            yield from on_planted(shape, random, Path(folder))


def with_real_graphs(seed: int) -> Iterator[Row | str]:
    """Those are only reported: no aim is set for them."""
    yield from rows(seed)
    with tempfile.TemporaryDirectory() as folder:
        yield from on_cora(Path(folder))
        yield from on_bitcoin(np.random.default_rng(seed), Path(folder))


if __name__ == "__main__":
    print_rows(with_real_graphs, __doc__)
