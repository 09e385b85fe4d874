"""Fitting a model's numbers to data. `fitting.fit` is the entry point."""
