"""A marketplace with known states, and plain numpy to propagate on it and to count its couplings."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

STATES = {"user": ["fair", "fraud"], "shop": ["good", "fair", "bad"]}
PRAISE = np.array([[0.9, 0.6, 0.15], [0.3, 0.5, 0.85]])


@dataclass
class Market:
    """Users are numbered from 0, and shops after them."""

    spec: dict
    states: np.ndarray
    users: int
    labelled: np.ndarray

    def type_of(self, node):
        return "user" if node < self.users else "shop"

    def names(self, nodes):
        return [f"{self.type_of(node)}:{node}" for node in nodes]

    @property
    def labels(self):
        states = [STATES[self.type_of(node)][self.states[node]] for node in self.labelled]
        return dict(zip(self.names(self.labelled), states, strict=True))

    @property
    def tested(self):
        return np.setdiff1d(np.arange(self.users), self.labelled)

    def groups(self):
        """Yield each coupling's edge type and value, its edges' ends and weights, and the target's states."""
        for name, edge in self.spec["edges"].items():
            for value, rows in edge["table"].groupby("sign") if "by" in edge else [(None, edge["table"])]:
                weights = rows["strength"].to_numpy() if "weight" in edge else np.ones(len(rows))
                ends = rows["source"].to_numpy(), rows["target"].to_numpy()
                yield name, value, ends, weights, len(STATES[edge["target_type"]])

    def propagate(self, couplings, labelled=None, default_priors=(), rounds=40):
        """Return every node's beliefs, and each coupling's factor beliefs."""
        labelled, priors = self.labelled if labelled is None else labelled, np.zeros((self.states.size, 3))
        for name, nodes in (("user", slice(self.users)), ("shop", slice(self.users, None))):
            prior = dict(default_priors).get(name, self.spec["nodes"][name].get("default_prior"))
            priors[nodes, : len(STATES[name])] = 1 if prior is None else prior
        priors[labelled] = np.eye(3)[self.states[labelled]]
        edges, sent = {}, {}
        for name, value, ends, weights, size in self.groups():
            table = np.array(couplings[name] if value is None else couplings[name][value])
            edges[name, value] = ends, table ** weights[:, None, None]
            sent[name, value] = [np.ones((weights.size, 2)), np.ones((weights.size, size))]
        for _ in range(rounds):
            logs, pairs = np.zeros_like(priors), {}
            for key, (ends, _) in edges.items():
                for end, messages in zip(ends, sent[key], strict=True):
                    for state, column in enumerate(np.log(messages).T):
                        logs[:, state] += np.bincount(end, column, len(logs))
            beliefs = priors * np.exp(logs - np.where(priors > 0, logs, -np.inf).max(axis=1, keepdims=True))
            beliefs /= beliefs.sum(axis=1, keepdims=True)
            for key, (ends, tables) in edges.items():
                a, b = (beliefs[end, : old.shape[1]] / old for end, old in zip(ends, sent[key], strict=True))
                new = np.einsum("eab,eb->ea", tables, b), np.einsum("eab,ea->eb", tables, a)
                sent[key], pairs[key] = [each / each.mean(axis=1, keepdims=True) for each in new], (a, b)
        joint = {key: a[:, :, None] * edges[key][1] * b[:, None] for key, (a, b) in pairs.items()}
        return beliefs, {key: each / each.sum(axis=(1, 2), keepdims=True) for key, each in joint.items()}

    def auc(self, couplings, **options):
        """Among the unlabelled users."""
        scores = self.propagate(couplings, **options)[0][self.tested, 1]
        is_fraud = self.states[self.tested] == 1
        apart = scores[is_fraud, None] - scores[~is_fraud]
        return np.mean((apart > 0) + (apart == 0) / 2)

    def counted(self, power=1.0):
        """Couplings from every node's true state: pairs, over what their ends' shares would give by chance."""
        counts = {}
        for name, value, (a, b), _, size in self.groups():
            pairs = 0.5 + np.bincount(self.states[a] * size + self.states[b], minlength=2 * size).reshape(
                2, size
            )
            counts.setdefault(name, {})[value] = pairs + pairs.T if size == 2 else pairs
        for name, tables in counts.items():
            total = sum(tables.values())
            chance = np.outer(total.sum(axis=1), total.sum(axis=0)) / total.sum()
            lifts = {value: (pairs / chance) ** power for value, pairs in tables.items()}
            counts[name] = lifts.get(None, lifts)
        return counts


def market(seed, users=3000, rates=(0.08, 0.08, 0.08), default_prior=(0.94, 0.06), towns=1, weighted=False):
    """rates: of labels, among fair users, frauds and shops. Every user rates a shop, and is so in the graph."""
    random = np.random.default_rng(seed)
    states = np.r_[random.random(users) < 0.06, random.choice(3, users // 20, p=[0.5, 0.3, 0.2])]

    def among_users(count, lift):
        a, b = random.integers(users, size=(2, count * lift))
        b = (b - b % towns + a % towns) % users
        kept = random.random(a.size) * lift < np.where(
            states[a] & states[b], lift, 1 - 0.5 * (states[a] | states[b])
        )
        ends = np.unique(np.sort(np.c_[a, b][kept & (a != b)], axis=1), axis=0)
        table = pd.DataFrame(ends, columns=["source", "target"])
        return {"table": table, "source_type": "user", "target_type": "user"}

    paid, shared = among_users(2 * users, 8), among_users(users // 2, 12)
    if weighted:
        paid["table"]["strength"], paid["weight"] = random.integers(1, 9, len(paid["table"])) / 4, "strength"
    ratings = {
        "source": np.tile(np.arange(users), 3),
        "target": random.integers(users, states.size, 3 * users),
    }
    table = pd.DataFrame(ratings).drop_duplicates()
    praised = random.random(len(table)) < PRAISE[states[table["source"]], states[table["target"]]]
    rated = {
        "table": table.assign(sign=np.where(praised, "+", "-")),
        "source_type": "user",
        "target_type": "shop",
    }
    nodes = {
        "user": {"states": STATES["user"], "default_prior": default_prior},
        "shop": {"states": STATES["shop"]},
    }
    chances = np.where(np.arange(states.size) < users, np.take(rates, states), rates[2])
    spec = {"nodes": nodes, "edges": {"paid": paid, "rated": rated | {"by": "sign"}, "shared": shared}}
    return Market(spec, states, users, np.flatnonzero(random.random(states.size) < chances))
