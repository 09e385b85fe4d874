"""The first updates of a run on a small graph, in the form that the report's player takes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from raybp.arrays import Floats
from raybp.display import printable
from raybp.model import FrozenModel
from raybp.results.trace import Trace
from raybp.study.geometry import joining_factors, positions
from raybp.study.question import Question
from raybp.study.records import StudySetting

MOST_STEPS = 500
MOST_VARIABLES, MOST_MESSAGES, MOST_STATES = 40, 160, 8
_MOST_CHARACTERS = 40


class Step(NamedTuple):
    """One update of a factor's message to a variable."""

    factor: int
    variable: int
    shard: int
    moved: float  # In L1 distance.
    probabilities: Floats
    inputs: dict[int, Floats]  # From the factor's other variables.


def is_small(question: Question) -> bool:
    model = question.model
    return bool(
        model.variable_count <= MOST_VARIABLES
        and question.degrees.sum() <= MOST_MESSAGES
        and model.cardinalities.max() <= MOST_STATES
    )


def steps_of(trace: Trace) -> list[Step]:
    heard: dict[int, dict[int, Floats]] = {}
    stored: dict[tuple[int, int], Floats] = {}
    steps = []
    for message in trace.messages:
        (source, target), values = message.ends, message.probabilities
        if source >= 0:
            heard.setdefault(~target, {})[source] = values
            continue
        moved = float(np.abs(values - stored.get(message.ends, 1 / values.size)).sum())
        inputs = {variable: each for variable, each in heard.get(~source, {}).items() if variable != target}
        stored[message.ends] = values
        steps.append(Step(~source, target, message.shard, moved, values, inputs))
    return steps[:MOST_STEPS]


def player_data(model: FrozenModel, replays: Mapping[StudySetting, list[Step]]) -> dict[str, Any]:
    def shown(name: object) -> str:
        return printable(name, _MOST_CHARACTERS)

    def thousandths(values: Floats) -> list[int]:
        return np.rint(values * 1000).astype(int).tolist()

    scopes = joining_factors(model)
    rows = {factor: row for row, factor in enumerate(scopes)}
    variables, factors = (points.round(3).tolist() for points in positions(model))
    return {
        "variables": [
            {"name": shown(model.names.variable(v)), "states": list(map(shown, model.states(v))), "at": at}
            for v, at in enumerate(variables)
        ],
        "factors": [
            {"name": shown(model.factor_label(factor)), "scope": scope, "at": at}
            for (factor, scope), at in zip(scopes.items(), factors, strict=True)
        ],
        "runs": [
            {
                "label": printable(setting, 2 * _MOST_CHARACTERS),
                "sharded": setting.shards > 1,
                "steps": [
                    [
                        rows[step.factor],
                        step.variable,
                        step.shard,
                        float(f"{step.moved:.2g}"),
                        thousandths(step.probabilities),
                        [[variable, thousandths(values)] for variable, values in step.inputs.items()],
                    ]
                    for step in steps
                ],
            }
            for setting, steps in replays.items()
        ],
    }
