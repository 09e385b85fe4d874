"""The one public call: from a model and a query to a figure and a file."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from raybp.draw.boxes import Annotations
from raybp.draw.paint import paint
from raybp.draw.text import drawable
from raybp.draw.views import scene_of
from raybp.errors import FormatError
from raybp.files.paths import without_secrets
from raybp.files.writing import atomic_output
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
    kind = None if path is None else Path(without_secrets(path)).suffix.lower()[1:]
    if kind not in (None, "svg", "png"):
        raise FormatError(f"{without_secrets(str(path))}: a picture's name must end in .svg or .png.")
    notes = Annotations(checked_model(model), marginals, evidence, do, likelihood)
    scene = scene_of(model, view, notes, tree)
    subject = view.replace("-", " ")
    figure = paint(scene, f"{drawable(model.name)}: {subject}" if model.name else subject.capitalize())
    if path is not None:
        # Text stays searchable, and one picture is always the same bytes. Only rcParams can ask for that.
        with atomic_output(path) as temporary, rc_context({"svg.fonttype": "none", "svg.hashsalt": "raybp"}):
            figure.savefig(temporary, format=kind, dpi=figure.dpi, metadata={"Date": None})
    return figure
