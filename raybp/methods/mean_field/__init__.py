"""Naive mean field: the best product of one distribution per variable, and its lower bound on log Z."""
