"""Each setting's runs in a few numbers, and what those numbers say, in words."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median

from raybp.display import count_text, seconds_text
from raybp.study.records import StudyRun, StudySetting, Values, value_text, values_text

_NOTABLE_RATIO, _MOST_VARIANTS = 1.15, 20
_WHY_NOT = {
    "oscillating": "oscillate",
    "slow": "are still drifting at the limit",
    "stalled": "leave out messages that would still move",
    "stopped": "were stopped",
    "failed": "failed",
}


@dataclass(frozen=True, eq=False)
class Standing:
    """A setting on one variant of the model, over all seeds.

    `updates` and `seconds` are medians in which a run that did not converge counts as endless, so a
    setting gains nothing by finishing only the easy seeds. They are None unless most runs converged.
    """

    setting: StudySetting
    runs: tuple[StudyRun, ...]

    def __repr__(self) -> str:
        return f"<Standing of {self.setting}: {self.converged} of {len(self.runs)} converged>"

    @property
    def variant(self) -> Values:
        return self.runs[0].variant

    @property
    def shards_used(self) -> int:
        return max(run.shards_used or self.setting.shards for run in self.runs)

    @property
    def name(self) -> str:
        """The setting, and any shards that it was given in one process."""
        is_divided = self.shards_used > self.setting.shards
        return f"{self.setting}" + f", {self.shards_used} shards on threads" * is_divided

    @property
    def converged(self) -> int:
        return sum(run.converged for run in self.runs)

    @property
    def share_converged(self) -> float:
        return self.converged / len(self.runs)

    @property
    def outcomes(self) -> Counter[str]:
        return Counter(run.outcome for run in self.runs)

    @property
    def updates(self) -> float | None:
        return _median(run.updates if run.converged else math.inf for run in self.runs)

    @property
    def seconds(self) -> float | None:
        return _median(run.seconds if run.converged else math.inf for run in self.runs)

    @property
    def seconds_per_update(self) -> float | None:
        return _median(run.seconds / run.updates for run in self.runs if run.seconds and run.updates)

    def median(self, measure: str) -> float | None:
        """Return the median of a column of runs.csv, over the runs that have it."""
        return _median(getattr(run, measure) for run in self.runs)


def _median(values: Iterable[float | None]) -> float | None:
    middle = median([value for value in values if value is not None] or [math.inf])
    return None if middle == math.inf else middle


def rank(runs: Iterable[StudyRun]) -> list[Standing]:
    """For each variant, put first the settings that converge most often, and among those the quickest."""
    grouped: dict[Values, dict[StudySetting, list[StudyRun]]] = {}
    for run in runs:
        grouped.setdefault(run.variant, {}).setdefault(run.setting, []).append(run)
    return [
        standing
        for settings in grouped.values()
        for standing in sorted(
            (Standing(setting, tuple(own)) for setting, own in settings.items()),
            key=lambda each: (-each.share_converged, each.outcomes["failed"], each.seconds or math.inf),
        )
    ]


def findings(ranked: Sequence[Standing]) -> list[str]:
    """Say who wins and why. Of several variants, say only who wins on each."""
    groups = [list(own) for _, own in itertools.groupby(ranked, lambda each: each.variant)]
    if len(groups) == 1:
        return _findings(ranked)
    shown = groups[:_MOST_VARIANTS]
    return [f"At {values_text(own[0].variant)}: {line}" for own in shown for line in _findings(own)[:1]]


def _findings(ranked: Sequence[Standing]) -> list[str]:
    """Time is the number of updates times the cost of each, waiting included."""
    finishers = [each for each in ranked if each.updates and each.seconds]
    lines = []
    if finishers:
        reliable = [each for each in finishers if each.share_converged == finishers[0].share_converged]
        quickest, frugal = reliable[0], min(reliable, key=lambda each: each.updates or 0)
        among = "" if len(reliable) == len(ranked) else " of those that converge most often"
        lines.append(
            f"{quickest.name} is the quickest{among}: {seconds_text(quickest.seconds)} "
            f"for {count_text(quickest.updates)} updates."
        )
        saves_updates = (quickest.updates or 0) > _NOTABLE_RATIO * (frugal.updates or 0)
        if saves_updates:
            lines.append(f"{frugal.name} needs the fewest updates, yet {_why_slower(frugal, quickest)}")
        slowest = max(finishers, key=lambda each: each.seconds or 0)
        lags = (slowest.seconds or 0) > _NOTABLE_RATIO * (quickest.seconds or 0)
        if lags and not (saves_updates and slowest is frugal):
            lines.append(f"{slowest.name} is the slowest to converge and {_why_slower(slowest, quickest)}")
    elif not any(each.converged for each in ranked):
        lines.append("No run converged.")
    elif ranked[0].share_converged < 1:
        best = ranked[0]
        ties = sum(each.share_converged == best.share_converged for each in ranked[1:])
        lines.append(
            f"{best.name} converges most often: on {best.converged} of {len(best.runs)} seeds"
            + (f", as often as {ties} other setting{'s' * (ties > 1)}." if ties else ".")
        )
    total = sum(len(each.runs) for each in ranked)
    for outcome, words in _WHY_NOT.items():
        worst = max(ranked, key=lambda each: each.outcomes[outcome])
        if count := sum(each.outcomes[outcome] for each in ranked):
            own = worst.outcomes[outcome]
            stands_out = sum(each.outcomes[outcome] == own for each in ranked) == 1
            most = f"{own:,} of them " if own < count else "all of them " * (count > 1)
            lines.append(
                f"Runs that {words}: {count:,} of {total:,}" + f", {most}with {worst.name}" * stands_out + "."
            )
    return lines


def _why_slower(loser: Standing, winner: Standing) -> str:
    time = (loser.seconds or 0) / (winner.seconds or 1)
    updates = (loser.updates or 0) / (winner.updates or 1)
    waiting = loser.median("waiting_share")
    waits = (
        f" Its shards wait {waiting:.0%} of the time."
        if waiting is not None and loser.shards_used > 1
        else ""
    )
    return (
        f"takes {_times(time)} as long: it makes {_times(updates)} as many updates, "
        f"and each takes {_times(time / updates)} as long.{waits}"
    )


def _times(ratio: float) -> str:
    if 0.95 <= ratio < 1.05:
        return "about"
    return f"{ratio:,.0f} times" if ratio >= 10 else f"{ratio:.2g} times"


def table(ranked: Sequence[Standing]) -> tuple[list[str], list[list[str]]]:
    """Return the ranking as text, without the columns that say nothing in this study."""

    def number(value: float | None, style: str) -> str:
        return "-" if value is None else format(value, style)

    rows = [
        {
            "schedule": each.setting.schedule,
            **{f"{name.replace('_', ' ')} ": value_text(value) for name, value in each.variant},
            "damping": "chosen" if each.setting.damping is None else f"{each.setting.damping:g}",
            "shards": f"{each.shards_used} on threads"
            if each.shards_used > each.setting.shards
            else str(each.setting.shards),
            "converged": f"{each.converged}/{len(each.runs)}",
            "updates": count_text(each.updates),
            "simulated time" if each.runs[0].placement == "simulated" else "time": seconds_text(each.seconds),
            "per update": seconds_text(each.seconds_per_update),
            "waiting": number(each.median("waiting_share") if each.shards_used > 1 else None, ".0%"),
            "error": number(each.median("error"), ".2g"),
            "other outcomes": ", ".join(
                f"{n} {name}" for name, n in each.outcomes.items() if name != "converged"
            ),
        }
        for each in ranked
    ]
    columns = [name for name in rows[0] if any(row[name] not in ("-", "") for row in rows)]
    return [name.strip() for name in columns], [[row[name] for name in columns] for row in rows]
