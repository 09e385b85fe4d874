"""Charts over all seeds, sized for a paper: a line per schedule, and a panel for whatever else varies."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, NullLocator, PercentFormatter

from raybp.arrays import Floats
from raybp.display import count_text, seconds_text
from raybp.study.charts import fitted, log_axis
from raybp.study.looks import Look
from raybp.study.records import StudyRun, value_text
from raybp.study.standings import Standing

WIDTH = 6.5  # Inches: the text of a page.
MOST_PANELS, MOST_LINES = 12, 30
_MOST_BANDS, _MOST_POINTS, _MOST_STEPS = 5, 60, 200
_NAME_INCHES = 2.0
_QUARTILES = 0.25, 0.5, 0.75
_Z = 1.96  # Of a 95% interval.


class Curve(NamedTuple):
    x: Any
    middle: Floats
    low: Floats
    high: Floats


class Scale(NamedTuple):
    label: str
    text: Callable[[float], str] = "{:g}".format
    kind: str = "log"  # Or "share", "linear" or "values", which puts a tick at each value.


Panels = Mapping[str, Mapping[str, Curve]]  # By title, then by schedule.


def scale_of(measure: str, simulated: bool, suffix: str = "") -> Scale:
    if measure == "updates":
        return Scale(f"Updates{suffix}" if suffix else "Message updates", count_text)
    return Scale(("Simulated time" if simulated else "Time") + suffix, seconds_text)


def wilson(share: Floats, count: Any) -> tuple[Floats, Floats]:
    """Return the 95% Wilson interval of a share of so many runs."""
    shrink = _Z**2 / count
    centre, half = share + shrink / 2, np.sqrt(shrink * share * (1 - share) + shrink**2 / 4)
    return (centre - half) / (1 + shrink), (centre + half) / (1 + shrink)


def span_of(ranked: Sequence[Standing], measure: str) -> tuple[float, float]:
    """Return from just before the first run that converges to the end of the longest."""
    runs = [run for each in ranked for run in each.runs if getattr(run, measure)]
    early = [getattr(run, measure) for run in [run for run in runs if run.converged] or runs] or [1.0]
    return min(early) / 1.3, 1.05 * max((getattr(run, measure) for run in runs), default=1.0)


def share_converged(runs: Sequence[StudyRun], measure: str, span: tuple[float, float]) -> Curve:
    """The share of all runs that had converged by each count of updates, or each time."""
    ends = np.sort([getattr(run, measure) for run in runs if run.converged])
    steps = ends[np.unique(np.linspace(0, ends.size - 1, min(ends.size, _MOST_STEPS)).astype(int))]
    x = np.array([span[0], *steps[steps > span[0]], span[1]])
    share = np.searchsorted(ends, x, side="right") / len(runs)
    return Curve(x, share, *wilson(share, len(runs)))


def course_over_seeds(runs: Sequence[StudyRun], measure: str, against: str, floor: float) -> Curve | None:
    """The quartiles of the residual or the error. A run that has ended keeps its last value."""
    paths = []
    for run in runs:
        course = run.course[np.isfinite(run.course[measure]) & (run.course[against] > 0)]
        if course.size:
            x, y = course[against], course[measure]
            if measure == "residual" and run.converged:  # The check's own, which is below the tolerance.
                x, y = np.append(x, max(getattr(run, against), x[-1])), np.append(y, run.residual or 0.0)
            paths.append((x, np.maximum(y, floor)))
    if not paths:
        return None
    grid = np.geomspace(np.median([x[0] for x, _ in paths]), max(x[-1] for x, _ in paths), _MOST_POINTS)
    values = [y[np.maximum(np.searchsorted(x, grid * (1 + 1e-12), side="right") - 1, 0)] for x, y in paths]
    low, middle, high = np.quantile(values, _QUARTILES, axis=0)
    # Once most runs have ended the median says no more.
    shown = np.searchsorted(grid, np.quantile([x[-1] for x, _ in paths], 0.75, method="higher")) + 1
    return Curve(grid[:shown], middle[:shown], low[:shown], high[:shown])


def over_values(points: Mapping[Any, Standing], measure: str) -> Curve:
    """A point for each swept value: the share converged, or the quartiles of the cost of converging."""
    x = _ordered(list(points))
    if measure == "converged":
        share = np.array([points[value].share_converged for value in x])
        return Curve(x, share, *wilson(share, np.array([len(points[value].runs) for value in x])))
    costs = [[getattr(run, measure) if run.converged else math.inf for run in points[v].runs] for v in x]
    middle = [getattr(points[value], measure) or math.nan for value in x]
    low = np.array([np.quantile(each, 0.25, method="lower") for each in costs], np.float64)
    high = np.array([np.quantile(each, 0.75, method="higher") for each in costs], np.float64)
    return Curve(x, np.array(middle), low, high)


def speed_up(points: Mapping[int, Standing], fewest: int) -> Curve | None:
    """Each seed's time on the fewest shards over its time on more. Both runs must have done the whole work."""

    def times(shards: int) -> dict[int, float]:
        runs = points[shards].runs if shards in points else ()
        return {
            run.seed: run.seconds for run in runs if run.seconds and (run.converged or run.tolerance == 0)
        }

    base = times(fewest)
    ratios = {n: [base[seed] / own for seed, own in times(n).items() if seed in base] for n in sorted(points)}
    if not (x := [shards for shards, own in ratios.items() if own]):
        return None
    low, middle, high = np.array([np.quantile(ratios[shards], _QUARTILES) for shards in x]).T
    return Curve(x, middle, low, high)


