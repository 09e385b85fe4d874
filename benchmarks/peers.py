"""Each query as a user of pyAgrum or toulbar2 would write it. As a script, it stands beside the command line.

python benchmarks/peers.py QUERY MODEL QUESTION

QUESTION is JSON with `evidence`, some `variables`, a `count` and the path of a `file`. The answer is a list of
numbers. Nothing of raybp is imported.
"""

import csv
import json
import math
import sys
from typing import Any

Question = dict[str, Any]


class Agrum:
    """Keeps one LazyPropagation from query to query, as raybp keeps its engine."""

    def __init__(self, network: Any) -> None:
        import pyagrum

        self.targets = None
        self.gum, self.network, self.engine = pyagrum, network, pyagrum.LazyPropagation(network)
        self.engine.setNumberOfThreads(1)  # More slow all but the largest queries.

    def _given(self, evidence: Any, targets: Any = None) -> Any:
        if targets is not None and targets != self.targets:
            self.engine.setTargets(set(targets))
            self.targets = targets
        self.engine.setEvidence(evidence)
        return self.engine

    def _joint(self, variables: list[str]) -> list[float]:
        table = self.engine.jointPosterior(set(variables))
        return table.reorganize(variables[::-1]).toarray().ravel().tolist()

    def marginals(self, question: Question) -> list[float]:
        engine = self._given(question["evidence"])
        engine.makeInference()
        return [p for node in range(self.network.size()) for p in engine.posterior(node).tolist()]

    def marginal(self, question: Question) -> list[float]:
        target = question["variables"][0]
        return self._given(question["evidence"], [target]).posterior(target).tolist()

    def soft(self, question: Question) -> list[float]:
        target = question["variables"][0]
        return self._given(question["likelihood"], [target]).posterior(target).tolist()

    def logz(self, question: Question) -> list[float]:
        return [math.log(self._given(question["evidence"], question["variables"][:1]).evidenceProbability())]

    def joint(self, question: Question) -> list[float]:
        self.engine.eraseAllTargets()
        self.engine.addJointTarget(set(question["variables"]))
        self._given(question["evidence"])
        return self._joint(question["variables"])

    def marginal_map(self, question: Question) -> list[float]:
        return [max(self.joint(question))]

    def families(self, question: Question) -> list[float]:
        self._given(question["evidence"]).makeInference()
        tables = map(self.network.cpt, range(self.network.size()))
        return [self.engine.jointPosterior(set(table.names)).max() for table in tables]

    def cliques(self, question: Question) -> list[float]:
        engine = self._given(question["evidence"])
        tree = engine.joinTree()
        for clique in tree.nodes():
            engine.jointPosterior(tree.clique(clique))
        return [math.log(engine.evidenceProbability())]

    def plan(self, question: Question) -> list[float]:
        self.gum.JunctionTreeGenerator().junctionTree(self.network)
        return []

    def sample(self, question: Question) -> list[float]:
        generator = self.gum.BNDatabaseGenerator(self.network)
        generator.drawSamples(question["count"])
        if "output" in question:
            generator.toCSV(question["output"])
        return []

    def effect(self, question: Question) -> list[float]:
        """The causal model's own `causalImpact` is slower than cutting the network."""
        cause, outcome = question["variables"][:2]
        self.engine.evidenceImpact(outcome, [cause])
        cut = self.gum.BayesNet(self.network)
        for parent in cut.parents(cause):
            cut.eraseArc(parent, cut.idFromName(cause))
        cut.cpt(cause).fillWith(1).normalize()
        engine, doing = Agrum(cut), []
        for state in cut.variable(cause).labels():
            doing += engine.marginal({"evidence": {cause: state}, "variables": [outcome]})
        return doing

    def cases(self, question: Question) -> list[float]:
        with open(question["file"], newline="") as file:
            rows = [{name: cell for name, cell in row.items() if cell} for row in csv.DictReader(file)]
        return [p for row in rows for p in self.marginal(question | {"evidence": row})]

    def convert(self, question: Question) -> list[float]:
        self.gum.saveBN(self.network, question["output"])
        return []


def toulbar2(path: str) -> list[int]:
    """Return the best assignment of a UAI file."""
    import pytoulbar2

    network = pytoulbar2.CFN(resolution=7)
    network.Read(path)
    return list(network.Solve()[0])


if __name__ == "__main__":
    query, path, text = sys.argv[1:]
    if query == "toulbar2":
        print(json.dumps(toulbar2(path)))
    else:
        import pyagrum

        print(json.dumps(getattr(Agrum(pyagrum.loadBN(path)), query)(json.loads(text))))
