"""The report's charts of outcomes and of the course of runs. Each returns a matplotlib figure."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator, PercentFormatter

from raybp.display import count_text, seconds_text
from raybp.figures import Label, drawable
from raybp.study.records import StudyRun
from raybp.study.standings import Standing

WIDTH = 11.0
STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#e6e6e6",
    "axes.axisbelow": True,
    "legend.frameon": False,
    "text.parse_math": False,  # Users' names stay text.
    "svg.fonttype": "none",
    "svg.hashsalt": "raybp",
    "figure.constrained_layout.use": True,
}
OUTCOME_COLOURS = {
    "converged": "#3b9c6d",
    "slow": "#e9c46a",
    "oscillating": "#d9603b",
    "stalled": "#8d6bb8",
    "stopped": "#b0b0b0",
    "failed": "#222222",
}
_DASHES = ("-", (0, (2, 2)), (0, (1, 3)))
_NAME_INCHES = 1.9
_MOST_SEEDS_DRAWN, _MOST_DOTS, _MOST_POINTS = 3, 20, 70

Colours = Mapping[str, Any]


def log_axis(axis: Any, text: Callable[[float], str] = "{:g}".format, most_ticks: int = 8) -> None:
    """Label a log axis in plain text. Call when the data are drawn."""
    getattr(axis.axes, f"set_{axis.axis_name}scale")("log")
    low, high = axis.get_view_interval()
    if high < 6 * low:  # A narrow axis would make much of a small difference.
        middle = math.sqrt(low * high)
        low, high = middle / 2.5, middle * 2.5
        axis.set_view_interval(low, high, ignore=True)
    decades = math.log10(high / low)
    steps = (1,) if 2 * decades > most_ticks / 2 + 2 else (1, 3) if 6 * decades > most_ticks else (1, 2, 5)
    axis.set_major_locator(LogLocator(subs=steps, numticks=most_ticks + 3))
    axis.set_major_formatter(FuncFormatter(lambda value, _: text(value)))
    axis.set_minor_locator(NullLocator())


def fitted(name: str, inches: float, size: float = 9, most_characters: int = 60) -> str:
    """Return a name cut to a width."""
    shown = drawable(name, most_characters)
    while Label(shown, size).width > 72 * inches:
        shown = shown[:-2] + "…"
    return shown


def overview(rows: Sequence[str], columns: Mapping[str, Sequence[Standing]], clock: str) -> Figure:
    """A cell per schedule and view, for the share converged, the updates and the time."""
    stacked = len(columns) > 5
    height = 1.0 + 0.27 * len(rows)
    figure = Figure(figsize=(WIDTH, height * (3 if stacked else 1)))
    measures = [
        ("Runs converged", "share_converged", "{:.0%}".format),
        ("Updates to converge", "updates", count_text),
        (f"{clock} to converge", "seconds", seconds_text),
    ]
    panels = figure.subplots(*((3, 1) if stacked else (1, 3)), sharey=True)
    for axes, (title, measure, text) in zip(panels, measures, strict=True):
        cells = np.full((len(rows), len(columns)), np.nan)
        for column, ranked in enumerate(columns.values()):
            for each in ranked:
                if each.setting.schedule in rows and (value := getattr(each, measure)) is not None:
                    cells[rows.index(each.setting.schedule), column] = value
        known = cells[cells > 0] if (cells > 0).any() else np.ones(1)
        is_share = measure == "share_converged"
        scale = Normalize(0, 1.5) if is_share else LogNorm(known.min() / 3, known.max() * 1.01)
        shades = colormaps["Greens" if is_share else "Greens_r"]
        axes.pcolormesh(cells, cmap=shades, norm=scale, edgecolors="white")
        for (row, column), value in np.ndenumerate(cells):
            dark = sum(shades(scale(value))[:3]) < 1.3 and not np.isnan(value)
            label = "-" if np.isnan(value) else text(value)
            axes.text(
                column + 0.5, row + 0.5, label, ha="center", va="center", c="w" if dark else "k", size=8
            )
        axes.set_xticks(
            np.arange(len(columns)) + 0.5, [name.replace(", ", "\n") for name in columns], size=7.5
        )
        axes.set_yticks(np.arange(len(rows)) + 0.5, [fitted(row, _NAME_INCHES) for row in rows])
        axes.set(title=title, ylim=(len(rows), 0), frame_on=False)
        axes.tick_params(length=0)
    return figure


def outcomes(ranked: Sequence[Standing], colours: Colours, clock: str) -> Figure:
    """How each schedule's runs ended, and a dot per run for its updates and its time."""
    figure = Figure(figsize=(WIDTH, 1.1 + 0.27 * len(ranked)))
    shares, *costs = figure.subplots(1, 3, sharey=True)
    rows, left = np.arange(len(ranked)), np.zeros(len(ranked))
    legend: list[Patch | Line2D] = []
    for outcome, colour in OUTCOME_COLOURS.items():
        widths = np.array([each.outcomes[outcome] / len(each.runs) for each in ranked])
        if widths.any():
            shares.barh(rows, widths, 0.7, left, color=colour)
            legend.append(Patch(color=colour, label=outcome))
            left = left + widths
    shares.set_yticks(rows, [fitted(each.setting.schedule, _NAME_INCHES) for each in ranked])
    shares.set(title="Share of runs", xlim=(0, 1), ylim=(len(ranked) - 0.5, -0.5))
    shares.xaxis.set_major_formatter(PercentFormatter(1))
    measures = [("Updates", "updates", count_text), (clock, "seconds", seconds_text)]
    for axes, (title, measure, text) in zip(costs, measures, strict=True):
        for row, each in enumerate(ranked):
            runs = _spread(_by_updates(each), _MOST_DOTS)
            for converged, marker in ((True, "o"), (False, "x")):
                values = [getattr(run, measure) for run in runs if run.converged == converged]
                axes.plot(
                    values, [row] * len(values), marker, c=colours[each.setting.schedule], ms=5, alpha=0.7
                )
        axes.set_title(title)
        axes.grid(True)
        if any(map(_by_updates, ranked)):
            log_axis(axes.xaxis, text)
    legend += [
        Line2D([], [], ls="", marker="o", c="#555", label="a run that converged"),
        Line2D([], [], ls="", marker="x", c="#555", label="one that did not"),
    ]
    figure.legend(handles=legend, loc="outside lower center", ncols=len(legend))
    return figure


