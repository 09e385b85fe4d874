"""What all kernels share: safe compiling and caching, vectors, random numbers and log arithmetic.

Kernels are numba loops over flat arrays. They check no bounds, so callers validate first. Each compiles, or
leaves the cache, on its first call.
"""
