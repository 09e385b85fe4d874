"""Every query with default options, on a small and a large network, beside pyAgrum or toulbar2.

Each is timed on a new engine, on one that has answered before, and through the command line beside a script
in a fresh process. The seed picks the networks, the variables and the evidence.
"""

import csv
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import graphs
import networks
import numpy as np
import peers
from common import Row, print_rows, race
from peers import Question

import raybp
from raybp.model.query import EMPTY_QUERY

SMALL, LARGE = ("asia", "sachs", "alarm", "insurance"), ("andes", "pigs", "pathfinder")
QUESTIONS, CASES, SAMPLES, BEST = 20, 500, 2000, 5


class Query(NamedTuple):
    """`ask` and `read` return the numbers that the peer's method does: from an engine, and from JSON output."""

    title: str
    ask: Callable[[Any, Question], Any]
    command: str | None = None
    read: Callable[[Any], Any] = lambda output: []


def flat(nested: Any) -> list[float]:
    if isinstance(nested, dict):
        return [p for each in nested.values() for p in flat(each)]
    return np.ravel(nested).tolist()


def nothing(_: object) -> list[float]:
    """For answers that differ by right, such as samples. The tests check those."""
    return []


def marginal_map(engine: Any, question: Question) -> float:
    return engine.most_probable(question["variables"], evidence=question["evidence"]).probability


def one(engine: Any, question: Question, condition: str) -> Any:
    target = question["variables"][0]
    return engine.marginals(target, **{condition: question[condition]}).probabilities(target)


QUERIES = {
    "marginals": Query(
        "all marginals",
        lambda engine, q: engine.marginals(evidence=q["evidence"]).flat,
        "marginals {model} {evidence}",
        lambda output: output["marginals"],
    ),
    "marginal": Query(
        "one marginal",
        lambda engine, q: one(engine, q, "evidence"),
        "marginals {model} {variables[0]} {evidence}",
        lambda output: output["marginals"],
    ),
    "soft": Query("soft evidence", lambda engine, q: one(engine, q, "likelihood")),
    "logz": Query(
        "probability of evidence",
        lambda engine, q: engine.log_z(evidence=q["evidence"]).value,
        "logz {model} {evidence}",
        lambda output: output["log_z"],
    ),
    "joint": Query(
        "joint",
        lambda engine, q: engine.joint(q["variables"], evidence=q["evidence"]).table,
        "joint {model} {variables[0]} {variables[1]} {evidence}",
        lambda output: output["table"],
    ),
    "marginal_map": Query("marginal MAP", marginal_map),
    "families": Query(
        "factor beliefs",
        lambda engine, q: [
            each.table.max() for each in engine.factor_beliefs(evidence=q["evidence"]).values()
        ],
    ),
    "cliques": Query(
        "clique marginals", lambda engine, q: engine.clique_marginals(evidence=q["evidence"]).log_z
    ),
    "plan": Query("plan", lambda engine, q: nothing(engine.plan()), "plan {model}"),
    "sample": Query(
        f"{SAMPLES:,} samples",
        lambda engine, q: nothing(engine.sample(SAMPLES)),
        "sample {model} -n {count} --output {output}",
    ),
    "effect": Query(
        "effect",
        lambda engine, q: engine.effect(*q["variables"]).doing,
        "effect {model} {variables[0]} {variables[1]}",
        lambda output: output["doing"],
    ),
    "cases": Query(
        f"{CASES} cases from CSV",
        lambda engine, q: engine.batch_marginals(q["file"], q["variables"][0]).table,
        "marginals {model} {variables[0]} --cases {file}",
        lambda output: [flat(case["marginals"]) for case in output["cases"]],
    ),
}