def draw(
    panels: Panels,
    x: Scale,
    y: Scale,
    looks: Mapping[str, Look],
    bands: bool | None,
    *,
    steps: bool = False,
    guide: Callable[[Axes], object] | None = None,
    values: list[Any] | None = None,
) -> Figure:
    """bands: None shades them only if they are few. values: of x, if the lines may lack some."""
    names = list(dict.fromkeys(name for lines in panels.values() for name in lines))
    labels = {name: fitted(name, _NAME_INCHES, 8) for name in names}
    beside = len(panels) == 1
    if beside and steps:  # The legend is then in the order in which the lines end.
        (lines,) = panels.values()
        names.sort(key=lambda name: (-lines[name].middle[-1], _area(lines[name])))
        labels = {name: f"{labels[name]} ({lines[name].middle[-1]:.0%})" for name in names}
    across = 1 if beside else 2 if len(panels) in (2, 4) else 3
    down, columns = math.ceil(len(panels) / across), max(1, 95 // (max(map(len, labels.values())) + 8))
    legend_inches = 0.175 * (len(names) if beside else math.ceil(len(names) / columns))
    height = max(3.4, legend_inches + 0.4) if beside else 0.7 + (2.3 - 0.2 * across) * down + legend_inches
    figure = Figure(figsize=(WIDTH, height))
    grid = figure.subplots(down, across, sharex=True, sharey=True, squeeze=False).ravel()
    values = values or _ordered(
        list(dict.fromkeys(v for lines in panels.values() for c in lines.values() for v in c.x))
    )
    places = places_of(values) if x.kind == "values" else None
    shaded = max(map(len, panels.values())) <= _MOST_BANDS if bands is None else bands
    for axes, (title, lines) in zip(grid, panels.items(), strict=False):
        shapes = [np.asarray(curve.x).tobytes() + curve.middle.tobytes() for curve in lines.values()]
        for number, (name, curve) in enumerate(lines.items()):
            covered = min(shapes[number + 1 :].count(shapes[number]), 2)  # It then shows as a rim.
            _line(axes, curve, looks[name], places, steps, 1 + 1.2 * covered)
        axes.set_title(fitted(title, WIDTH / across - 0.3, 9, 80), size=9)
        axes.grid(True, linewidth=0.5)
        axes.tick_params(labelsize=8)
        if guide:
            guide(axes)
    _scale(grid[0].xaxis, x, places, 8 if beside else 4)
    if steps:
        grid[0].set_xlim(values[0], values[-1])
    for axes, lines in zip(grid, panels.values(), strict=False):
        for name, curve in lines.items() if shaded else ():
            _band(axes, curve, looks[name], places, steps, _top(panels), min(0.2, 0.4 / len(lines)))
    _scale(grid[0].yaxis, y, None, 8)
    for number, axes in enumerate(grid):
        if number >= len(panels):
            axes.remove()
        elif number + across >= len(panels):
            axes.set_xlabel(x.label)
            axes.tick_params(labelbottom=True)
    if down == 1:
        grid[0].set_ylabel(y.label)
    else:
        figure.supylabel(y.label, size=9)
    handles = [Line2D([], [], **looks[name].line(places is not None)) for name in names]
    place: Any = (
        {"loc": "outside right center"} if beside else {"loc": "outside lower center", "ncols": columns}
    )
    figure.legend(handles, [labels[name] for name in names], fontsize=8, handlelength=3, **place)
    return figure


def _area(curve: Curve) -> float:
    """Less for a line that rises sooner."""
    return -float(np.diff(np.log(curve.x)) @ curve.middle[:-1])


def _top(panels: Panels) -> float:
    highs = np.concatenate([[*c.high, *c.middle] for lines in panels.values() for c in lines.values()])
    return float(highs[np.isfinite(highs)].max(initial=0.0))


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _ordered(values: list[Any]) -> list[Any]:
    return sorted(filter(_is_number, values)) + [value for value in values if not _is_number(value)]


def places_of(values: list[Any]) -> dict[Any, float]:
    """Return where swept values go: on a linear or a log scale if either keeps them apart, or else evenly."""
    if len(values) > 1 and all(_is_number(value) and math.isfinite(value) for value in values):
        with warnings.catch_warnings(action="ignore"):
            scales = [np.array(values, float), np.log(np.array(values, float))]
        gaps = [np.diff(at).min() / np.ptp(at) if np.isfinite(at).all() else 0.0 for at in scales]
        if max(gaps) * (len(values) - 1) > 0.4:
            return dict(zip(values, scales[int(gaps[1] > gaps[0])].tolist(), strict=True))
    return {value: float(number) for number, value in enumerate(values)}


def _line(
    axes: Axes, curve: Curve, look: Look, places: dict[Any, float] | None, steps: bool, widening: float
) -> None:
    at = curve.x if places is None else [places[value] for value in curve.x]
    style = look.line(places is not None or len(at) == 1)
    style["linewidth"] *= widening
    axes.plot(at, curve.middle, drawstyle="steps-post" if steps else "default", **style)


def _band(
    axes: Axes,
    curve: Curve,
    look: Look,
    places: dict[Any, float] | None,
    steps: bool,
    top: float,
    alpha: float,
) -> None:
    """A quartile among the runs that did not converge is endless, so its band goes to the top."""
    at = curve.x if places is None else [places[value] for value in curve.x]
    low, high = (
        np.where(np.isfinite(curve.middle), np.minimum(edge, 1.5 * top), np.nan) for edge in curve[2:]
    )
    axes.fill_between(
        at, low, high, step="post" if steps else None, color=look.colour, alpha=max(alpha, 0.06), lw=0
    )


def _scale(axis: Any, scale: Scale, places: dict[Any, float] | None, most_ticks: int) -> None:
    if places is not None:
        shown = list(places)[:: math.ceil(len(places) / (2 * most_ticks))]
        axis.set_ticks([places[value] for value in shown], list(map(value_text, shown)))
        axis.set_minor_locator(NullLocator())
    elif scale.kind == "share":
        axis.axes.set_ylim(-0.02, 1.02)
        axis.set_major_formatter(PercentFormatter(1))
    elif scale.kind == "log":
        log_axis(axis, scale.text, most_ticks)
    else:
        axis.axes.set_ylim(bottom=0)
        axis.set_major_formatter(FuncFormatter(lambda value, _: scale.text(value)))
