"""Paints a scene on a matplotlib figure whose data units are points."""

from io import BytesIO
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.bezier import BezierSegment
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyBboxPatch, PathPatch, Polygon, Rectangle
from matplotlib.path import Path
from matplotlib.text import Text

from raybp.arrays import Floats
from raybp.draw.boxes import HEADING_HEIGHT, NUMBER_WIDTH, PADDING, ROW_HEIGHT, Box, Entry, Look
from raybp.draw.layout import arrange
from raybp.draw.views import Scene
from raybp.figures import Label

_POINTS_PER_INCH = 72
_DOTS_PER_INCH = 144
_MOST_PIXELS, _MOST_PIXELS_A_SIDE = 40e6, 30_000
_MARGIN = 14.0
_LINE_HEIGHT = 16.0
_SWATCH = 22.0
_ARROW_LENGTH, _ARROW_HALF_WIDTH = 6.5, 3.0
_INK, _LINE, _BAR, _TRACK = "#1b2330", "#566170", "#3b76b8", "#e8ebef"
_RULE = "#9fadbf"
_MARKED = (Look.EVIDENCE, Look.LIKELIHOOD, Look.INTERVENTION, Look.REMOVED)
_CUT = Look.INTERVENTION.outline
_POSTERIOR, _CUT_EDGE = "posterior probability", "edge cut by intervention"


class Picture(Figure):
    """A Figure that a notebook shows without pyplot having been imported."""

    def _repr_png_(self) -> bytes:
        image = BytesIO()
        self.savefig(image, format="png", dpi=self.dpi / 1.5)
        return image.getvalue()


def paint(scene: Scene, title: str) -> Figure:
    layout = arrange([box.size for box in scene.boxes], scene.edges, scene.downward)
    heading = Label(title, 11.0, bold=True)
    keys = _legend_keys(scene)
    width = max(layout.size[0], heading.width, *map(_key_width, keys.values()))
    places, x, y = [], 0.0, layout.size[1] + _LINE_HEIGHT + 8
    for label in keys.values():
        if x + _key_width(label) > width:
            x, y = 0.0, y + _LINE_HEIGHT
        places.append((x, y))
        x += _key_width(label)
    top = -2 * _LINE_HEIGHT
    painter = _Painter((-_MARGIN, width + _MARGIN), (top - _MARGIN, y + _MARGIN))
    painter.write(heading, 0, top + _LINE_HEIGHT / 2)
    centring = np.array([(width - layout.size[0]) / 2, 0])
    for edge, route in layout.routes.items():
        painter.edge(route + centring, scene.arrows, edge in scene.cut)
    for box, (left, upper) in zip(scene.boxes, layout.corners + centring, strict=True):
        painter.box(box, left, upper)
    for (key, label), place in zip(keys.items(), places, strict=True):
        painter.legend_key(key, label, *place)
    return painter.figure


def _legend_keys(scene: Scene) -> dict[Look | str, Label]:
    entries = [entry for box in scene.boxes for entry in box.entries]
    used = {box.look for box in scene.boxes} | {entry.look for entry in entries if entry.look in _MARKED}
    keys: dict[Look | str, Label] = {look: Label(look.legend) for look in Look if look in used}
    if scene.cut:
        keys[_CUT_EDGE] = Label(_CUT_EDGE)
    if any(entry.bars for entry in entries):
        keys[_POSTERIOR] = Label(_POSTERIOR)
    return keys


def _key_width(label: Label) -> float:
    return _SWATCH + PADDING + label.width + 16


def _percent(probability: float) -> str:
    """Only the impossible reads 0% and only the certain 100%."""
    if 0 < probability < 0.0005:
        return "<0.1%"
    if 0.9995 <= probability < 1:
        return ">99.9%"
    return f"{probability:.1%}" if 0 < probability < 1 else f"{probability:.0%}"


