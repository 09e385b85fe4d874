"""How each schedule is drawn. Its colour follows from its name alone, so it is the same in every study."""

import colorsys
import itertools
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from matplotlib.colors import is_color_like, to_hex

from raybp.errors import InputError, UnknownNameError, suggest
from raybp.study.records import ADAPTIVE, family_of

_OURS = {
    ADAPTIVE: "#111111",
    "synchronous": "#1f77b4",
    "frontier": "#17becf",
    "sequential": "#ff7f0e",
    "random": "#8c8c8c",
    "active-set": "#2ca02c",
    "residual": "#d62728",
    "splash": "#9467bd",
    "spanning-tree": "#8c564b",
    "asynchronous": "#bcbd22",
}
_DASHES = (5, 1.5), (1, 1.2), (5, 1.2, 1, 1.2), (2.5, 2.5), (5, 1.2, 1, 1.2, 1, 1.2), (9, 2), (1, 3)
_SALT = 4835  # Keeps the colours of the plug-ins in scheduler/ apart from ours and from each other.
_MARKERS = "os^Dv<>PX"


class Look(NamedTuple):
    colour: Any
    dashes: Any
    marker: str

    def line(self, marked: bool) -> dict[str, Any]:
        marks = {"marker": self.marker, "markersize": 4} if marked else {}
        return {"color": self.colour, "linestyle": self.dashes, "linewidth": 1.4, **marks}


def colour_of(schedule: str) -> str:
    """Return a schedule's colour. A plug-in has the same one whatever its parameters."""
    family = family_of(schedule)
    code = zlib.crc32(family.encode(errors="replace"), _SALT)
    hue, lightness = code % 360 / 360, (0.28, 0.38, 0.48)[code // 360 % 3]
    return _OURS.get(family) or to_hex(colorsys.hls_to_rgb(hue, lightness, 0.85))


def looks_of(schedules: Iterable[str], colours: Mapping[str, Any] | None = None) -> dict[str, Look]:
    """Ours are solid lines. Others are dashed, each in its own way, since two names may get close colours."""
    names, given = list(dict.fromkeys(schedules)), dict(colours or {})
    known = [*names, *map(family_of, names)]
    for name, colour in given.items():
        if name not in known:
            raise UnknownNameError(f"This study has no schedule {name!r} to colour. {suggest(name, known)}")
        if not is_color_like(colour):
            raise InputError(f"{colour!r:.40} is not a colour that matplotlib knows.")
    looks, patterns = {}, itertools.cycle(_DASHES)
    for number, name in enumerate(sorted(names, key=family_of)):
        dashes = "-" if name in _OURS else (0, next(patterns))
        colour = given.get(name, given.get(family_of(name), colour_of(name)))
        looks[name] = Look(colour, dashes, _MARKERS[number % len(_MARKERS)])
    return looks
