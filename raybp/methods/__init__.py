"""Inference methods, each a driver of shards through a runner, and the choice among them."""
