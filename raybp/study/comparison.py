"""A study: every schedule, with every damping, on every number of shards, for every seed."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from raybp.display import printable, text_table
from raybp.engine import Engine
from raybp.errors import (
    ApproximationWarning,
    FormatError,
    InputError,
    TooLargeError,
    UnknownNameError,
    suggest,
)
from raybp.model import FactorGraph, Model
from raybp.quantities import check_count
from raybp.request.resolve import resolve
from raybp.runtime.simulated import MAX_SHARDS, SimulatedCluster
from raybp.schedules import LOOPY_SCHEDULES, TREE_SCHEDULES, find_schedule, name_of
from raybp.solver import source_of
from raybp.study import replay, standings
from raybp.study.measuring import Bench
from raybp.study.question import TASKS, Question
from raybp.study.records import ADAPTIVE, ROUND_COLUMNS, RUN_COLUMNS, StudyRun, StudySetting

if TYPE_CHECKING:
    import pandas

MAX_RUNS = 100_000
DEFAULT_SCHEDULES = (*LOOPY_SCHEDULES, ADAPTIVE)
_MOST_REPLAYS, _MOST_SUMMARISED, _LONGEST_LABEL = 18, 40, 60


class Study:
    """A comparison of schedules. Making one checks everything and runs nothing; `run` does the work.

    model: a model, or a function from a seed to one.
    schedules: names, "adaptive" (what an engine does when none is named), `module:Class`, `file.py:Class`,
        classes or objects; or a dict of them by label. Default: all of ours.
    damping, shards: one value or several. "adaptive" chooses its own damping.
    seeds: a count, or the seeds. A seed draws the model, the cut, the schedule's choices and the delays.
    cluster: a SimulatedCluster, whose network is used at every number of shards; or a Cluster. Unless
        simulated, one shard runs in this process and more run on actors, by default of a private Ray.
    task: "marginals" (sum-product) or "map" (max-sum). exact: measure the true error where that is cheap.
    The rest are as in Engine and its queries. `time_limit` is for each run.
    """

    def __init__(
        self,
        model: Model | Callable[[int], Model],
        schedules: Any = DEFAULT_SCHEDULES,
        *,
        damping: float | Iterable[float] = 0.0,
        shards: int | Iterable[int] | None = None,
        seeds: int | Iterable[int] = 1,
        cluster: Any = None,
        task: str = "marginals",
        exact: bool = True,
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
        self.cluster, self.task = cluster, task
        self.options = {"tolerance": tolerance, "max_rounds": max_rounds, "time_limit": time_limit}
        self._engine_options: dict[str, Any] = self.options | {"threads": threads}
        self._schedules = _labelled(schedules)
        self.seeds = _seeds(seeds)
        self.settings = self._settings(_values("damping", damping), _shard_counts(shards, cluster))
        if len(self) > MAX_RUNS:
            raise TooLargeError(f"This study has {len(self):,} runs, past the limit of {MAX_RUNS:,}.")

        self.draws_models = callable(model)
        self._draw = model if callable(model) else lambda _: model
        self._query = {"evidence": evidence, "likelihood": likelihood, "do": do}
        self.first = self._question(self.seeds[0])
        self.title = title or self.first.model.name or "a model"
        self._needs_exact_answer = exact
        self.runs: list[StudyRun] = []
        self.replays: dict[StudySetting, list[replay.Step]] = {}

    def __len__(self) -> int:
        return len(self.settings) * len(self.seeds)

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
                run = bench.measure(question, setting, seed, detailed=seed == self.seeds[0])
                self._keep_replay(bench, question, run)
                self.runs.append(run)
                if callback:
                    callback(run)
        return self

    def standings(self) -> list[standings.Standing]:
        """Return the settings, best first: by the share of runs converged, then by time."""
        if not self.runs:
            raise InputError("The study has no runs yet. Call run() first.")
        return standings.rank(self.runs)

    def findings(self) -> list[str]:
        """Return a few sentences on which setting wins, and why others lose."""
        return standings.findings(self.standings())

    def summary(self) -> str:
        """Return the ranking and the findings as text."""
        ranked = self.standings()
        columns, rows = standings.table(ranked[:_MOST_SUMMARISED])
        lines = list(text_table(columns, rows))
        if len(ranked) > len(rows):
            lines.append(f"... and {len(ranked) - len(rows):,} more settings")
        label = ["Simulated: times come from a model of the network."] * self.simulated
        return "\n".join([*lines, "", *label, *standings.findings(ranked)])

    def to_pandas(self, table: str = "runs") -> "pandas.DataFrame":
        """Return a row per run, or with "rounds" a row per round of each run."""
        import pandas

        columns, rows = self._table(table)
        return pandas.DataFrame(rows, columns=columns)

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

    def _table(self, table: str) -> tuple[list[str], Iterator[list[Any]]]:
        if table == "runs":
            return RUN_COLUMNS, (run.row() for run in self.runs)
        if table == "rounds":
            return ROUND_COLUMNS, (row for run in self.runs for row in run.round_rows())
        raise UnknownNameError(f"A study has no table {table!r}. {suggest(table, ('runs', 'rounds'))}")

    def _settings(self, dampings: list[Any], shard_counts: list[int]) -> list[StudySetting]:
        for damping in dampings:  # An engine refuses bad options as it is made.
            Engine(FactorGraph(), damping=damping, **self._engine_options)
        weights = list(dict.fromkeys(float(damping or 0) for damping in dampings))
        return [
            StudySetting(label, damping, shards)
            for shards in shard_counts
            for label, schedule in self._schedules.items()
            for damping in ([None] if schedule is None else weights)
        ]

    def _question(self, seed: int) -> Question:
        model = self._draw(seed)
        if not isinstance(model, Model):
            raise InputError(
                f"A study needs a model, or a function from a seed to one, not {model!r:.80}. "
                "Read a file with raybp.load(path)."
            )
        resolve(source_of(model), **self._query)
        question = Question(model.copy(), self.task, self._query)
        if not question.degrees.any():
            raise InputError("No factor of this model joins two variables, so there is nothing to schedule.")
        return question

    def _remaining(self) -> Iterator[tuple[Question, StudySetting, int]]:
        """Go seed by seed, so that a study cut short still compares every setting."""
        if self._needs_exact_answer:
            self.first.solve_exactly()
            self._needs_exact_answer = False
        first_seed, done = divmod(len(self.runs), len(self.settings))
        for seed in self.seeds[first_seed:]:
            question = self._question(seed) if self.draws_models and seed != self.seeds[0] else self.first
            if question.truth is None and self.first.truth is not None:
                question.solve_exactly()
            yield from ((question, setting, seed) for setting in self.settings[done:])
            done = 0

    def _bench(self, stack: ExitStack) -> Bench:
        cluster, most = self.cluster, max(setting.shards for setting in self.settings)
        if cluster is None and most > 1:
            from raybp.cluster import Cluster

            cluster = stack.enter_context(Cluster(most))
        return Bench(cluster, self._schedules, self._engine_options)

    def _keep_replay(self, bench: Bench, question: Question, run: StudyRun) -> None:
        on_factor_graph = run.detail is not None and run.detail.updates_per_message is not None
        if on_factor_graph and len(self.replays) < _MOST_REPLAYS and replay.is_small(question):
            trace = bench.first_messages(question, run.setting, run.seed, replay.MOST_STEPS)
            if trace is not None:
                self.replays[run.setting] = replay.steps_of(trace)


def make_folder(folder: str | PathLike[str]) -> Path:
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FormatError(f"{folder}: Cannot make this folder. {error.strerror or error}.") from None
    return Path(folder)


def _values(name: str, given: Any) -> list[Any]:
    if isinstance(given, range) and len(given) > MAX_RUNS:
        raise TooLargeError(f"{len(given):,} {name} are past the limit of {MAX_RUNS:,} runs.")
    values = given.tolist() if isinstance(given, np.ndarray) else given
    values = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    if not values:
        raise InputError(f"A study needs at least one value of {name}.")
    return values


def _seeds(given: Any) -> list[int]:
    if isinstance(given, Integral):
        check_count("The number of seeds", given, 1, MAX_RUNS)
        given = range(given)
    seeds = _values("seeds", given)
    for seed in seeds:
        check_count("A seed", seed, 0, 2**63 - 1)
    return list(dict.fromkeys(map(int, seeds)))


def _shard_counts(given: Any, cluster: Any) -> list[int]:
    counts = _values("shards", (cluster.workers if cluster else 1) if given is None else given)
    real = cluster is not None and not cluster.simulated
    name, most = ("shards on this cluster", cluster.workers) if real else ("shards", MAX_SHARDS)
    for count in counts:
        check_count(name, count, 1, most)
    for shard in getattr(cluster, "stragglers", ()):
        if shard >= max(counts):
            raise InputError(f"Shard {shard} is a straggler, but no run has more than {max(counts)} shards.")
    return list(dict.fromkeys(map(int, counts)))


def _labelled(given: Any) -> dict[str, Any]:
    """Return schedule objects by distinct labels. None stands for the adaptive default."""
    entries = _values("schedules", given.items() if isinstance(given, Mapping) else given)
    if not isinstance(given, Mapping):
        repeated = {i for i, each in enumerate(entries) if isinstance(each, str) and each in entries[:i]}
        entries = [(None, each) for i, each in enumerate(entries) if i not in repeated]
    found: dict[str, Any] = {}
    for label, each in entries:
        if isinstance(each, str) and each in TREE_SCHEDULES:
            raise InputError(f"{each} is an exact pass over a tree. A study compares loopy schedules.")
        schedule = None if each is None or each == ADAPTIVE else find_schedule(each)
        own = ADAPTIVE if schedule is None else name_of(schedule)
        name = printable(own if label is None else label, _LONGEST_LABEL)
        labels = (name, *(f"{name} ({number})" for number in range(2, len(found) + 2)))
        found[next(label for label in labels if label not in found)] = schedule
    return found
