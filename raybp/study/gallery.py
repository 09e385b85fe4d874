"""Every chart of a study, by name. The report, `figure` and the command line all draw from here."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from raybp.errors import InputError, TooLargeError, UnknownNameError, suggest
from raybp.study import charts, curves, maps
from raybp.study.curves import Curve, Scale
from raybp.study.looks import looks_of
from raybp.study.question import Question
from raybp.study.records import StudyRun, Values, family_of, value_text, values_text, with_values
from raybp.study.standings import Standing, rank
from raybp.study.sweeps import values_of

MOST_SCHEDULES = 15  # In a chart of one view.
OF_ONE_VIEW = "outcomes", "courses", "update-map", "timelines"
_LEAST_FOR_INTERVAL = 10
_COSTS = {"updates": "updates", "time": "seconds"}
_SHARE = Scale("Share of runs converged", kind="share")

Views = dict[str, list[Standing]]


def _place(each: Standing) -> dict[str, Any]:
    """Return what makes a view: the model's parameters, the shards and the damping."""
    return dict(each.variant) | {"shards": each.setting.shards, "damping": each.setting.damping}


def _value(each: Standing, name: str) -> Any:
    return (dict(each.runs[0].parameters) | _place(each)).get(name, ...)


def _title(place: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{value:,} shard{'s' * (value > 1)}" if name == "shards" else values_text(((name, value),))
        for name, value in place.items()
    )


