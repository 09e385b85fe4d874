"""Pictures of a model, its factor graph or its junction tree."""

from raybp.draw.picture import draw
from raybp.draw.views import VIEWS

__all__ = ["VIEWS", "draw"]
