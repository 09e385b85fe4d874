"""One HTML page for a study, with nothing outside it.

Users' text is escaped by the template, set as text by the script, or drawn inside an image, where no script
runs. The page's policy also forbids every request and every script but its own.
"""

import base64
import hashlib
import io
import re
from collections.abc import Sequence
from importlib import resources
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np
from matplotlib import style
from matplotlib.figure import Figure

from raybp.display import count_text, printable, seconds_text
from raybp.study import charts, maps, replay, standings
from raybp.study.question import TASKS
from raybp.study.records import STUDY_FORMAT_VERSION
from raybp.study.standings import Standing
from raybp.version import __version__

if TYPE_CHECKING:
    from raybp.study.comparison import Study

_MOST_VIEWS, _MOST_SCHEDULES, _MOST_ROWS, _MOST_FAILURES, _MOST_NAMED = 12, 15, 200, 10, 4
_PATH, _FINE_DIGITS = re.compile(rb'<path d="[^"]*"'), re.compile(rb"(?<=\.\d)\d+")  # Nobody sees them.


def render(study: "Study", ranked: Sequence[Standing]) -> str:
    folder = resources.files("raybp.study") / "page"
    template, css, script = (
        (folder / name).read_text(encoding="utf-8") for name in ("report.html", "report.css", "report.js")
    )
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["printable"] = printable
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    columns, rows = standings.table(ranked[:_MOST_ROWS])
    # The players open on the extremes.
    by_updates = sorted(ranked, key=lambda each: each.runs[0].updates or 0)
    replays = {
        each.setting: study.replays[each.setting] for each in by_updates if each.setting in study.replays
    }
    with style.context(["default", charts.STYLE]):
        pictures = _Pictures(study, ranked).all()
    return environment.from_string(template).render(
        study=study,
        facts=_facts(study),
        findings=standings.findings(ranked),
        columns=columns,
        rows=rows,
        settings=len(ranked),
        failures=_failures(ranked),
        replay=replay.player_data(study.first.model.freeze(), replays) if replays else None,
        limits=replay,
        css=css,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        version=__version__,
        format_version=STUDY_FORMAT_VERSION,
        **pictures,
    )


def _facts(study: "Study") -> dict[str, str]:
    question, options, seeds = study.first, study.options, len(study.seeds)
    facts = {
        "Model": f"{question.model.variable_count:,} variables, {question.degrees.sum():,} messages",
        "Task": TASKS[study.task],
        "Runs": f"{len(study.runs):,}"
        + (f" of {len(study):,} planned" if len(study.runs) < len(study) else ""),
        "Seeds": f"{seeds:,}" + ", each drawing its own model" * (study.draws_models and seeds > 1),
        "Limits": f"tolerance {options['tolerance']:g}, {options['max_rounds']:,} rounds"
        + (f", {seconds_text(options['time_limit'])}" if options["time_limit"] else ""),
    }
    if not study.simulated:
        places = {"process": "in one process", "actors": "on Ray actors"}
        return facts | {"Ran": " and ".join(dict.fromkeys(places[run.placement] for run in study.runs))}
    network = study.cluster
    parts = [
        f"latency {seconds_text(network.latency)}",
        f"jitter {network.jitter:g}",
        f"reordering {network.reordering:g}",
        f"{count_text(network.bandwidth)}B/s",
        f"{seconds_text(network.update_time)} an update",
        f"{seconds_text(network.envelope_time)} an envelope",
        *(f"shard {shard} slowed {factor:g} times" for shard, factor in network.stragglers.items()),
    ]
    return facts | {"Simulated network": ", ".join(parts)}


def _failures(ranked: Sequence[Standing]) -> list[tuple[str, str]]:
    """Return each distinct cause, with the first run that met it."""
    causes: dict[str, str] = {}
    for run in (run for each in ranked for run in each.runs):
        if run.failure:
            causes.setdefault(run.failure, f"{run.setting}, seed {run.seed}")
    return [(where, cause) for cause, where in causes.items()][:_MOST_FAILURES]


