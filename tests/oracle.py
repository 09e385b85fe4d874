"""Slow, plain reference answers that share no code with the engine, and random small models to ask about."""

import itertools
import math
from dataclasses import dataclass, field

import numpy as np
from hypothesis import strategies as st

import raybp


@dataclass
class Spec:
    """A model as plain lists. In a belief network factor i is the table of variable i, which is last in its scope."""

    sizes: list
    factors: list  # (scope, log table)
    directed: bool = False
    evidence: dict = field(default_factory=dict)
    likelihood: dict = field(default_factory=dict)
    do: dict = field(default_factory=dict)

    @property
    def query(self):
        return {"evidence": self.evidence, "likelihood": self.likelihood, "do": self.do}

    def build(self):
        model = raybp.BayesianNetwork() if self.directed else raybp.FactorGraph()
        model.add_variables(len(self.sizes), states=np.array(self.sizes, int))
        for number, (scope, logs) in enumerate(self.factors):
            if self.directed:
                model.add_table(scope[-1], np.exp(logs), scope[:-1])
            elif number % 2 and np.abs(logs[np.isfinite(logs)]).max(initial=0) < 600:
                model.add_factor(scope, np.exp(logs))
            else:
                model.add_factor(scope, log_table=logs)
        return model

    def terms(self):
        """The factors that remain under the query, with the query itself as unary factors."""
        terms = [factor for i, factor in enumerate(self.factors) if not (self.directed and i in self.do)]
        for variable, state in [*self.evidence.items(), *self.do.items()]:
            terms.append(([variable], np.where(np.arange(self.sizes[variable]) == state, 0.0, -np.inf)))
        with np.errstate(divide="ignore"):
            return terms + [([variable], np.log(weights)) for variable, weights in self.likelihood.items()]

    def log_joint(self):
        terms, joint = self.terms(), np.empty(self.sizes)
        for states in itertools.product(*map(range, self.sizes)):
            joint[states] = sum(logs[tuple(states[v] for v in scope)] for scope, logs in terms)
        return joint


def log_marginal(log_joint, variables):
    """Unnormalised, with axes in the order of `variables`."""
    others = [v for v in range(log_joint.ndim) if v not in variables]
    moved = log_joint.transpose([*variables, *others])
    return np.logaddexp.reduce(moved.reshape(*moved.shape[: len(variables)], -1), axis=-1)


def marginal(log_joint, variables):
    return np.exp(log_marginal(log_joint, variables) - log_marginal(log_joint, []))


def textbook_bp(spec, rounds, damping=0.0, maximise=False, sequential_order=None):
    """Return beliefs and the Bethe log Z after some rounds from uniform messages. All in logs, by definition."""
    reduce = np.maximum.reduce if maximise else np.logaddexp.reduce
    priors, factors, constant = [np.zeros(size) for size in spec.sizes], {}, 0.0
    for number, (scope, logs) in enumerate(spec.terms()):
        if len(scope) > 1:
            factors[number] = (list(scope), logs)
        elif scope:
            priors[scope[0]] = priors[scope[0]] + logs
        else:
            constant += float(logs)
    messages = {
        (f, v): np.full(spec.sizes[v], -math.log(spec.sizes[v])) for f in factors for v in factors[f][0]
    }

    def product(source, variable, without=None):
        return priors[variable] + sum(m for (f, v), m in source.items() if v == variable and f != without)

    def with_cavities(source, factor, skipped=None):
        scope, logs = factors[factor]
        for axis, variable in enumerate(scope):
            if variable != skipped:
                logs = logs + product(source, variable, factor).reshape(
                    [-1 if a == axis else 1 for a in range(len(scope))]
                )
        return logs

    def normalised(logs):
        return logs - np.logaddexp.reduce(logs.ravel())

    for _ in range(rounds):
        source = messages if sequential_order else dict(messages)
        for factor in sequential_order or factors:
            for axis, variable in enumerate(factors[factor][0]):
                table = np.moveaxis(with_cavities(source, factor, variable), axis, 0)
                fresh, old = (
                    normalised(reduce(table.reshape(len(table), -1), axis=1)),
                    messages[factor, variable],
                )
                if damping and maximise:
                    fresh = (1 - damping) * fresh + damping * old
                elif damping:
                    mixed = np.logaddexp(math.log(1 - damping) + fresh, math.log(damping) + old)
                    fresh = np.where(fresh > -np.inf, mixed, -np.inf)
                messages[factor, variable] = normalised(fresh)

    def energy_and_entropy(log_belief, logs):
        possible = log_belief > -np.inf
        weights = np.exp(log_belief[possible])
        return (weights * logs[possible]).sum(), -(weights * log_belief[possible]).sum()

    beliefs, log_z = [normalised(product(messages, v)) for v in range(len(spec.sizes))], constant
    for variable, belief in enumerate(beliefs):
        energy, entropy = energy_and_entropy(belief, priors[variable])
        log_z += energy + (1 - sum(v == variable for _, v in messages)) * entropy
    for factor, (_, logs) in factors.items():
        log_z += sum(energy_and_entropy(normalised(with_cavities(messages, factor)), logs))
    return [np.exp(belief) for belief in beliefs], log_z