class Gallery:
    """A view compares the schedules on one variant, damping and number of shards. The adaptive default is in each."""

    def __init__(
        self,
        runs: Sequence[StudyRun],
        questions: Mapping[Values, Question],
        bands: bool | None = None,
        colours: Mapping[str, Any] | None = None,
        **where: Any,
    ) -> None:
        self._questions, self._bands, self._maps = questions, bands, dict[Values, maps.UpdateMaps]()
        ranked, first = rank(runs), {run: number for number, run in enumerate(runs)}
        in_order = sorted(ranked, key=lambda each: first[each.runs[0]])
        self._looks = looks_of((each.setting.schedule for each in in_order), colours)
        self.colours = {name: look.colour for name, look in self._looks.items()}
        self._in_order = _chosen(in_order, where)
        self.ranked = [each for each in ranked if each in self._in_order] if where else list(ranked)
        self._runs = [run for each in self.ranked for run in each.runs]
        self._simulated = self._runs[0].placement == "simulated"
        self._clock = "Simulated time" if self._simulated else "Time"
        self._tolerance = self._runs[0].tolerance

    def names(self) -> list[str]:
        views = self.views().values()
        own = [name for name in OF_ONE_VIEW if any(self._has(name, view) for view in views)]
        return [*self.over_seeds, *["overview"] * (len(views) > 1), *own]

    def figure(self, name: str) -> Figure:
        if name not in (names := self.names()):
            raise UnknownNameError(f"These runs give no chart {name!r}. {suggest(name, names)}")
        views = self.views()
        if name in OF_ONE_VIEW and len(views) > 1:
            raise InputError(f"The chart {name} shows one view. Choose one value of {self._varying()}.")
        if name in self.over_seeds and (count := len(self.over_seeds[name][0]())) > curves.MOST_PANELS:
            raise TooLargeError(
                f"The chart {name} would have {count} panels, past the limit of {curves.MOST_PANELS}. "
                f"Choose fewer values of {self._varying()}."
            )
        figure = self.draw(name, next(iter(views.values())))
        if figure is None:
            raise InputError(f"No run has anything to show in the chart {name}.")
        return figure

    def everything(self) -> Iterator[tuple[str, Figure]]:
        """Yield each chart with a name for its file. One with too many panels comes in several parts."""
        views = self.views()
        for name in self.names():
            if name in OF_ONE_VIEW:
                parts = {re.sub(r"[^\w.]+", "-", title): (view, 0) for title, view in views.items()}
            else:
                count = len(self.over_seeds[name][0]()) if name in self.over_seeds else 1
                parts = {str(page + 1): ([], page) for page in range(math.ceil(count / curves.MOST_PANELS))}
            for suffix, (view, page) in parts.items():
                if figure := self.draw(name, view, page):
                    yield name + f"-{suffix}" * (len(parts) > 1), figure

    def views(self, without: str | None = None, brief: bool = False) -> Views:
        """without: what varies within a view. brief: leave out of the titles what all have in common."""
        dampings = _taken(self._in_order, "damping") or [None]
        grouped: dict[Values, list[Standing]] = {}
        for each in self._in_order:
            place = _place(each)
            chooses = each.setting.damping is None
            for damping in dampings if chooses else [each.setting.damping]:
                key = tuple(
                    (name, value)
                    for name, value in (place | {"damping": damping}).items()
                    if name != without and (name, value) != ("damping", None)
                )
                own = grouped.setdefault(key, [])
                own += [each] * (each not in own[-1:])
        common = set.intersection(*map(set, grouped)) if brief else set()
        places = {each: number for number, each in enumerate(self.ranked)}
        return {
            _title({name: value for name, value in key if (name, value) not in common}): sorted(
                own, key=places.__getitem__
            )
            for key, own in grouped.items()
        }

    def draw(self, name: str, view: Sequence[Standing] = (), page: int = 0) -> Figure | None:
        """Return a chart, or None if it would be empty."""
        with style.context(["default", charts.STYLE]):
            if name in self.over_seeds:
                views, chart = self.over_seeds[name]
                return chart(dict(list(views().items())[page * curves.MOST_PANELS :][: curves.MOST_PANELS]))
            if name == "overview":
                return self._overview()
            view = view[:MOST_SCHEDULES]
            if not self._has(name, view):
                return None
            if name == "outcomes":
                return charts.outcomes(view, self.colours, self._clock)
            if name == "courses":
                return charts.courses(view, self.colours, self._clock, self._tolerance or 0.0)
            if name == "timelines":
                details = {each.setting.schedule: detail for each in view if (detail := each.runs[0].detail)}
                return maps.timelines(details, self.colours)
            return self.maps_of(view).draw(heats_of(view), self.colours)

    def maps_of(self, view: Sequence[Standing]) -> maps.UpdateMaps:
        if (variant := view[0].variant) not in self._maps:
            self._maps[variant] = maps.UpdateMaps(self._questions[variant])
        return self._maps[variant]

    def best_views(self) -> Views:
        """Return as many views as the report holds, in their order."""
        views = self.views()
        best = sorted(views, key=lambda name: self.ranked.index(views[name][0]))[: curves.MOST_PANELS]
        return {name: ranked for name, ranked in views.items() if name in best}

    @cached_property
    def over_seeds(self) -> dict[str, tuple[Callable[[], Views], Callable[[Views], Figure | None]]]:
        """The charts that have a panel for each view: what gives those views, and what draws them."""
        found: dict[str, tuple[Callable[[], Views], Callable[[Views], Figure | None]]] = {}
        whole = partial(self.views, brief=True)
        for word, cost in _COSTS.items():
            found[f"converged-by-{word}"] = whole, partial(self._converged, cost)
        for measure in ("residual", "error"):
            if any(np.isfinite(run.course[measure]).any() for run in self._runs):
                for word, cost in _COSTS.items():
                    found[f"{measure}-by-{word}"] = whole, partial(self._course, measure, cost)
        for axis in self._axes:
            views = partial(self.views, axis, brief=True)
            if axis == "shards":
                found["speed-up"] = views, self._speed_up
            for word, measure in ({"converged": "converged"} | _COSTS).items():
                name = f"{word}-by-{axis.replace('_', '-')}"
                found[name + "-parameter" * (name in found)] = views, partial(self._sweep, measure, axis)
        return found

    @cached_property
    def _axes(self) -> list[str]:
        """What takes several values."""
        names = (n for each in self._in_order for n in (*_place(each), *dict(each.runs[0].parameters)))
        return [name for name in dict.fromkeys(names) if len(_taken(self._in_order, name)) > 1]

    def _varying(self) -> str:
        return " and ".join(name for name in self._axes if name in _place(self.ranked[0]))

    def _has(self, name: str, view: Sequence[Standing]) -> bool:
        if name == "courses":
            return any(run.course.size for each in view for run in each.runs)
        if name == "timelines":
            return any(each.runs[0].detail for each in view)
        return name == "outcomes" or bool(heats_of(view))

    def _overview(self) -> Figure:
        schedules = list(dict.fromkeys(each.setting.schedule for each in self.ranked))
        return charts.overview(schedules[:MOST_SCHEDULES], self.best_views(), self._clock)

    def _lines(
        self, panels: Mapping[str, Mapping[str, Curve | None]], x: Scale, y: Scale, **how: Any
    ) -> Figure | None:
        order = {name: n for n, name in enumerate(dict.fromkeys(e.setting.schedule for e in self._in_order))}
        looks = how.pop("looks", self._looks)
        filled = {
            title: dict(sorted(some[: curves.MOST_LINES], key=lambda line: order.get(line[0], len(order))))
            for title, lines in panels.items()
            if (some := [(n, c) for n, c in lines.items() if c and np.isfinite(c.middle).any()])
        }
        # The interval of a share of a few runs would cover the whole chart.
        has_spread = max(len(each.runs) for each in self.ranked) >= (
            _LEAST_FOR_INTERVAL if y is _SHARE else 2
        )
        bands = False if self._bands is None and not has_spread else self._bands
        return curves.draw(filled, x, y, looks, bands, **how) if filled else None

    def _converged(self, cost: str, views: Views) -> Figure | None:
        span = curves.span_of([each for view in views.values() for each in view], cost)
        panels = {
            title: {each.setting.schedule: curves.share_converged(each.runs, cost, span) for each in view}
            for title, view in views.items()
        }
        return self._lines(panels, curves.scale_of(cost, self._simulated), _SHARE, steps=True)

    def _course(self, measure: str, cost: str, views: Views) -> Figure | None:
        y, floor, guide = Scale("True error of marginals"), (self._tolerance or 1e-15) / 30, None
        if measure == "residual":
            y = Scale("Largest residual")
            if self._tolerance:
                guide = partial(Axes.axhline, y=self._tolerance, c="#555", lw=0.8, ls=":")
        elif self._runs[0].task == "map":
            y, floor = Scale("Share of variables off the best assignment", kind="linear"), 0.0
        panels = {
            title: {e.setting.schedule: curves.course_over_seeds(e.runs, measure, cost, floor) for e in view}
            for title, view in views.items()
        }
        return self._lines(panels, curves.scale_of(cost, self._simulated), y, guide=guide)

    def _sweep(self, measure: str, axis: str, views: Views) -> Figure | None:
        panels, looks = {}, dict(self._looks)
        for title, view in views.items():
            lines = self._along(view, axis)
            panels[title] = {name: curves.over_values(points, measure) for name, points in lines.items()}
            looks = {
                n: self._looks[next(iter(p.values())).setting.schedule] for n, p in lines.items()
            } | looks
        y = _SHARE if measure == "converged" else curves.scale_of(measure, self._simulated, " to converge")
        label = axis.replace("_", " ")
        return self._lines(panels, Scale(label[0].upper() + label[1:], kind="values"), y, looks=looks)

    def _along(self, view: Sequence[Standing], axis: str) -> dict[str, dict[Any, Standing]]:
        """Return each line's points. A schedule that lacks the parameter is a level line."""
        values, lines = _taken(self._in_order, axis), dict[str, dict[Any, Standing]]()
        for each in view:
            name, value, own = each.setting.schedule, _value(each, axis), each.runs[0].parameters
            if axis in dict(own) and axis not in _place(each):
                name = with_values(family_of(name), tuple(pair for pair in own if pair[0] != axis))
            lines.setdefault(name, {}).update(dict.fromkeys([value] if value in values else values, each))
        return lines

    def _speed_up(self, views: Views) -> Figure | None:
        counts = sorted(_taken(self._in_order, "shards"))
        panels = {
            title: {
                n: curves.speed_up(points, counts[0]) for n, points in self._along(view, "shards").items()
            }
            for title, view in views.items()
        }
        threads = max(run.threads or 1 for run in self._runs if run.setting.shards == counts[0])
        base = _title({"shards": counts[0]}) + f" with {threads} threads" * (threads > 1)
        y = Scale(f"{'Simulated speed' if self._simulated else 'Speed'}-up over {base}")

        def ideal(axes: Axes) -> None:
            places = curves.places_of(counts)
            axes.plot(list(places.values()), np.divide(counts, counts[0]), c="#555", lw=0.8, ls=":")

        return self._lines(panels, Scale("Shards", kind="values"), y, guide=ideal, values=counts)


