"""Marginal MAP on a model too hard to answer exactly: a projected MAP, improved by local search."""