def random_spec(seed, *, shape="any", zeros=True, strengths=(1.0, 1.0, 300.0, 1e4), most=7):
    """Draw a model and a query, with ties, one-state variables, constant and repeated factors, and islands.

    shape: "any", "forest" or "pairwise".
    """
    random = np.random.default_rng(seed)
    count = int(random.integers(1, most + 1))
    sizes = [2] * count if random.random() < 0.25 else random.choice([1, 2, 2, 3, 3, 4], count).tolist()
    strength, zero_share = random.choice(strengths), random.choice([0, 0.1, 0.3]) * zeros
    tied, directed = random.random() < 0.25, shape == "any" and random.random() < 0.4

    def table(scope):
        dimensions = [sizes[v] for v in scope]
        logs = (random.integers(0, 2, dimensions) if tied else random.normal(size=dimensions)) * (
            1.0 if directed else strength
        )
        logs = np.where(random.random(dimensions) < zero_share * bool(scope), -np.inf, logs)
        if directed:
            logs[..., 0] = np.where(logs.max(axis=-1) > -np.inf, logs[..., 0], 0.0)
            logs -= np.logaddexp.reduce(logs, axis=-1, keepdims=True)
        return logs

    order = random.permutation(count).tolist()
    if directed:
        parents = {
            v: random.permutation(order[:i])[: random.integers(0, 4)].tolist() for i, v in enumerate(order)
        }
        scopes = [[*map(int, parents[v]), v] for v in range(count)]
    elif shape == "forest":
        scopes, placed = [[v] for v in order if random.random() < 0.6] + [[]] * int(random.integers(0, 2)), 1
        while placed < count:
            new = order[placed : placed + int(random.integers(1, 3))]
            if random.random() < 0.85:
                scopes.append(random.permutation([order[random.integers(placed)], *new]).tolist())
            placed += len(new)
    else:
        arities = random.choice(
            [1, 2, 2] if shape == "pairwise" else [0, 1, 2, 2, 2, 3], random.integers(0, 2 * count + 2)
        )
        scopes = [random.permutation(count)[:arity].tolist() for arity in arities]
        scopes += scopes[: random.integers(0, 2)]

    def some(share):
        return [v for v in range(count) if random.random() < share]

    def states(variables):
        return {v: int(random.integers(sizes[v])) for v in variables}

    likelihood = {v: random.random(sizes[v]) * (random.random(sizes[v]) >= zero_share) for v in some(0.2)}
    do = states(some(0.25)) if directed else {}
    return Spec(
        sizes, [(scope, table(scope)) for scope in scopes], directed, states(some(0.15)), likelihood, do
    )


def specs(**kinds):
    return st.integers(0, 2**32).map(lambda seed: random_spec(seed, **kinds))
