"""Iterative join-graph propagation, with a weighted mini-bucket bound on log Z."""
