"""Shards, what they send each other, and the runner that keeps one in this process."""
