"""The report's pictures of single runs: when each shard works, and where the updates go."""

import math
from collections.abc import Mapping
from functools import cached_property

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, ListedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from raybp.arrays import Floats
from raybp.display import count_text, seconds_text
from raybp.study import geometry
from raybp.study.charts import WIDTH, Colours, fitted, log_axis, schedule_legend
from raybp.study.question import Question
from raybp.study.records import Detail

_MOST_PIXELS, _MOST_NODES, _MOST_ROWS, _MOST_NAMED = 100, 400, 64, 4
_HEAT = ListedColormap(colormaps["inferno_r"](np.linspace(0, 0.85, 48))).with_extremes(bad="#cfd8e3")


def _panels(count: int, most_across: int, height: float) -> tuple[Figure, list[Axes]]:
    rows = math.ceil(count / most_across)
    across = math.ceil(count / rows)
    figure = Figure(figsize=(WIDTH * max(across, most_across / 2) / most_across, height * rows))
    return figure, [figure.add_subplot(rows, across, number + 1) for number in range(count)]


def _coarser(values: Floats, most_rows: int, most_columns: int) -> Floats:
    """Average blocks of cells, so that a picture has no more of them than it can show."""
    for axis, most in enumerate((most_rows, most_columns)):
        starts = np.unique(np.arange(most) * values.shape[axis] // most)
        with np.errstate(invalid="ignore"):
            values = np.add.reduceat(np.nan_to_num(values), starts, axis) / np.add.reduceat(
                np.isfinite(values).astype(int), starts, axis
            )
    return values


def timelines(details: Mapping[str, Detail], colours: Colours) -> Figure:
    """A row per shard, in colour while it works and white while it waits."""
    shards = len(next(iter(details.values())).busy)
    figure, panels = _panels(
        len(details), 2 if len(details) in (1, 2, 4) else 3, 0.65 + min(0.16 * shards, 1.1)
    )
    for axes, (name, detail) in zip(panels, details.items(), strict=True):
        busy = _coarser(detail.busy, _MOST_ROWS, detail.busy.shape[1])
        axes.imshow(
            np.where(busy > 0, np.maximum(busy, 0.15), 0),  # The briefest work still shows.
            cmap=LinearSegmentedColormap.from_list("busy", ["white", colours[name]], 16),
            vmin=0,
            vmax=1,
            aspect="auto",
            interpolation="none",
            extent=(0, detail.seconds, shards - 0.5, -0.5),
        )
        axes.set_title(f"{fitted(name, 2.2)}: {detail.busy.mean():.0%} busy", size=9)
        axes.xaxis.set(
            major_locator=MaxNLocator(4), major_formatter=FuncFormatter(lambda x, _: seconds_text(x))
        )
        axes.yaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
        axes.tick_params(labelsize=8)
        axes.spines[:].set(visible=True, color="#999")
    return figure


class UpdateMaps:
    """Draws updates per message: as an image on a grid, on the graph if it is small, or else as profiles."""

    def __init__(self, question: Question) -> None:
        self._model, self._degrees = question.model.freeze(), question.degrees
        self._width = geometry.grid_width(self._model)
        nodes = self._model.variable_count + sum(len(g) for g in self._model.groups if g.arity > 1)
        self.kind = "grid" if self._width else "graph" if nodes <= _MOST_NODES else "profile"

    def draw(self, heats: Mapping[str, Floats], colours: Colours) -> Figure:
        if self.kind == "profile":
            return self._profiles(heats, colours)
        across = 4 if self.kind == "graph" or len(heats) < 5 else 6
        figure, panels = _panels(len(heats), across, 0.25 + 0.88 * WIDTH / across)
        most = max(float(np.nanmax(heat)) for heat in heats.values())
        least = min(float(np.nanmin(heat)) for heat in heats.values())
        scale = LogNorm(min(max(least, 0.5) / 1.2, max(most, 1.0) / 6.5), max(most, 1.0), clip=True)
        for axes, (name, heat) in zip(panels, heats.items(), strict=True):
            shown = np.maximum(heat, 0.1)
            if self._width:
                image = _coarser(shown.reshape(-1, self._width), _MOST_PIXELS, _MOST_PIXELS)
                axes.imshow(image, cmap=_HEAT, norm=scale, interpolation="none", aspect="auto")
            else:
                points, links = self._layout
                axes.plot(*links.T, c="#bbb", lw=0.5, zorder=0)
                axes.margins(0.14)
                size = float(np.clip(1800 / len(points), 10, 70))
                style = {"edgecolors": "#777", "linewidths": 0.3, "plotnonfinite": True}
                axes.scatter(points[:, 0], points[:, 1], size, shown, cmap=_HEAT, norm=scale, **style)  # type: ignore[arg-type]
            low, high = count_text(np.nanmin(heat)), count_text(np.nanmax(heat))
            axes.set_title(
                f"{fitted(name, 0.8 * WIDTH / across)}\n{low} {'everywhere' if low == high else f'to {high}'}",
                size=9,
            )
            axes.set_axis_off()
        bar = figure.colorbar(ScalarMappable(scale, _HEAT), ax=panels, label="updates per message", aspect=30)
        log_axis(bar.ax.yaxis, count_text)
        return figure

    def busiest(self, heat: Floats) -> list[tuple[object, float]]:
        """Return the variables with the most updates per message, or none if all have about as many."""
        if np.nanmax(heat) <= np.nanmin(heat) + 1:
            return []
        top = np.argsort(-heat, kind="stable")[:_MOST_NAMED].tolist()
        return [(self._model.names.variable(v), float(heat[v])) for v in top if np.isfinite(heat[v])]

    @cached_property
    def _layout(self) -> tuple[Floats, Floats]:
        """The variables, and the links as one line broken by NaN, which makes the smallest picture."""
        (points, centres), gap = geometry.positions(self._model), np.full(2, np.nan)
        scopes = geometry.joining_factors(self._model).values()
        stars = [
            (points[v], points[scope[1]] if len(scope) == 2 else centre, gap)
            for scope, centre in zip(scopes, centres, strict=True)
            for v in (scope[:1] if len(scope) == 2 else scope)
        ]
        return points, np.reshape(stars, (-1, 2))

    def _profiles(self, heats: Mapping[str, Floats], colours: Colours) -> Figure:
        figure = Figure(figsize=(WIDTH, 3.6))
        by_rank, by_degree = figure.subplots(1, 2, sharey=True)
        joined = self._degrees > 0
        degrees = self._degrees[joined]
        bands = np.unique(np.floor(2 * np.log2(degrees)), return_inverse=True)[1]
        ranks = np.unique(np.rint(np.geomspace(1, degrees.size, 80)).astype(int))

        def band_means(values: np.ndarray) -> Floats:
            return np.bincount(bands, values) / np.bincount(bands)

        for name, heat in heats.items():
            shown = np.maximum(heat[joined], 0.1)
            by_rank.plot(ranks, np.sort(shown)[-ranks], c=colours[name], lw=1.8)
            by_degree.plot(band_means(degrees), band_means(shown), "o-", c=colours[name], ms=4)
        by_rank.set(
            title="Each variable", xlabel="variables, the most updated first", ylabel="updates per message"
        )
        by_degree.set(title="The mean by degree", xlabel="messages into the variable")
        for axes in (by_rank, by_degree):
            log_axis(axes.xaxis, count_text)
            axes.grid(True)
        log_axis(by_rank.yaxis, count_text)
        schedule_legend(figure, list(heats), colours)
        return figure
