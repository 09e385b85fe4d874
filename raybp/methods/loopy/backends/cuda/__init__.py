"""The back end for NVIDIA GPUs. Only `memory` may be imported without the extra `gpu`."""
