"""The list of methods, and the choice among them for each query."""

import importlib
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

from raybp.errors import DeviceError, InputError, RunError, TooLargeError

if TYPE_CHECKING:
    from raybp.methods.base import Method, Problem, Solution
    from raybp.request.source import Source
    from raybp.results import Plan
    from raybp.runtime.options import Options

# What each value of `method` tries, in order: the first whose plan fits the limits answers, and if that is not
# exact, later ones may improve on it. An entry is a folder here and a class in its method.py, which is imported
# only when its turn comes.
METHODS = {
    "auto": [
        "forest:LargeForest",
        "junction_tree:JunctionTreeMethod",
        "fallback:FirstPropagation",
        "join_graph:JoinGraphPropagation",
        "map_search:MapSearch",
        "fallback:LastPropagation",
        "marginal_map:MarginalMapSearch",
    ],
    "junction-tree": ["junction_tree:JunctionTreeMethod"],
    "elimination": ["junction_tree:VariableElimination"],
    "bp": ["forest:LargeForest", "junction_tree:Forest", "loopy:Loopy"],
    "join-graph": ["join_graph:JoinGraphPropagation", "map_search:MapSearch"],
    "mean-field": ["mean_field:MeanField"],
}

_IN_PARTS = "A stored model this large is never held in one process, which an exact method would need."


@cache
def _load(entry: str) -> "Method":
    folder, name = entry.split(":")
    return getattr(importlib.import_module(f"raybp.methods.{folder}.method"), name)()


def methods_for(problem: "Problem") -> Iterator["Method"]:
    """Return the listed methods that apply. Which do is kept for the next query, unless time left may decide it."""
    run, options, keeps = problem.run, problem.options, problem.request.keeps_messages
    key, (known, verdicts) = (problem.source, options, problem.task, keeps), run.shards.verdicts
    if run.allowed < math.inf or run.stopped:
        verdicts = {}
    elif key != known:
        run.shards.verdicts = key, (verdicts := {})
    if keeps:
        options = _keeping_messages(options)

    def verdict(entry: str) -> "Method | None":
        if entry not in verdicts:
            verdicts[entry] = _if_applicable(_load(entry), problem, options)
        return verdicts[entry]

    return filter(None, map(verdict, METHODS[options.method]))  # Leaving a generator early is slow.


def _if_applicable(method: "Method", problem: "Problem", options: "Options") -> "Method | None":
    is_ruled_out = (
        problem.task not in method.tasks
        or options.device not in method.devices
        or (problem.source.in_parts and not method.reads_parts)
        or (problem.request.keeps_messages and not method.keeps_messages)
        or method.objection(options)
    )
    return None if is_ruled_out or not method.suits(problem) else method


def _keeping_messages(options: "Options") -> "Options":
    if options.method not in ("auto", "bp"):
        raise InputError(f"Only belief propagation has messages to keep, not method={options.method!r}.")
    return replace(options, method="bp")


def _accepting(options: "Options") -> Iterator["Method"]:
    return (method for method in map(_load, METHODS[options.method]) if not method.objection(options))


def check_methods(source: "Source", options: "Options") -> None:
    """Refuse options under which no method could answer any query on this source."""
    if not any(_accepting(options)):
        raise InputError(_load(METHODS[options.method][-1]).objection(options))
    if source.in_parts:
        for purpose, wanted in {
            f"The schedule {options.schedule}": isinstance(options.schedule, str),
            f"The method {options.method}": not any(method.reads_parts for method in _accepting(options)),
            "An elimination order": options.order is not None,
            "An actor per node": options.actor_per_node,
            f"A trace of {options.trace}": options.trace not in (None, "rounds"),
        }.items():
            if wanted:
                source.in_memory(purpose)


def prepared(method: "Method", problem: "Problem", reasons: list[str]) -> "Problem | None":
    """Return the problem in the form that a method reads. If that is too large, add why to the reasons."""
    if method.reads_kinds or not problem.source.model.has_kinds:
        return problem
    from raybp.methods.rewrites.kinds import expand_kinds

    if isinstance(expanded := problem.once(expand_kinds), str):
        reasons.append(expanded)
        return None
    return expanded


def _first_reasons(problem: "Problem") -> list[str]:
    is_auto = problem.source.in_parts and problem.options.method == "auto"
    return [_IN_PARTS] if is_auto and not problem.request.keeps_messages else []