def draw_questions(random: Any, name: str, folder: str) -> list[Question]:
    """Return questions about the same two variables, each with evidence on a tenth of the others."""
    net = networks.in_raybp(name)
    variables = random.choice(net.variables, 2, replace=False).tolist()
    cases = networks.draw_cases(random, name, CASES, max(net.variable_count // 10, 2), variables)
    with open(f"{folder}/cases.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, [each for each in net.variables if each not in variables])
        writer.writeheader()
        writer.writerows(cases)
    shared = {"variables": variables, "count": SAMPLES, "file": file.name}
    return [
        shared
        | {"evidence": case, "likelihood": {v: random.random(len(net.states(v))).tolist() for v in case}}
        for case in cases[:QUESTIONS]
    ]


def compare(work: str, ours: Callable[[], Any], theirs: Callable[[], Any], peer: str = "pyAgrum") -> Row:
    ours()  # Any kernel that it needs is now in the cache.
    (our_seconds, found), (their_seconds, expected) = race(ours, theirs)
    found, expected = flat(found), flat(expected)
    # pyAgrum reads files in float32.
    agrees = len(found) == len(expected) and np.allclose(found, expected, rtol=1e-5, atol=1e-5)
    return Row(work, peer, our_seconds, their_seconds, agrees=bool(agrees))


def in_python(name: str, kind: str, questions: list[Question]) -> Iterator[Row]:
    net, network, (title, ask, *_) = networks.in_raybp(name), networks.in_pyagrum(name), QUERIES[kind]
    first, answer = questions[0], getattr(peers.Agrum, kind)
    engine, peer = raybp.Engine(net), peers.Agrum(network)
    ask(engine, first)
    yield (
        row := compare(
            f"{name}, {title}, new engine",
            lambda: ask(raybp.Engine(net), first),
            lambda: answer(peers.Agrum(network), first),
        )
    )
    if row.theirs < 0.5:
        some = questions[1 : 3 if row.theirs > 0.01 else None]
        answer(peer, first)
        row = compare(
            f"{name}, {title}, new evidence",
            lambda: [ask(engine, each) for each in some][-1],
            lambda: [answer(peer, each) for each in some][-1],
        )
        yield row._replace(ours=row.ours / len(some), theirs=row.theirs / len(some))


def output_of(folder: str, *arguments: str) -> Any:
    """Bytecode is kept in `folder`, since an installed package has its own and this environment may have none."""
    names = os.environ | {"PYTHONPYCACHEPREFIX": f"{folder}/bytecode", "PYTHONDONTWRITEBYTECODE": ""}
    printed = subprocess.check_output(
        [sys.executable, *arguments], env=names, text=True, stderr=subprocess.PIPE
    )
    return json.loads(printed) if printed.startswith(("{", "[")) else None


def on_the_command_line(name: str, kind: str, query: Query, model: str, question: Question) -> Row:
    assert query.command
    evidence = "\0".join(f"-e\0{variable}={state}" for variable, state in question["evidence"].items())
    words = query.command.replace(" ", "\0").format_map(question | {"model": model, "evidence": evidence})
    folder = os.path.dirname(model)
    as_json = [] if "{output}" in query.command else ["--format", "json"]
    return compare(
        f"{name}, {query.title}, command line",
        lambda: query.read(output_of(folder, "-m", "raybp", *words.split("\0"), *as_json)),
        lambda: output_of(folder, peers.__file__, kind, model, json.dumps(question)),
    )


def on_a_network(random: Any, name: str, folder: str) -> Iterator[Row]:
    import pyagrum

    model, questions = networks.unpacked(name, folder), draw_questions(random, name, folder)
    yield compare(
        f"{name}, load BIF", lambda: raybp.load(model).variable_count, lambda: pyagrum.loadBN(model).size()
    )
    for kind, query in QUERIES.items():
        yield from in_python(name, kind, questions)
        if query.command:
            yield on_the_command_line(
                name, kind, query, model, questions[0] | {"output": f"{folder}/out.csv"}
            )
    net, seen = networks.in_raybp(name), questions[0]["evidence"].items()
    yield from best_assignments(name, net, {net.id_of(v): net.states(v).index(s) for v, s in seen}, folder)
    convert = Query("convert to UAI", nothing, "convert {model} {output}")
    yield on_the_command_line(name, "convert", convert, model, questions[0] | {"output": f"{folder}/out.uai"})


def best_assignments(name: str, model: Any, evidence: dict[int, int], folder: str) -> Iterator[Row]:
    """toulbar2 solves a model once, so loading counts on both sides. pyAgrum's `mpe` fails on most networks."""
    raybp.save(model, path := f"{folder}/{name}.uai")
    with open(seen := f"{path}.evid", "w") as file:  # toulbar2 looks for this name.
        print(len(evidence), *(number for pair in evidence.items() for number in pair), file=file)

    def score(states: list[int]) -> float:
        return EMPTY_QUERY.log_score(model.freeze(), np.array(states))

    yield compare(
        f"{name}, load UAI and MAP",
        lambda: raybp.Engine(raybp.load(path)).most_probable(evidence=seen).log_score,
        lambda: score(peers.toulbar2(path)),
        "toulbar2",
    )
    yield compare(  # toulbar2 has no such query. A method that is built on its MAP needs at least one for each.
        f"{name}, load UAI and {BEST} best",
        lambda: raybp.Engine(raybp.load(path)).k_best(BEST, evidence=seen)[0].log_score,
        lambda: max(score(peers.toulbar2(path)) for _ in range(BEST)),
        "toulbar2",
    )
    words = "map", path, "--evidence-file", seen, "--format", "json"
    yield compare(
        f"{name}, MAP, command line",
        lambda: output_of(folder, "-m", "raybp", *words)["log_score"],
        lambda: score(output_of(folder, peers.__file__, "toulbar2", path, "{}")),
        "toulbar2",
    )


def rows(seed: int) -> Iterator[Row]:
    random = np.random.default_rng(seed)
    with tempfile.TemporaryDirectory() as folder:
        output_of(folder, "-c", "import pyagrum, pytoulbar2")
        for names in (SMALL, LARGE):
            yield from on_a_network(random, str(random.choice(names)), folder)
        for side in (5, 14):
            yield from best_assignments(f"grid{side}", graphs.ising(random, side).in_raybp()[0], {}, folder)


if __name__ == "__main__":
    print_rows(rows, __doc__)
