"""The version of raybp."""

__version__ = "0.1.0"