def _refusal(problem: "Problem", reasons: list[str]) -> Exception:
    """Return the error for a problem that no listed method has a plan for."""
    from raybp.methods.base import APPROXIMABLE

    options, task = problem.options, problem.task
    if task not in APPROXIMABLE:
        problem.source.in_memory(task.value)
    if reasons:
        return TooLargeError(reasons[0])
    if problem.request.keeps_messages:
        options = _keeping_messages(options)
    if options.device != "cpu":
        return DeviceError(
            f"{task.value} needs an exact method, which device={options.device!r} does not run."
        )
    need = "" if task in APPROXIMABLE else " needs an exact method, and"
    return InputError(
        _load(METHODS[options.method][-1]).objection(options)
        or f"{task.value}{need} cannot be had from method={options.method!r} on this model. "
        "Use method='auto'."
    )


def solve(problem: "Problem") -> "Solution":
    """Answer a query, and give Ctrl-C its usual meaning again."""
    run = problem.run
    try:
        answer = best_answer(problem)
    finally:
        if run.anytime:
            run.end_anytime()
    if run.interrupted and (answer.exact or run.share < 1 or problem.request.output):
        raise KeyboardInterrupt  # It cut nothing short, or was meant for more than this one query.
    return answer


def best_answer(problem: "Problem") -> "Solution":
    """Run each plan that fits, until one is exact. If an exact one overruns, go on down the list."""
    run, reasons = problem.run, _first_reasons(problem)
    failure: Exception | None = None
    for method in methods_for(problem):
        if not ((own := prepared(method, problem, reasons)) and (plan := method.plan(own))):
            continue
        if plan.infeasible:
            failure = TooLargeError(f"{plan.infeasible} {plan.remedy}")
            reasons.append(plan.infeasible)
            continue
        if run.options.checkpoint is not None and not method.saves_progress and not problem.answer:
            run.warn_once(
                f"Nothing is saved to {run.options.checkpoint} for this query: its method has no rounds to "
                "resume from, as method='bp' has. If this run is killed, it starts again."
            )
        # A stopped run must not replace a finished result.
        if reasons and problem.request.output is None:
            run.become_anytime()
        try:
            solution = plan.run()
        except RunError as error:
            from raybp.methods.base import NoAnswer
            from raybp.runtime.run import Unfinished

            may_go_on = problem.may_approximate and (run.anytime or not run.stopped)
            if isinstance(error, Unfinished) and may_go_on:
                reasons[:] = [
                    f"The exact method {'was stopped' if run.stopped else 'would not have finished in time'}."
                ]
            elif not isinstance(error, NoAnswer):
                raise
            failure = error
            continue
        if solution.exact:
            return solution
        problem.answer = solution
    if (answer := problem.answer) is None:
        raise failure or _refusal(problem, reasons)
    return replace(answer, reason=reasons[0]) if reasons else answer


def describe(problem: "Problem") -> "Plan":
    """Return the plan that would answer if propagation converges, or the last one tried if none fits."""
    from raybp.methods.base import Solution
    from raybp.results import Plan

    fields: dict[str, Any] = {}
    reasons, plan, problem.run.only_plans = _first_reasons(problem), None, True
    try:
        for method in methods_for(problem):
            if not ((own := prepared(method, problem, reasons)) and (found := method.plan(own))):
                continue
            plan = found
            tree = {name: fields[name] for name in ("width", "nodes", "entries") if name in fields}
            fields = tree | {"fits": not plan.infeasible} | plan.describe()
            reasons += [plan.infeasible] if plan.infeasible else []
            if not plan.infeasible:
                if fields["exact"]:
                    break
                problem.answer = Solution(0.0, problem.run.stats("", ""))
    finally:
        problem.run.end_anytime()
    if problem.run.interrupted:
        raise KeyboardInterrupt
    if plan is None:
        raise _refusal(problem, reasons)
    if "method" not in fields:
        raise TooLargeError(f"{plan.infeasible} {plan.remedy}")
    notes = [*(reasons[:1] if fields["fits"] else reasons[-1:]), fields.pop("note", "")]
    source, limit = problem.source, problem.run.shards.memory_limit
    counts: dict[str, Any] = {"variables": source.variable_count, "factors": source.factor_count}
    return Plan(memory_limit=limit, note=" ".join(notes).strip() or None, **counts, **fields)
