"""Running kernels on an NVIDIA GPU, or on numba's simulator of one. Nothing here is imported for the CPU.

A GPU kernel calls the same helpers as any other. Each thread is one lane of their vectors.
"""