class _Pictures:
    """A view compares the schedules at one damping and number of shards. The adaptive default is in each."""

    def __init__(self, study: "Study", ranked: Sequence[Standing]) -> None:
        self._study, self._ranked = study, ranked
        self._clock = "Simulated time" if study.simulated else "Time"
        self._colours = charts.colours_for(list(dict.fromkeys(each.schedule for each in study.settings)))
        self._maps = maps.UpdateMaps(study.first)

    def all(self) -> dict[str, Any]:
        views = self._views()
        best = sorted(views, key=lambda name: self._ranked.index(views[name][0]))[:_MOST_VIEWS]
        shown = {name: ranked[:_MOST_SCHEDULES] for name, ranked in views.items() if name in best}
        schedules = list(dict.fromkeys(each.setting.schedule for each in self._ranked))
        overview = (
            charts.overview(schedules[:_MOST_SCHEDULES], shown, self._clock) if len(shown) > 1 else None
        )
        return {
            "overview": _image(overview),
            "views": [self._view(name, ranked) for name, ranked in shown.items()],
            "left_out": len(views) > _MOST_VIEWS or len(schedules) > _MOST_SCHEDULES,
            "map_kind": self._maps.kind,
        }

    def _views(self) -> dict[str, list[Standing]]:
        settings = self._study.settings
        dampings = list(dict.fromkeys(each.damping for each in settings if each.damping is not None))
        views = {}
        for shards in dict.fromkeys(each.shards for each in settings):
            for damping in dampings or [0.0]:
                name = f"{shards:,} shard{'s' * (shards > 1)}" + f", damping {damping:g}" * bool(dampings)
                views[name] = [
                    each
                    for each in self._ranked
                    if each.setting.shards == shards and each.setting.damping in (damping, None)
                ]
        return {name: ranked for name, ranked in views.items() if ranked}

    def _view(self, name: str, ranked: Sequence[Standing]) -> dict[str, Any]:
        colours, clock = self._colours, self._clock
        details = {each.setting.schedule: detail for each in ranked if (detail := each.runs[0].detail)}
        heats = {
            schedule: heat
            for schedule, each in details.items()
            if (heat := each.updates_per_message) is not None
        }
        tolerance = self._study.options["tolerance"] or 0.0
        return {
            "name": name,
            "has_winner": ranked[0] is self._ranked[0],
            "seed": charts.typical_seed(ranked),
            "findings": standings.findings(ranked),
            "outcomes": _image(charts.outcomes(ranked, colours, clock)),
            "courses": _image(charts.courses(ranked, colours, clock, tolerance)),
            "timelines": _image(maps.timelines(details, colours) if details else None),
            "map": _image(self._maps.draw(heats, colours) if heats else None),
            "busiest": [(schedule, self._busiest(heat)) for schedule, heat in heats.items()],
        }

    def _busiest(self, heat: np.ndarray) -> list[tuple[object, float]]:
        """Return the variables with the most updates per message, or none if all have about as many."""
        if np.nanmax(heat) <= np.nanmin(heat) + 1:
            return []
        top = np.argsort(-heat, kind="stable")[:_MOST_NAMED].tolist()
        names = self._study.first.model.freeze().names
        return [(names.variable(v), float(heat[v])) for v in top if np.isfinite(heat[v])]


def _image(figure: Figure | None) -> dict[str, Any] | None:
    if figure is None:
        return None
    stream = io.BytesIO()
    figure.savefig(stream, format="svg", dpi=110, metadata={"Date": None, "Creator": None})
    drawing = _PATH.sub(lambda path: _FINE_DIGITS.sub(b"", path[0]), b" ".join(stream.getvalue().split()))
    return {
        "source": "data:image/svg+xml;base64," + base64.b64encode(drawing).decode(),
        "percent": round(100 * figure.get_figwidth() / charts.WIDTH),
    }
