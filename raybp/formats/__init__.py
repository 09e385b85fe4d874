"""Model files. Each format's module is imported on first use."""

from raybp.formats.registry import FORMATS, load, save

__all__ = ["FORMATS", "load", "save"]
