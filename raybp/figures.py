"""What all pictures share: users' text on one line, in fonts that have its characters; and saving."""

from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font
from matplotlib.textpath import text_to_path

from raybp.display import printable, spelled_out
from raybp.errors import FormatError
from raybp.files.paths import AnyPath, without_secrets
from raybp.files.writing import atomic_output

_FAMILY = "DejaVu Sans"  # It comes with matplotlib.
_MOST_CHARACTERS = 30
# Text stays searchable, in fonts that publishers accept, and one picture is always the same bytes.
_SAVING: Any = {"svg.fonttype": "none", "svg.hashsalt": "raybp", "pdf.fonttype": 42}


@dataclass(frozen=True)
class Label:
    """Text that has been through `drawable`, with its size in points."""

    text: str
    size: float = 8.0
    bold: bool = False

    @property
    def font(self) -> FontProperties:
        others = {_family_with(letter) or _FAMILY for letter in self.text} - {_FAMILY}
        return _font([_FAMILY, *sorted(others), "sans-serif"], self.size, self.bold)

    @property
    def width(self) -> float:
        return _width(self)


def drawable(text: object, most_characters: int = _MOST_CHARACTERS) -> str:
    """Return a name fit to draw. Characters that no installed font has are spelled out."""
    shown = printable(text, most_characters)
    return "".join(letter if _family_with(letter) else spelled_out(letter) for letter in shown)


def picture_format(path: AnyPath | None) -> str | None:
    kind = None if path is None else Path(without_secrets(path)).suffix.lower()[1:]
    if kind not in (None, "svg", "png", "pdf"):
        raise FormatError(f"{without_secrets(str(path))}: a picture's name must end in .svg, .pdf or .png.")
    return kind


def save_figure(figure: Figure, path: AnyPath | None) -> None:
    if path is not None:
        kind = picture_format(path)
        undated = {"CreationDate" if kind == "pdf" else "Date": None}
        with atomic_output(path) as temporary, rc_context(_SAVING):
            figure.savefig(temporary, format=kind, dpi=figure.dpi, metadata=undated)


def _font(families: list[str], size: float = 10.0, bold: bool = False) -> FontProperties:
    weight = "bold" if bold else "normal"
    return FontProperties(family=families, style="normal", stretch="normal", weight=weight, size=size)


@lru_cache(maxsize=4096)
def _width(label: Label) -> float:
    return float(text_to_path.get_text_width_height_descent(label.text, label.font, ismath=False)[0])


@cache
def _family_with(letter: str) -> str | None:
    # The Last Resort font claims every character, and draws a placeholder for each.
    upright = {font.name for font in fontManager.ttflist if font.style == "normal" and font.weight == 400}
    for family in [_FAMILY, *sorted(name for name in upright if not name.startswith("Last Resort"))]:
        if get_font(findfont(_font([family]))).get_char_index(ord(letter)):
            return family
    return None
