"""Runs shards, in this process or on a simulated network, within one call's limits. It knows no method."""
