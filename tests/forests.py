"""Random forests, and an oracle for those too large to enumerate."""

import numpy as np
from oracle import Spec


def random_forest(seed, count, shape, sizes, strength=1.0, zeros=0.0, directed=False):
    """Return a forest with shuffled ids, in which one assignment is surely possible, and a query on it."""
    random = np.random.default_rng(seed)
    states, ids = random.choice(sizes, count), random.permutation(count).tolist()
    possible, scopes, placed = random.integers(states), [], 1
    while placed < count:
        new = ids[placed : placed + int(random.choice([1, 1, 1, 2, 3]) if shape == "larger factors" else 1)]
        old = {"chain": placed - 1, "hub": 0}.get(shape, random.integers(placed))
        if shape != "islands" or random.random() < 0.9:
            scopes.append([ids[old], *new] if directed else random.permutation([ids[old], *new]).tolist())
        placed += len(new)
    if directed:
        children = {scope[-1]: scope for scope in scopes}
        scopes = [children.get(v, [v]) for v in range(count)]
    else:
        scopes += [[v] for v in random.integers(count, size=count).tolist()] + [[]]

    def table(scope):
        logs = np.array(random.normal(size=states[scope]) * strength)
        logs[random.random(logs.shape) < zeros] = -np.inf
        logs[(..., *possible[scope[-1:]]) if directed else tuple(possible[scope])] = (
            random.normal() * strength
        )
        return logs - np.logaddexp.reduce(logs, axis=-1, keepdims=True) if directed else logs

    observed, done, weighted = (
        random.choice(count, count // 20 + 1, replace=False).tolist() for _ in range(3)
    )
    return Spec(
        states.tolist(),
        [(scope, table(scope)) for scope in scopes],
        directed,
        {v: int(possible[v]) for v in observed},
        {v: random.random(states[v]) * random.choice([1, 1e-310, 1e300]) for v in weighted},
        {v: int(possible[v]) for v in done if directed},
    )


def recursion(spec, reduce=np.logaddexp.reduce):
    """Return the log total and each variable's log belief, in extended precision and without dividing."""
    terms = [(list(scope), np.asarray(logs, np.longdouble)) for scope, logs in spec.terms()]
    around = [[] for _ in spec.sizes]
    for factor, (scope, _) in enumerate(terms):
        for v in scope:
            around[v].append(factor)
    edges, roots, seen, sent = [], [], set(), {}
    for root in range(len(around)):
        roots += [root] * (root not in seen)
        stack = [(root, None)] * (root not in seen)
        while stack:
            v, above = stack.pop()
            seen.add(v)
            for factor in set(around[v]) - {above}:
                edges.append((factor, v))
                stack += [(other, factor) for other in terms[factor][0] if other != v]

    def product(v, without=None):
        return sum((sent[f, v] for f in around[v] if f != without), np.zeros(spec.sizes[v]))

    downward = [(f, other) for f, v in edges for other in terms[f][0] if other != v]
    for factor, v in edges[::-1] + downward:
        scope, logs = terms[factor]
        for other in set(scope) - {v}:
            logs = logs + product(other, factor).reshape([-1 if each == other else 1 for each in scope])
        sent[factor, v] = reduce(np.moveaxis(logs, scope.index(v), 0).reshape(spec.sizes[v], -1), axis=1)
    total = sum(reduce(product(root)) for root in roots) + sum(logs for scope, logs in terms if not scope)
    return float(total), [(product(v) - reduce(product(v))).astype(float) for v in range(len(around))]