class _Painter:
    def __init__(self, across: tuple[float, float], down: tuple[float, float]) -> None:
        width, height = (across[1] - across[0]) / _POINTS_PER_INCH, (down[1] - down[0]) / _POINTS_PER_INCH
        dpi = min(
            _DOTS_PER_INCH, (_MOST_PIXELS / (width * height)) ** 0.5, _MOST_PIXELS_A_SIDE / max(width, height)
        )
        self.figure = Picture(figsize=(width, height), dpi=dpi, facecolor="white")
        self.figure.set_layout_engine("none")
        self._axes = self.figure.add_axes((0, 0, 1, 1), xlim=across, ylim=down[::-1])
        self._axes.set_axis_off()

    def write(self, label: Label, x: float, middle: float, align: str = "left", colour: str = _INK) -> None:
        baseline = middle + 0.35 * label.size
        text = Text(x, baseline, label.text, color=colour, fontproperties=label.font, usetex=False)
        text.set(parse_math=False, horizontalalignment=align)
        self._add(text)

    def box(self, box: Box, left: float, top: float) -> None:
        width, height = box.size
        y = top
        for entry in box.entries:
            self._entry(entry, box, left, y)
            if y > top and box.look is Look.CLIQUE:
                self._add(Line2D([left, left + width], [y, y], lw=0.4, color=_RULE, solid_capstyle="butt"))
            y += entry.height
        fill = "none" if box.entries else box.look.fill
        weight = 1.4 if box.look in _MARKED else 0.8
        corners = f"round,pad=0,rounding_size={5 if box.look is Look.SEPARATOR else 1.5}"
        self._add(
            FancyBboxPatch((left, top), width, height, corners, fc=fill, ec=box.look.outline, lw=weight)
        )

    def edge(self, route: Floats, arrow: bool, cut: bool) -> None:
        x, y = route[-1]
        points = route.copy()
        if arrow:
            base = y - _ARROW_LENGTH
            points[-2:, 1] = np.minimum(points[-2:, 1], base)
            head = [(x, y), (x - _ARROW_HALF_WIDTH, base), (x + _ARROW_HALF_WIDTH, base)]
            self._add(Polygon(head, fc=_CUT if cut else _LINE, lw=0))
        vertices, codes = [points[0], points[1]], [Path.MOVETO, Path.LINETO]
        for start, end, onward in zip(points[1::2], points[2::2], points[3::2], strict=False):
            bend = np.array([0, 0.55 * (end[1] - start[1])])
            vertices += [start + bend, end - bend, end, onward]
            codes += [Path.CURVE4] * 3 + [Path.LINETO]
        self._stroke(Path(np.array(vertices), codes), cut)
        if cut:
            # Near its end an edge has left the crossings behind, so the mark cannot be taken for another's.
            self._cross(*BezierSegment(np.array(vertices[-5:-1]))(0.8))

    def legend_key(self, key: Look | str, label: Label, x: float, middle: float) -> None:
        if isinstance(key, Look):
            width = 9 if key in (Look.FACTOR, Look.REMOVED) else _SWATCH
            corner = (x + _SWATCH - width, middle - 4.5)
            self._add(Rectangle(corner, width, 9, fc=key.fill, ec=key.outline, lw=0.8))
        elif key == _POSTERIOR:
            self._bar(x, middle, _SWATCH, 0.6)
        else:
            self._stroke(Path([(x, middle), (x + _SWATCH, middle)]), cut=True)
            self._cross(x + _SWATCH / 2, middle)
        self.write(label, x + _SWATCH + PADDING, middle)

    def _entry(self, entry: Entry, box: Box, left: float, top: float) -> None:
        width = box.size[0]
        height = HEADING_HEIGHT if entry.bars else entry.height
        if entry.look is not Look.SEPARATOR:
            self._add(Rectangle((left, top), width, height, fc=entry.look.fill, lw=0))
        colour = "white" if entry.look is Look.FACTOR else _INK
        self.write(entry.heading, left + width / 2, top + height / 2, "center", colour)
        bar_left, right = left + box.state_width + 2 * PADDING, left + width - PADDING
        for row, (state, probability) in enumerate(entry.bars):
            middle = top + height + PADDING / 2 + (row + 0.5) * ROW_HEIGHT
            self.write(state, left + PADDING, middle)
            self._bar(bar_left, middle, right - NUMBER_WIDTH - bar_left, probability)
            self.write(Label(_percent(probability)), right, middle, "right")

    def _bar(self, left: float, middle: float, width: float, probability: float) -> None:
        self._add(Rectangle((left, middle - 3.5), width, 7, fc=_TRACK, lw=0))
        self._add(Rectangle((left, middle - 3.5), width * min(probability, 1), 7, fc=_BAR, lw=0))

    def _stroke(self, path: Path, cut: bool) -> None:
        style: dict[str, Any] = {"ec": _CUT, "linestyle": (0, (3, 2.5))} if cut else {"ec": _LINE}
        self._add(PathPatch(path, fill=False, lw=1.0, **style))

    def _cross(self, x: float, y: float) -> None:
        self._add(Line2D([x], [y], marker="x", markersize=6.5, markeredgewidth=1.7, color=_CUT))

    def _add(self, artist: Artist) -> None:
        self._axes.add_artist(artist).set_clip_on(False)
