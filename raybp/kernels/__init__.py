"""numba loops over flat arrays. They check no bounds: callers validate first.

Each module loads on first use, and each kernel compiles or leaves the cache on its first call.
"""
