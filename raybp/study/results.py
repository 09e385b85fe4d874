"""Finished runs, as tables, words and charts."""

from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raybp.display import text_table
from raybp.errors import FormatError, InputError, UnknownNameError, suggest
from raybp.files.paths import AnyPath
from raybp.study import standings
from raybp.study.records import StudyRun, Values, table_of

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

    from raybp.study.gallery import Gallery
    from raybp.study.question import Question

_MOST_SUMMARISED = 40
_TABLES = "runs", "rounds"


class StudyResults:
    """The runs of a Study, or those that `raybp.study.load` has read."""

    def __init__(self, runs: list[StudyRun]) -> None:
        self.runs = runs
        self.questions: dict[Values, Question] = {}  # Of the first seed. A saved study has none.

    def __repr__(self) -> str:
        return f"<StudyResults of {len(self.runs):,} runs>"

    @property
    def simulated(self) -> bool:
        return any(run.placement == "simulated" for run in self.runs)

    def standings(self) -> list[standings.Standing]:
        """Return the settings, best first for each variant: by the share of runs converged, then by time."""
        return standings.rank(self._finished())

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

    def charts(self) -> list[str]:
        """Return the names of the charts that these runs can fill."""
        return self._gallery().names()

    def figure(self, chart: str, path: AnyPath | None = None, **options: Any) -> "Figure":
        """Return a chart as a matplotlib figure, and save it to any `path`: .pdf, .svg or .png.

        Options that choose runs take one value or several: schedules, damping, shards, and whatever is swept.
        bands: whether to shade the spread over seeds. colours: {schedule: colour}, in place of the usual.
        """
        from raybp.figures import picture_format, save_figure

        picture_format(path)
        figure = self._gallery(**options).figure(chart)
        save_figure(figure, path)
        return figure

    def save_figures(self, folder: str | PathLike[str], format: str = "pdf") -> list[Path]:
        """Write every chart into a folder, as pdf, svg or png, and return the paths."""
        from raybp.figures import picture_format, save_figure

        picture_format(f"chart.{format}")
        gallery, target, paths = self._gallery(), make_folder(folder), []
        for name, figure in gallery.everything():
            paths.append(target / f"{name}.{format}")
            save_figure(figure, paths[-1])
        return paths

    def _finished(self) -> list[StudyRun]:
        if not self.runs:
            raise InputError("The study has no runs yet. Call run() first.")
        return self.runs

    def _gallery(self, **options: Any) -> "Gallery":
        from raybp.study.gallery import Gallery

        return Gallery(self._finished(), self.questions, **options)

    def _table(self, table: str) -> tuple[list[str], Iterator[list[Any]]]:
        if table not in _TABLES:
            raise UnknownNameError(f"A study has no table {table!r}. {suggest(table, _TABLES)}")
        return table_of(self.runs, table == "rounds")


def make_folder(folder: str | PathLike[str]) -> Path:
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FormatError(f"{folder}: Cannot make this folder. {error.strerror or error}.") from None
    return Path(folder)
