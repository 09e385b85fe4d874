"""Exact marginals on the bnlearn networks, beside pyAgrum's LazyPropagation. Loading is not timed; planning is."""

import time
from collections.abc import Iterator
from typing import Any

import networks
import numpy as np
import pandas
from common import Row, alone, best_of, peak_gib, print_rows, race, timed

import raybp
from raybp.quantities import core_count

LARGE = ("andes", "pigs", "pathfinder", "water", "mildew", "barley", "diabetes", "munin", "munin3")
# pyAgrum needs many GiB for these, unless a query prunes or observes most of the network.
HEAVY = ("munin1", "link")
PEER_SECONDS, MOST_CASES = 0.1, 2000


def all_marginals(name: str) -> Row:
    net = networks.in_raybp(name)

    def peer(threads: int) -> np.ndarray:
        engine = networks.lazy_propagation(name, threads)
        engine.makeInference()
        return np.concatenate([engine.posterior(variable).toarray() for variable in net.variables])

    networks.in_pyagrum(name)
    copies = [net.copy() for _ in range(4)]  # A model that has been used may have kept its plan.
    for copy in copies:
        copy.freeze()
    ours, post = best_of(4, lambda: raybp.Engine(copies.pop()).marginals())
    runs = (timed(lambda threads=threads: peer(threads)) for threads in {1, core_count()})
    theirs, expected = min(runs, key=lambda run: run[0])
    return Row(
        f"{name}, all marginals", "pyAgrum", ours, theirs, 1, post.exact and agree(post.flat, expected)
    )


def agree(found: Any, expected: Any) -> bool:
    return bool(np.allclose(found, expected, rtol=0, atol=1e-9))


def solve_heavy(name: str) -> tuple[float, float]:
    seconds, post = timed(raybp.Engine(networks.in_raybp(name)).marginals)
    assert post.exact
    return seconds, peak_gib()


def repeated(random: Any, name: str, observed: int) -> tuple[Row, Row, Row]:
    """Ask about one variable, by single queries and as two forms of table. Each case observes other variables."""
    net = networks.in_raybp(name)
    target = net.variables[random.integers(net.variable_count)]
    drawn = networks.draw_cases(
        random, name, min(MOST_CASES, 40_000 // net.variable_count), observed, [target]
    )
    engine, peer = raybp.Engine(net), networks.lazy_propagation(name)
    peer.setTargets({target})

    def peer_query(case: dict[str, str]) -> Any:
        peer.setEvidence(case)
        peer.makeInference()
        return peer.posterior(target)

    cases, stop = [], time.perf_counter() + PEER_SECONDS
    for case in drawn:
        cases.append(case)
        peer_query(case)
        if time.perf_counter() > stop and len(cases) >= 4:
            break
    # No answer is kept from case to case, so a table can repeat the cases that the peer has time for.
    copies = min(MOST_CASES // len(cases), 25)
    table = [dict(case) for case in cases * copies]
    frame = pandas.DataFrame(table)
    engine.batch_marginals(frame, target), engine.marginals(target, evidence=cases[0])
    (theirs, expected), (single, answers), *tables = race(
        lambda: list(map(peer_query, cases)),
        lambda: [engine.marginals(target, evidence=case)[target] for case in cases],
        lambda: engine.batch_marginals(table, target).probabilities(target),
        lambda: engine.batch_marginals(frame, target).probabilities(target),
    )
    expected, count = [each.toarray() for each in expected], len(cases)
    what = f"{observed} of {net.variable_count} observed"
    alike = agree([list(each.values()) for each in answers], expected)
    dicts, columns = (
        Row(
            f"{name}, {form}, {what}",
            "pyAgrum",
            seconds / len(table),
            theirs / count,
            20,
            agree(found, expected * copies),
        )
        for form, (seconds, found) in zip(("a table", "a DataFrame"), tables, strict=True)
    )
    return (
        Row(f"{name}, one query, {what}", "pyAgrum", single / count, theirs / count, 2, alike),
        dicts,
        columns,
    )


def rows(seed: int) -> Iterator[Row]:
    """Of the amounts of evidence that are tried on each network, the worst is given."""
    random = np.random.default_rng(seed)
    for name in networks.names():
        count = networks.in_raybp(name).variable_count
        amounts = {min(3, count // 2), int(0.7 * count), *[count // 5] * (name not in HEAVY)}
        for alike in zip(*(repeated(random, name, observed) for observed in sorted(amounts)), strict=True):
            yield min(alike, key=lambda row: (row.agrees, row.ratio))
    yield from map(all_marginals, LARGE)
    for name in HEAVY:
        seconds, gib = alone(solve_heavy, name)
        yield Row(f"{name}, all marginals", "limit", seconds, 5)
        yield Row(f"{name}, all marginals, memory", "limit", gib, 2, unit="GiB")


if __name__ == "__main__":
    print_rows(rows, __doc__)
