"""The reference query on each bnlearn network: marginals to 1e-7, logs to 1e-5, in 30 s and 4 GiB."""

import json
from typing import Any

from common import alone, data_folder, peak_gib, timed, verdict

import raybp


def errors(entry: dict[str, Any]) -> tuple[float, float]:
    engine = raybp.Engine(raybp.load(data_folder() / "bnlearn" / entry["model"]))
    query = {"evidence": entry["evidence"], "do": entry["do"]}
    post, best = engine.marginals(**query), engine.most_probable(**query)
    assert post.exact and best.optimal
    wanted = entry["marginals"]
    marginal = max(abs(post[name][state] - value) for name in wanted for state, value in wanted[name].items())
    return marginal, max(abs(post.log_z - entry["log_z"]), abs(best.log_score - entry["map_log_score"]))


def measure(entry: dict[str, Any]) -> tuple[float, ...]:
    seconds, found = timed(lambda: errors(entry))
    return *found, seconds, peak_gib()


if __name__ == "__main__":
    print("Load, plan, all marginals and MAP, in a fresh process each")
    for entry in json.loads((data_folder() / "bnlearn" / "answers.json").read_text()):
        marginal, log, seconds, gib = alone(measure, entry)
        met = verdict(marginal < 1e-7 and log < 1e-5 and seconds < 30 and gib < 4)
        print(
            f"{entry['model']:20} marginals {marginal:.0e}  logs {log:.0e}  {seconds:5.2f} s  {gib:.2f} GiB  {met}"
        )
