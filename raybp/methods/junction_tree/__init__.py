"""Exact inference: collect and distribute on a junction tree, a bucket tree or a factor graph without loops."""