def typical_seed(ranked: Sequence[Standing]) -> int:
    """Return the traced seed of median difficulty. Errors can be compared only on one model."""
    work: dict[int, float] = defaultdict(float)
    for run in (run for each in ranked for run in each.runs if run.course.size):
        work[run.seed] += math.log1p(run.updates or 0)
    return sorted(work, key=work.__getitem__)[len(work) // 2] if work else ranked[0].runs[0].seed


def courses(ranked: Sequence[Standing], colours: Colours, clock: str, tolerance: float) -> Figure | None:
    """The residual, and the true error if known, against updates and against time."""
    seed = typical_seed(ranked)
    drawn = {each.setting.schedule: runs for each in ranked if (runs := _by_updates(each))}
    everything = [run.course for runs in drawn.values() for run in runs]
    if not any(course.size for course in everything):
        return None
    measures = {"residual": "Largest residual"}
    by_state = ranked[0].runs[0].task == "map"
    if any(np.isfinite(course["error"]).any() for course in everything):
        measures["error"] = (
            "Share of variables off the best assignment" if by_state else "True error of marginals"
        )
    figure = Figure(figsize=(WIDTH, 0.6 + 3.1 * len(measures)))
    grid = figure.subplots(len(measures), 2, sharex="col", sharey="row", squeeze=False)
    for panels, (measure, title) in zip(grid, measures.items(), strict=True):
        linear = measure == "error" and by_state
        floor = 0.0 if linear else (tolerance or 1e-15) / 30
        for axes, against in zip(panels, ("updates", "seconds"), strict=True):
            seen: Counter[bytes] = Counter()
            for name, runs in drawn.items():
                for run in _spread(
                    [run for run in runs if run.seed != seed and run.course.size], _MOST_SEEDS_DRAWN
                ):
                    _curve(axes, run, against, measure, floor, c=colours[name], lw=0.7, alpha=0.2)
                for run in (run for run in runs if run.seed == seed):
                    shape = run.course["residual"].tobytes()
                    dashes = _DASHES[min(seen[shape], 2)]  # Equal runs would hide each other.
                    look = {"ls": dashes, "lw": 1.8, "zorder": 3}
                    ending = {"marker": "o" if run.converged else "x", "markevery": [-1], "ms": 5}
                    _curve(axes, run, against, measure, floor, c=colours[name], **look, **ending)
                    seen[shape] += 1
            if measure == "residual" and tolerance:
                axes.axhline(tolerance, c="#555", lw=0.8, ls=":")
            axes.set_title(f"{title}, by {'updates' if against == 'updates' else clock.lower()}")
            axes.grid(True)
        if not linear:
            log_axis(panels[0].yaxis)
    log_axis(grid[-1, 0].xaxis, count_text)
    log_axis(grid[-1, 1].xaxis, seconds_text)
    schedule_legend(figure, list(drawn), colours)
    return figure


def schedule_legend(figure: Figure, names: Sequence[str], colours: Colours) -> None:
    handles = [Line2D([], [], c=colours[name], lw=2.5) for name in names]
    labels = [fitted(name, _NAME_INCHES) for name in names]
    figure.legend(
        handles, labels, loc="outside lower center", ncols=max(1, 100 // (max(map(len, labels)) + 5))
    )


def _curve(axes: Axes, run: StudyRun, against: str, measure: str, floor: float, **style: Any) -> None:
    course = run.course[np.isfinite(run.course[measure]) & (run.course[against] > 0)]
    if course.size:
        course = course[np.unique(np.rint(np.geomspace(1, course.size, _MOST_POINTS)).astype(int)) - 1]
        axes.plot(course[against], np.maximum(course[measure], floor), **style)


def _by_updates(standing: Standing) -> list[StudyRun]:
    runs = [run for run in standing.runs if run.updates and run.seconds]
    return sorted(runs, key=lambda run: (not run.converged, run.updates))


def _spread(runs: list[StudyRun], most: int) -> list[StudyRun]:
    """Return at most so many, evenly spaced from the first to the last."""
    return [runs[i] for i in np.rint(np.linspace(0, len(runs) - 1, min(most, len(runs)))).astype(int)]
