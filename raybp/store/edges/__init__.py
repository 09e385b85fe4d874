"""Imports a list of edges as a stored model."""
