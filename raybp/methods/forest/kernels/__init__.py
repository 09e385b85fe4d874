"""The kernels of a forest: its order, its numbers and its passes."""
