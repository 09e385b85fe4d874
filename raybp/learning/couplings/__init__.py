"""Fitting the couplings of an imported graph to labels on some of its nodes. `fitting` has the outline."""
