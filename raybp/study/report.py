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
from matplotlib import style
from matplotlib.figure import Figure

from raybp.display import count_text, printable, seconds_text
from raybp.study import charts, replay, standings
from raybp.study.gallery import MOST_SCHEDULES, OF_ONE_VIEW, Gallery, heats_of
from raybp.study.question import TASKS
from raybp.study.records import STUDY_FORMAT_VERSION
from raybp.study.standings import Standing
from raybp.version import __version__

if TYPE_CHECKING:
    from raybp.study.comparison import Study

_MOST_ROWS, _MOST_FAILURES = 200, 10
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
    by_updates = sorted(
        (each for each in ranked if each.variant == study.first.variant),
        key=lambda each: each.runs[0].updates or 0,
    )
    replays = {
        each.setting: study.replays[each.setting] for each in by_updates if each.setting in study.replays
    }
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
        **_pictures(study),
    )


def _facts(study: "Study") -> dict[str, str]:
    options, seeds, questions = study.options, len(study.seeds), study.questions.values()

    def extent(counts: list[int]) -> str:
        return " to ".join(f"{count:,}" for count in sorted({min(counts), max(counts)}))

    facts = {
        "Model": f"{extent([each.model.variable_count for each in questions])} variables, "
        f"{extent([each.degrees.sum() for each in questions])} messages",
        "Task": TASKS[study.task],
        "Runs": f"{len(study.runs):,}"
        + (f" of {len(study):,} planned" if len(study.runs) < len(study) else ""),
        "Seeds": f"{seeds:,}" + ", each drawing its own model" * (study.draws_models and seeds > 1),
        "Limits": f"tolerance {options['tolerance']:g}, {options['max_rounds']:,} rounds"
        + (f", {seconds_text(options['time_limit'])}" if options["time_limit"] else ""),
    }
    if not study.simulated:
        places = {"process": "in one process", "actors": "on Ray actors"}
        where = (
            f"{places[run.placement]} with {run.threads} thread{'s' * (run.threads != 1)}"
            + " each" * (run.placement == "actors")
            for run in study.runs
            if run.threads
        )
        return facts | {"Ran": " and ".join(dict.fromkeys(where)) or "-"}
    network = study.cluster
    parts = [
        f"latency {seconds_text(network.latency)}",
        f"jitter {network.jitter:g}",
        f"reordering {network.reordering:g}",
        f"{count_text(network.bandwidth)}B/s",
        f"{seconds_text(network.command_time or 2 * network.latency)} a command",
        f"{seconds_text(network.update_time)} for every update"
        if network.update_time
        else f"{'calibrated' if study.calibrate or network.costs else 'typical'} costs for each schedule",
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


def _pictures(study: "Study") -> dict[str, Any]:
    gallery = Gallery(study.runs, study.questions)
    views, shown = gallery.views(), gallery.best_views()
    # With one seed, the charts of a view show as much as those over seeds.
    names = [
        name
        for name in gallery.over_seeds
        if (len(study.seeds) > 1 and name.split("-")[-1] in ("updates", "time"))
        or (name == "speed-up")
        or name.split("-")[-1] not in ("updates", "time", "shards", "damping")
    ]
    schedules = {each.setting.schedule for each in gallery.ranked}
    return {
        "overview": _image(gallery.draw("overview") if len(shown) > 1 else None),
        "curves": {name: image for name in names if (image := _image(gallery.draw(name)))},
        "views": [_view(gallery, name, ranked[:MOST_SCHEDULES]) for name, ranked in shown.items()],
        "left_out": len(views) > len(shown) or len(schedules) > MOST_SCHEDULES,
    }


def _view(gallery: Gallery, name: str, ranked: Sequence[Standing]) -> dict[str, Any]:
    update_maps = gallery.maps_of(ranked)
    return {
        "name": name,
        "has_winner": ranked[0] is gallery.ranked[0],
        "seed": charts.typical_seed(ranked),
        "findings": standings.findings(ranked),
        "map_kind": update_maps.kind,
        "busiest": [(schedule, update_maps.busiest(heat)) for schedule, heat in heats_of(ranked).items()],
        **{chart: _image(gallery.draw(chart, ranked)) for chart in OF_ONE_VIEW},
    }


def _image(figure: Figure | None) -> dict[str, Any] | None:
    if figure is None:
        return None
    stream = io.BytesIO()
    with style.context(["default", charts.STYLE]):
        figure.savefig(stream, format="svg", dpi=110, metadata={"Date": None, "Creator": None})
    drawing = _PATH.sub(lambda path: _FINE_DIGITS.sub(b"", path[0]), b" ".join(stream.getvalue().split()))
    return {
        "source": "data:image/svg+xml;base64," + base64.b64encode(drawing).decode(),
        "percent": round(100 * figure.get_figwidth() / charts.WIDTH),
    }
