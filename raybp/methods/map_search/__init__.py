"""Approximate MAP: local search for the assignment, and TRW-S and mini-buckets for a bound on its score."""
