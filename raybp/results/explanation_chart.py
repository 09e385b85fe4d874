"""An explanation as bars: the log odds that each row gives the likeliest state against the next."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.figure import Figure

from raybp.figures import Label, drawable, picture_format, save_figure
from raybp.files.paths import AnyPath

if TYPE_CHECKING:
    from raybp.results.explanation import Explanation

_FOR, _AGAINST = "#c2571a", "#2b6cb0"


def draw(explanation: "Explanation", path: AnyPath | None) -> Figure:
    picture_format(path)
    probabilities, logs = np.array(list(explanation.marginal.values())), explanation.log_messages
    first, second = np.argsort(-probabilities, kind="stable")[[0, min(1, probabilities.size - 1)]]
    with np.errstate(invalid="ignore"):
        odds = np.where(logs[:, first] == logs[:, second], 0.0, logs[:, first] - logs[:, second])
    finite = np.isfinite(odds)
    longest = float(np.abs(odds[finite]).max(initial=0.0)) or 1.0
    lengths = np.where(finite, odds, np.sign(odds) * 1.2 * longest)

    figure = Figure(figsize=(7.5, 1.6 + 0.28 * odds.size), dpi=150, layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(range(odds.size), lengths, color=np.where(odds > 0, _FOR, _AGAINST), height=0.7)
    axes.bar_label(bars, [f"{x:+.3g}" if np.isfinite(x) else "certain" for x in odds], padding=3, fontsize=8)
    names = [
        drawable(source) + ("" if kind in (source, "sum", "factor", "edge") else f" ({drawable(kind)})")
        for source, kind in zip(explanation.sources, explanation.types, strict=True)
    ]
    axes.set_yticks(range(odds.size), names, parse_math=False, fontproperties=Label("".join(names), 9).font)
    axes.set_ylim(odds.size - 0.5, -0.5)
    low, high = min(lengths.min(), 0.0), max(lengths.max(), 0.0)
    margin = 0.14 * ((high - low) or 1.0)
    axes.set_xlim(low - margin, high + margin)
    axes.axvline(0.0, color="black", linewidth=0.8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
    likeliest, next_one = (drawable(explanation.states[state]) for state in (first, second))
    title = f"{drawable(explanation.variable)}\nP({likeliest}) = {probabilities[first]:.4g}"
    axis = f"Log odds\n← {next_one}   |   {likeliest} →"
    figure.suptitle(
        title, parse_math=False, fontproperties=Label(title.replace("\n", ""), 11, bold=True).font
    )
    figure.supxlabel(axis, parse_math=False, fontproperties=Label(axis.replace("\n", ""), 9).font)
    axes.locator_params(axis="x", nbins=5)
    axes.tick_params(axis="x", labelsize=8)
    save_figure(figure, path)
    return figure
