"""Loopy belief propagation: sum-product and max-sum on the factor graph itself."""
