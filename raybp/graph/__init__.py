"""Algorithms on a model's structure alone: traversals, elimination orders and partitions."""
