"""The one public call: from a model and a query to a figure and a file."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

from matplotlib.figure import Figure

from raybp.draw.boxes import Annotations
from raybp.draw.paint import paint
from raybp.draw.views import scene_of
from raybp.figures import drawable, picture_format, save_figure
from raybp.model import Model
from raybp.model.tables import checked_model
from raybp.results.plan import JunctionTree


def draw(
    model: Model,
    path: str | PathLike[str] | None = None,
    *,
    view: str = "network",
    marginals: Mapping[Any, Mapping[Any, float]] | None = None,
    evidence: Mapping[Any, Any] | None = None,
    do: Mapping[Any, Any] | None = None,
    likelihood: Mapping[Any, Any] | None = None,
    tree: JunctionTree | None = None,
) -> Figure:
    """Return a picture of the model, and write it to `path`, if given, as SVG or PNG by its suffix.

    view: "network", "factor-graph", or "junction-tree", which draws `tree`.
    marginals: {variable: {state: probability}}, drawn as bars. It may cover only some variables.
    evidence, do, likelihood: the query, as given to the engine. It is marked here, not answered.

    Raises TooLargeError past 500 boxes or 1,000 edges.
    """
    picture_format(path)
    notes = Annotations(checked_model(model), marginals, evidence, do, likelihood)
    scene = scene_of(model, view, notes, tree)
    subject = view.replace("-", " ")
    figure = paint(scene, f"{drawable(model.name)}: {subject}" if model.name else subject.capitalize())
    save_figure(figure, path)
    return figure
