"""A study: every schedule, damping and number of shards, on every variant of the model, for every seed."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from itertools import islice, product
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any, Self

from raybp.engine import Engine
from raybp.errors import (
    ApproximationWarning,
    InputError,
    TooLargeError,
    UnknownNameError,
    suggest,
)
from raybp.model import FactorGraph, Model
from raybp.quantities import check_count
from raybp.request.resolve import resolve
from raybp.runtime.simulated import MAX_SHARDS, SimulatedCluster
from raybp.solver import source_of
from raybp.study import replay
from raybp.study.calibration import check_measurable
from raybp.study.measuring import Bench, Costs
from raybp.study.question import TASKS, Question
from raybp.study.records import StudyRun, StudySetting, Values
from raybp.study.results import StudyResults, make_folder
from raybp.study.sweeps import MAX_RUNS, entrants_of, values_of, variants_of

_MOST_REPLAYS = 18


class Study(StudyResults):
    """A comparison of schedules. Making one checks everything and runs nothing; `run` does the work.

    model: a model, or a function from a seed to one.
    schedules: names, "adaptive" (what an engine does when none is named), `module:Class`, `file.py:Class`,
        classes or objects; or a dict of them by label. "all" stands for all of ours.
    sweep: {name: values} for the model's function, which is then called as model(seed=..., name=...).
    parameters: {name: values} for each plug-in class whose constructor takes that name; or {"Class.name": values}.
    damping, shards: one value or several. "adaptive" chooses its own damping.
    seeds: a count, or the seeds. A seed draws the model, the cut, the schedule's choices and the delays.
    cluster: a SimulatedCluster, whose network is used at every number of shards; or a Cluster. Unless
        simulated, one shard runs in this process and more run on actors, by default of a private Ray.
    calibrate: charge each simulated setting what its work is measured to take: True in this process,
        or on the actors of a Cluster.
    task: "marginals" (sum-product) or "map" (max-sum). exact: measure the true error where that is cheap.
    traced: trace only so many of the seeds. The others run once, and have no rounds.
    The rest are as in Engine and its queries. `time_limit` is for each run.
    """

    def __init__(
        self,
        model: Model | Callable[..., Model],
        schedules: Any = "all",
        *,
        sweep: Mapping[str, Any] | None = None,
        parameters: Mapping[str, Any] | None = None,
        damping: float | Iterable[float] = 0.0,
        shards: int | Iterable[int] | None = None,
        seeds: int | Iterable[int] = 1,
        cluster: Any = None,
        calibrate: Any = False,
        task: str = "marginals",
        exact: bool = True,
        traced: int | None = None,
        tolerance: float = 1e-6,
        max_rounds: int = 1000,
        time_limit: float | None = None,
        threads: int | None = None,
        evidence: Any = None,
        likelihood: Any = None,
        do: Any = None,
        title: str | None = None,
    ) -> None:
        if not isinstance(task, str) or task not in TASKS:
            raise UnknownNameError(f"A study has no task {task!r}. {suggest(task, TASKS)}")
        if cluster is not None and not hasattr(cluster, "runner"):
            raise InputError(
                f"cluster must be a raybp.Cluster or raybp.SimulatedCluster, not {cluster!r:.80}."
            )
        if traced is not None:
            check_count("traced", traced, 0)
        if calibrate and (not isinstance(cluster, SimulatedCluster) or cluster.update_time is not None):
            raise InputError("Calibrating needs a simulated network that has no update_time.")
        if not isinstance(calibrate, bool):
            check_measurable(calibrate)
        super().__init__([])
        self.calibrate, self._costs = calibrate, Costs()
        self.cluster, self.task = cluster, task
        self.options = {"tolerance": tolerance, "max_rounds": max_rounds, "time_limit": time_limit}
        self._engine_options: dict[str, Any] = self.options | {"threads": threads}
        self._entrants = entrants_of(schedules, parameters)
        self.seeds, self.variants = _seeds(seeds), variants_of(model, sweep)
        self._traced = set(self.seeds[:traced])
        self.settings = self._settings(values_of("damping", damping), _shard_counts(shards, cluster))
        if len(self) > MAX_RUNS:
            raise TooLargeError(f"This study has {len(self):,} runs, past the limit of {MAX_RUNS:,}.")

        self.draws_models = callable(model)
        self._draw: Callable[..., Any] = model if callable(model) else lambda _: model
        self._query = {"evidence": evidence, "likelihood": likelihood, "do": do}
        self.questions = {variant: self._question(self.seeds[0], variant) for variant in self.variants}
        self.first = self.questions[self.variants[0]]
        self.title = title or self.first.model.name or "a model"
        self._needs_exact_answer = exact
        self.replays: dict[StudySetting, list[replay.Step]] = {}

    def __len__(self) -> int:
        return len(self.settings) * len(self.variants) * len(self.seeds)

    def __repr__(self) -> str:
        return f"<Study of {self.title}: {len(self.runs):,} of {len(self):,} runs done>"

    @property
    def simulated(self) -> bool:
        return isinstance(self.cluster, SimulatedCluster)

    def run(self, callback: Callable[[StudyRun], object] | None = None) -> Self:
        """Do the runs that are left, and give each to `callback`. After Ctrl-C, those done are kept."""
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore", ApproximationWarning)
            bench = None
            for question, setting, seed in self._remaining():
                bench = bench or stack.enter_context(closing(self._bench(stack)))
                run = bench.measure(question, setting, seed, seed in self._traced, seed == self.seeds[0])
                self._keep_replay(bench, question, run)
                self.runs.append(run)
                if callback:
                    callback(run)
        return self

    def save(self, folder: str | PathLike[str]) -> Path:
        """Write runs.csv, rounds.csv and report.html, and return the report's path."""
        from raybp.files.writing import text_output
        from raybp.formats.tables import table_output
        from raybp.study.report import render

        ranked, target = self.standings(), make_folder(folder)
        for table in ("runs", "rounds"):
            columns, rows = self._table(table)
            with table_output(target / f"{table}.csv", columns) as writer:
                writer.write(rows)
        with text_output(target / "report.html") as stream:
            stream.write(render(self, ranked))
        return target / "report.html"

    def _settings(self, dampings: list[Any], shard_counts: list[int]) -> list[StudySetting]:
        for damping in dampings:  # An engine refuses bad options as it is made.
            Engine(FactorGraph(), damping=damping, **self._engine_options)
        weights = list(dict.fromkeys(float(damping or 0) for damping in dampings))
        return [
            StudySetting(label, damping, shards)
            for shards in shard_counts
            for label, entrant in self._entrants.items()
            for damping in ([None] if entrant.schedule is None else weights)
        ]

    def _question(self, seed: int, variant: Values) -> Question:
        model = self._draw(seed=seed, **dict(variant)) if variant else self._draw(seed)
        if not isinstance(model, Model):
            raise InputError(
                f"A study needs a model, or a function from a seed to one, not {model!r:.80}. "
                "Read a file with raybp.load(path)."
            )
        resolve(source_of(model), **self._query)
        question = Question(model.copy(), self.task, self._query, variant)
        if not question.degrees.any():
            raise InputError("No factor of this model joins two variables, so there is nothing to schedule.")
        return question

    def _remaining(self) -> Iterator[tuple[Question, StudySetting, int]]:
        """Go seed by seed, so that a study cut short still compares every setting."""
        if self._needs_exact_answer:
            for question in self.questions.values():
                question.solve_exactly()
            self._needs_exact_answer = False
        finished, done = divmod(len(self.runs), len(self.settings))
        for seed, first in islice(product(self.seeds, self.questions.values()), finished, None):
            is_new = self.draws_models and seed != self.seeds[0]
            question = self._question(seed, first.variant) if is_new else first
            if question.truth is None and first.truth is not None:
                question.solve_exactly()
            yield from ((question, setting, seed) for setting in self.settings[done:])
            done = 0

    def _bench(self, stack: ExitStack) -> Bench:
        cluster, most = self.cluster, max(setting.shards for setting in self.settings)
        if cluster is None and most > 1:
            from raybp.cluster import Cluster

            cluster = stack.enter_context(Cluster(most))
        return Bench(cluster, self._entrants, self._engine_options, self.calibrate, self._costs)

    def _keep_replay(self, bench: Bench, question: Question, run: StudyRun) -> None:
        on_factor_graph = run.detail is not None and run.detail.updates_per_message is not None
        if (
            on_factor_graph
            and question is self.first
            and len(self.replays) < _MOST_REPLAYS
            and replay.is_small(question)
        ):
            trace = bench.first_messages(question, run.setting, run.seed, replay.MOST_STEPS)
            if trace is not None:
                self.replays[run.setting] = replay.steps_of(trace)


def _seeds(given: Any) -> list[int]:
    if isinstance(given, Integral):
        check_count("The number of seeds", given, 1, MAX_RUNS)
        given = range(given)
    seeds = values_of("seeds", given)
    for seed in seeds:
        check_count("A seed", seed, 0, 2**63 - 1)
    return list(dict.fromkeys(map(int, seeds)))


def _shard_counts(given: Any, cluster: Any) -> list[int]:
    counts = values_of("shards", (cluster.workers if cluster else 1) if given is None else given)
    real = cluster is not None and not cluster.simulated
    name, most = ("shards on this cluster", cluster.workers) if real else ("shards", MAX_SHARDS)
    for count in counts:
        check_count(name, count, 1, most)
    for shard in getattr(cluster, "stragglers", ()):
        if shard >= max(counts):
            raise InputError(f"Shard {shard} is a straggler, but no run has more than {max(counts)} shards.")
    return list(dict.fromkeys(map(int, counts)))