def heats_of(view: Sequence[Standing]) -> dict[str, np.ndarray]:
    details = {each.setting.schedule: each.runs[0].detail for each in view}
    return {n: d.updates_per_message for n, d in details.items() if d and d.updates_per_message is not None}


def _taken(ranked: Sequence[Standing], name: str) -> list[Any]:
    """Return the values that a parameter takes. The adaptive default has no damping of its own."""
    values = dict.fromkeys(_value(each, name) for each in ranked)
    return [value for value in values if value is not ... and (name, value) != ("damping", None)]


def _chosen(ranked: list[Standing], where: Mapping[str, Any]) -> list[Standing]:
    """Keep the settings that have one of the values given, or that have no such parameter."""
    names = ["schedules", *{n: None for e in ranked for n in (*_place(e), *dict(e.runs[0].parameters))}]
    kept = ranked
    for name, given in where.items():
        if name not in names:
            raise UnknownNameError(f"This study does not vary {name!r}. {suggest(name, names)}")
        wanted, labels = values_of(name, given), [each.setting.schedule for each in ranked]
        known = (
            [*dict.fromkeys([*labels, *map(family_of, labels)])]
            if name == "schedules"
            else _taken(ranked, name)
        )
        for value in (value for value in wanted if value not in known):
            shown = ", ".join(map(value_text, known[:20])) or "none"
            raise UnknownNameError(f"No run has {name} {value!r}. There are: {shown}.")
        if name == "schedules":
            kept = [
                e for e in kept if e.setting.schedule in wanted or family_of(e.setting.schedule) in wanted
            ]
        else:
            kept = [each for each in kept if _value(each, name) in wanted or _value(each, name) not in known]
    if not kept:
        raise InputError("No run has all of these values.")
    return kept
