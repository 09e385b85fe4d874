"""Random graphs with types, signs and weights, and what a plain reading of their rows gives."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pandas as pd

import raybp

STATES = {"user": ["fair", "fraud"], "shop": ["good", "fair", "bad"], "card": ["own", "lent", "lost", "fake"]}


@dataclass
class Graph:
    nodes: dict
    edges: dict

    @classmethod
    def draw(cls, seed, size=12, rows=25, spread=0.4):
        random = np.random.default_rng(seed)
        types = list(random.permutation(list(STATES))[: 1 + seed % 3])
        nodes, edges = {str(name): {"states": STATES[name]} for name in types}, {}
        for number in range(1 + seed % 4):
            source, target = (str(random.choice(types)) for _ in range(2))
            shape, symmetric = (len(STATES[source]), len(STATES[target])), random.random() < 0.6
            tables = np.exp(spread * random.normal(size=(3, *shape)))
            if source == target and symmetric:
                tables[:2] += tables[:2].swapaxes(1, 2).copy()
            edge = {"source_type": source, "target_type": target, "source": "a", "target": "b"}
            edge |= (
                {"by": "sign", "coupling": dict(zip("+-0", tables, strict=True))}
                if random.random() < 0.5
                else {"coupling": tables[0]}
            )
            edge |= {"weight": "w"} if random.random() < 0.5 else {}
            edge |= {"duplicates": "keep"} if random.random() < 0.3 else {}
            edges[f"kind{number}"] = edge | {
                "directed": random.random() < 0.2,
                "table": edge_rows(random, size, rows),
            }
        for name, node in nodes.items():
            if random.random() < 0.6:
                node["default_prior"] = (0.2 + random.random(len(STATES[name]))).tolist()
            if any(name in (edge["source_type"], edge["target_type"]) for edge in edges.values()):
                node["priors"] = prior_rows(random, name, size + 2)
        return cls(nodes, edges)

    @property
    def spec(self):
        return {"nodes": self.nodes, "edges": self.edges}

    def name(self, node_type, node):
        return f"{node_type}:{node}" if len(self.nodes) > 1 else str(node)

    def factors(self):
        """Return each variable's states, and each factor as (its scope, its type, its log table)."""
        variables, merged = {}, defaultdict(float)
        for kind, edge in self.edges.items():
            for number, row in enumerate(edge["table"].itertuples()):
                ends = self.name(edge["source_type"], row.a), self.name(edge["target_type"], row.b)
                variables |= dict(zip(ends, (edge["source_type"], edge["target_type"]), strict=True))
                value = row.sign if "by" in edge else None
                table = edge["coupling"][value] if value else edge["coupling"]
                if (
                    edge["source_type"] == edge["target_type"]
                    and not edge["directed"]
                    and (table == table.T).all()
                ):
                    ends = tuple(sorted(ends, key=lambda name: (len(name), name)))
                key = ends, kind, value, number if edge.get("duplicates") else 0
                if ends[0] != ends[1]:
                    merged[key] = merged[key] + row.w * np.log(table) if "weight" in edge else np.log(table)
        priors = {}
        for node_type, node in self.nodes.items():
            for row in node["priors"].to_dict("records") if "priors" in node else ():
                variables[name := self.name(node_type, row["id"])] = node_type
                priors[name] = [row[state] for state in node["states"]]
        priors = {
            name: priors.get(name, self.nodes[own].get("default_prior")) for name, own in variables.items()
        }
        factors = [((name,), "prior", np.log(prior)) for name, prior in priors.items() if prior]
        factors += [(ends, kind, logs) for (ends, kind, *_), logs in merged.items()]
        return {name: STATES[own] for name, own in variables.items()}, factors

    def in_memory(self):
        (variables, factors), model = self.factors(), raybp.FactorGraph()
        for name, states in variables.items():
            model.add_variable(name, states)
        for scope, _, logs in factors:
            model.add_factor(scope, log_table=logs)
        return model


def edge_rows(random, size, count):
    ends = random.integers(size, size=(2, count))
    signs, weights = random.choice(list("+-0"), count), random.integers(-4, 5, count) / 4
    return pd.DataFrame({"w": weights, "a": ends[0], "b": ends[1], "sign": signs})


def prior_rows(random, node_type, size):
    ids = random.permutation(size)[: size * 2 // 3]
    return pd.DataFrame(
        {"id": ids} | {state: 0.1 + random.random(ids.size) for state in STATES[node_type][::-1]}
    )


def content(model):
    """A model's variables and factors, in no order."""
    factors = sorted((f.scope, (np.round(f.log_table, 9) + 0.0).tolist()) for f in model.factors())
    return {name: model.states(name) for name in model.variables}, factors


def propagate(variables, factors, evidence, rounds=300):
    """Plain damped sum-product on pairs. Return the marginals, and each variable's (source, type, log message)."""
    local = {name: np.ones(len(states)) for name, states in variables.items()}
    for scope, _, logs in factors:
        if len(scope) == 1:
            local[scope[0]] *= np.exp(logs)
    for name, state in evidence.items():
        local[name] *= np.array(variables[name]) == state
    pairs = [(scope, kind, np.exp(logs)) for scope, kind, logs in factors if len(scope) == 2]
    sent = [[np.ones(size) for size in table.shape] for *_, table in pairs]

    def beliefs():
        found = {name: weights.copy() for name, weights in local.items()}
        for (scope, *_), messages in zip(pairs, sent, strict=True):
            for name, message in zip(scope, messages, strict=True):
                found[name] *= message
        return {name: weights / weights.sum() for name, weights in found.items()}

    for _ in range(rounds):
        now = beliefs()
        for ((a, b), _, table), messages in zip(pairs, sent, strict=True):
            fresh = table @ (now[b] / messages[1]), (now[a] / messages[0]) @ table
            messages[:] = [
                0.7 * new / new.max() + 0.3 * old for new, old in zip(fresh, messages, strict=True)
            ]
    heard = defaultdict(list)
    for (scope, kind, _), messages in zip(pairs, sent, strict=True):
        for end in (0, 1):
            heard[scope[end]].append((scope[1 - end], kind, np.log(messages[end] / messages[end].max())))
    return beliefs(), heard
